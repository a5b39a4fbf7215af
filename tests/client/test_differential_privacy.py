import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from opacus.accountants import RDPAccountant
from scipy import stats

import support
from fedleaf_client.data import split
from fedleaf_client.data.dataset import read_collection
from fedleaf_client.privacy import dp_sgd, noise
from fedleaf_client.privacy.accounting import Cost, epsilon_of, least_noise, order_for
from fedleaf_client.privacy.dp_trainer import Releases
from fedleaf_client.privacy.ledger import Entry, Ledger
from fedleaf_client.training.trainer import Learner
from fedleaf_common.config.recipe import load_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.messages import Failure, LabError
from support import CLASSES, MOBILENET, make_lab

ROUNDS = 3


@pytest.fixture(scope="module")
def learner(tmp_path_factory, recipe):
    root = tmp_path_factory.mktemp("private")
    lab = split.split(read_collection(make_lab(root / "lab", CLASSES[:3], train=16), Progress()))
    workshop = support.workshop(load_recipe(recipe), root / "cache", rounds=ROUNDS, epsilon=3, bfloat16=False)
    return Learner(lab, workshop)


def weights(learner, value=0.0):
    return {MOBILENET: np.full(learner.workshop.backbones[MOBILENET].pin.length, value, np.float16)}


def started(learner, home, run="first", epsilon=3):
    return Releases(learner, Ledger(home, epsilon, 1e-5), run, home)


def whole_run(learner, home, **options):
    for number in range(1, ROUNDS + 1):
        releases, offsets = started(learner, home, **options), weights(learner, number * 1e-5)
        releases.train(offsets, number, {})
        releases.counts((5, 9), offsets)
    return releases


def test_noise_is_gaussian_and_no_seed_repeats_it():
    draws = []
    for _ in range(2):
        np.random.seed(0)
        torch.manual_seed(0)
        draws.append(noise.gaussian(3, 20_000))
    assert stats.kstest(draws[0], "norm", (0, 3)).pvalue > 1e-9
    assert not np.isin(*draws).any()


def test_costs_add_up_as_in_opacus_and_pools_only_between_runs():
    accountant = RDPAccountant()
    accountant.history = [(2.0, 0.1, 50)]
    epsilon, order = accountant.get_privacy_spent(delta=1e-5)
    assert epsilon_of([Cost("1", "train", 2.0, 0.1)] * 50, 1e-5, order) == pytest.approx(epsilon)
    train, validation = Cost("1", "train", 3), Cost("1", "validation", 3)
    assert epsilon_of([train, validation], 1e-5, 8) == epsilon_of([train], 1e-5, 8)
    assert epsilon_of([train, validation._replace(run="2")], 1e-5, 8) == epsilon_of([train, train], 1e-5, 8)


def test_the_renyi_order_is_fixed_before_any_release(tmp_path):
    sampled = Cost("1", "train", 0.75, 0.01)
    assert epsilon_of([sampled], 1e-5, 6) < 3 < epsilon_of([sampled], 1e-5, order_for(3, 1e-5))
    with pytest.raises(LabError, match="budget is spent"):
        Ledger(tmp_path, 3, 1e-5).require(sampled)
    Ledger(tmp_path, 3, 1e-5).charge("size", Entry(what="size", cost=Cost("1", "train", 2)))
    assert Ledger(tmp_path, 3, 1e-5).order == order_for(3, 1e-5) == 8


def test_a_budget_of_format_1_keeps_what_was_left_of_it(tmp_path):
    """Half of a large lab's run, planned at the order that suited it."""
    cost = Cost("1", "train", least_noise(lambda s: [Cost("1", "train", s, 0.01)] * 16, 3, 1e-5, 5), 0.01)
    entries = {str(n): {"what": f"round {n}", "cost": cost} for n in range(8)}
    (tmp_path / "budget.json").write_text(json.dumps({"format": 1, "entries": entries}))
    for number in range(8, 16):
        Ledger(tmp_path, 3, 1e-5).charge(str(number), Entry(what=f"round {number}", cost=cost))
    assert 2.9 < Ledger(tmp_path, 3, 1e-5).spend().epsilon <= 3


def test_one_photo_moves_the_clipped_sum_by_at_most_the_bound_that_scales_the_noise(learner, monkeypatch):
    sums, deviations, gaussian = [], [], noise.gaussian
    monkeypatch.setattr(noise, "gaussian", lambda deviation, *s: deviations.append(deviation) or 0 * gaussian(1, *s))
    monkeypatch.setattr(dp_sgd, "_as_change", lambda noisy, *_: sums.append(noisy.detach().numpy()))
    photos = learner.collection.on("train")
    assert len(photos) > 32, "more than one batch"
    for sample in (photos, photos[1:], []):
        dp_sgd.step(learner, weights(learner), {}, sample, 1, noise_multiplier=2)
    assert len(deviations) == 3
    assert np.linalg.norm(sums[0] - sums[1]) == pytest.approx(deviations[0] / 2, rel=1e-3)
    assert not sums[2].any()


