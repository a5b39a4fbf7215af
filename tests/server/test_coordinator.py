"""Rounds, their checks, and the return to good weights."""

import numpy as np
import pytest

from fedleaf_common.classes import names
from fedleaf_common.errors import FedleafError
from fedleaf_server import collapse
from scripted import CHANGE, PIN, Scripted, labs_named


def in_round(number, **changed):
    return lambda request, arrays: arrays | changed if request.number == number else arrays


def crashing(request, arrays):
    if request.number == 1:
        raise OSError("/home/someone/secret.jpg")
    return arrays


@pytest.mark.parametrize("masked", [False, True])
def test_two_rounds_move_the_tail_twice(tmp_path, masked):
    state = Scripted(tmp_path, labs_named("abc"), masked=masked).coordinate()
    assert state.current.offsets["net"] == pytest.approx(2 * CHANGE, abs=1e-5)
    assert state.history.rounds[1].validation == (3, 6)
    assert state.history.finished == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (crashing, "could not read or write"),
        (in_round(1, other=np.zeros(2, np.int16)), "wrong names, shapes or types"),
        (in_round(1, **{"tail/net": np.zeros(5, np.int16)}), "wrong names, shapes or types"),
        (in_round(1, **{"tail/net": np.full(2, np.nan)}), "wrong names, shapes or types"),
        (in_round(1, validation=np.zeros(3, int)), "wrong names, shapes or types"),
    ],
)
def test_a_failing_lab_is_named_and_left_out_of_that_round_only(tmp_path, capsys, alter, reason):
    state = Scripted(tmp_path, labs_named("ab") | labs_named("x", alter=alter)).coordinate()
    first, second = state.history.rounds
    assert list(first.left_out) == ["x"]
    assert reason in first.left_out["x"]
    assert "Lab x is left out of round 1" in capsys.readouterr().err
    assert not second.left_out
    assert state.current.offsets["net"] == pytest.approx(2 * CHANGE, abs=1e-5)
    assert "secret" not in state.history.model_dump_json()


def test_classes_of_a_lab_that_was_never_summed_do_not_count_as_trained(tmp_path):
    labs = labs_named("ab") | labs_named("x", alter=crashing)
    trained = Scripted(tmp_path, labs).coordinate(rounds=1).current.trained
    assert names.in_sketch("a", trained)
    assert not names.in_sketch("x", trained)
    assert (labs["a"].delivered.contributed, labs["x"].delivered.contributed) == (("net",), ())


@pytest.mark.parametrize("masked", [False, True])
def test_an_oversized_sum_discards_the_round(tmp_path, masked):
    labs = labs_named("ab") | labs_named("x", alter=in_round(1, **{"tail/net": np.full(2, 20_000, np.int16)}))
    state = Scripted(tmp_path, labs, masked=masked).coordinate()
    assert [summary.fate for summary in state.history.rounds] == ["oversized", "kept"]
    assert state.current.offsets["net"] == pytest.approx(CHANGE, abs=1e-5)


def poisoned_labs(honest, number):
    def score(offsets):
        return (5, 40) if offsets and offsets["net"][1] else (36, 40)

    poison = {"tail/net": np.array([0, 1000], np.int16), "energy/tail/net": np.array([1000**2])}
    return labs_named(honest, score=score) | labs_named("x", score=score, alter=in_round(number, **poison))


@pytest.mark.parametrize(
    ("poisoned", "fates"),
    [(2, ["kept", "undone", "undone", "kept"]), (4, ["kept", "kept", "kept", "undone"])],
    ids=["a middle round", "the last round"],
)
@pytest.mark.parametrize("honest", ["bc", "abcde"], ids=["all there", "other circles"])
def test_a_collapse_returns_to_the_last_good_round(tmp_path, poisoned, fates, honest):
    labs = poisoned_labs(honest, poisoned)
    run = Scripted(tmp_path, labs, masked=True, away=lambda lab, number: lab == "a" and number > poisoned)
    assert [summary.fate for summary in run.coordinate(rounds=4).history.rounds] == fates
    assert labs["b"].delivered.offsets["net"] == pytest.approx(fates.count("kept") * CHANGE, abs=2e-5)


