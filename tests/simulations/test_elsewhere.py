"""Labs' models on their partners' test photos, and on a lab that took no part."""

import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from fedleaf_client.data.dataset import Dataset, LeafClass, Photo
from fedleaf_client.data.other_labs import SimulatedDataset, distinct_test_sets
from fedleaf_client.diagnosis.answers import is_sure
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.ensemble.elsewhere import Answer, Answers, on_partners, photos_for
from fedleaf_common.config.settings import Plan, Settings, load_settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_simulations import hold_out, sites
from fedleaf_simulations.demo import run as demo
from support import CLASSES, MOBILENET, SHAPE, SYMPTOMS, fill, run


def lab_of(name, **photos):
    """A lab whose test photos have these digests, by `crop_class`."""
    classes = tuple(LeafClass(key, (key,), *key.split("_"), key) for key in photos)
    tested = [
        Photo(Path(), digest, label, "test", original=digest)
        for label, digests in enumerate(photos.values())
        for digest in digests
    ]
    return Dataset(name, Path(), classes, tuple(tested), frozenset(), None, ())


def partners_of(lab, labs, answers):
    """The figures of a model with these answers, and how often it was asked about each photo."""
    asked = Counter()

    def ask(photos):
        asked.update(photo.digest for photo in photos)
        return [Answer(*answers[photo.digest]) for photo in photos]

    seeing = SimulatedDataset(**vars(lab), test_sets=distinct_test_sets(labs))
    model = Answers([leaf_class.key for leaf_class in lab.classes], {})
    model.extend(photos_for(seeing), ask)
    return on_partners(seeing, {"federated": model}), asked


def test_classes_match_by_key_and_one_that_the_model_lacks_is_wrong():
    home = lab_of("home", bean_rust="a", bean_spot="b")
    away = lab_of("away", bean_wilt="cd", bean_spot="e", bean_rust="f", corn_rust="g")
    answers = dict.fromkeys("abcf", ("bean_rust", True)) | {"d": ("bean_rust", False), "e": ("bean_spot", True)}
    partners, _ = partners_of(home, [home, away, lab_of("other crop", corn_rust="h")], answers)
    assert (partners.photos, list(partners.by_lab)) == (4, ["away"])
    assert dict(partners.federated) == {
        "accuracy": 0.5,
        "sure_share": 0.75,
        "sure_accuracy": 2 / 3,
        "lacking": 2,
        "lacking_and_sure": 1,
    }
    assert partners_of(home, [home], answers)[0] is None


def test_a_test_set_that_a_hundred_labs_share_is_scored_once_and_is_no_evidence_about_elsewhere():
    labs = [lab_of(f"lab-{number}", bean_rust="ab", bean_spot="c") for number in range(100)]
    answers = dict.fromkeys("abcd", ("bean_rust", True))
    partners, asked = partners_of(labs[0], labs, answers)
    assert (partners.photos, len(partners.by_lab), partners.elsewhere) == (3, 1, None)
    assert set(asked.values()) == {1}

    partners, asked = partners_of(labs[0], [*labs, lab_of("far", bean_rust="a", bean_spot="d")], answers)
    assert (partners.photos, partners.elsewhere.photos, partners.elsewhere.federated.accuracy) == (4, 1, 0)
    assert set(asked.values()) == {1}


def test_a_plan_that_holds_no_lab_out_is_stored_as_before(tmp_path):
    assert "hold_out" not in Plan().model_dump_json()
    (tmp_path / "config.toml").write_text('hold-out = "far"')
    plan = load_settings(tmp_path / "config.toml").plan
    assert plan == Settings(hold_out=[Path("photos/far/")]).plan == Plan.model_validate_json(plan.model_dump_json())
    assert plan.hold_out == ("far",)


