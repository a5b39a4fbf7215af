"""What the report and the terminal say of a run, from results that are made up or that a release stored."""

import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from browsing import QUIET
from fedleaf.commands import output
from fedleaf_common.config.recipe import load_recipe
from fedleaf_common.metrics.significance import gain_interval
from fedleaf_common.reports import diseases, grids, plots, verdicts, wording
from fedleaf_common.reports.evaluation import evaluate
from fedleaf_common.reports.page import render
from fedleaf_common.results import (
    CalibrationInfo,
    Choice,
    ClassInfo,
    CurvePoint,
    Difference,
    Gain,
    HoldOut,
    Partners,
    PooledGain,
    Results,
    Score,
    Spend,
    Trial,
)
from fedleaf_common.results import TestResult as OnTestPhotos
from fedleaf_common.storage import files

FORMATS = Path(__file__).parents[1] / "formats"
STORED = files.load(Results, FORMATS / "1" / "results.json")
LABELS = ["late_blight", "<b>rust\x1b[2J", "Tomato___Spider_mites_Two-spotted_spider_mite"]
TRUTH = np.repeat([0, 1, 2], 20)


def evaluation(wrong):
    """Of 60 photos, the first `wrong` are taken for the second class. The model is sure of every other photo."""
    answers = np.where(np.arange(60) < wrong, 1, TRUTH)
    return evaluate(np.eye(3)[answers], TRUTH, LABELS, np.arange(60) % 2 == 0)


def trial(wins, lacking=0):
    """On 60 photos, the federated model is right on `wins` more than the 30 that both get."""
    federated, alone = (
        Score(accuracy=right / 60, sure_share=0.5, sure_accuracy=0.9, lacking=lacking, lacking_and_sure=0)
        for right in (30 + wins, 30)
    )
    gain = Gain(accuracy=wins / 60, interval=gain_interval(wins, 0, 60))
    return Trial(photos=60, federated=federated, alone=alone, difference=gain)


def lab(wrong=2, wrong_alone=2, exported="federated", reason="too_close", **changes):
    """A lab whose two models get so many test photos wrong."""
    gain = wrong_alone - wrong
    difference = Difference(accuracy=gain / 60, interval=gain_interval(max(gain, 0), max(-gain, 0), 60), macro_f1=0)
    fields = {
        "crops": ["unspecified"],
        "classes": dict.fromkeys(LABELS, ClassInfo(source="own_photos", train=30, validation=4, test=20)),
        "test": OnTestPhotos(federated=evaluation(wrong), alone=evaluation(wrong_alone), difference=difference),
        "choice": Choice(exported=exported, reason=reason, validation_photos=12, only_federated=0, only_alone=0),
        "shares_classes_with": ["south"],
    }
    return next(iter(STORED.labs.values())).model_copy(update=fields | changes)


def run_of(labs, **changes):
    return STORED.model_copy(update={"labs": labs} | changes)


def from_places(count):
    """A run of labs that each have their own test photos, and one that is held out."""
    names = [f"research-station-{number}" for number in range(count)]
    labs = {}
    for name in names:
        by_lab = {other: trial(20, lacking=3) for other in names if other != name}
        partners = Partners(**dict(trial(20, lacking=3)), elsewhere=trial(20, lacking=3), by_lab=by_lab)
        labs[name] = lab(partners=partners, hold_out={"far": trial(0)})
    return run_of(labs, test_sets={name: [name] for name in names}, hold_out={"far": HoldOut(photos=60)})


@pytest.mark.parametrize(
    ("wrong", "wrong_alone", "headline", "meaning"),
    [
        (0, 15, "Joining helped", "The true gain"),
        (15, 0, "Alone did better", "The true loss"),
        (2, 4, "No clear difference", "Luck could explain"),
    ],
)
def test_a_verdict_agrees_with_its_sentences(wrong, wrong_alone, headline, meaning):
    verdict = verdicts.at_home(run_of({"north": lab(wrong, wrong_alone), "south": lab()}), "north")
    assert verdict.headline == headline
    assert verdict.sentences[0].endswith(f"{1 - wrong / 60:.1%} right, and training alone {1 - wrong_alone / 60:.1%}.")
    assert verdict.sentences[1].startswith(meaning)


def test_a_lab_is_told_when_the_test_favours_the_model_that_it_did_not_get():
    results = run_of({"got alone": lab(0, 15, "alone", "better"), "got federated": lab(15, 0), "fine": lab(0, 15)})
    told = {name: "came before the test" in " ".join(verdicts.exported(results, name)) for name in results.labs}
    assert told == {"got alone": True, "got federated": True, "fine": False}