def test_a_collapse_is_undone_once_a_circle_is_whole_again(tmp_path):
    run = Scripted(tmp_path, poisoned_labs("abc", 2), masked=True, away=lambda *at: at == ("a", 3))
    assert [s.fate for s in run.coordinate(rounds=5).history.rounds] == ["kept", "undone", "undone", "undone", "kept"]


def test_sampled_labs_without_masks_notice_a_collapse_by_their_own_falls(tmp_path):
    rounds = (
        Scripted(tmp_path, poisoned_labs("abc", 2)).coordinate(4, lambda n: "bcx" if n < 3 else "abc").history.rounds
    )
    assert [summary.fate for summary in rounds] == ["kept", "undone", "undone", "kept"]


def test_sampled_labs_under_masks_are_not_judged_by_other_labs_counts(tmp_path):
    labs = labs_named("abc", score=lambda _: (36, 40)) | labs_named("def", score=lambda _: (5, 40))
    rounds = Scripted(tmp_path, labs, masked=True).coordinate(3, lambda n: "abc" if n % 2 else "def").history.rounds
    assert [summary.fate for summary in rounds] == ["kept"] * 3


@pytest.mark.parametrize(
    ("score", "best", "noise", "health"),
    [
        ((50, 100), (90, 100), 0, "collapsed"),
        ((80, 100), (90, 100), 0, "doubtful"),
        ((88, 100), (90, 100), 0, "good"),
        ((5, 10), (9, 10), 0, "doubtful"),
        ((50, 100), (90, 100), 30**2, "doubtful"),
        ((-(10**9), 100), (90, 100), 0, "doubtful"),
        ((90, 100), (10**5, 100), 0, "good"),
    ],
)
def test_only_a_fall_that_luck_and_noise_cannot_explain_is_a_collapse(score, best, noise, health):
    assert collapse.judge(score, [(10, 100), best], noise) == health


def test_a_backbone_that_too_few_labs_hold_alike_stays_local(tmp_path, capsys):
    other = PIN.model_copy(update={"pretrained_sha256": "1" * 64})
    labs = labs_named("ab", pins={"net": PIN, "rare": PIN}) | labs_named("c") | labs_named("x", pins={"net": other})
    history = Scripted(tmp_path, labs, masked=True).coordinate().history
    assert history.pins == {"net": PIN}
    assert history.rounds[0].summed == {array: list("abc") for array in ("tail/net", "projection/net")}
    assert (labs["x"].trained, labs["x"].delivered.offsets) == ([], {})
    assert history.finished == ["a", "b", "c", "x"]
    assert "rare stays local" in capsys.readouterr().err


def test_a_tail_that_only_two_labs_train_is_never_summed(tmp_path):
    state = Scripted(tmp_path, labs_named("ab") | labs_named("p", parts=("projection",)), masked=True).coordinate()
    assert state.history.rounds[0].summed == {"projection/net": list("abp")}
    assert state.current.offsets["net"] == pytest.approx([0, 0, -2e-3, 0], abs=1e-5)


def test_a_round_that_no_lab_completes_is_not_counted(tmp_path):
    with pytest.raises(FedleafError, match="Too few labs completed round 1"):
        Scripted(tmp_path, labs_named("x", alter=crashing)).coordinate()


def test_the_median_ignores_one_lab_that_pulls_the_other_way(tmp_path):
    labs = labs_named("abc")
    labs["b"].weight, labs["c"].change = 2, -4 * CHANGE
    state = Scripted(tmp_path, labs).coordinate(rounds=1, method="median")
    assert np.allclose(state.current.offsets["net"], CHANGE, atol=1e-5)
