"""Stopping, resuming and continuing runs, and the folders that hold them."""

import hashlib
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import ImageOps

import fedleaf
from fedleaf_client.data import split
from fedleaf_client.diagnosis.wording import warnings
from fedleaf_client.ensemble import model_choice
from fedleaf_client.models import tracing
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_server.checkpoint import FILE_NAME, Checkpoint
from fedleaf_simulations import setup
from fedleaf_simulations.request import SimulationRequest
from fedleaf_simulations.simulate import perform
from processes import Process
from support import CLASSES, MOBILENET, RESNET, command, make_lab, noise, put, run, small_recipe

pytestmark = pytest.mark.slow

ROUNDS = 8


def contents(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, recipe):
    root = tmp_path_factory.mktemp("unbroken")
    labs = [make_lab(root / "photos" / "north", CLASSES[:3]), make_lab(root / "photos" / "south", CLASSES[1:4])]
    before = contents(root / "photos")
    results = run(labs, root / "run", recipe, rounds=ROUNDS)
    assert contents(root / "photos") == before
    return SimpleNamespace(labs=labs, out=root / "run", results=results)


def test_ctrl_c_and_a_kill_change_nothing(unbroken, recipe, tmp_path):
    out = tmp_path / "run"
    log = tmp_path / "log"
    arguments = ["simulate", *unbroken.labs, "--out", out, "--recipe", recipe, "--rounds", ROUNDS]

    def past_round_two():
        return (out / "server" / FILE_NAME).exists() and len(Checkpoint.load(out / "server").history.rounds) > 1

    first = Process(command(*arguments), log).until(past_round_two)
    first.popen.send_signal(signal.SIGINT)
    assert "Run the same command" in first.ends(130)
    second = Process(command(*arguments), log).until((out / "labs" / "south" / "alone.safetensors").exists)
    second.kill()
    assert "resuming after round" in second.ends(-signal.SIGKILL)
    run(unbroken.labs, out, recipe, rounds=ROUNDS)
    assert contents(out) == contents(unbroken.out)


def test_a_finished_run_stays_as_it_is_when_repeated(unbroken, recipe):
    before = contents(unbroken.out)
    assert run(unbroken.labs[::-1], unbroken.out, recipe, rounds=ROUNDS) == unbroken.results
    assert contents(unbroken.out) == before


def test_a_different_run_is_never_overwritten(unbroken, recipe, tmp_path):
    before = contents(unbroken.out)
    with pytest.raises(FedleafError, match="holds a different run, with seed = 0"):
        run(unbroken.labs, unbroken.out, recipe, rounds=ROUNDS, seed=1)
    with pytest.raises(FedleafError, match="the labs north, south"):
        run(unbroken.labs[:1], unbroken.out, recipe, rounds=ROUNDS)
    with FileLock(unbroken.out / ".lock"), pytest.raises(FedleafError, match="Another fedleaf"):
        run(unbroken.labs, unbroken.out, recipe, rounds=ROUNDS)
    assert contents(unbroken.out) == before
    (tmp_path / "thesis.docx").touch()
    with pytest.raises(FedleafError, match="no fedleaf run"):
        run(unbroken.labs, tmp_path, recipe)
    assert list(contents(tmp_path)) == ["thesis.docx"]


def test_changed_photos_are_named(unbroken, recipe, tmp_path):
    north = shutil.copytree(unbroken.labs[0], tmp_path / "north")
    (north / "train" / "black_spot" / "generated-03.jpg").unlink()
    with pytest.raises(FedleafError, match=r"Photos have changed.*north \(train/black_spot/generated-03.jpg\)"):
        run([north, unbroken.labs[1]], unbroken.out, recipe, rounds=ROUNDS)


def test_added_photos_are_named(unbroken, recipe, tmp_path):
    north = shutil.copytree(unbroken.labs[0], tmp_path / "north")
    put(north / "test" / "black_spot" / "new.jpg")
    with pytest.raises(FedleafError, match=r"Photos have changed.*north \(test/black_spot/new.jpg\)"):
        run([north, unbroken.labs[1]], unbroken.out, recipe, rounds=ROUNDS)


@pytest.mark.parametrize("damage", [lambda data: data[:-9999], lambda data: data[:99_999] + bytes(99) + data[100_098:]])
def test_a_damaged_model_is_named(unbroken, recipe, tmp_path, damage):
    model = shutil.copytree(unbroken.out, tmp_path / "run") / "labs" / "south" / "model.onnx"
    model.write_bytes(damage(model.read_bytes()))
    with pytest.raises(FedleafError, match=r"south.model\.onnx is gone or damaged"):
        run(unbroken.labs, tmp_path / "run", recipe, rounds=ROUNDS)


def test_a_damaged_working_file_stops_the_run_before_the_other_labs_go_on(unbroken, recipe, tmp_path):
    def stop(number, offsets):
        raise KeyboardInterrupt

    order = SimulationRequest(unbroken.labs, tmp_path, Settings(recipe=recipe, rounds=2))
    with pytest.raises(KeyboardInterrupt):
        perform(setup.prepare(order, Progress()), Progress(), stop)
    state = tmp_path / "labs" / "south" / "federated.safetensors"
    state.write_bytes(state.read_bytes()[:-8] + bytes(8))
    before = contents(tmp_path / "server")
    with pytest.raises(FedleafError, match=r"south.federated\.safetensors is damaged"):
        run(unbroken.labs, tmp_path, recipe, rounds=2)
    assert contents(tmp_path / "server") == before


