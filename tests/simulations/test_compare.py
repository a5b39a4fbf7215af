"""Comparing recipes: folds, ablations, and resuming."""

import pytest

from fedleaf_client.data import split
from fedleaf_client.data.dataset import read_dataset
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_simulations import compare
from fedleaf_simulations.variants import variants
from support import CLASSES, MOBILENET, RESNET, make_lab, small_recipe


def test_folds_test_every_photo_once_and_evenly(tmp_path):
    lab = read_dataset(make_lab(tmp_path / "lab", CLASSES[:3], train=6, test=3), Progress())
    tests = [split.fold(lab, index, 3).on("test") for index in range(3)]
    assert sorted(photo.digest for photos in tests for photo in photos) == [photo.digest for photo in lab.photos]
    assert {sum(photo.label == label for photo in photos) for photos in tests for label in range(3)} == {3}


def test_an_ablation_takes_out_one_part_of_each_recipe_that_has_it():
    chosen = variants(["jute", "plantifydr"], [RESNET], ["GLOAR", "segment", "tuning"])
    assert list(chosen)[2:] == ["jute without gloar", "plantifydr without segment", "plantifydr without tuning", RESNET]
    assert chosen["jute without gloar"].augmentation.views == 1
    assert [stage.stage for stage in chosen["plantifydr without segment"].preprocess] == ["median"]
    with pytest.raises(FedleafError, match="Their parts are: augmentation, gloar"):
        variants(["jute"], [], ["smote"])


@pytest.mark.slow
def test_a_stopped_comparison_resumes_without_repeating_a_run(tmp_path, monkeypatch):
    recipe = small_recipe(tmp_path / "small.toml", MOBILENET, RESNET, max_weights=300_000)
    lab = make_lab(tmp_path / "<i>lab", CLASSES[:3])
    chosen = variants([recipe], [], ["augmentation"])
    real = compare.simulate
    runs = []

    def counted(photos, folder, *arguments, **options):
        runs.append(folder.name)
        if len(runs) == 3:
            raise KeyboardInterrupt
        return real(photos, folder, *arguments, **options)

    def run(**settings):
        options = {"folds": 2, "seeds": 1, "fusions": True}
        return compare.compare([lab], tmp_path / "out", chosen, Settings(rounds=2, **settings), Progress(), **options)

    monkeypatch.setattr(compare, "simulate", counted)
    with pytest.raises(KeyboardInterrupt):
        run()
    result = run()
    assert (len(runs), len(set(runs))) == (5, 4)
    assert result.rows["small"].accuracies == result.rows["small: Soft vote"].accuracies
    assert result.rows["small"].accuracy > 0.6
    assert "small without augmentation" in result.ranking.mean_ranks
    assert "Friedman" in (tmp_path / "out" / "comparison.html").read_text()
    with pytest.raises(FedleafError, match="other photos, folds or settings"):
        run(seed=1)
