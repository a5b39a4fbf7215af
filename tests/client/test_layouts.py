"""Small replicas of the five public downloads, and other ways in which labs file photos."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

from fedleaf_client.photos import folders
from fedleaf_client.photos.collection import read_collection
from fedleaf_client.photos.layout import read_layout
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from support import fill, put

CASSAVA = {"0": "Cassava Bacterial Blight (CBB)", "1": "Cassava Mosaic Disease (CMD)", "2": "Healthy"}


def read(path):
    return read_collection(path, Progress())


def counts(path):
    lab = read(path)
    return dict(Counter(f"{photo.side}/{lab.classes[photo.label].label}" for photo in lab.photos))


def refusal(path):
    with pytest.raises(FedleafError) as refused:
        read(path)
    return str(refused.value)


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
    assert f"{augmented} (5 photos, already split) or {tmp_path / 'Raw_Data'} (4 photos)" in refusal(tmp_path)
    assert counts(augmented)["train/rust_1"] == 2


@pytest.mark.parametrize("doubled", [False, True])
def test_cassava_2019(tmp_path, doubled):
    (tmp_path / "train.zip").touch()
    assert "Unpack train.zip first" in refusal(tmp_path)
    folders = {"train": {"cbb": 2, "healthy": 3}, "test": {"0": 4}, "extraimages": {".": 5}}
    for name, inside in folders.items():
        fill(tmp_path / name / (name if doubled else "."), inside)
    assert counts(tmp_path) == {"train/cbb": 2, "train/healthy": 3}
    lab = read(tmp_path)
    assert (len(lab.classes), lab.given) == (2, {"train"})
    assert [note[-4:] for note in lab.notes] == ["(5).", "(4)."]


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
        (["a/plot 1", "a/plot 2", "b/plot 1", "b/plot 2"], {"train/a": 2, "train/b": 2}),
        (["a/train", "a/Test", "b/train"], {"train/a": 1, "test/a": 1, "train/b": 1}),
        (["Train_set/a", "Train_set/b", "Test_set"], {"train/a": 1, "train/b": 1}),
        (["train/0", "train/1", "test/0"], {"train/0": 1, "train/1": 1, "test/0": 1}),
        (["train/a", "train/b", "VALID/A/x", "VALID/A/y"], {"train/a": 1, "train/b": 1, "validation/a": 2}),
        (["Leaf Spot", "leaf_spot", "rust"], {"train/Leaf Spot": 2, "train/rust": 1}),
    ],
)
def test_other_arrangements(tmp_path, folders, expected):
    assert counts(fill(tmp_path, dict.fromkeys(folders, 1))) == expected


def test_crops_or_labs_are_not_taken_for_classes(tmp_path):
    fill(tmp_path, {f"{lab}/{name}": 1 for lab in ("north", "south") for name in ("rust", "healthy")})
    assert "looks like a lab's folder" in refusal(tmp_path)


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


@pytest.fixture
def photos(tmp_path):
    for name in ("001.jpg", "002.JPG", "003.png"):
        put(tmp_path / "images" / name)
    return tmp_path


@pytest.mark.parametrize(
    "content",
    [
        b"photo,label\nimages/001.jpg,=r\xc3\xa9\nimages/002.JPG,ok\nimages/003.png,ok\n",
        "\ufeffSurvey 2026;\r\n;\r\n Disease ; File Name\r\n'=ré;001.JPG\r\n\r\nOK ;002.jpg\r\nok;003.png\r\n".encode(),
        'sep=\t\nRow\tImage ID\tClass\n3\t1\t"=ré"\n1\t2\tok\n2\t3.0\tok\n'.encode("utf-16"),
        "D:\\field\\images\\001.jpg,=ré\rD:\\field\\images\\002.jpg,ok\rD:\\field\\images\\003.png,ok".encode(),
        "Foto|Enfermedad\n001|=ré\n002|ok\n003|ok\n".encode(),
        'label,class name,image,notes\n0,=ré,001.jpg,\n1,ok,002.jpg,"a, b"\n1,ok,003.png,\n'.encode(),
    ],
)
def test_a_csv_as_people_save_it(photos, content):
    (photos / "labels.csv").write_bytes(content)
    for path in (photos, photos / "labels.csv"):
        lab = read(path)
        found = {photo.path.stem: lab.classes[photo.label].label.lower() for photo in lab.photos}
        assert (found, lab.name, lab.skipped) == ({"001": "=ré", "002": "ok", "003": "ok"}, photos.name, ())


def test_a_csv_gives_sides_crops_and_reasons(photos):
    rows = ["001.jpg,rust,Bean,train", "002.jpg,rust,Corn,Training", "003.png,rust,Corn,test"]
    (photos / "a.csv").write_text("\n".join(["file,label,crop,split", *rows, "004.jpg,rust,Corn,", "001.jpg,N/A,,"]))
    assert counts(photos) == {"train/Bean___rust": 1, "train/Corn___rust": 1, "test/Corn___rust": 1}
    assert [entry.reason[:24] for entry in read(photos).skipped] == [
        "line 5 of a.csv lists it",
        "line 6 of a.csv gives it",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"photo,label\n001.jpg,r\xe9\n002.jpg,ok\n", 'Save it again as "CSV UTF-8"'),
        (b"photo,label,corrected\n001.jpg,a,\n002.jpg,b,a\n", "label and corrected give different classes"),
        (b"photo,x,y\n001.jpg,a,1\n002.jpg,b,2\n", "one titled label"),
        (b"photo,label,plant\n001.jpg,a,Tomato\n002.jpg,b,Corn\n", 'Rename it to "crop"'),
        (b'photo,label\n001.jpg,"a\n002.jpg,b\n', "a quote that is not closed"),
    ],
)
def test_an_ambiguous_csv_is_explained(photos, content, message):
    (photos / "labels.csv").write_bytes(content)
    assert message in refusal(photos)


def test_a_csv_beside_class_folders(tmp_path):
    table = fill(tmp_path, {"rust": 2, "spot": 2}) / "sheet.csv"
    table.write_text("photo,label,plot\nrust/0.png,Rust,A\nspot/0.png,spot,A\n")
    assert Counter(photo.plot for photo in read(tmp_path).photos) == {"a": 2, None: 2}
    table.write_text("photo,label\nrust/0.png,spot\nspot/0.png,rust\n")
    assert "rust/0.png lies in rust, but sheet.csv calls it spot" in refusal(tmp_path)
    assert counts(table) == {"train/rust": 1, "train/spot": 1}
    table.write_text("photo,label\n0.png,a\n1.png,b\n")
    assert "0.png could be" in refusal(table)
    table.write_text("photo,photographer\nrust/0.png,a\nspot/0.png,b\n")
    assert counts(tmp_path) == {"train/rust": 2, "train/spot": 2}


def test_a_missing_photo_lends_its_class_to_no_namesake_and_a_photo_named_image_is_no_title(tmp_path):
    for name in ("day1/2.jpg", "day2/1.jpg", "day2/image.jpg"):
        put(tmp_path / name)
    (table := tmp_path / "a.csv").write_text("image,label\nday1/1.jpg,rust\nday1/2.jpg,spot\nday2/image.jpg,ok\n")
    filing = read_layout(table)
    assert [(photo.path.name, photo.spelling) for photo in filing.photos] == [("2.jpg", "spot"), ("image.jpg", "ok")]
    table.write_text("image,label\nC:\\old\\1.jpg,rust\nC:\\old\\2.jpg,spot\n")
    assert len(read_layout(table).photos) == 2


def test_plots_count_however_the_paths_are_spelt(tmp_path, monkeypatch):
    fill(tmp_path / "lab", {"rust": 1, "spot": 1})
    (tmp_path / "lab" / "a.csv").write_text(f"photo,plot\n{tmp_path}/lab/rust/0.png,1\nlab/spot/0.png,2\n")
    monkeypatch.chdir(tmp_path)
    for lab in (Path("lab"), tmp_path / "lab"):
        assert [photo.plot for photo in read_layout(lab).photos] == ["1", "2"]


@pytest.mark.parametrize("text", ["photo,condition\nroya/0.png,wet\nsano/0.png,dry", "photo,label\nroya/0.png,x"])
def test_a_side_table_does_not_replace_the_class_folders(tmp_path, text):
    (fill(tmp_path, {"roya": 2, "sano": 2}) / "notes.csv").write_text(text)
    assert "is ambiguous" in refusal(tmp_path)
