"""What the server asks of labs to tune the fusion."""

import numpy as np
import pytest
from scipy.special import softmax

from fedleaf_common.fusion import selection
from fedleaf_common.protocol.messages import Contribution, ScoreFusions, ScoreMembers
from scripted import ANSWERS, PIN, Scripted, labs_named


@pytest.mark.parametrize(("members", "exchanges"), [(["net"], 0), (["net", "other"], 2)])
def test_labs_are_asked_for_counts_only_if_there_are_members_to_fuse(tmp_path, members, exchanges):
    run = Scripted(tmp_path, labs_named("abc", pins=dict.fromkeys(members, PIN)))
    tuning = run.coordinate(rounds=1).history.tuning
    assert (tuning.chosen, tuning.backbones, tuning.exchanges) == ("Soft vote", members, exchanges)
    assert len(run.answered("members") + run.answered("fusions")) == 3 * exchanges


def test_the_search_on_masked_sums_turns_down_a_useless_member(tmp_path, monkeypatch):
    def validation(lab):
        rng = np.random.default_rng(ord(lab.name))
        truth = rng.integers(4, size=200)
        logits = np.array([1.5, 1.5, 0])[:, None, None] * np.eye(4)[truth] + rng.normal(size=(3, 200, 4))
        return softmax(3 * logits, axis=-1), truth

    def score_members(lab, request):
        return Contribution(arrays={"counts": selection.member_sums(*validation(lab))})

    def score_fusions(lab, request):
        return Contribution(arrays={"counts": selection.count(request.candidates, *validation(lab))})

    monkeypatch.setitem(ANSWERS, ScoreMembers, score_members)
    monkeypatch.setitem(ANSWERS, ScoreFusions, score_fusions)
    labs = labs_named("abc", pins=dict.fromkeys(["first", "second", "useless"], PIN))
    tuning = Scripted(tmp_path, labs, masked=True).coordinate(rounds=1).history.tuning
    (chosen,) = (trial for trial in tuning.trials if trial.name == tuning.chosen)
    assert (tuning.exchanges, chosen.photos) == (5, 600)
    assert chosen.name.startswith("Tuned")
    assert chosen.fusion.weights[2] < min(chosen.fusion.weights[:2])
