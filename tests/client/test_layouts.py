"""Small replicas of the five public downloads, and other ways in which labs file photos."""

import itertools
import json
import os
import shutil

import pytest
from PIL import Image, ImageOps

from fedleaf_client.data.labels import folders
from fedleaf_client.data.labels.layout import read_layout
from fedleaf_common.errors import FedleafError
from reading import counts, followed, read, refusal
from support import fill, noise, put

PREFIXED = ["Maize rust", "Maize spot", "Bean rust"]
CASSAVA = {"0": "Cassava Bacterial Blight (CBB)", "1": "Cassava Mosaic Disease (CMD)", "2": "Healthy"}


def test_jute(tmp_path):
    names = ("Cescospora Leaf Spot", "Golden Mosaic", "Healthy Leaf")
    fill(tmp_path / "archive" / "Jute Leaf Disease", dict.fromkeys(names, 2))
    put(tmp_path / "cover.jpg")
    (tmp_path / "archive" / "lab.toml").write_text('crop = "jute"')
    assert counts(tmp_path) == {f"train/{name}": 2 for name in names}
    assert read(tmp_path).classes[0].key == "jute/cescosporaleafspot"


def test_groundnut_is_ambiguous_once_its_augmented_part_is_unpacked(tmp_path):
    fill(tmp_path / "Raw_Data", {"early_leaf_spot": 2, "healthy leaf": 2})
    (tmp_path / "Metadata.xlsx").touch()
    assert counts(tmp_path) == {"train/early_leaf_spot": 2, "train/healthy leaf": 2}
    augmented = tmp_path / "Groundnut_Leaf_dataset"
    fill(augmented / augmented.name, {f"{s}/{c}": 1 for s in ("train", "test") for c in ("rust_1", "healthy_leaf_1")})
    put(augmented / augmented.name / "train" / "rust_1" / ".jpg")
    assert f"{augmented} (5 photos) or {tmp_path / 'Raw_Data'} (4 photos)" in refusal(tmp_path)
    assert counts(augmented)["train/rust_1"] == 2


@pytest.mark.parametrize("doubled", [False, True])
def test_cassava_2019(tmp_path, doubled):
    (tmp_path / "train.zip").touch()
    assert "until you unpack them, are not used (1): train.zip" in refusal(tmp_path)
    folders = {"train": {"cbb": 2, "healthy": 3}, "test": {"0": 4}, "extraimages": {".": 5}}
    for name, inside in folders.items():
        fill(tmp_path / name / (name if doubled else "."), inside)
    assert counts(tmp_path) == {"train/cbb": 2, "train/healthy": 3}
    lab = read(tmp_path)
    assert (len(lab.classes), lab.given) == (2, {"train"})
    assert "Photos that no row or class folder labels are not used (9)" in lab.notes[0]


def test_cassava_2020(tmp_path):
    for number in range(6):
        put(tmp_path / "train_images" / f"{1000 + number}.jpg")
    put(tmp_path / "test_images" / "1000.jpg")
    for folder in ("train_tfrecords", "test_tfrecords"):
        (fill(tmp_path, {folder: 0}) / folder / "ld00.tfrec").write_bytes(b"records")
    (tmp_path / "train.csv").write_text("image_id,label\n" + "".join(f"{1000 + n}.jpg,{n % 3}\n" for n in range(6)))
    (tmp_path / "sample_submission.csv").write_text("image_id,label\n1000.jpg,2\n")
    (tmp_path / "label_num_to_disease_map.json").write_text(json.dumps(CASSAVA))
    assert counts(tmp_path) == {f"train/{name}": 2 for name in CASSAVA.values()}
    assert {photo.path.parent.name for photo in read(tmp_path).photos} == {"train_images"}
    (tmp_path / "label_num_to_disease_map.json").write_text('{"0": "blight", "1": "mosaic"}')
    assert "uses the class 2" in refusal(tmp_path)


def test_night_jasmine_with_an_augmented_set_beside_the_original(tmp_path):
    fill(tmp_path / "Night Jasmine", {f"{s}/{c}": 2 for s in ("Original", "Augmented") for c in ("Fresh", "Spotted")})
    assert "Augmented (4 photos) or" in refusal(tmp_path)
    assert counts(tmp_path / "Night Jasmine" / "Original") == {"train/Fresh": 2, "train/Spotted": 2}