def test_a_recipe_that_cannot_be_exported_is_refused_before_the_rounds(unbroken, recipe, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("Constraints violated (count)\nand a page more")

    monkeypatch.setattr(torch.onnx, "export", refuse)
    monkeypatch.setattr(tracing, "_traces", {})
    monkeypatch.setattr(tracing, "_traced_code", lambda: "other libraries")
    with pytest.raises(FedleafError, match=r"cannot be exported to ONNX.*\(count\)\)\. Run `pip install"):
        run(unbroken.labs, tmp_path, recipe, rounds=ROUNDS)
    assert Checkpoint.load(tmp_path / "server").history.rounds == []


def test_a_run_keeps_its_stored_split_when_the_rules_for_splitting_change(unbroken, recipe, monkeypatch):
    def stored_sides():
        stage = setup.prepare(SimulationRequest(unbroken.labs, unbroken.out, Settings(recipe=recipe)), Progress())
        return [lab.photos for lab in stage.datasets]

    began = stored_sides()
    monkeypatch.setattr(split, "VALIDATION_SHARE", 0.5)
    assert stored_sides() == began
    assert run(unbroken.labs, unbroken.out, recipe, rounds=ROUNDS) == unbroken.results


def test_next_season_starts_from_the_earlier_backbones_and_recipe(unbroken, tmp_path):
    north = shutil.copytree(unbroken.labs[0], tmp_path / "north")
    (north / "train" / CLASSES[3]).mkdir()
    lab = run([north], tmp_path / "next", None, start_from=unbroken.out, rounds=1, alone=False).labs["north"]
    assert lab.curves["federated"][1].loss < 0.8 * unbroken.results.labs["north"].curves["federated"][1].loss
    assert lab.classes[CLASSES[3]].source == "other_labs"
    assert lab.safeguards.calibration_photos == unbroken.results.labs["north"].choice.validation_photos > 0
    assert lab.test.alone is None
    with pytest.raises(FedleafError, match="other backbones"):
        run([north], tmp_path / "other", small_recipe(tmp_path / "r.toml", RESNET), start_from=unbroken.out)


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    """One lab, with more photos than two rounds of `max_steps` show, and a border that gives each class away."""
    root = tmp_path_factory.mktemp("lone")
    for number in range(80):
        shade = (100 + 60 * (number % 2),) * 3
        put(root / "north" / "ab"[number % 2] / f"{number}.png", ImageOps.expand(noise(number, side=40), 12, shade))
    recipe = Path(small_recipe(root / "recipe.toml"))
    recipe.write_text(recipe.read_text() + "[training]\nbatch_size = 1\n")
    return SimpleNamespace(out=root / "run", results=run([root / "north"], root / "run", str(recipe), rounds=2))


def test_one_lab_alone_works_and_its_federation_matches_its_yardstick(lone):
    curves = lone.results.labs["north"].curves
    assert [summary.server_steps[MOBILENET] for summary in lone.results.rounds] == pytest.approx([1, 1])
    assert curves["federated"][2].loss == pytest.approx(curves["alone"][2].loss, abs=0.02)


def test_a_lab_trains_on_more_photos_than_max_steps_allow_and_the_report_counts_them(lone):
    lab = lone.results.labs["north"]
    assert lab.photos_used == sum(info.train for info in lab.classes.values()) > 2 * 24
    assert f"It trained on all {lab.photos_used} of" in (lone.out / "report.html").read_text()


def test_a_telling_background_is_in_the_report_and_travels_with_the_model(lone, unbroken):
    for made, telling in ((lone, True), (unbroken, False)):
        top, card = (made.out / "report.html").read_text().split("Model card")[:2]
        metadata = fedleaf.load(made.out / "labs" / "north" / "model.onnx").metadata
        said = ("background gives the class away" in text for text in (top, " ".join(warnings(metadata))))
        assert [*said, "backgrounds give their class away" in card] == [telling] * 3


def test_a_lab_that_diverges_once_is_left_out_once_and_alone_can_be_exported(unbroken, recipe, tmp_path, monkeypatch):
    train = LocalTrainer.train
    failed = []

    def diverge_once(trainer, offsets, number, heads, **options):
        result = train(trainer, offsets, number, heads, **options)
        if (trainer.dataset.name, number) == ("south", 2) and not failed:
            failed.append(number)
            result.changes[MOBILENET][0] = np.nan
        return result

    monkeypatch.setattr(LocalTrainer, "train", diverge_once)
    alone_wins = model_choice.choose(np.zeros(9, bool), np.ones(9, bool), gains_classes=False)
    monkeypatch.setattr(model_choice, "choose", lambda *_, **__: alone_wins)
    results = run(unbroken.labs, tmp_path, recipe, rounds=3)
    assert [summary.left_out for summary in results.rounds] == [{}, {"south": "its training diverged"}, {}]
    assert "south was left out of round 2" in (tmp_path / "report.html").read_text()
    model = fedleaf.load(tmp_path / "labs" / "south" / "model.onnx")
    assert model.metadata.kind == "alone"
    assert results.labs["south"].photos_used == sum(info.train for info in results.labs["south"].classes.values())
    assert fedleaf.evaluate(model, unbroken.labs[1]).confusion == results.labs["south"].test.alone.confusion
