"""A lab's classes beside the coordinator's list."""

import pytest

from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.deployment.agreed import NameCheck
from fedleaf_client.deployment.home import Home
from fedleaf_client.deployment.season import Season
from fedleaf_common.classes.class_list import AgreedClass
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from support import fill


def listed(*entries):
    return [AgreedClass(crop=entry.rpartition("/")[0] or None, name=entry.rpartition("/")[2]) for entry in entries]


AGREED = listed("Bean/healthy", "Bean/Rust", "Bean/blight", "Bean/7", "maize/smut")


@pytest.fixture
def check(tmp_path):
    """Check a lab of beans with these class folders. The home and the run's folder last from call to call."""
    home = Home(tmp_path / "home")

    def call(agreed, folders=("healthy", "rust"), crop="bean", confirm=None, begun=False, **settings):
        dataset = read_dataset(fill(tmp_path / "photos", dict.fromkeys(folders, 2)), Progress(), crop=crop)
        with home.claim():
            home.remember(home.settings(settings))
        return NameCheck(home, confirm, Progress()).apply(dataset, agreed, Season(home.runs / "001", None), begun=begun)

    return call


def labels(dataset):
    return [leaf_class.label for leaf_class in dataset.classes]


def test_a_lab_is_offered_the_classes_of_its_crop_that_it_lacks(check, capsys):
    assert labels(check(AGREED)) == ["healthy", "rust"]
    told = capsys.readouterr().err
    assert "this lab lacks: blight.\n" in told and "--all-classes" in told


def test_a_class_that_is_taken_up_is_the_same_as_an_empty_folder(check, tmp_path):
    taken_up = check(AGREED, all_classes=True)
    (tmp_path / "photos" / "blight").mkdir()
    by_hand = read_dataset(tmp_path / "photos", Progress(), crop="bean")
    assert (taken_up.classes, taken_up.photos) == (by_hand.classes, by_hand.photos)


def test_an_answer_is_remembered_and_a_run_that_has_begun_keeps_its_classes(check):
    assert "blight" in labels(check(AGREED, confirm=lambda question: True))
    longer = [*AGREED, *listed("bean/mosaic")]
    assert labels(check(longer, begun=True, all_classes=False)) == ["blight", "healthy", "rust"]
    assert labels(check(longer, confirm=pytest.fail)) == ["healthy", "rust"]


def test_a_class_that_the_lab_has_misspelt_is_not_offered_beside_it(check):
    assert labels(check(AGREED, ("healthy", "blihgt"), all_classes=True)) == ["blihgt", "healthy", "Rust"]


def test_a_lab_of_several_crops_gets_each_class_under_its_crop(check):
    lab = check(listed("healthy", "bean/rust"), ("Bean___rust", "Maize___healthy"), crop=None, all_classes=True)
    assert labels(lab) == ["Bean___healthy", "Bean___rust", "Maize___healthy"]


@pytest.mark.parametrize("lab", [{"folders": ("sano", "roya")}, {"crop": None}, {"crop": "frijol"}])
def test_a_lab_whose_names_match_nothing_is_stopped_unless_it_means_to(check, lab):
    for confirm in (None, lambda question: False):
        with pytest.raises(FedleafError, match=r"None of this lab's classes.*Bean healthy.*--own-names"):
            check(AGREED, confirm=confirm, **lab)
    assert check([], **lab) and check(AGREED, begun=True, **lab)
    assert check(AGREED, confirm=lambda question: "anyway" in question, **lab)
    assert check(AGREED, **lab), "the home remembers the answer"


def test_under_local_heads_the_list_changes_nothing_that_the_server_could_see(check):
    assert labels(check(AGREED, ("sano", "roya"), local_heads=True, all_classes=True)) == ["roya", "sano"]
