import shutil
from collections import Counter
from functools import partial

import pytest
from PIL import Image

from fedleaf_client.data import split
from fedleaf_client.data.dataset import PhotoChangedError, grouped, read_dataset
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_simulations import sites
from support import fill


def read(root):
    return split.split(grouped([read_dataset(root, Progress())])[0])


def sides(root):
    return {photo.path.relative_to(root).as_posix(): photo.side for photo in read(root).photos}


def test_each_class_is_split_and_adding_photos_moves_none(tmp_path):
    before = sides(fill(tmp_path, {"a": 20, "b": 20}))
    after = sides(fill(tmp_path, {"a": 300, "b": 300, "0 new": 5}))
    assert before.items() <= after.items()
    for label in "ab":
        counts = Counter(side for path, side in after.items() if path.startswith(label))
        assert [counts[side] / 300 for side in ("train", "validation", "test")] == pytest.approx(
            [0.65, 0.15, 0.2], abs=0.07
        )


def test_every_class_keeps_a_training_photo(tmp_path):
    assert set(sides(fill(tmp_path, {f"class {i}": 1 for i in range(20)})).values()) == {"train"}


def test_the_users_split_is_kept(tmp_path):
    fill(tmp_path, {"Train/a": 30, "Train/b": 30, "val/a": 3, "TEST/b": 3})
    expected = {("Train", "train"), ("val", "validation"), ("TEST", "test")}
    assert {(path.split("/")[0], side) for path, side in sides(tmp_path).items()} == expected


def test_a_lab_whose_draw_gives_no_validation_photo_gets_one_from_its_largest_class(tmp_path):
    for path, side in sides(fill(tmp_path, {"a": 3, "b": 12})).items():
        if side == "validation":
            (tmp_path / path).unlink()
    assert [path[0] for path, side in sides(tmp_path).items() if side == "validation"] == ["b"]


def test_every_season_validates_on_photos_that_no_season_trained_on(tmp_path):
    (first,), trained = split.separate([read(fill(tmp_path, {"a": 40, "b": 40}))], set())
    (second,), trained = split.separate([read(tmp_path)], trained)
    assert second.on("validation") == first.on("validation") != []
    assert not trained & {photo.digest for photo in second.on("validation")}


def test_test_photos_validate_where_an_earlier_release_trained_on_the_validation_photos(tmp_path):
    drawn = read(fill(tmp_path, {"a": 40, "b": 40}))
    unseen = {photo.digest for photo in drawn.on("test")}
    (lab,), trained = split.separate([drawn], {photo.digest for photo in drawn.photos} - unseen)
    validation, test = ({photo.digest for photo in lab.on(side)} for side in ("validation", "test"))
    assert len(validation) == round(len(unseen) / 3) > 0
    assert (validation | test, validation & (test | trained)) == (unseen, set())
    assert split.separate([drawn], trained)[0][0].photos == lab.photos


@pytest.mark.parametrize("labs_per_site", [1, 3])
def test_all_seasons_together_take_at_most_a_third_of_the_test_photos_to_validate_on(tmp_path, labs_per_site):
    (site,) = grouped([read_dataset(fill(tmp_path, {"a": 40, "b": 40}), Progress())])
    trained = {photo.digest for photo in split.split(site).photos if photo.side != "test"}
    unseen, sides = len(site.photos) - len(trained), {}
    for _ in range(4):
        labs = sites.make_labs([site], Settings(labs_per_site=labs_per_site), partial(split.split, earlier=sides))
        labs, trained = split.separate(labs, trained)
        sides = {photo.digest: photo.side for lab in labs for photo in lab.photos}
        assert all(lab.on("validation") for lab in labs)
        assert len(labs[0].on("test")) >= unseen - round(unseen / 3)


def test_classes_match_by_name_across_sides(tmp_path):
    lab = read(fill(tmp_path, {"train/a": 2, "train/b": 2, "train/Leaf Spot": 2, "test/leaf_spot": 2}))
    assert [lab.classes[photo.label].label for photo in lab.on("test")] == ["Leaf Spot"] * 2


@pytest.mark.parametrize(
    ("folders", "lab_file", "keys"),
    [
        (["rust", "healthy"], "", ["unspecified/healthy", "unspecified/rust"]),
        (["Corn___rust", "healthy"], 'crop = "corn"', ["corn/healthy", "corn/rust"]),
        (["Corn___rust", "Corn___healthy"], 'Crop = "Maize"', ["maize/healthy", "maize/rust"]),
        (["Corn___healthy", "Apple___healthy"], 'crop = "mixed"', ["apple/healthy", "corn/healthy"]),
        (["0", "Roya"], 'crop = "c"\n[aliases]\n0 = "healthy"\nroya = "rust"', ["c/healthy", "c/rust"]),
    ],
)
def test_crops_and_aliases(tmp_path, folders, lab_file, keys):
    (fill(tmp_path, dict.fromkeys(folders, 1)) / "lab.toml").write_text(lab_file)
    assert [leaf_class.key for leaf_class in read(tmp_path).classes] == keys


def test_unreadable_photos_are_named_and_clutter_is_ignored(tmp_path):
    fill(tmp_path, {"a": 1, "b/deeper": 1, ".hidden": 1})
    for name in ("a/broken.jpg", "a/._0.png", "a/Thumbs.db"):
        (tmp_path / name).write_text("no picture")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    lab = read(tmp_path)
    assert len(lab.photos) == 2
    assert [note.split(":")[0] for note in lab.remarks] == ["Skipped a/broken.jpg"]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ({}, "no class folder with readable photos"),
        ({".": 3}, "no row or class folder labels are not used .3."),
        ({"a": 3, "b": 0}, "only one class, a"),
        ({"test/a": 1}, "no train folder"),
        ({f"{lab}/train/{name}": 1 for lab in ("north", "south") for name in "ab"}, "If the first level holds labs"),
    ],
)
def test_unusable_folders_are_explained(tmp_path, folders, message):
    with pytest.raises(FedleafError, match=message):
        read(fill(tmp_path, folders))


def test_a_photo_that_changes_during_a_run_is_noticed(tmp_path):
    photo = read(fill(tmp_path, {"a": 1, "b": 1})).photos[0]
    Image.new("RGB", (4, 4)).save(photo.path)
    with pytest.raises(PhotoChangedError):
        photo.open(4)


def test_no_lab_is_tested_on_a_file_that_any_lab_trains_on(tmp_path):
    north = fill(tmp_path / "north", {"a": 20, "b": 20})
    south = fill(tmp_path / "south", {"train/a": 2, "train/b": 2, "test/a": 1})
    shutil.copy(read(north).on("train")[0].path, south / "test" / "a" / "copy.png")
    (_, tested), _ = split.separate(sites.read_labs([north, south], Settings(), Progress()), set())
    assert [photo.path.name for photo in tested.on("test")] == ["0.png"]
    assert "a copy is trained on" in tested.notes[0]


def test_a_test_photo_takes_no_part_in_validation(tmp_path):
    fill(tmp_path, {"train/a": 2, "train/b": 2, "val/a": 3})
    shutil.copytree(tmp_path / "val", tmp_path / "test")
    (lab,), _ = split.separate(sites.read_labs([tmp_path], Settings(), Progress()), set())
    validation, test = ({photo.digest for photo in lab.on(side)} for side in ("validation", "test"))
    assert (len(validation), len(test), validation & test) == (1, 2, set())
