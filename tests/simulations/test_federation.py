"""What one whole run must leave behind. `federation` in conftest.py describes its labs."""

import json
import re
import sys

import pytest

import fedleaf
from fedleaf_common.reports.page import render
from support import CLASSES


def test_labs_with_three_and_five_classes_train_together(federation):
    labs = json.loads((federation.out / "results.json").read_text())["labs"]
    assert [len(labs[name]["classes"]) for name in ("east", "west")] == [3, 5]
    assert not any(summary.left_out for summary in federation.results.rounds)
    for name in ("east", "west"):
        assert labs[name]["test"]["federated"]["accuracy"] > 0.7
        assert labs[name]["test"]["alone"]["accuracy"] > 0.7
        assert labs[name]["upload_bytes_per_round"] > 1e6


@pytest.mark.parametrize("name", ["east", "west", "south"])
def test_the_exported_model_scores_what_the_results_say(federation, name):
    lab = federation.results.labs[name]
    measured = fedleaf.evaluate(fedleaf.load(federation.out / "labs" / name / "model.onnx"), federation.root / name)
    assert measured.accuracy == getattr(lab.test, lab.choice.exported).accuracy


def test_a_class_missing_from_test_shifts_no_label(federation):
    per_class = federation.results.labs["west"].test.federated.per_class
    assert per_class["black_spot"].photos == 0
    assert all(per_class[name].recall >= 0.5 for name in CLASSES if name != "black_spot")


def test_a_class_of_one_photo_is_trained(federation):
    info = federation.results.labs["south"].classes[CLASSES[3]]
    assert (info.source, info.train) == ("own_photos", 1)


def test_a_lab_recognises_a_class_that_only_others_photographed(federation):
    south = federation.results.labs["south"]
    assert (south.choice.exported, south.choice.reason) == ("federated", "wanted_classes")
    assert south.test.federated.per_class["black_spot"].recall >= 0.75
    assert south.test.alone.per_class["black_spot"].recall == 0


def test_a_class_that_no_lab_trained_is_named_and_cannot_be_predicted(federation):
    assert sorted(fedleaf.load(federation.out / "labs" / "south" / "model.onnx").labels) == sorted(CLASSES[:4])
    assert "never predicts them: aardvark wilt" in (federation.out / "report.html").read_text()


def test_every_training_photo_is_used_and_validation_photos_stay_unseen_to_the_end(federation):
    west = federation.results.labs["west"]
    assert not west.trained_on_validation
    assert west.photos_used == sum(info.train for info in west.classes.values())
    for curve in west.curves.values():
        assert [number for number, point in curve.items() if point.accuracy is not None] == [1, 2, 3, 4, 5, 6]


def test_the_report_is_offline_leads_with_the_verdict_and_keeps_names_as_text(federation):
    page = (federation.out / "report.html").read_text()
    assert all(address.startswith(("data:", "#")) for address in re.findall(r'(?:src|href)="([^"]*)', page))
    headings = [
        "Did joining help?",
        "What it confuses",
        "Each class",
        "Learning curves",
        "Confusion",
        "ROC curves,",
        "Each model at each lab",
        "Bytes sent",
        "Fusion rules",
    ]
    assert sorted(headings, key=page.index) == headings
    assert "<b>$blotch$" not in page
    assert "purple &lt;b&gt;$blotch$" in page
    assert "Generated leaves" in render(federation.results.model_copy(update={"generated": True}))


def test_the_model_names_no_path_of_the_machine_that_made_it(federation):
    model = (federation.out / "labs" / "east" / "model.onnx").read_bytes()
    assert not any(text.encode() in model for text in (str(federation.root), sys.prefix, "site-packages"))
