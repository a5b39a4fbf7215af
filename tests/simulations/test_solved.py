"""Whole runs with solved members."""

import shutil
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fedleaf
from fedleaf_client import build
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol import wire
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_simulations.setup import Simulation
from fedleaf_simulations.simulate import simulate
from support import CLASSES, MOBILENET, captured, make_lab, run

pytestmark = pytest.mark.slow

SOLVED = f"{MOBILENET}.solved"
SOLVED_MEMBER = f'[[members]]\nbackbone = "{MOBILENET}"\nsize = 64\nsolved = true\n'
TRAINED_MEMBER = f'[[members]]\nbackbone = "{MOBILENET}"\nsize = 64\nmax_weights = 200_000\nsolved_rounds = 1\n'
QUICK = {"export": False, "alone": False}


def written(path, text):
    path.write_text(text)
    return str(path)


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    """Four labs of generated leaves. The first has no training photo of the last class."""
    root = tmp_path_factory.mktemp("solved")
    folders = [make_lab(root / name, CLASSES[:3], train=12) for name in "abcd"]
    for photo in (folders[0] / "train" / CLASSES[2]).iterdir():
        photo.unlink()
    return SimpleNamespace(
        folders=folders,
        solved=written(root / "solved.toml", f"rounds = 4\n{SOLVED_MEMBER}"),
        both=written(root / "both.toml", f"rounds = 3\n{SOLVED_MEMBER}views = 2\n{TRAINED_MEMBER}"),
    )


def offsets(out):
    return Checkpoint.load(out / "server").current.offsets


def arrays_in(replies):
    return {name.removeprefix("arrays/") for reply in replies for name in wire.arrays_of(reply.content)}


def with_budget(monkeypatch, name):
    """Give one lab of a simulation a privacy budget, as only a deployment can."""
    plain = build.build_trainer

    def build_trainer(dataset, *arguments, **options):
        trainer = plain(dataset, *arguments, **options)
        if dataset.name == name:
            trainer.extractor.plan = trainer.extractor.plan.model_copy(update={"epsilon": 3})
        return trainer

    monkeypatch.setattr(build, "build_trainer", build_trainer)


def test_a_solved_member_learns_a_class_from_partners_and_exports_what_it_scored(labs, tmp_path):
    results = run(labs.folders[:3], tmp_path, labs.both)
    lab = results.labs["a"]
    assert len(results.rounds) == 3, "the recipe's"
    assert lab.test.federated.per_class[CLASSES[2]].recall >= 0.75 > lab.test.alone.per_class[CLASSES[2]].recall
    assert lab.finished == [], "a finish would weaken the borrowed class"
    assert results.gain.photos == sum(lab.choice.validation_photos for lab in results.labs.values())
    model = fedleaf.load(tmp_path / "labs" / "a" / "model.onnx")
    measured = fedleaf.evaluate(model, labs.folders[0])
    assert (measured.confusion, measured.sure_share) == (lab.test.federated.confusion, lab.test.federated.sure_share)
    photo = next((labs.folders[0] / "test" / CLASSES[1]).iterdir())
    module = fedleaf.load_module(tmp_path, "a")
    with torch.no_grad():
        np.testing.assert_allclose(module(*module.read([photo]))[0], model.probabilities(photo), atol=1e-3)


def test_masks_and_a_stop_in_the_middle_change_no_weight(labs, tmp_path):
    plain = run(labs.folders[:3], tmp_path / "plain", labs.solved, **QUICK)

    def stop(figures):
        raise KeyboardInterrupt

    settings = Settings(recipe=labs.solved, masking=True, **QUICK)
    with pytest.raises(KeyboardInterrupt):
        simulate(labs.folders[:3], tmp_path / "masked", settings, Progress(), on_round=stop)
    masked = simulate(labs.folders[:3], tmp_path / "masked", settings, Progress())
    np.testing.assert_array_equal(offsets(tmp_path / "plain")[SOLVED], offsets(tmp_path / "masked")[SOLVED])
    assert masked.calibration == plain.calibration and plain.calibration.labs == 3


def test_a_second_season_keeps_the_moments_that_its_weights_were_solved_on(labs, tmp_path):
    run(labs.folders[:2], tmp_path / "first", labs.solved, rounds=1, **QUICK)
    with captured() as messages:
        run(labs.folders[:3], tmp_path / "second", None, start_from=tmp_path / "first", rounds=1, **QUICK)
    first, second = (offsets(tmp_path / season)[SOLVED] for season in ("first", "second"))
    moments = Checkpoint.load(tmp_path / "first" / "server").history.pins[SOLVED].moments
    assert (first[moments] == second[moments]).all() and (first != second).any()
    assert "query.survey" not in {request.metadata.message_type for request in messages.requests}