def test_plantifydr(tmp_path):
    classes = ["Bell pepper/{}/Bell pepper Bacterial spot", "Tomato/{}/Tomato Bacterial spot", "Tomato/{}/healthy"]
    fill(tmp_path / "PlantDiseasesDataset", {c.format(side): 1 for c in classes for side in ("train", "valid")})
    lab = read(tmp_path)
    assert {c.label: c.key for c in lab.classes} == {
        "Bell pepper Bacterial spot": "bellpepper/bacterialspot",
        "Tomato Bacterial spot": "tomato/bacterialspot",
        "Tomato___healthy": "tomato/healthy",
    }
    assert (len(lab.on("train")), len(lab.on("validation"))) == (3, 3)


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["a/plot 1", "a/plot 2", "b/plot 3", "b/plot 4"], {"train/a": 2, "train/b": 2}),
        (["a/train", "a/Test", "b/train"], {"train/a": 1, "test/a": 1, "train/b": 1}),
        (["Train_set/a", "Train_set/b", "Test_set"], {"train/a": 1, "train/b": 1}),
        (["train/0", "train/1", "test/0"], {"train/0": 1, "train/1": 1, "test/0": 1}),
        (["train/a", "train/b", "VALID/A/x", "VALID/A/y"], {"train/a": 1, "train/b": 1, "validation/a": 2}),
        (["a/images", "b/images"], {"train/a": 1, "train/b": 1}),
        ([f"{name.split()[0]}/{name}" for name in PREFIXED], {f"train/{c}": 1 for c in PREFIXED}),
        (["Leaf Spot", "leaf_spot", "rust"], {"train/Leaf Spot": 2, "train/rust": 1}),
    ],
)
def test_other_arrangements(tmp_path, folders, expected):
    assert counts(fill(tmp_path, dict.fromkeys(folders, 1))) == expected


def test_two_levels_that_could_be_the_classes_are_offered_and_each_choice_works(tmp_path):
    fill(tmp_path, {f"{farm}/{name}": 1 for farm in ("norte", "sur") for name in ("roya", "sana")})
    assert followed(tmp_path) == [
        {"train/norte": 2, "train/sur": 2},
        {"train/roya": 2, "train/sana": 2},
        {f"train/{farm}___{name}": 1 for farm in ("norte", "sur") for name in ("roya", "sana")},
        {f"{side}/{name}": 1 for side in ("train", "test") for name in ("roya", "sana")},
    ]


@pytest.mark.parametrize(
    "folders",
    [
        ["rust/mild", "rust/severe", "spot/mild", "spot/severe"],
        ["2025/0", "2025/1", "2026/0", "2026/1"],
        ["maize/rust", "maize/blight", "bean/angular", "bean/sana"],
        ["train/x/a", "train/x/b", "train/y/a", "train/y/b", "test/x/a", "test/y/b"],
        ["2025/x/a", "2025/y/b", "2026/x/b", "2026/y/a"],
        ["a", "b", "later/a", "later/b"],
        ["train/a", "train/b", "prueba/a"],
    ],
)
def test_other_unclear_trees_are_refused_with_advice_that_works(tmp_path, folders):
    readings = followed(fill(tmp_path, dict.fromkeys(folders, 1)))
    assert len(readings) > 1
    assert all(readings)


def test_the_classes_of_a_stored_run_or_a_model_settle_the_level(tmp_path):
    fill(tmp_path, {f"{name}/plot {plot}": 1 for name in "ab" for plot in (1, 2)})
    assert [c.label for c in read(tmp_path, classes={"a", "b"}).classes] == ["a", "b"]


def test_labs_are_not_taken_for_classes(tmp_path):
    (fill(tmp_path, {"north/a": 1, "south/b": 1}) / "north" / "lab.toml").touch()
    assert "holds labs" in refusal(tmp_path)


def test_a_folder_that_only_repeats_the_others_is_no_class(tmp_path):
    for number, photo in enumerate(sorted(fill(tmp_path, {"b": 3, "c": 3}).glob("*/*.png"))):
        put(tmp_path / "all" / f"{number}.jpg", Image.open(photo).resize((40, 40), Image.Resampling.BICUBIC))
    assert counts(tmp_path) == {"train/b": 3, "train/c": 3}
    assert "all only repeats the photos of other classes, and is not used (6)." in read(tmp_path).notes
    shutil.rmtree(tmp_path / "all")
    shutil.copytree(tmp_path / "b", tmp_path / "b copy")
    assert followed(tmp_path) == [{"train/b copy": 3, "train/c": 3}, {"train/b": 3, "train/c": 3}]


