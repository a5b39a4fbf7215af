"""Whole runs on real photos."""

import shutil
from statistics import fmean

import fedleaf
from support import run, small_recipe


def sample(crop, site, train, test):
    """Copy the first photos of each class of `crop` to site/train, and the next to site/test."""
    for folder in sorted(crop.iterdir()):
        photos = sorted(folder.iterdir())
        for side, chosen in (("train", photos[:train]), ("test", photos[train : train + test])):
            (site / side / folder.name).mkdir(parents=True)
            for photo in chosen:
                shutil.copy(photo, site / side / folder.name)
    return site


def test_the_default_recipe_takes_real_photos_to_a_model_that_repeats_the_reported_figures(leaves, tmp_path):
    site = sample(leaves / "beans", tmp_path / "beans", train=16, test=10)
    results = run([site], tmp_path / "run", None, rounds=3, labs_per_site=2, alone=False)
    assert list(results.labs) == ["beans-1", "beans-2"]
    measured = fedleaf.evaluate(fedleaf.load(tmp_path / "run" / "labs" / "beans-1" / "model.onnx"), site)
    assert measured.confusion == results.labs["beans-1"].test.federated.confusion
    assert all(sum(column) for column in zip(*measured.confusion, strict=True)), "every class is answered"


def test_federation_beats_training_alone_on_shared_classes(leaves, tmp_path):
    """Six labs each hold four photos of every class, and are tested on the same hundred others."""
    site = sample(leaves / "coffee", tmp_path / "coffee", train=24, test=20)
    recipe = small_recipe(tmp_path / "small.toml", max_weights=200_000)
    labs = run([site], tmp_path / "run", recipe, rounds=4, labs_per_site=6, export=False).labs.values()
    assert {info.source for lab in labs for info in lab.classes.values()} == {"own_photos"}
    federated = fmean(lab.test.federated.accuracy for lab in labs)
    alone = fmean(lab.test.alone.accuracy for lab in labs)
    assert alone > 0.3, "a guess scores 0.2"
    assert federated > alone + 0.07, "the gain is 0.10 to 0.16 by seed, and 0.04 if one lab stands for the mean"
