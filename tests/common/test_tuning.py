from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from fedleaf_client.privacy.masking import MAX_CANDIDATES
from fedleaf_common.config.recipe import FusionRecipe
from fedleaf_common.fusion import metaheuristics, selection, tuning
from fedleaf_common.fusion.metaheuristics import Optimiser
from fedleaf_common.fusion.rules import RULES, Fusion, fuse, soft_vote
from fedleaf_common.metrics import classification
from fedleaf_common.metrics.significance import disagreements


def tune(photos, skills, seed, fail_after=None, *, alike=False, **recipe):
    """Members see the true class through noise. Returns the trials, and the candidates of each exchange."""
    rng, calls = np.random.default_rng(seed), []
    truth = rng.integers(4, size=photos)
    logits = np.array(skills)[:, None, None] * np.eye(4)[truth] + rng.normal(
        size=(1 if alike else len(skills), photos, 4)
    )
    probabilities = softmax(3 * logits, axis=-1)

    def score(candidates):
        calls.append(candidates)
        return None if len(calls) == fail_after else selection.count(candidates, probabilities, truth)

    fixed = selection.fixed_candidates("abcdefghijklmnop"[: len(skills)], selection.member_sums(probabilities, truth))
    trials = selection.trials_of(fixed, selection.count(list(fixed.values()), probabilities, truth))
    return trials + tuning.tune_weights(trials, score, FusionRecipe(**recipe), seed), calls


@pytest.mark.parametrize("optimiser", get_args(Optimiser))
def test_tuning_turns_down_a_useless_member_within_five_exchanges(optimiser):
    trials, exchanges = tune(1500, skills=(1.5, 1.5, 0), seed=0, optimiser=optimiser)
    chosen = selection.choose(trials)
    assert len(exchanges) + 2 <= 5
    assert chosen.name.startswith("Tuned")
    assert chosen.fusion.weights[2] < min(chosen.fusion.weights[:2])


def test_a_few_photos_do_not_pick_a_rule_by_luck():
    runs = [tune(20, skills=(1, 1, 1), seed=seed)[0] for seed in range(15)]
    assert sum(min(trials, key=lambda trial: trial.cost).name != "Soft vote" for trials in runs) > 7
    assert {selection.choose(trials).name for trials in runs} == {"Soft vote"}


def test_the_search_stops_when_its_sums_stop_being_comparable():
    trials, exchanges = tune(500, skills=(1.5, 1.5, 0), seed=0, fail_after=2)
    assert len(exchanges) == 2
    assert sum(trial.name.startswith("Tuned") for trial in trials) == 3


def test_a_recipe_that_names_its_rule_gets_it_even_from_a_few_photos():
    for rule in ("nonlinear", "weighted_average"):
        trials, _ = tune(20, skills=(1, 1, 1), seed=0, rule=rule)
        assert selection.choose(trials, rule).fusion.rule == rule
        assert [trial.fusion.rule for trial in trials if trial.name.startswith("Tuned")] == [rule]


@pytest.mark.parametrize("members", [3, 16])
def test_each_exchange_holds_the_whole_population_of_every_search_within_the_labs_limit(members):
    trials, exchanges = tune(600, skills=(1.5, 1.5, *[0] * (members - 2)), seed=0)
    assert [len(candidates) for candidates in exchanges] == [60, 60, 60]
    assert {fusion.rule for fusion in exchanges[-1]} == {"weighted_average", "fuzzy_rank", "nonlinear"}
    assert len(trials) + tuning.MAX_SEARCHED <= MAX_CANDIDATES


@pytest.mark.parametrize("optimiser", ["wsa", "irv-wsa", "ppbo", "differential-evolution"])
def test_generations_come_nearer_to_a_minimum_than_random_points_do(optimiser):
    def best(name, seed):
        search = metaheuristics.search_by_generations(name, np.empty((0, 6)), np.random.default_rng(seed), 20)
        costs = [((next(search) - 0.3) ** 2).sum(1)]
        for _ in range(5):
            costs.append(((search.send(costs[-1]) - 0.3) ** 2).sum(1))
        return np.concatenate(costs).min()

    medians = {name: np.median([best(name, seed) for seed in range(40)]) for name in (optimiser, "random")}
    assert medians[optimiser] < medians["random"]


def test_no_search_begins_where_the_members_agree_or_the_mistakes_are_few():
    trials, exchanges = tune(500, skills=(1, 1, 1), seed=0, alike=True)
    assert trials[0].mistakes > 100
    assert not exchanges
    trials, exchanges = tune(100, skills=(2, 2, 2), seed=0)
    assert 0 < trials[0].mistakes < 5
    assert not exchanges


def test_the_search_ends_after_a_generation_in_which_no_candidate_shows_promise():
    trials, exchanges = tune(500, skills=(1, 1, 1), seed=0)
    assert len(exchanges) == 1
    assert selection.choose(trials).name == "Soft vote"


@given(st.integers(0, 10**6), st.integers(0, 30))
def test_counting_many_candidates_at_once_agrees_with_fusing_each(seed, photos):
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(np.ones(4), (3, photos))
    truth = rng.integers(4, size=photos)
    candidates = [
        Fusion(rule=rule, weights=weights, means=rng.random(3), deviations=rng.random(3) / 10)
        for rule in RULES
        for weights in ((1, 1, 1), (0, 0, 0))
    ]
    candidates += [fusion.model_copy(update={"weights": tuple(rng.random(3).round(1))}) for fusion in candidates]
    baseline = fuse(soft_vote(3), probabilities).argmax(-1) == truth
    for candidate, row in zip(candidates, selection.count(candidates, probabilities, truth), strict=True):
        answers = fuse(candidate, probabilities).argmax(-1)
        pooled = classification.one_vs_rest(classification.confusion_matrix(truth, answers, 4)).sum(0)
        assert row.tolist() == [*pooled, *disagreements(answers == truth, baseline)]
