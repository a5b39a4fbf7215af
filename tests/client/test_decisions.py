"""The file of decisions, as training reads it and as people edit it."""

import json
import shutil

import pytest

from browsing import COLOURS, colour_model
from fedleaf_client.data import split
from fedleaf_client.data.labels.decision_file import NAME, fingerprint_of
from reading import counts, read, refusal
from support import fill, noise, put

HEADER = "photo,decision,label,was,fingerprint"


@pytest.fixture
def lab(tmp_path):
    return fill(tmp_path / "lab", {"rust": 3, "healthy": 3, "unlabelled": 2})


def decide(lab, *rows):
    """Write rows of photo, decision, label and was, as the page does."""
    lines = [f"{row},{fingerprint_of(lab / row.partition(',')[0])}" for row in rows]
    (lab / NAME).write_text("\n".join([HEADER, *lines]))


def test_training_takes_every_kind_of_decision_and_says_so(lab):
    decide(
        lab,
        "rust/0.png,relabel,healthy,rust",
        "rust/1.png,confirm,rust,rust",
        "healthy/0.png,leave out,,healthy",
        "unlabelled/0.png,new class,scab,",
    )
    assert counts(lab) == {"train/rust": 2, "train/healthy": 3, "train/scab": 1}
    assert read(lab).reading[-1].endswith(f"{NAME}: 1 confirmed, 1 labelled, 1 left out, 1 relabelled.")
    assert read(lab).notes == ("Photos that no row or class folder labels are not used (1): unlabelled/1.png",)
    assert len(read(lab, decisions=()).photos) == 6


@pytest.mark.parametrize("above", ["", "Jute/", "train/"])
def test_the_folder_of_unlabelled_photos_is_no_class(tmp_path, above):
    fill(tmp_path, {f"{above}rust": 3, f"{above}healthy": 3, "Unlabelled": 9, f"{above}unlabeled": 1})
    (tmp_path / above / "lab.toml").write_text('crop = "jute"')
    assert counts(tmp_path) == {"train/rust": 3, "train/healthy": 3}
    assert {known.crop for known in read(tmp_path).classes} == {"jute"}


def test_a_run_that_began_with_that_class_keeps_it(lab):
    assert [known.label for known in read(lab, classes={"unlabelled"}).classes] == ["healthy", "rust", "unlabelled"]


def test_decisions_lie_over_a_table_whose_sides_and_plots_stay(tmp_path):
    fill(tmp_path, {"photos": 6})
    rows = ["0.png,rust,train,a", "1.png,healthy,train,b", "2.png,rust,test,c", "3.png,,test,c", "4.png,rust,train,a"]
    (tmp_path / "labels.csv").write_text("\n".join(["photo,label,split,plot", *rows]))
    decide(tmp_path, "photos/2.png,relabel,healthy,rust", "photos/3.png,label,rust,", "photos/5.png,label,rust,")
    shutil.copy(tmp_path / NAME, tmp_path / "fedleaf-review (1).csv")
    for given in (tmp_path, tmp_path / "labels.csv"):
        assert counts(given) == {"train/rust": 3, "train/healthy": 1, "test/healthy": 1, "test/rust": 1}
    assert [photo.plot for photo in read(tmp_path).on("test")] == ["c", "c"]
    assert not read(tmp_path).skipped


def test_a_photo_from_the_field_app_keeps_its_plot_when_it_is_labelled(tmp_path):
    fill(tmp_path, {"train/rust": 1, "train/healthy": 1})
    put(tmp_path / "unlabelled/plant-3.jpg")
    (tmp_path / "plots-1.csv").write_text("photo,plot\nplant-3.jpg,east\n")
    decide(tmp_path, "unlabelled/plant-3.jpg,label,rust,")
    assert {photo.path.name: photo.plot for photo in read(tmp_path).photos} == {"0.png": None, "plant-3.jpg": "east"}


def test_no_photo_changes_its_side(tmp_path):
    fill(tmp_path, {"train/rust": 20, "train/healthy": 20, "test": 1})
    before = {photo.path: photo.side for photo in split.split(read(tmp_path)).photos}
    decide(tmp_path, *(f"train/rust/{n}.png,relabel,healthy,rust" for n in range(10)), "test/0.png,label,rust,")
    after = {photo.path: photo.side for photo in split.split(read(tmp_path)).photos}
    assert before.items() < after.items()
    assert set(before.values()) == {"train", "validation", "test"}


