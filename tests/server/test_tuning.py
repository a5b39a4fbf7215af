import numpy as np
from scipy.special import softmax

from fedleaf_common import fusion_choice
from fedleaf_server import tuning
from fedleaf_server.optimisers import irv_wsa


def test_irv_wsa_beats_random_search_on_shifted_spheres():
    found, by_chance = [], []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        centre, search, costs = rng.uniform(0.2, 0.8, 3), irv_wsa(np.empty((0, 3)), rng), []
        points = next(search)
        while len(costs) < 510:
            assert 0 <= points.min() <= points.max() <= 1
            costs += list(batch := ((points - centre) ** 2).sum(1))
            points = search.send(batch)
        found.append(min(costs[:510]))
        by_chance.append(((rng.random((510, 3)) - centre) ** 2).sum(1).min())
    assert np.median(found) < np.median(by_chance) / 100


def tune(photos, skills, seed, fail_after=None):
    """Members see the true class through noise. Returns the trials and the exchanges that the search used."""
    rng, calls = np.random.default_rng(seed), []
    truth = rng.integers(4, size=photos)
    logits = np.array(skills)[:, None, None] * np.eye(4)[truth] + rng.normal(size=(3, photos, 4))
    probabilities = softmax(3 * logits, axis=-1)

    def score(candidates):
        calls.append(candidates)
        return None if len(calls) == fail_after else fusion_choice.count(candidates, probabilities, truth)

    fixed = fusion_choice.fixed_candidates("abc", fusion_choice.member_sums(probabilities, truth))
    trials = fusion_choice.trials_of(fixed, fusion_choice.count(list(fixed.values()), probabilities, truth))
    return trials + tuning.tune_weights(trials, score, seed), len(calls)


def test_tuning_turns_down_a_useless_member_within_sixty_exchanges():
    trials, exchanges = tune(1500, skills=(1.5, 1.5, 0), seed=0)
    chosen = fusion_choice.choose(trials)
    assert exchanges + 2 <= 60
    assert chosen.name.startswith("Tuned")
    assert chosen.fusion.weights[2] < min(chosen.fusion.weights[:2])


def test_a_few_photos_do_not_pick_a_rule_by_luck():
    runs = [tune(20, skills=(1, 1, 1), seed=seed)[0] for seed in range(15)]
    assert sum(min(trials, key=lambda trial: trial.cost).name != "Soft vote" for trials in runs) > 7
    assert {fusion_choice.choose(trials).name for trials in runs} == {"Soft vote"}


def test_the_search_stops_when_its_sums_stop_being_comparable():
    trials, exchanges = tune(50, skills=(1, 1, 0), seed=0, fail_after=3)
    assert exchanges == 3
    assert sum(trial.name.startswith("Tuned") for trial in trials) == 3