def test_a_lab_with_a_budget_changes_nothing_in_a_solved_member_and_finishes_it_itself(labs, tmp_path, monkeypatch):
    run(labs.folders[1:], tmp_path / "without", labs.solved, **QUICK)
    with_budget(monkeypatch, "a")
    with captured() as messages:
        results = run(labs.folders, tmp_path / "with", labs.solved, masking=True, **QUICK)
    assert arrays_in(reply for reply in messages.replies if reply.metadata.src_node_id == 101) == {
        "trained",
        "validation",
    }
    np.testing.assert_allclose(offsets(tmp_path / "with")[SOLVED], offsets(tmp_path / "without")[SOLVED], atol=2e-4)
    assert results.labs["a"].finished == [SOLVED]
    assert results.labs["a"].test.federated.accuracy > 0.9


def test_labs_are_told_when_a_budget_keeps_a_member_local(labs, tmp_path, monkeypatch, capsys):
    with_budget(monkeypatch, "a")
    results = run(labs.folders[:3], tmp_path, labs.both, masking=True, **QUICK)
    told = " ".join(capsys.readouterr().err.split())
    assert f"{SOLVED} stays local. A sum needs 3 labs without a privacy budget, and a has one" in told
    assert f"{MOBILENET} trains only its projection" in told
    assert f"b solves {SOLVED} by itself" in told
    assert results.labs["a"].finished == [MOBILENET]


def test_a_lab_that_missed_most_rounds_sets_no_limit_and_catches_up_by_itself(labs, tmp_path, monkeypatch):
    monkeypatch.setattr(Simulation, "dropped", lambda self, round_number: {"d"} if round_number < 4 else set())
    results = run(labs.folders, tmp_path, labs.solved, dropouts=0.1, **QUICK)
    assert results.calibration.labs == 3
    assert results.labs["d"].finished == [SOLVED]


def test_labs_that_name_no_crop_know_only_their_own_photos(labs, tmp_path):
    unnamed = [
        shutil.copytree(lab, tmp_path / lab.name, ignore=shutil.ignore_patterns("*.toml")) for lab in labs.folders
    ]
    results = run(unnamed[1:], tmp_path / "run", labs.solved, rounds=1, **QUICK)
    assert {lab.safeguards.familiar_from for lab in results.labs.values()} == {"lab"}


def test_with_local_heads_nothing_of_a_solved_member_is_sent(labs, tmp_path):
    with captured() as messages:
        results = run(labs.folders[:3], tmp_path / "run", labs.both, local_heads=True, **QUICK)
    assert not [name for name in arrays_in(messages.replies) if SOLVED in name or name == "remoteness"]
    assert results.labs["b"].local == [SOLVED] and results.labs["b"].test.federated.accuracy > 0.9
    with pytest.raises(FedleafError, match="Nothing would be shared"):
        run(labs.folders, tmp_path / "none", labs.solved, local_heads=True)


def test_a_partners_photos_are_familiar_and_another_crops_are_not(leaves, tmp_path):
    """Two potato labs, one in a studio and one on paper, beside a lab of beans."""
    sources = {"studio": "plantvillage/Potato___*", "paper": "potato-pakistan/*", "beans": "beans/*"}
    for lab, pattern in sources.items():
        for folder in leaves.glob(pattern):
            photos = sorted(folder.iterdir())[::2]
            for side, chosen in (("train", photos[::2][:24]), ("test", photos[1::2][:8])):
                target = tmp_path / lab / side / folder.name.split("___")[-1].lower()
                target.mkdir(parents=True)
                for photo in chosen:
                    shutil.copy(photo, target)
        (tmp_path / lab / "lab.toml").write_text(f'crop = "{"beans" if lab == "beans" else "potato"}"')
    recipe = written(tmp_path / "recipe.toml", SOLVED_MEMBER.replace("64", "128"))
    results = run([tmp_path / lab for lab in sources], tmp_path / "run", recipe, rounds=8, alone=False)
    assert results.labs["studio"].safeguards.familiar_from == "network"
    model = fedleaf.load(tmp_path / "run" / "labs" / "studio" / "model.onnx")
    sure = {lab: fmean(model.predict(p).sure for p in (tmp_path / lab / "test").glob("*/*")) for lab in sources}
    assert sure["studio"] > 0.7 and sure["paper"] > 0.7 and sure["beans"] < 0.1