def test_a_decision_follows_its_photo_and_never_a_namesake(lab):
    decide(lab, "rust/0.png,relabel,healthy,rust", "unlabelled/0.png,label,rust,", "healthy/0.png,leave out,,healthy")
    (lab / "rust/0.png").rename(lab / "rust/renamed.png")
    put(lab / "rust/0.png", noise("another"))
    (lab / "unlabelled/0.png").rename(lab / "loose.png")
    (lab / "healthy/0.png").unlink()
    found = read(lab.rename(lab.with_name("moved")))
    labels = {photo.path.relative_to(found.root).as_posix(): found.classes[photo.label].label for photo in found.photos}
    assert labels.items() >= {"rust/renamed.png": "healthy", "rust/0.png": "rust", "loose.png": "rust"}.items()
    assert "gone or have changed are not used (1): healthy/0.png (line 4)" in found.notes[0]


def test_filing_a_photo_anew_wins_over_its_decision_but_renaming_its_class_does_not(lab):
    decide(lab, "healthy/0.png,confirm,healthy,healthy", "rust/0.png,confirm,rust,rust", "rust/1.png,leave out,,rust")
    (lab / "healthy/0.png").rename(lab / "rust/refiled.png")
    (lab / "rust").rename(lab / "leaf rust")
    assert counts(lab) == {"train/leaf rust": 3, "train/healthy": 2}
    assert "since filed under another class are not used (1)" in read(lab).notes[0]


def test_deleting_a_copy_that_was_left_out_spares_the_other(lab):
    shutil.copy(lab / "rust/0.png", lab / "healthy/copy.png")
    decide(lab, "healthy/copy.png,leave out,,healthy")
    assert counts(lab) == {"train/rust": 3, "train/healthy": 3}
    (lab / "healthy/copy.png").unlink()
    assert counts(lab) == {"train/rust": 3, "train/healthy": 3}


@pytest.mark.parametrize(
    "text",
    [
        "photo,label\nrust/0.png,healthy",
        "Checked in March\r\n\r\nLabel;Note;Photo\r\nHEALTHY;é, yes;rust\\0.png\r\n;;rust/1.png\r\n",
        f"{HEADER}\nrust/0.png,Confirm,healthy,rust,\nrust/0,relabel,healthy",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_a_file_may_be_typed_or_saved_by_a_spreadsheet(lab, text, encoding):
    (lab / NAME).write_bytes(text.encode(encoding))
    assert counts(lab) == {"train/rust": 2, "train/healthy": 4}


def test_a_class_is_found_without_its_zeros_or_its_crop_and_a_new_one_takes_the_crop(tmp_path):
    fill(tmp_path, {"Bean___007": 1, "Bean___rust": 3})
    decide(tmp_path, "Bean___rust/0.png,relabel,7,Bean___rust", "Bean___rust/1.png,new class,scab,Bean___rust")
    assert counts(tmp_path) == {"train/Bean___007": 2, "train/Bean___rust": 1, "train/Bean___scab": 1}


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        (["rust/0.png,relabel,helthy,rust"], "line 2: helthy is none of the lab's classes"),
        (["rust/0.png,maybe,,rust"], "line 2: maybe is no decision"),
        (["rust/0.png,relabel,,rust"], "line 2: the label is blank"),
        (["rust/0.png,leave out,healthy,rust"], "line 2: the photo is both left out and labelled"),
        (["rust/0.png,leave out,,rust", "rust/0.png,confirm,rust,rust"], "lines 2 and 3: rust/0.png has two decisions"),
        (['rust/0.png,relabel,"healthy,rust', "rust/1.png,leave out,,rust"], "line 2: a quote is not closed"),
    ],
)
def test_an_unclear_row_is_refused_with_its_line(lab, rows, problem):
    decide(lab, *rows)
    assert problem in refusal(lab)


def test_inspect_and_evaluate_take_the_decisions_also_for_one_side(tmp_path, fedleaf):
    lab = fill(tmp_path / "lab", {"train/leaf_rust": 2, "train/healthy": 2})
    for name, colour in {"leaf_rust/a": "rust", "leaf_rust/b": "healthy"}.items():
        picture = noise(name)
        picture.paste(COLOURS[colour], (0, 0, 24, 22))
        put(lab / f"test/{name}.png", picture)
    model = colour_model(tmp_path / "model.onnx")
    assert json.loads(fedleaf("evaluate", model, lab, "--json")[1])["accuracy"] == 0.5
    decide(lab, "test/leaf_rust/b.png,relabel,healthy,leaf_rust", "train/healthy/0.png,leave out,,healthy")
    for given in (lab, lab / "test"):
        assert json.loads(fedleaf("evaluate", model, given, "--json")[1])["accuracy"] == 1
    assert json.loads(fedleaf("inspect", lab, "--json")[1])["classes"] == {"healthy": 2, "leaf_rust": 3}