@pytest.mark.parametrize(
    "place",
    [
        "{c}/masks/{n}.png",
        "{c}/{n}_gt.png",
        "recortes/{c}/seg_{n}.jpg",
        "etiquetas/{n}.png",
        "gt/{n}_leaf_mask.png",
        "{c}/{n}_label_1.png",
    ],
)
def test_masks_are_not_leaves(tmp_path, place):
    for label, name in itertools.product("ab", ("1", "2")):
        put(tmp_path / label / f"{label}{name}.jpg", noise(label, name, side=64))
        mask = ImageOps.expand(Image.new("L", (32, 32), 255), 16)
        put(tmp_path / place.format(c=label, n=label + name), mask)
    assert counts(tmp_path) == {"train/a": 2, "train/b": 2}
    assert read(tmp_path).notes[0].startswith("Masks are not used (4)")


def test_a_class_without_its_siblings_crop_does_not_join_it_unasked(tmp_path):
    fill(tmp_path, {"Potato___blight": 1, "Potato___healthy": 1, "Tomato_healthy": 1})
    assert followed(tmp_path, lambda path: [c.key for c in read(path).classes]) == [
        ["potato/blight", "potato/healthy", "potato/tomatohealthy"],
        ["potato/blight", "potato/healthy", "tomato/healthy"],
    ]


def test_archives_old_workbooks_and_boxes_are_counted(tmp_path):
    fill(tmp_path, {"a": 1, "b": 1})
    for name in ("c.zip", "labels.xls", "a/0.txt", "notes.txt", "broken.xlsx"):
        (tmp_path / name).write_text("0 0.5 0.5 1 1")
    broken, *counted = read(tmp_path).notes
    assert "broken.xlsx is damaged" in broken
    assert [note.partition("are not used ")[2] for note in counted] == ["(1): c.zip", "(1): labels.xls", "(1): a/0.txt"]


def test_a_detection_export_is_named(tmp_path):
    (fill(tmp_path, {"train/images": 2, "train/labels": 0}) / "train" / "labels" / "0.txt").write_text("0 0.5 0.5 1 1")
    assert "detection export" in refusal(tmp_path)


def test_too_many_classes_are_refused_before_any_photo_is_opened(tmp_path):
    for number in range(2001):
        (tmp_path / f"{number}").mkdir()
    assert "over 2,000 classes" in refusal(tmp_path)


def test_links_loops_and_odd_files(tmp_path):
    lab = fill(tmp_path / "lab", {"a": 1, "System Volume Information": 1})
    (lab / "b").symlink_to(fill(tmp_path / "elsewhere", {".": 2}))
    for link, target in {"up": lab, "a/sibling": lab / "b", "a/self.jpg": "self.jpg", "a/gone.jpg": "nothing"}.items():
        (lab / link).symlink_to(target)
    os.mkfifo(lab / "a" / "pipe.jpg")
    put(lab / "a" / "no ending")
    put(lab / "a" / os.fsdecode(b"latin-\xe9.jpg"))
    assert counts(lab) == {"train/a": 3, "train/b": 2}
    assert [entry.path.name for entry in read(lab).skipped] == ["gone.jpg", "self.jpg"]


@pytest.mark.parametrize(("top", "step"), [("rust", "d"), ("train", "train")])
def test_a_tree_past_the_depth_limit_is_refused(tmp_path, top, step):
    fill(tmp_path, {top: 1})
    at_the_limit = put(tmp_path.joinpath(top, *[step] * (folders.MAX_DEPTH - 1), "deep.png"))
    assert at_the_limit in folders.expand([tmp_path])
    (at_the_limit.parent / step / step).mkdir(parents=True)
    assert "more than 100 deep" in refusal(tmp_path)
    with pytest.raises(FedleafError, match="more than 100 deep"):
        folders.expand([tmp_path])


@pytest.mark.parametrize(
    ("folders", "right"),
    [
        ("north/rust south/ok", {"train/rust", "train/ok"}),
        ("apprentissage/a apprentissage/b test/a test/b", {"train/a", "train/b", "test/a", "test/b"}),
        ("train/a train/b eval/a test/b", {"train/a", "train/b", "validation/a", "test/b"}),
    ],
)
def test_the_right_reading_is_among_those_offered(tmp_path, folders, right):
    for number, folder in enumerate(folders.split()):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / f"{number}.jpg").touch()
    assert right in followed(tmp_path, lambda path: {f"{p.side}/{p.spelling}" for p in read_layout(path)[1].photos})
