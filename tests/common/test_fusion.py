from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedleaf_common.config.recipe import FusionRecipe
from fedleaf_common.fusion import rules, selection
from fedleaf_common.fusion.rules import Fusion, fuse, fuzzy_rank_penalty, nonlinear_penalty, scores, soft_vote

WORKED = np.array([[[0.48, 0.44, 0.08]], [[0.30, 0.50, 0.20]], [[0.70, 0.25, 0.05]]])
EQUAL, MEANS, DEVIATIONS = (1, 1, 1), (0.80, 0.75, 0.50), (0.057, 0.069, 0.045)


def rule(name, weights=EQUAL, means=MEANS, deviations=DEVIATIONS):
    return Fusion(rule=name, weights=weights, means=means, deviations=deviations)


@pytest.mark.parametrize(("member", "expected"), [(0, 0.019572), (1, 0.032421), (2, 0.007269)])
def test_nonlinear_penalty_of_each_learner(member, expected):
    penalty = nonlinear_penalty(WORKED[member, 0, 0], MEANS[member], DEVIATIONS[member], monotone=False)
    assert penalty == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("fusion", "expected", "winner"),
    [
        (rule("nonlinear_literal"), (0.059262, 0.049597, 0.101383), 1),
        (rule("nonlinear"), (0.051993, 0.049597, 0.101383), 1),
        (rule("nonlinear", deviations=(0.057,) * 3), (0.048487, 0.049851, 0.100448), 0),
        (rule("fuzzy_rank"), (0.316587, 0.403417, 0.605829), 0),
        (soft_vote(3), (0.493333, 0.396667, 0.11), 0),
        (rule("weighted_average", (0.2, 0.9, 0.4)), (0.430667, 0.425333, 0.144), 0),
        (rule("weighted_average", (0, 0, 0)), (0.493333, 0.396667, 0.11), 0),
        (rule("majority_vote"), (2 / 3, 1 / 3, 0), 0),
    ],
)
def test_worked_example(fusion, expected, winner):
    assert scores(fusion, WORKED)[0] == pytest.approx(expected, abs=1e-6)
    assert fuse(fusion, WORKED).argmax() == winner


@pytest.mark.parametrize(
    ("name", "expected", "winner"),
    [("nonlinear_literal", (0.036315, 0.007453, 0.067163), 1), ("nonlinear", (0, 0.007453, 0.067163), 0)],
)
def test_only_the_literal_rule_overrules_unanimous_members(name, expected, winner):
    unanimous, fusion = np.tile([0.7, 0.3, 0], (3, 1, 1)), rule(name, EQUAL, (0.4,) * 3, (0.045,) * 3)
    assert scores(fusion, unanimous)[0] == pytest.approx(expected, abs=1e-6)
    assert fuse(fusion, unanimous).argmax() == winner


def test_fuzzy_rank_penalties():
    penalties = fuzzy_rank_penalty(np.array([0, 0.25, 0.48, 0.75, 1]))
    assert penalties == pytest.approx([0.211640, 0.177971, 0.109465, 0.029806, 0], abs=1e-6)


def test_a_split_vote_goes_to_the_highest_mean_probability():
    split = np.array([[[0.4, 0.3, 0.3]], [[0.3, 0.4, 0.3]], [[0.0, 0.1, 0.9]]])
    assert fuse(rule("majority_vote"), split).argmax() == 2


@given(st.integers(0, 10**6), st.sampled_from(["soft_vote", "majority_vote", "fuzzy_rank", "nonlinear"]))
def test_fused_shares_sum_to_one_and_match_in_pytorch(seed, name):
    rng = np.random.default_rng(seed)
    probabilities, fusion = rng.dirichlet(np.ones(4), (3, 5)), rule(name, tuple(rng.random(3)), tuple(rng.random(3)))
    fused = fuse(fusion, probabilities)
    assert fused.min() >= 0
    assert fused.sum(1) == pytest.approx(1)
    assert fuse(fusion, torch.from_numpy(probabilities), torch).numpy() == pytest.approx(fused, abs=1e-6)


@given(st.integers(0, 10**6), st.sampled_from(["majority_vote", "fuzzy_rank", "nonlinear"]))
def test_a_class_at_probability_zero_changes_no_answer(seed, name):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(3), (3, 5))
    padded = np.pad(probabilities, ((0, 0), (0, 0), (1, 0)))
    assert (fuse(rule(name), padded).argmax(1) == 1 + fuse(rule(name), probabilities).argmax(1)).all()


def one_hot(answers):
    return np.eye(2)[np.array(answers)]


def test_counts_are_pooled_and_paired_with_the_soft_vote():
    probabilities = one_hot([[0, 0, 1, 1], [0, 1, 1, 0], [0, 1, 1, 0]])
    counts = selection.count([soft_vote(3), rule("weighted_average", (1, 0, 0))], probabilities, np.array([0, 0, 1, 1]))
    assert counts.tolist() == [[2, 2, 2, 2, 0, 0], [4, 0, 0, 4, 2, 0]]


def test_member_spread_comes_from_the_folds_of_all_labs_and_holds_no_labs_own_accuracy():
    sums = sum(selection.member_sums(one_hot([[0] * n + [1] * (10 - n)]), np.zeros(10, int)) for n in (6, 8, 10))
    assert (sums[0, :5].sum(), sums[0, 5:].sum()) == (24, 30)
    assert selection.member_spread(sums)[0] == pytest.approx([0.8])
    spread = selection.member_spread(np.array([[4, 1, 1, 0, 0, 4, 2, 2, 0, 0]]))
    assert np.concatenate(spread) == pytest.approx([0.75, np.std([1, 0.5, 0.5], ddof=1)])


def test_equal_weights_and_each_member_are_always_candidates():
    nothing = selection.member_sums(np.zeros((3, 0, 2)), np.zeros(0, int))
    weights = [fusion.weights for fusion in selection.fixed_candidates(["a", "b", "c"], nothing).values()]
    assert {(1, 1, 1), (1, 0, 0), (0, 1, 0), (0, 0, 1)} <= set(weights)


@pytest.mark.parametrize(("wins", "losses", "chosen"), [(3, 0, "soft"), (12, 6, "soft"), (12, 1, "rival")])
def test_a_rival_must_win_by_more_than_luck(wins, losses, chosen):
    right = 80 + wins - losses
    counts = np.array([[80, 20, 20, 180, 0, 0], [right, 100 - right, 100 - right, 100 + right, wins, losses]])
    trials = selection.trials_of({"soft": soft_vote(3), "rival": rule("fuzzy_rank")}, counts)
    assert selection.choose(trials).name == chosen


def test_every_rule_is_in_the_table_and_a_recipe_can_name_each_that_may_be_chosen():
    assert set(rules.RULES) == set(get_args(rules.Rule))
    assert set(get_args(FusionRecipe.model_fields["rule"].annotation)) == {"auto", *get_args(rules.ChoosableRule)}


@pytest.mark.parametrize("name", get_args(rules.ChoosableRule))
def test_a_named_rule_gets_one_of_its_own_candidates_even_if_a_member_alone_does_better(name):
    probabilities = one_hot([[0, 1, 0, 1], [0, 1, 0, 0], [0, 1, 0, 0]])
    labels = np.array([0, 1, 0, 1])
    fixed = selection.fixed_candidates("abc", selection.member_sums(probabilities, labels))
    trials = selection.trials_of(fixed, selection.count(list(fixed.values()), probabilities, labels))
    chosen = selection.choose(trials, name).fusion
    assert chosen.rule == name
    assert all(chosen.weights)
