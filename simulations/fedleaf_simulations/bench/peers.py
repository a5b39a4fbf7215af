"""The peers: what a competent user would run on stock Flower, each model at its best learning rate."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from safetensors.numpy import load_file

from fedleaf_common.storage import files
from fedleaf_simulations.bench import peer_files, rates, scoring
from fedleaf_simulations.bench.jobs import Jobs
from fedleaf_simulations.bench.peer_files import LOGITS, Caching, Trial
from fedleaf_simulations.bench.records import Peer, TunedRate
from fedleaf_simulations.bench.task import LINEAR_HEAD, TAILS, Task

_FIRST_LINEAR_RATE = 1e-3
_FIRST_TAIL_FACTOR = 2
"""Plain FedAvg does not lengthen the labs' mean update, so a tail's grid begins above the recipe's rate."""


def cache_features(jobs: Jobs) -> Caching:
    """Pass the photos through the peers' backbones, and return what that costs each peer."""
    jobs.run("The peers: caching features", "peer_features", "run")
    return files.load(Caching, peer_files.caching_file(jobs.folder))


def measure(task: Task, jobs: Jobs, caching: Caching) -> dict[str, Peer]:
    """Each peer's curve. It is charged its features and one run of each model, and nothing for the other rates."""
    models = {TAILS: task.peer_recipe.backbones, LINEAR_HEAD: [LINEAR_HEAD]}
    first_rates = {member.backbone: _FIRST_TAIL_FACTOR * member.learning_rate for member in task.peer_recipe.members}
    first_rates[LINEAR_HEAD] = _FIRST_LINEAR_RATE
    with ThreadPoolExecutor(len(first_rates)) as pool:
        found = pool.map(partial(_tuned, jobs), first_rates, first_rates.values())
        tuned = dict(zip(first_rates, found, strict=True))
    return {
        peer: _peer(task, jobs, caching.seconds[peer], {name: tuned[name] for name in models[peer]})
        for peer in (LINEAR_HEAD, TAILS)
    }


def _tuned(jobs: Jobs, model: str, first_rate: float) -> TunedRate:
    """A model's best rate on the validation photos. Only that rate meets the test photos."""

    def score(rate: float) -> float:
        jobs.run(f"The peers: {model} at a learning rate of {rate:g}", "peer_training", "train", model, rate)
        return files.load(Trial, peer_files.trial_file(jobs.folder, model, rate)).validation

    rate, validation = rates.tune(score, first_rate)
    jobs.run(f"The peers: testing {model}", "peer_training", "score_test", model, rate)
    return TunedRate(rate=rate, validation=validation)


def _peer(task: Task, jobs: Jobs, caching_seconds: float, models: dict[str, TunedRate]) -> Peer:
    """The soft vote of some models, as if each round had trained them one after the other."""
    trials = [files.load(Trial, peer_files.trial_file(jobs.folder, name, tuned.rate)) for name, tuned in models.items()]
    logits = np.stack([load_file(peer_files.logits_file(jobs.folder, name))[LOGITS] for name in models], axis=1)
    return Peer(
        seconds=(caching_seconds + np.sum([trial.seconds for trial in trials], axis=0)).tolist(),
        accuracy=[scoring.peer_accuracy(task, "test", of_round) for of_round in logits],
        rates=models,
    )
