"""The real ServerApp and ClientApp around scripted labs, whose one tail has four weights."""

from types import SimpleNamespace

import numpy as np
import pytest

from fedleaf_client import app
from fedleaf_common import fusion_choice, messages, names, updates
from fedleaf_common.config import MemberRecipe, Plan, Recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_server.coordinator import Job, server_app
from fedleaf_simulations.grid import InProcessGrid

PIN = messages.Pin(pretrained_sha256="0" * 64, tail_stages=1, size=64, shapes={"w": (2, 2)})
CHANGE = np.array([1e-3, 0, -1e-3, 0], np.float32)


def honest(lab, request):
    change = updates.encode(CHANGE, limit=request.limits["net"], levels=request.levels, weight=1)
    return messages.Update(
        pins={"net": PIN.digest},
        changes={"net": change},
        energies=np.array([updates.energy(change, 1)]),
        trained=names.sketch([lab.name]),
        validation=np.array([1, 2]),
    )


def altered(**fields):
    return lambda lab, request: honest(lab, request).model_copy(update=fields)


def crashing(lab, request):
    raise OSError("/home/someone/secret.jpg")


@pytest.fixture
def coordinate(tmp_path, monkeypatch):
    answers = {
        messages.Describe: lambda lab, _: messages.Profile(weight=1, pins={"net": lab.pin}),
        messages.Train: lambda lab, request: (lab.first_round if request.number == 1 else honest)(lab, request),
        messages.Deliver: lambda *_: messages.Done(),
        messages.ScoreMembers: lambda *_: messages.Counts(counts=np.zeros((1, fusion_choice.MEMBER_COLUMNS), int)),
        messages.ScoreFusions: lambda _, request: messages.Counts(counts=np.zeros((len(request.candidates), 6), int)),
        messages.Finish: lambda *_: messages.Done(),
    }
    monkeypatch.setattr(app, "_ANSWERS", answers)

    def run(first_round=honest, pin=PIN, others=2, rounds=2):
        labs = {11: SimpleNamespace(name="odd", first_round=first_round, pin=pin, progress=Progress())}
        labs |= {12 + i: SimpleNamespace(name=f"lab{i}", first_round=honest, pin=PIN) for i in range(others)}
        Checkpoint().save(tmp_path)
        grid = InProcessGrid(app.client_app(lambda context: labs[context.node_id]), labs)
        recipe, nodes = Recipe(members=[MemberRecipe(backbone="net")]), {lab.name: node for node, lab in labs.items()}
        server_app(Job(tmp_path, Plan(rounds=rounds), recipe, nodes, Progress()))(grid, grid.server_context)
        return Checkpoint.load(tmp_path)

    return run


def test_two_rounds_move_the_tail_twice(coordinate):
    state = coordinate()
    assert state.offsets["net"] == pytest.approx(2 * CHANGE, abs=1e-5)
    assert state.history.rounds[1].validation == (3, 6)
    assert state.history.finished == ["lab0", "lab1", "odd"]


@pytest.mark.parametrize(
    ("first_round", "reason"),
    [
        (crashing, "could not read or write"),
        (altered(pins={"net": "other"}), "not the ones this run pinned"),
        (altered(changes={"other": np.zeros(4, np.int16)}), "wrong names, shapes or types"),
        (altered(changes={"net": np.zeros(5, np.int16)}), "wrong names, shapes or types"),
        (altered(changes={"net": np.full(4, np.nan)}), "wrong names, shapes or types"),
        (altered(validation=np.zeros(3, int)), "wrong names, shapes or types"),
        (lambda *_: messages.Done(), "wrong names, shapes or types"),
    ],
)
def test_a_failing_lab_is_named_and_left_out_of_that_round_only(coordinate, capsys, first_round, reason):
    state = coordinate(first_round)
    first, second = state.history.rounds
    assert list(first.left_out) == ["odd"]
    assert reason in first.left_out["odd"]
    assert "Lab odd is left out of round 1" in capsys.readouterr().err
    assert not second.left_out
    assert state.offsets["net"] == pytest.approx(2 * CHANGE, abs=1e-5)
    assert "secret" not in state.history.model_dump_json()


def test_classes_of_a_lab_that_was_never_summed_do_not_count_as_trained(coordinate):
    trained = coordinate(crashing, rounds=1).trained
    assert names.in_sketch("lab0", trained)
    assert not names.in_sketch("odd", trained)


def test_an_oversized_sum_discards_the_round(coordinate):
    state = coordinate(altered(changes={"net": np.full(4, 20_000, np.int16)}))
    assert [bool(summary.server_steps) for summary in state.history.rounds] == [False, True]
    assert state.offsets["net"] == pytest.approx(CHANGE, abs=1e-5)


def test_the_trunk_that_most_labs_hold_is_pinned(coordinate):
    history = coordinate(pin=PIN.model_copy(update={"pretrained_sha256": "1" * 64})).history
    assert history.pins == {"net": PIN}
    assert list(history.unfinished) == ["odd"]


def test_a_round_that_no_lab_completes_stops_the_run(coordinate):
    with pytest.raises(FedleafError, match="No lab completed round 1"):
        coordinate(crashing, others=0)
