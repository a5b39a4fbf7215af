import json

import pytest

from fedleaf_simulations.bench import contest
from fedleaf_simulations.bench.records import Curve, Ours, Task
from support import CLASSES, make_lab


@pytest.mark.parametrize(("accuracy", "speedup"), [([0.5, 0.8, 0.9], 110 / 6), ([0.5, 0.6, 0.79], 0)])
def test_the_speedups_by_hand(accuracy, speedup):
    own = Ours.model_construct(seconds=[4, 6, 8], accuracy=accuracy, bare_seconds=1.5, coordination_seconds=0.1)
    theirs = Curve(seconds=[70, 110, 150], accuracy=[0.3, 0.8, 0.8])
    result = contest.compared(own, theirs, Task.model_construct(labs=[]), 1e-3, {})
    assert (result.round_speedup, result.time_to_accuracy_speedup) == (20, speedup)
    assert (result.bare_share, result.coordination_share) == (0.75, 0.05)


def test_both_sides_learn(fedleaf, tmp_path, monkeypatch):
    monkeypatch.setattr(contest, "RATES", (1e-3,))
    site = make_lab(tmp_path / "site", CLASSES[:2], train=16, test=3)
    error, out = fedleaf("bench", site, "--labs-per-site", 3, "--rounds", 2, "--json", "--plot", tmp_path / "race.svg")
    assert not error
    result = json.loads(out)
    assert (result["peer_runtime"], result["labs"]) == ("Ray", 3)
    for side in ("ours", "peer"):
        assert len(result[side]["seconds"]) == len(result[side]["accuracy"]) == 2
        assert max(result[side]["accuracy"]) > 0.5
    assert "ordinary PyTorch" in (tmp_path / "race.svg").read_text()
    assert "needs two labs" in fedleaf("bench", site)[0]
