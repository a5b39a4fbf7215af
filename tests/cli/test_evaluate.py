"""Which photos `evaluate` scores."""

import json
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

import fedleaf as api
from benchmarks.non_leaves import non_leaves
from fedleaf_client.data import snapshot
from fedleaf_client.diagnosis import origin
from fedleaf_common.results import LabOutcome
from fedleaf_common.storage import files
from support import put

CLASS = "golden-mosaic"
TRAINED, UNSEEN = 6, 4


@pytest.fixture
def flat(federation, model, tmp_path, monkeypatch):
    """One class of the lab's training and test photos in one folder, on a machine that remembers no model."""
    (folder := tmp_path / "flat" / CLASS).mkdir(parents=True)
    for side, count in (("train", TRAINED), ("test", UNSEEN)):
        paths = [photo["path"] for photo in listed(model) if (photo["label"], photo["side"]) == (CLASS, side)]
        for number in range(count):
            shutil.copy(federation.root / "west" / paths[number], folder / f"{side[:2]}-{number}.jpg")
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "photos").symlink_to(Path(os.environ["FEDLEAF_CACHE"], "photos"))
    monkeypatch.setenv("FEDLEAF_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "flat"


def listed(model):
    return json.loads(model.with_name(snapshot.PHOTOS_FILE).read_text())["photos"]


def coverage(model, photos):
    result = api.evaluate(api.load(model), photos)
    return result.training_known, result.photos, result.left_out


def lab_folder(model, folder):
    folder.mkdir(parents=True)
    for name in ("outcome.json", "model.onnx"):
        shutil.copy(model.with_name(name), folder)
    return folder


def test_training_photos_are_left_out_of_a_flat_folder(fedleaf, federation, model, flat):
    result = json.loads(fedleaf("evaluate", model, flat, "--json")[1])
    assert (result["training_known"], result["photos"], result["left_out"]) == (True, UNSEEN, TRAINED)
    assert result["accuracy"] == federation.results.labs["west"].exported_test.per_class[CLASS].recall
    for photo in flat.glob("*/te-*"):
        photo.unlink()
    assert "it trained on these photos" in fedleaf("evaluate", model, flat)[0]


def test_so_are_their_plots_and_copies_of_those_that_lie_elsewhere(model, flat):
    trained, unseen = sorted(flat.glob("*/tr-*")), sorted(flat.glob("*/te-*"))
    with Image.open(trained[1]) as picture:
        copy = put(flat / CLASS / "copy.jpg", picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    plots = {trained[0]: "a", unseen[0]: "a", unseen[1]: "b", copy: "c"}
    rows = "".join(f"{photo.relative_to(flat)},{CLASS},{plot}\n" for photo, plot in plots.items())
    (flat / "some.csv").write_text(f"photo,label,plot\n{rows}")
    assert coverage(model, flat / "some.csv") == (True, 1, 3)


def test_a_copy_of_the_model_says_when_its_run_is_not_known(fedleaf, model, flat, tmp_path):
    copy = shutil.copy(model, tmp_path / "copy.onnx")
    for photo in sorted(flat.glob("*/*"))[UNSEEN + 1 :]:
        photo.unlink()
    assert coverage(copy, flat) == (False, UNSEEN + 1, 0)
    assert "is not known here" in fedleaf("evaluate", copy, flat)[1]
    origin.remember(model, model.parent)
    assert fedleaf("evaluate", copy, flat)[1].endswith("with their copies and plots (1).\n")


def test_a_home_counts_the_seasons_up_to_its_models_own(federation, model, flat, tmp_path):
    home, trained = tmp_path / "far" / "home", sorted(snapshot.load_trained(federation.out))
    lab_folder(model, home / "runs" / "002")
    snapshot.save_trained(home / "runs" / "001", set(trained[::2]))
    snapshot.save_trained(home / "runs" / "002", set(trained[1::2]))
    snapshot.save_trained(home / "runs" / "003", {photo["sha256"] for photo in listed(model)})
    assert coverage(shutil.copy(model, home), flat) == (True, UNSEEN, TRAINED)
    (home / "runs" / "001" / snapshot.TRAINED_FILE).write_text("{")
    assert not origin.training(origin.find(api.load(model), [])).known


def test_the_lists_of_another_run_do_not_count(model, flat, tmp_path):
    folder = lab_folder(model, tmp_path / "run" / "labs" / "west")
    copy = api.load(shutil.copy(model, tmp_path / "copy.onnx"))
    assert origin.find(copy, []) == folder
    outcome = files.load(LabOutcome, folder / "outcome.json")
    other = outcome.safeguards.model_copy(update={"familiar_photos": 1000})
    files.save(folder / "outcome.json", outcome.model_copy(update={"safeguards": other}))
    assert origin.find(copy, []) is None
    assert origin.find(api.load(folder / "model.onnx"), []) is None


def test_an_unknown_class_is_reported_and_the_rest_scored(fedleaf, model, flat):
    (flat / "stem rot").mkdir()
    for number, (_, picture) in enumerate(non_leaves(1, seed=0)):
        picture.save(flat / "stem rot" / f"{number}.png")
    loaded = api.load(model)
    leaf = next(photo for photo in sorted(flat.glob("*/te-*")) if loaded.predict(photo).sure)
    taken_for = loaded.predict(leaf.rename(flat / "stem rot" / "leaf.jpg")).label
    result = json.loads(fedleaf("evaluate", model, flat, "--json")[1])
    assert result["photos"] == UNSEEN - 1
    assert result["unknown_classes"] == {"stem rot": {"photos": 5, "declined": 4, "taken_for": {taken_for: 1}}}
    assert f"It declined 4 of 5 (80.0%), and took 1 for {taken_for}." in fedleaf("evaluate", model, flat)[1]
