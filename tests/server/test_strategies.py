"""Flower's strategies in the server's rounds: their arithmetic, their state, and what is refused."""

import collections
import logging

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord
from flwr.serverapp import strategy as flower

from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_server import strategies
from scripted import CHANGE, KilledError, Scripted, labs_named

SIGNS = np.sign(CHANGE)


class Drifting(flower.FedAvg):
    """It adds a drift that depends on all that it remembers."""

    needs_each_update = False

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.rng = np.random.default_rng(0)
        self.drift = {}

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        self.calls += 1
        self.drift = {key: self.drift.get(key, 0) + self.calls * self.rng.random(2) / 1e4 for key in arrays}
        return ArrayRecord({key: Array(arrays[key].numpy() + self.drift[key]) for key in arrays}), metrics


class Watching(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        self.seen = [(reply.content["from"]["labs"], reply.content["metrics"]["num-examples"]) for reply in replies]
        return super().aggregate_train(server_round, replies)


def unlike_labs():
    labs = labs_named("abc")
    labs["b"].change = 2 * CHANGE
    labs["b"].weight = 2
    labs["c"].change = -2 * CHANGE
    return labs


def offset(state):
    return state.current.offsets["net"]


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("fedavg", {}, 2 * 0.75 * CHANGE),
        ("fedavgm", {"server_momentum": 0.5}, (1 + 1.5) * 0.75 * CHANGE),
        ("fedadagrad", {"eta": 0.01, "tau": 1e-9}, 0.01 * (1 + 0.5**0.5) * SIGNS),
        ("fedyogi", {"eta": 0.01, "tau": 1e-9}, 0.01 * (1 + 1.9 / 2**0.5) * SIGNS),
        ("fedmedian", {}, 2 * CHANGE),
        ("fedtrimmedavg", {"beta": 0.4}, 2 * CHANGE),
        ("multikrum", {}, 2 * 5 / 3 * CHANGE),
    ],
)
def test_two_rounds_end_where_the_published_rule_does(tmp_path, caplog, name, options, expected):
    caplog.set_level(logging.INFO)
    state = Scripted(tmp_path, unlike_labs()).coordinate(strategy=name, strategy_options=options)
    assert offset(state) == pytest.approx(expected, rel=2e-3, abs=1e-6)
    assert state.history.rounds[0].strategy.lower().startswith(name)
    assert not [record for record in caplog.records if record.name == "flwr"]


def test_krum_follows_one_of_the_labs_that_agree(tmp_path):
    labs = labs_named("abc") | labs_named("x", change=-2 * CHANGE)
    assert offset(Scripted(tmp_path, labs).coordinate(1, flower=flower.Krum())) == pytest.approx(CHANGE, abs=1e-5)


def test_masks_do_not_change_a_strategy_on_the_mean(tmp_path):
    plain = Scripted(tmp_path / "plain", unlike_labs()).coordinate(strategy="fedadam")
    masked = Scripted(tmp_path / "masked", unlike_labs(), masked=True).coordinate(strategy="fedadam")
    assert offset(plain).tolist() == offset(masked).tolist()
    assert np.sign(offset(plain)).tolist() == SIGNS.tolist()


@pytest.mark.parametrize("make", [flower.FedAdam, lambda: flower.FedAvgM(server_momentum=0.9), Drifting])
def test_a_resumed_run_and_a_reused_object_give_the_same_weights(tmp_path, make):
    def kill(lab, step, round_number):
        if round_number == 3:
            raise KilledError

    strategy = make()
    described = strategies.describe(strategy)
    with pytest.raises(KilledError):
        Scripted(tmp_path / "stopped", unlike_labs(), fault=kill).coordinate(3, flower=strategy)
    resumed = Scripted(tmp_path / "stopped", unlike_labs()).coordinate(3, flower=make())
    whole = Scripted(tmp_path / "whole", unlike_labs()).coordinate(3, flower=strategy)
    assert offset(resumed).tolist() == offset(whole).tolist()
    assert strategies.describe(strategy) == described
    assert resumed.next_season().current.strategy_state == {}


def test_a_collapse_takes_the_momentum_back_too(tmp_path):
    def score(offsets):
        return (5, 40) if offsets and offsets["net"][1] else (36, 40)

    def poison(request, arrays):
        bad = {"tail/net": np.array([0, 1000], np.int16), "energy/tail/net": np.array([1000**2])}
        return arrays | bad if request.number == 2 else arrays

    labs = labs_named("ab", score=score) | labs_named("x", score=score, alter=poison)
    state = Scripted(tmp_path, labs).coordinate(4, flower=flower.FedAvgM(server_momentum=0.5))
    assert [summary.fate for summary in state.history.rounds] == ["kept", "undone", "undone", "kept"]
    assert offset(state) == pytest.approx(2.5 * CHANGE, abs=1e-5)


