from typing import get_args

import numpy as np
import pytest
from scipy.special import softmax

from fedleaf_common.config.recipe import FusionRecipe
from fedleaf_common.fusion import selection, tuning
from fedleaf_common.fusion.metaheuristics import Optimiser


def tune(photos, skills, seed, fail_after=None, **recipe):
    """Members see the true class through noise. Returns the trials and the exchanges that the search used."""
    rng, calls = np.random.default_rng(seed), []
    truth = rng.integers(4, size=photos)
    logits = np.array(skills)[:, None, None] * np.eye(4)[truth] + rng.normal(size=(3, photos, 4))
    probabilities = softmax(3 * logits, axis=-1)

    def score(candidates):
        calls.append(candidates)
        return None if len(calls) == fail_after else selection.count(candidates, probabilities, truth)

    fixed = selection.fixed_candidates("abc", selection.member_sums(probabilities, truth))
    trials = selection.trials_of(fixed, selection.count(list(fixed.values()), probabilities, truth))
    return trials + tuning.tune_weights(trials, score, FusionRecipe(**recipe), seed), len(calls)


@pytest.mark.parametrize("optimiser", get_args(Optimiser))
def test_tuning_turns_down_a_useless_member_within_sixty_exchanges(optimiser):
    trials, exchanges = tune(1500, skills=(1.5, 1.5, 0), seed=0, optimiser=optimiser)
    chosen = selection.choose(trials)
    assert exchanges + 2 <= 60
    assert chosen.name.startswith("Tuned")
    assert chosen.fusion.weights[2] < min(chosen.fusion.weights[:2])


def test_a_few_photos_do_not_pick_a_rule_by_luck():
    runs = [tune(20, skills=(1, 1, 1), seed=seed)[0] for seed in range(15)]
    assert sum(min(trials, key=lambda trial: trial.cost).name != "Soft vote" for trials in runs) > 7
    assert {selection.choose(trials).name for trials in runs} == {"Soft vote"}


def test_the_search_stops_when_its_sums_stop_being_comparable():
    trials, exchanges = tune(50, skills=(1, 1, 0), seed=0, fail_after=3)
    assert exchanges == 3
    assert sum(trial.name.startswith("Tuned") for trial in trials) == 3


def test_a_recipe_that_names_its_rule_gets_it_even_from_a_few_photos():
    for rule in ("nonlinear", "weighted_average"):
        trials, _ = tune(20, skills=(1, 1, 1), seed=0, rule=rule)
        assert selection.choose(trials, rule).fusion.rule == rule
        assert [trial.fusion.rule for trial in trials if trial.name.startswith("Tuned")] == [rule]