def test_weights_that_overflow_on_a_photo_show_in_no_error(learner):
    changes, loss = dp_sgd.step(learner, weights(learner, 6e4), {}, learner.collection.on("train"), 1, 1)
    assert np.isfinite([*changes[MOBILENET], loss]).all()


def test_a_step_with_little_noise_learns(learner):
    photos = learner.collection.on("train")
    step = dp_sgd.step(learner, weights(learner), {}, photos, 1, noise_multiplier=0.01)[0][MOBILENET]
    moved = {MOBILENET: np.pad(step, (len(weights(learner)[MOBILENET]) - len(step), 0))}
    assert (learner.logits(moved, {}, photos)[0].argmax(-1) == learner.truth(photos)).mean() > 0.6


def test_a_repeated_question_gets_the_same_answer_and_costs_nothing_more(learner, tmp_path):
    offsets = weights(learner, 1e-5)

    def answers():
        releases = started(learner, tmp_path)
        change = releases.train(offsets, 1, {})[0][MOBILENET]
        assert not change[learner.workshop.backbones[MOBILENET].pin.parts["tail"]].any()
        return releases.photos, change.tobytes(), releases.counts((5, 9), offsets), releases.spend()

    assert answers() == answers()
    assert [entry.cost.pool for entry in Ledger(tmp_path, 3, 1e-5).entries.values()] == ["train", "train", "validation"]


def test_a_round_that_a_crash_left_unpaid_is_sent_only_with_the_noise_that_is_charged(learner, tmp_path, monkeypatch):
    used, step = [], dp_sgd.step
    monkeypatch.setattr(dp_sgd, "step", lambda *arguments: used.append(arguments[-1]) or step(*arguments))
    generous = started(learner, tmp_path, epsilon=8)
    with patch.object(Ledger, "charge", side_effect=OSError), pytest.raises(OSError):
        generous.train(weights(learner), 1, {})
    started(learner, tmp_path, epsilon=3).train(weights(learner), 1, {})
    assert Ledger(tmp_path, 3, 1e-5).costs[-1].noise == used[-1] > used[0]


def test_a_budget_lowered_in_mid_run_is_spread_over_the_remaining_rounds(learner, tmp_path):
    for number, epsilon in enumerate((4, 3, 3), 1):
        started(learner, tmp_path, epsilon=epsilon).train(weights(learner, number * 1e-5), number, {})
    assert 2.97 < Ledger(tmp_path, 3, 1e-5).spend().epsilon <= 3


def test_a_run_uses_its_budget_and_then_the_lab_stops_in_this_run_and_the_next(learner, tmp_path):
    releases = whole_run(learner, tmp_path)
    assert 2.97 < releases.spend().epsilon <= 3
    with pytest.raises(LabError, match="budget is spent") as caught:
        releases.train(weights(learner, 9e-5), ROUNDS, {})
    assert caught.value.failure == Failure.BUDGET
    with pytest.raises(LabError, match="budget is spent"):
        [releases.counts((5, 9), weights(learner, value * 1e-4)) for value in range(1, 4)]
    with pytest.raises(FedleafError, match="budget is spent"):
        started(learner, tmp_path, run="second")
    assert 4.9 < whole_run(learner, tmp_path, run="second", epsilon=5).spend().epsilon <= 5


def test_copies_of_a_photo_count_as_one(learner, tmp_path, monkeypatch):
    root = shutil.copytree(learner.collection.root, tmp_path / "lab")
    for photo in list(root.glob("train/*/*.jpg")):
        shutil.copy(photo, photo.with_stem(f"copy of {photo.stem}"))
    doubled, samples, step = Learner(split.split(read_collection(root, Progress())), learner.workshop), [], dp_sgd.step
    monkeypatch.setattr(dp_sgd, "step", lambda *arguments: samples.append(arguments[3]) or step(*arguments))
    started(doubled, tmp_path).train(weights(learner), 1, {})
    assert (len(samples[0]), len(doubled.validation)) == (len(learner.collection.on("train")), len(learner.validation))


def test_a_stage_that_mixes_photos_is_refused(learner, tmp_path):
    tail = learner.workshop.backbones[MOBILENET].tail
    mixing = tail.register_forward_hook(lambda module, inputs, output: output - output.mean(0))
    with mixing, pytest.raises(FedleafError, match="mixes the photos"):
        started(learner, tmp_path)


def test_a_class_of_one_photo_is_refused(learner, tmp_path):
    lab = learner.collection
    spare = [photo for photo in lab.on("train") if photo.label == 0][1:]
    lone = Learner(replace(lab, photos=tuple(photo for photo in lab.photos if photo not in spare)), learner.workshop)
    with pytest.raises(FedleafError, match="one training photo of"):
        started(lone, tmp_path)