def test_a_subclass_gets_each_update_unless_it_says_that_the_mean_will_do(tmp_path):
    class OnTheMean(Watching):
        needs_each_update = False

    class Peeking(OnTheMean):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies)

    each = Watching()
    mean = OnTheMean()
    Scripted(tmp_path / "each", unlike_labs()).coordinate(1, flower=each)
    Scripted(tmp_path / "mean", unlike_labs()).coordinate(1, flower=mean)
    assert each.seen == [(["a"], 1), (["b"], 2), (["c"], 1)]
    assert mean.seen == [(["a", "b", "c"], 4)]
    assert strategies.needs_each_update(Peeking())


def test_the_median_of_a_part_is_over_the_labs_that_train_it(tmp_path):
    labs = labs_named("a") | labs_named("pq", parts=("projection",), change=2 * CHANGE)
    state = Scripted(tmp_path / "stock", labs).coordinate(1, strategy="fedmedian")
    assert offset(state) == pytest.approx([1e-3, 0, -2e-3, 0], abs=1e-5)
    with pytest.raises(FedleafError, match="do not all train the same weights"):
        Scripted(tmp_path / "own", labs).coordinate(1, flower=Watching())


def test_state_that_cannot_be_stored_is_named(tmp_path, capsys):
    strategy = flower.FedAvg()
    strategy.optimiser = object()
    Scripted(tmp_path, labs_named("ab")).coordinate(1, flower=strategy)
    assert "will not get their values back: optimiser." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("strategy", "settings", "reason"),
    [
        (flower.FedMedian(), {"masking": True}, "needs each lab's update, and masks"),
        (Watching(), {"masking": True}, "set needs_each_update = False"),
        (flower.FedAvg(fraction_train=0.5), {}, "share=0.5"),
        (flower.FedProx(proximal_mu=0.1), {}, "fedprox-local-heads"),
        (flower.DifferentialPrivacyServerSideFixedClipping(flower.FedAvg(), 1.0, 1.0, 3), {}, "Give epsilon"),
        (flower.FedAvg, {}, "Give an instance"),
        (flower.FedAvg(), {"strategy": "fedadam"}, "two strategies"),
        (None, {"strategy": "adam"}, "no strategy adam"),
        (None, {"strategy": "fedadam", "strategy_options": {"lr": 1}}, "It takes eta"),
        (None, {"strategy": "fedadam", "strategy_options": {"beta_1": 1}}, "less than 1"),
        (None, {"strategy_options": {"eta": 1}}, "Add --strategy"),
    ],
)
def test_what_cannot_be_honoured_is_refused(strategy, settings, reason):
    with pytest.raises(FedleafError, match=reason):
        strategies.require_usable(strategy, Settings(**settings))


class Configuring(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["lr"] = 0.1
        return super().configure_train(server_round, arrays, config, grid)


@pytest.mark.parametrize(
    ("strategy", "reason"),
    [(Configuring(), "would send the labs lr"), (flower.FedAvg(min_available_nodes=5), "min_available_nodes=5")],
)
def test_what_only_a_round_can_show_is_refused_before_any_lab_trains(tmp_path, strategy, reason):
    labs = labs_named("abc")
    with pytest.raises(FedleafError, match=reason):
        Scripted(tmp_path, labs).coordinate(flower=strategy)
    assert labs["a"].trained == []


def test_a_strategy_that_gives_no_weights_skips_the_round(tmp_path):
    with pytest.raises(FedleafError, match="never gave new weights"):
        Scripted(tmp_path, labs_named("ab")).coordinate(1, flower=flower.Bulyan())


def test_a_description_tells_settings_apart():
    assert strategies.describe(flower.FedTrimmedAvg(beta=0.1)) == "FedTrimmedAvg(beta=0.1)"
    assert strategies.describe(flower.FedAdam(eta=0.01)) != strategies.describe(flower.FedAdam(eta=0.02))


def test_a_subclass_with_momentum_works_when_no_lab_trains_the_tail(tmp_path):
    class Own(flower.FedAvgM):
        def aggregate_train(self, server_round, replies):
            return super().aggregate_train(server_round, replies)

    own, stock = (
        Scripted(tmp_path / kind.__name__, labs_named("ab", parts=("projection",))).coordinate(
            2, flower=kind(server_momentum=0.5)
        )
        for kind in (Own, flower.FedAvgM)
    )
    assert offset(own).any()
    assert offset(own) == pytest.approx(offset(stock), rel=2e-3)


def test_an_attribute_that_could_not_be_stored_has_its_first_value_after_a_resume(tmp_path):
    class Lazy(flower.FedAvg):
        def __init__(self):
            super().__init__()
            self.calls = None

        def aggregate_train(self, server_round, replies):
            self.calls = self.calls or collections.Counter()
            self.calls["rounds"] += 1
            return super().aggregate_train(server_round, replies)

    Scripted(tmp_path, labs_named("ab")).coordinate(1, flower=Lazy())
    resumed = Lazy()
    Scripted(tmp_path, labs_named("ab")).coordinate(3, flower=resumed)
    assert resumed.calls == {"rounds": 2}


def test_krum_is_refused_where_it_could_only_take_the_first_lab(tmp_path):
    with pytest.raises(FedleafError, match="needs 3 labs"):
        Scripted(tmp_path, labs_named("ab")).coordinate(strategy="krum")
