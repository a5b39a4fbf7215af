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
from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.privacy import dp_sgd, noise
from fedleaf_client.privacy.accounting import Cost, epsilon_of, least_noise, order_for
from fedleaf_client.privacy.dp_trainer import DpTrainer
from fedleaf_client.privacy.ledger import Entry, Ledger
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common.config.recipe import load_recipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.messages import Failure, LabError
from support import CLASSES, MOBILENET, make_lab

ROUNDS = 3


@pytest.fixture(scope="module")
def trainer(tmp_path_factory, recipe):
    root = tmp_path_factory.mktemp("private")
    lab = split.split(read_dataset(make_lab(root / "lab", CLASSES[:3], train=16), Progress()))
    extractor = support.extractor(load_recipe(recipe), root / "cache", rounds=ROUNDS, epsilon=3, bfloat16=False)
    return LocalTrainer(lab, extractor)


def weights(trainer, value=0.0):
    return {MOBILENET: np.full(trainer.extractor.backbones[MOBILENET].pin.length, value, np.float16)}


def started(trainer, home, run="first", epsilon=3):
    return DpTrainer(trainer, Ledger(home, epsilon, 1e-5), run, home)


def whole_run(trainer, home, **options):
    for number in range(1, ROUNDS + 1):
        releases, offsets = started(trainer, home, **options), weights(trainer, number * 1e-5)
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


def test_one_photo_moves_the_clipped_sum_by_at_most_the_bound_that_scales_the_noise(trainer, monkeypatch):
    sums, deviations, gaussian = [], [], noise.gaussian
    monkeypatch.setattr(noise, "gaussian", lambda deviation, *s: deviations.append(deviation) or 0 * gaussian(1, *s))
    monkeypatch.setattr(dp_sgd, "_as_change", lambda noisy, *_: sums.append(noisy.detach().numpy()))
    photos = trainer.dataset.on("train")
    assert len(photos) > 32, "more than one batch"
    for sample in (photos, photos[1:], []):
        dp_sgd.step(trainer, weights(trainer), {}, sample, 1, noise_multiplier=2)
    assert len(deviations) == 3
    assert np.linalg.norm(sums[0] - sums[1]) == pytest.approx(deviations[0] / 2, rel=1e-3)
    assert not sums[2].any()


def test_weights_that_overflow_on_a_photo_show_in_no_error(trainer):
    changes, loss = dp_sgd.step(trainer, weights(trainer, 6e4), {}, trainer.dataset.on("train"), 1, 1)
    assert np.isfinite([*changes[MOBILENET], loss]).all()


def test_a_step_with_little_noise_learns(trainer):
    photos = trainer.dataset.on("train")
    step = dp_sgd.step(trainer, weights(trainer), {}, photos, 1, noise_multiplier=0.01)[0][MOBILENET]
    moved = {MOBILENET: np.pad(step, (len(weights(trainer)[MOBILENET]) - len(step), 0))}
    assert (trainer.logits(moved, {}, photos)[0].argmax(-1) == trainer.truth(photos)).mean() > 0.6


def test_a_repeated_question_gets_the_same_answer_and_costs_nothing_more(trainer, tmp_path):
    offsets = weights(trainer, 1e-5)

    def answers():
        releases = started(trainer, tmp_path)
        change = releases.train(offsets, 1, {})[0][MOBILENET]
        assert not change[trainer.extractor.backbones[MOBILENET].pin.parts["tail"]].any()
        return releases.photos, change.tobytes(), releases.counts((5, 9), offsets), releases.spend()

    assert answers() == answers()
    assert [entry.cost.pool for entry in Ledger(tmp_path, 3, 1e-5).entries.values()] == ["train", "train", "validation"]


def test_a_round_that_a_crash_left_unpaid_is_sent_only_with_the_noise_that_is_charged(trainer, tmp_path, monkeypatch):
    used, step = [], dp_sgd.step
    monkeypatch.setattr(dp_sgd, "step", lambda *arguments: used.append(arguments[-1]) or step(*arguments))
    generous = started(trainer, tmp_path, epsilon=8)
    with patch.object(Ledger, "charge", side_effect=OSError), pytest.raises(OSError):
        generous.train(weights(trainer), 1, {})
    started(trainer, tmp_path, epsilon=3).train(weights(trainer), 1, {})
    assert Ledger(tmp_path, 3, 1e-5).costs[-1].noise == used[-1] > used[0]


def test_a_budget_lowered_in_mid_run_is_spread_over_the_remaining_rounds(trainer, tmp_path):
    for number, epsilon in enumerate((4, 3, 3), 1):
        started(trainer, tmp_path, epsilon=epsilon).train(weights(trainer, number * 1e-5), number, {})
    assert 2.97 < Ledger(tmp_path, 3, 1e-5).spend().epsilon <= 3


def test_a_run_uses_its_budget_and_then_the_lab_stops_in_this_run_and_the_next(trainer, tmp_path):
    releases = whole_run(trainer, tmp_path)
    assert 2.97 < releases.spend().epsilon <= 3
    with pytest.raises(LabError, match="budget is spent") as caught:
        releases.train(weights(trainer, 9e-5), ROUNDS, {})
    assert caught.value.failure == Failure.BUDGET
    with pytest.raises(LabError, match="budget is spent"):
        [releases.counts((5, 9), weights(trainer, value * 1e-4)) for value in range(1, 4)]
    with pytest.raises(FedleafError, match="budget is spent"):
        started(trainer, tmp_path, run="second")
    assert 4.9 < whole_run(trainer, tmp_path, run="second", epsilon=5).spend().epsilon <= 5


def test_copies_of_a_photo_count_as_one(trainer, tmp_path, monkeypatch):
    root = shutil.copytree(trainer.dataset.root, tmp_path / "lab")
    for photo in list(root.glob("train/*/*.jpg")):
        shutil.copy(photo, photo.with_stem(f"copy of {photo.stem}"))
    doubled, samples, step = (
        LocalTrainer(split.split(read_dataset(root, Progress())), trainer.extractor),
        [],
        dp_sgd.step,
    )
    monkeypatch.setattr(dp_sgd, "step", lambda *arguments: samples.append(arguments[3]) or step(*arguments))
    started(doubled, tmp_path).train(weights(trainer), 1, {})
    assert (len(samples[0]), len(doubled.validation)) == (len(trainer.dataset.on("train")), len(trainer.validation))


def test_a_stage_that_mixes_photos_is_refused(trainer, tmp_path):
    with trainer.extractor.backbones[MOBILENET].using(weights(trainer)[MOBILENET]) as model:
        mixing = model.tail.register_forward_hook(lambda module, inputs, output: output - output.mean(0))
    with mixing, pytest.raises(FedleafError, match="mixes the photos"):
        started(trainer, tmp_path)


def test_a_class_of_one_photo_is_refused(trainer, tmp_path):
    lab = trainer.dataset
    spare = [photo for photo in lab.on("train") if photo.label == 0][1:]
    lone = LocalTrainer(
        replace(lab, photos=tuple(photo for photo in lab.photos if photo not in spare)), trainer.extractor
    )
    with pytest.raises(FedleafError, match="one training photo of"):
        started(lone, tmp_path)
