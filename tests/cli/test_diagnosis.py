"""`predict`, `evaluate` and `shrink`, the same from Python, and the manual's examples."""

import csv
import dataclasses
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image

import fedleaf as api
from benchmarks.non_leaves import non_leaves
from support import CLASSES, put

ROOT = Path(__file__).parents[2]
MANUAL = (ROOT / "docs" / "diagnosis.md").read_text()


@pytest.fixture
def tests(federation):
    return federation.root / "west" / "test"


def test_predict_json_is_the_same_on_every_run(fedleaf, model, tests):
    error, out = fedleaf("predict", model, tests / "Healthy Leaf", "--json")
    rows = json.loads(out)
    assert not error
    assert [list(row)[:4] for row in rows] == [["photo", "label", "probabilities", "sure"]] * 4
    assert sorted(rows[0]["probabilities"]) == sorted(CLASSES)
    assert sum(rows[0]["probabilities"].values()) == pytest.approx(1, abs=1e-5)
    assert [row["label"] for row in rows].count("Healthy Leaf") >= 3
    assert json.loads(fedleaf("predict", model, rows[2]["photo"], "--json")[1]) == [rows[2]]


def test_the_csv_keeps_text_has_error_rows_and_corrected_becomes_labels(
    fedleaf, federation, model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name, label in (("=1+1,a", "=white mildew"), ("b", "Healthy Leaf"), ("c", "black_spot")):
        shutil.copy(federation.root / "west" / "train" / label / "generated-01.jpg", f"{name}.jpg")
    Path("0-empty.jpg").touch()
    error, out = fedleaf("predict", model, ".", "--csv")
    rows = list(csv.DictReader(io.StringIO(out)))
    assert "0-empty.jpg" in error
    assert [(row["photo"], row["label"], row["error"]) for row in rows[:2]] == [
        ("0-empty.jpg", "", "it is empty"),
        ("'=1+1,a.jpg", "'=white mildew", ""),
    ]
    Path("checked.csv").write_text(out.replace("c.jpg,black_spot", "c.jpg,stem rot"))
    found = json.loads(fedleaf("inspect", "checked.csv", "--json")[1])
    assert found["classes"] == {"=white mildew": 1, "Healthy Leaf": 1, "stem rot": 1}


def test_pictures_without_a_leaf_are_declined_and_own_photos_are_not(fedleaf, federation, model, tests, tmp_path):
    for number, (kind, picture) in enumerate(non_leaves(3, seed=0)):
        picture.save(tmp_path / f"{kind}-{number}.png")
    rows = json.loads(fedleaf("predict", model, tmp_path, "--json")[1])
    assert [(row["sure"], row["doubt"], row["affected"]) for row in rows] == [(False, "unfamiliar", None)] * 12
    assert not any(label in fedleaf("predict", model, tmp_path)[1] for label in CLASSES)
    own, reported = api.evaluate(api.load(model), tests.parent), federation.results.labs["west"].exported_test
    assert own.sure_share == reported.sure_share > 0.6
    assert own.calibration_error == pytest.approx(reported.calibration_error, abs=1e-3)


def test_a_class_from_other_labs_is_answered_and_marked(fedleaf, federation):
    south = federation.out / "labs" / "south" / "model.onnx"
    photos = federation.root / "west" / "train" / "black_spot"
    rows = json.loads(fedleaf("predict", south, photos, "--json")[1])
    assert all(row["unverified"] == (row["label"] == "black_spot") for row in rows)
    assert sum(row["sure"] and row["unverified"] for row in rows) > len(rows) / 2
    assert "Unverified locally" in fedleaf("predict", south, photos)[1]
    assert (
        "Unverified locally, since only other labs trained them: black_spot."
        in (federation.out / "report.html").read_text()
    )


def test_each_folder_is_a_plant(fedleaf, model, tests, tmp_path):
    sick, well = (shutil.copytree(tests / label, tmp_path / label) for label in ("golden-mosaic", "Healthy Leaf"))
    # Which photos so small a model misses differs between processors.
    for row in json.loads(fedleaf("predict", model, tmp_path, "--json")[1]):
        if not row["sure"] or row["label"] != Path(row["photo"]).parent.name:
            Path(row["photo"]).unlink()
    mixed = [*well.iterdir(), min(sick.iterdir())]
    rows = json.loads(fedleaf("predict", model, sick, well, *mixed, "--plant", "--json")[1])
    assert [(row["label"], row["sure"]) for row in rows[:2]] == [("golden-mosaic", True), ("Healthy Leaf", True)]
    assert rows[2]["doubt"] == api.load(model).predict_plant(mixed).doubt == "conflicting"


def test_a_plant_says_what_it_rests_on(fedleaf, federation, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(federation.root / "west" / "train" / "Healthy Leaf" / "generated-01.jpg", "leaf.jpg")
    next(non_leaves(1, seed=0))[1].save("page.png")
    Path("empty.jpg").touch()
    names, loaded = ["leaf.jpg", "page.png", "empty.jpg"], api.load(model)
    nearest = loaded.predict("page.png").label
    (row,) = json.loads(fedleaf("predict", model, *names, "--plant", "--json")[1])
    assert (row["label"], row["sure"], row["doubt"]) == ("Healthy Leaf", False, "set_aside")
    assert row["plant"] == {
        "photos": 3,
        "rests_on": 1,
        "seen_on": {"Healthy Leaf": ["leaf.jpg"]},
        "set_aside": [
            {"photo": "page.png", "reason": "unfamiliar", "label": nearest},
            {"photo": "empty.jpg", "reason": "unreadable", "label": None},
        ],
    }
    assert dataclasses.asdict(loaded.predict_plant(names)) == row
    assert fedleaf("predict", model, *names, "--plant")[1].splitlines()[1:] == [
        "  Rests on 1 of 3 photos.",
        "  Healthy Leaf: leaf.jpg",
        f"  Set aside as unfamiliar, but nearest to {nearest}: page.png",
        "  Set aside as unreadable: empty.jpg",
    ]
    (cells,) = csv.DictReader(io.StringIO(fedleaf("predict", model, *names, "--plant", "--csv")[1]))
    assert (cells["rests_on"], cells["out_of"], cells["seen_on"]) == ("1", "3", "Healthy Leaf: leaf.jpg")
    assert cells["set_aside"].endswith("page.png; unreadable: empty.jpg")


def test_images_and_arrays_are_answered_as_their_files_are(model, tests, tmp_path):
    loaded, upright = api.load(model), Image.open(min(tests.rglob("*.jpg"))).crop((0, 0, 120, 100))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(path := tmp_path / "turned.png", exif=exif)
    pixels, expected = np.asarray(upright), loaded.predict(path).probabilities
    wide = pixels.astype(np.uint16) * 257
    for photo in (Image.open(path), upright.convert("RGBA"), pixels, pixels / 255, pixels.astype(int), wide):
        assert loaded.predict(photo).probabilities == expected
    assert loaded.predict(pixels[..., :1]) == loaded.predict(upright.getchannel("R"))
    assert loaded.heat_map(pixels) == loaded.heat_map(path)
    for photos in ([upright, pixels], np.stack([pixels, pixels])):
        assert loaded.predict_plant(photos).photo == "photo 1, photo 2"


def test_what_is_no_photo_gets_a_clear_error(model):
    loaded, pixels = api.load(model), np.zeros((20, 30, 3))
    wrong = (None, 3, b"bytes", ["a.jpg"], "a\0.jpg", pixels.T, pixels[:0], pixels - 1, pixels + 256, pixels * np.nan)
    for photo in (*wrong, pixels.astype(str), Image.new("RGB", (0, 0))):
        for call in (loaded.predict, loaded.heat_map, lambda photo: loaded.predict_plant([photo])):
            with pytest.raises(api.FedleafError, match=r"Give|Replace"):
                call(photo)
    for photos in ("leaf.jpg", Path("leaf.jpg"), pixels, Image.new("RGB", (9, 9)), None, []):
        with pytest.raises(api.FedleafError, match="list of photos"):
            loaded.predict_plant(photos)


def test_heat_maps_are_written_but_never_among_photos(fedleaf, model, tests, tmp_path):
    for _ in range(2):
        assert not fedleaf("predict", model, tests, "--heat", tmp_path / "heat")[0]
    assert len(list(tmp_path.glob("heat/*.jpg"))) == len(list(tests.rglob("*.jpg")))
    shutil.copytree(tests / "golden-mosaic", tmp_path / "mine")
    shutil.copytree(tmp_path / "mine", tmp_path / "heat", dirs_exist_ok=True)
    assert "did not make" in fedleaf("predict", model, tests, "--heat", tmp_path / "heat")[0]
    assert "did not make" in fedleaf("predict", model, tests, "--heat", tmp_path / "mine")[0]
    assert "lie in one another" in fedleaf("predict", model, tmp_path / "mine", "--heat", tmp_path)[0]


def test_evaluate_matches_classes_by_name(fedleaf, federation, model, tests, tmp_path):
    shutil.copytree(tests / "golden-mosaic", tmp_path / "Golden Mosaic")
    result = json.loads(fedleaf("evaluate", model, tmp_path, "--json")[1])
    reported = federation.results.labs["west"].test.federated.per_class["golden-mosaic"].recall
    assert result["accuracy"] == result["per_class"]["golden-mosaic"]["recall"] == reported
    assert "golden-mosaic" in fedleaf("evaluate", model, tmp_path)[1]
    (tmp_path / "Golden Mosaic").rename(tmp_path / "stem rot")
    assert "Name its folders after these" in fedleaf("evaluate", model, tmp_path)[0]


def test_shrink_keeps_the_answers_or_writes_nothing(fedleaf, model, tests, tmp_path, monkeypatch):
    assert not fedleaf("shrink", model, tests, "--out", small := tmp_path / "small.onnx")[0]
    assert small.stat().st_size < 0.35 * model.stat().st_size
    assert api.evaluate(api.load(small), tests).training_known
    assert "already exists" in fedleaf("shrink", model, tests, "--out", small)[0]
    honest = np.rint
    monkeypatch.setattr(
        "fedleaf_client.diagnosis.shrinking.np.rint",
        lambda x: honest(x / 200) if x.ndim > 1 and x.size > 10**5 else honest(x),
    )
    assert "falls from" in fedleaf("shrink", model, tests, "--out", tmp_path / "worse.onnx")[0]
    assert list(tmp_path.iterdir()) == [small]


def small_model(path, **metadata):
    """A graph of the shape that 0.1.0 exported: the mean of each colour, as three probabilities."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        old (uint8[n, 64, 64, 3] photos) => (float[n, 3] probabilities) <int64[2] axes = {1, 2}> {
            values = Cast<to = 1>(photos)
            means = ReduceMean<keepdims = 0>(values, axes)
            probabilities = Softmax(means)
        }""")
    if metadata:
        classes = [{"label": name, "folders": [name], "source": "own_photos"} for name in ("red", "green", "blue")]
        fusion = {"rule": "soft_vote", "weights": [1.0], "means": [], "deviations": []}
        known = {"classes": classes, "untrained": [], "size": 64, "sure_from": 0.6, "kind": "federated"}
        known |= {"backbones": ["net"], "fusion": fusion, "generated": False}
        onnx.helper.set_model_props(model, {"fedleaf": json.dumps(known | metadata)})
    onnx.save(model, path)
    return path


def test_a_model_of_format_1_still_answers(fedleaf, tmp_path):
    Image.new("RGB", (80, 60), "green").save(photo := tmp_path / "a.png")
    old = small_model(tmp_path / "old.onnx", format=1)
    (row,) = json.loads(fedleaf("predict", old, photo, "--json")[1])
    assert (row["label"], row["sure"]) == ("green", True)
    assert "no heat map" in fedleaf("predict", old, photo, "--heat", tmp_path / "heat")[0]


def test_control_characters_in_a_models_classes_do_not_reach_the_terminal(fedleaf, tmp_path):
    labels = {"red": "red\x9b2J", "green": "green\x1b]0;title\x07", "blue": "blue\r\u202e"}
    classes = [{"label": label, "folders": [name], "source": "own_photos"} for name, label in labels.items()]
    model = small_model(tmp_path / "old.onnx", format=1, classes=classes)
    for name in ("green", "lime"):
        put(tmp_path / "photos" / name / "a.png", Image.new("RGB", (80, 60), name))
    photos = tmp_path / "photos"
    for command in ("predict", "predict --plant", "predict --plant --csv", "predict --json", "evaluate --json"):
        out = fedleaf(*command.split(), model, photos)[1]
        assert "title" in out
        assert out.replace("\n", "").isprintable()
    table = fedleaf("evaluate", model, photos)[1]
    assert "green\\u001b]0;title\\u0007" in table and table.replace("\n", "").isprintable()
    assert json.loads(fedleaf("predict", model, photos, "--json")[1])[0]["label"] == labels["green"]
    shutil.rmtree(photos / "green")
    assert "red\\u009b2J" in fedleaf("evaluate", model, photos)[0]


def test_damaged_foreign_and_newer_models_are_named_as_such(fedleaf, model, tests, tmp_path):
    data = model.read_bytes()
    (tmp_path / "cut").write_bytes(data[: len(data) // 2])
    (tmp_path / "empty").touch()
    (tmp_path / "flipped").write_bytes(data[: len(data) // 2] + bytes(4) + data[len(data) // 2 + 4 :])
    messages = {
        tmp_path / "cut": "damaged or is no fedleaf model",
        tmp_path / "empty": "damaged or is no fedleaf model",
        tmp_path / "flipped": "is damaged",
        small_model(tmp_path / "foreign"): "an ONNX file, but no fedleaf model",
        small_model(tmp_path / "newer", format=99, shape="other"): "a newer fedleaf",
        small_model(tmp_path / "unfit", format=1, size=32): "is damaged",
    }
    for path, message in messages.items():
        assert message in fedleaf("predict", path, tests)[0]


def test_the_manuals_example_on_plain_onnxruntime(model, tests, tmp_path):
    (example,) = [code for code in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL) if "onnxruntime" in code]
    (tmp_path / "model.onnx").symlink_to(model)
    shutil.copy(next(tests.rglob("*.jpg")), tmp_path / "leaf.jpg")
    expected = api.load(model).predict(tmp_path / "leaf.jpg")
    printed = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
    label, percent, sure = printed.strip().rsplit(" ", 2)
    assert (label, sure) == (expected.label, str(expected.sure))
    # fedleaf decodes a large JPEG at a smaller scale, and the example in full.
    assert int(percent.rstrip("%")) == pytest.approx(100 * expected.probabilities[expected.label], abs=1.5)


def test_the_manuals_install_for_diagnosis_alone(model, tests, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    commands = [line.split() for line in MANUAL.splitlines() if line.startswith("pip install")]
    assert len(commands) == 2
    for _, *arguments in commands:
        subprocess.run([tmp_path / "venv/bin/pip", *arguments, "--quiet", "--no-compile"], cwd=ROOT, check=True)

    def alone(*arguments):
        return subprocess.run([tmp_path / "venv/bin/fedleaf", *arguments], capture_output=True, text=True, cwd=tmp_path)

    assert not [*tmp_path.glob("venv/lib/*/site-packages/torch"), *tmp_path.glob("venv/lib/*/site-packages/flwr")]
    assert len(json.loads(alone("predict", model, tests, "--json", "--heat", "heat").stdout)) == 16
    assert "Accuracy" in alone("evaluate", model, tests).stdout
    assert not alone("inspect", tests).returncode
    assert not alone("segment", tests, "--out", "masks").returncode
    assert not subprocess.run(
        [tmp_path / "venv/bin/python", "-c", "from fedleaf_client.diagnosis.web import app, serving"]
    ).returncode
    assert alone("simulate", tests, "--out", "run").stderr.startswith("Error: This command needs")
