"""`fedleaf bench`: its arithmetic, and that both of its sides train."""

import json

import pytest

from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.models.pretrained import weights_file
from fedleaf_common.config.settings import Settings
from fedleaf_common.progress import Progress
from fedleaf_simulations.bench import contest, peer
from fedleaf_simulations.bench.records import Curve, LabPhotos, Ours, Task
from fedleaf_simulations.runtime import ray_cluster
from support import CLASSES, MOBILENET, make_lab


@pytest.mark.parametrize(("accuracy", "speedup"), [([0.5, 0.8, 0.9], 110 / 6), ([0.5, 0.6, 0.79], 0)])
def test_the_speedups_by_hand(accuracy, speedup):
    own = Ours.model_construct(seconds=[4, 6, 8], accuracy=accuracy, bare_seconds=1.5, coordination_seconds=0.1)
    theirs = Curve(seconds=[70, 110, 150], accuracy=[0.3, 0.8, 0.8])
    result = contest.compared(own, theirs, Task.model_construct(labs=[]), 1e-3, {})
    assert (result.round_speedup, result.time_to_accuracy_speedup) == (20, speedup)
    assert (result.bare_share, result.coordination_share) == (0.75, 0.05)


@pytest.mark.slow
def test_the_peer_learns(tmp_path, monkeypatch):
    """On small pictures, so that it can have the rounds that it needs. A guess would get a third of 30 photos right."""
    monkeypatch.setattr(ray_cluster, "has_ray", lambda: False)
    labs = []
    for name in ("north", "south"):
        lab = read_dataset(make_lab(tmp_path / name, CLASSES[:3], train=8, test=5), Progress())
        sides = {side: [(photo.path, photo.label) for photo in lab.on(side)] for side in ("train", "test")}
        labs.append(LabPhotos(classes=3, steps=4, shown=48, validation=[], **sides))
    weights = weights_file(MOBILENET, None)
    task = Task(photos=[], settings=Settings(rounds=4), labs=labs, backbone=MOBILENET, weights=weights, size=64)
    peer.run(task, tmp_path, started=0, rate=1e-3)
    assert max(peer.accuracies(task, tmp_path, "test")) > 0.75


@pytest.mark.slow
def test_the_command_times_both_sides_and_ours_learns(fedleaf, tmp_path, monkeypatch):
    monkeypatch.setattr(contest, "RATES", (1e-3,))
    site = make_lab(tmp_path / "site", CLASSES[:2], train=12, test=10)
    error, out = fedleaf("bench", site, "--labs-per-site", 3, "--rounds", 2, "--json", "--plot", tmp_path / "race.svg")
    assert not error
    result = json.loads(out)
    assert (result["peer_runtime"], result["labs"]) == ("Ray", 3)
    for side in ("ours", "peer"):
        assert len(result[side]["seconds"]) == len(result[side]["accuracy"]) == 2
    assert result["ours"]["accuracy"][-1] >= 0.85, "a guess would get half of 20 photos right"
    assert "ordinary PyTorch" in (tmp_path / "race.svg").read_text()
    assert "needs two labs" in fedleaf("bench", site)[0]