def test_a_lab_by_itself_gains_nothing_from_joining():
    assert verdicts.at_home(run_of({"north": lab(0, 15)}), "north").headline == "No other lab took part"


def test_a_gain_on_the_labs_own_test_photos_is_no_gain_elsewhere():
    shared = lab(partners=Partners(**dict(trial(20)), elsewhere=None, by_lab={"north": trial(20)}))
    results = run_of({"north": shared, "south": shared}, test_sets={"north": ["north", "south"]})
    assert verdicts.overall(results)[1].startswith("Elsewhere, nothing was tested. The crop's labs test on the same")
    assert grids.matrices(results) == []


def test_the_matrix_has_each_model_at_each_lab_and_the_verdict_counts_lacking_classes():
    results = from_places(3)
    (matrix,) = grids.matrices(results)
    assert matrix.rows["research-station-1"] == [(50 / 60, 0.5, False), (58 / 60, 58 / 60, True), (50 / 60, 0.5, False)]
    assert verdicts.overall(results)[1].startswith("Elsewhere, joining helped 3 labs.")
    assert "count as wrong (3)" in verdicts.elsewhere(results, "research-station-1").sentences[-1]


def test_each_class_has_its_answers_and_its_mistakes_in_words():
    tested = evaluation(5)
    assert diseases.answered(tested)[:2] == [(LABELS[0], 20, 10, 7), (LABELS[1], 20, 10, 10)]
    assert diseases.confusions(tested) == [f"“late blight” was taken for “{LABELS[1]}” in 5 of its 20 photos."]


def test_names_stay_text_and_a_missing_crop_has_no_name(capsys):
    results = from_places(2).model_copy(update={"generated": True})
    output.show_run(results, Path("run"))
    page = render(results)
    for text in (page, capsys.readouterr().out):
        assert "unspecified" not in text.casefold()
        assert "generated leaves" in text.casefold()
        assert "\x1b" not in text
        assert "rust\\u001b[2J" in text
        assert "At far, which took no part" in text
    assert "<b>rust" not in page


def test_a_deployed_lab_sees_the_networks_gain_and_how_its_model_was_finished():
    safeguards = CalibrationInfo(temperature=1, calibration_photos=12, familiar_photos=90, familiar_from="network")
    private = lab(
        shares_classes_with=None,
        finished=["net"],
        privacy=Spend(epsilon=1, budget=2, delta=1e-5),
        safeguards=safeguards,
    )
    gain = PooledGain(labs=4, photos=200, right=180, only_federated=30, only_alone=10)
    page = render(run_of({"north": private}, gain=gain, recipe=load_recipe("fast")))
    assert "Of 200 validation photos at 4 labs, the federated model got 90.0% right, and training alone 80.0%" in page
    for said in ("solved member: one", "finished the model on its own photos", "at every lab of the network"):
        assert said in page


def test_a_solved_member_alone_is_a_level_line_and_is_not_blamed_on_privacy():
    curves = {"federated": {1: CurvePoint(loss=1, accuracy=0.5)}, "alone": {1: CurvePoint(accuracy=0.8)}}
    assert [line.name for line in plots.learning_curve(lab(curves=curves), 4, "loss").lines] == ["federated"]
    assert plots.learning_curve(lab(curves=curves), 4, "accuracy").lines[1].points == [(0, 0.8), (4, 0.8)]
    summed = {"summed": {"projection/net.solved": ["north"]}, "counted": ["north"], "fate": "kept"}
    assert wording.limitations([STORED.rounds[0].model_copy(update=summed)]) == []


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_releases_results_are_reported(release):
    with tarfile.open(FORMATS / f"{release}.tar.xz") as archive:
        stored = [archive.extractfile(name).read() for name in archive.getnames() if name.endswith("/results.json")]
    pages = [render(files.parse(Results, text, Path())) for text in stored if "plan" in json.loads(text)]
    assert pages
    assert all(re.search(r"Its best guess is right.*\d+ of \d+", page, re.DOTALL) for page in pages)


@pytest.mark.slow
def test_a_runs_report_needs_no_matplotlib():
    program = "import sys, fedleaf_common.reports.page; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.slow
def test_nothing_is_clipped_on_a_phone(chromium):
    overflowing = """[...document.querySelectorAll("html, .scroll, .meter")]
        .filter(box => box.scrollWidth > box.clientWidth).map(box => box.innerText.slice(0, 60))"""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 390, "height": 800})
        for results in (from_places(3), from_places(5), run_of({"north": lab(shares_classes_with=None)})):
            page.set_content(render(results).replace("<details", "<details open"))
            assert page.evaluate(overflowing) == []