def test_a_lab_is_not_held_out_unless_it_is_there_and_unseen(tmp_path):
    near = fill(tmp_path / "near", {"rust": 6, "spot": 6})
    shutil.copytree(near, tmp_path / "twin")
    fill(tmp_path / "maize", {"corn___rust": 3, "corn___spot": 3})
    far = fill(tmp_path / "far", {"Rust": 4, "wilt": 4})
    shutil.copy(near / "rust" / "0.png", far / "Rust" / "copy.png")
    read = sites.read_sites(sorted(tmp_path.iterdir()), Settings(), Progress())
    for names, problem in ((["nowhere"], "not among the folders"), ([site.name for site in read], "no lab to train")):
        with pytest.raises(FedleafError, match=problem):
            hold_out.set_apart(read, names)

    labs, (far, maize, twin) = hold_out.set_apart(read, ["FAR", "maize", "twin"])
    assert len(hold_out.for_testing(far, labs, set(), Settings()).on("test")) == 8
    for site, problem in ((maize, "No lab that takes part has the crop"), (twin, "most of its photos are trained on")):
        with pytest.raises(FedleafError, match=problem):
            hold_out.for_testing(site, labs, set(), Settings())


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """A run of `east` and `west`, with `far` held out. Only `west` and `far` have a third class."""
    root = tmp_path_factory.mktemp("elsewhere")
    for name, classes in (("east", CLASSES[:2]), ("west", CLASSES[:3]), ("far", CLASSES[1:4])):
        demo.draw_lab(root / name, "testcrop", SHAPE, {c: SYMPTOMS[c] for c in classes}, {"train": 14, "test": 5})
    recipe = root / "solved.toml"
    recipe.write_text(f'[[members]]\nbackbone = "{MOBILENET}"\nsize = 64\nsolved = true\n')

    def again(hold_out="far"):
        labs = [root / name for name in ("east", "west", "far")]
        return run(labs, root / "run", str(recipe), rounds=2, hold_out=hold_out)

    return SimpleNamespace(root=root, results=again(), again=again)


def by_the_file(path, lab):
    """A model file's accuracy, sure share and accuracy when sure, on a lab's test photos."""
    model = Model(path)
    photos = sorted((lab / "test").glob("*/*"))
    readings = [model.read(photo) for photo in photos]
    probabilities = np.array([reading.probabilities for reading in readings])
    sure = is_sure(probabilities, np.array([reading.strangeness for reading in readings]), model.metadata.sure_from)
    labels = [model.metadata.classes[column].label for column in probabilities.argmax(1)]
    right = np.array([label == photo.parent.name for label, photo in zip(labels, photos, strict=True)])
    return right.mean(), sure.mean(), right[sure].mean() if sure.any() else None


@pytest.mark.slow
@pytest.mark.parametrize(("lab", "partner"), [("east", "west"), ("west", "east")])
def test_the_figures_are_those_of_the_exported_model(three, lab, partner):
    outcome = three.results.labs[lab]
    for other, trial in ((partner, outcome.partners), ("far", outcome.hold_out["far"])):
        score = getattr(trial, outcome.choice.exported)
        expected = by_the_file(three.root / "run" / "labs" / lab / "model.onnx", three.root / other)
        assert (score.accuracy, score.sure_share, score.sure_accuracy) == expected
    stored = json.loads((three.root / "run" / "results.json").read_text())["labs"][lab]["partners"]
    assert stored["federated"]["accuracy"] - stored["alone"]["accuracy"] == stored["difference"]["accuracy"]


def test_so_are_those_of_a_model_with_trained_members(federation):
    east = federation.results.labs["east"]
    score = getattr(east.partners.by_lab["west"], east.choice.exported)
    expected = by_the_file(federation.out / "labs" / "east" / "model.onnx", federation.root / "west")
    assert (score.accuracy, score.sure_share, score.sure_accuracy) == expected


@pytest.mark.slow
def test_the_networks_figures_on_a_held_out_lab_are_those_of_its_file(three):
    score = three.results.hold_out["far"].network
    expected = by_the_file(three.root / "run" / three.results.network["testcrop"].file, three.root / "far")
    assert (score.accuracy, score.sure_share, score.sure_accuracy, score.lacking) == (*expected, 5)


@pytest.mark.slow
def test_a_held_out_lab_takes_no_part_and_the_figures_survive_a_resume(three):
    assert list(three.results.labs) == ["east", "west"] == list(three.results.test_sets)
    assert not (three.root / "run" / "labs" / "far").exists()
    assert three.results.labs["east"].hold_out["far"].federated.lacking == 10
    (three.root / "run" / "results.json").unlink()
    assert three.again() == three.results
    with pytest.raises(FedleafError, match="holds a different run"):
        three.again(hold_out="west")
