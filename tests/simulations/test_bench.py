"""`fedleaf bench`: its arithmetic, its clock, its tuning, and that all of its sides learn from the same photos."""

import importlib
import json
import math
import subprocess
import sys
import threading

import pytest
import torch

from fedleaf_client.models.backbone import Backbone
from fedleaf_common.config.recipe import MemberRecipe, load_recipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.storage import files
from fedleaf_simulations import setup
from fedleaf_simulations.bench import contest, peer_files, rates
from fedleaf_simulations.bench.clock import processor_seconds
from fedleaf_simulations.bench.jobs import Jobs
from fedleaf_simulations.bench.peer_networks import PeerNetwork
from fedleaf_simulations.bench.records import Curve, Race
from fedleaf_simulations.bench.task import load
from fedleaf_simulations.request import SimulationRequest
from support import CLASSES, make_lab

PEER = Curve(seconds=[70, 110, 150], accuracy=[0.3, 0.8, 0.7])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return make_lab(tmp_path_factory.mktemp("bench") / "site", CLASSES[:3], train=16, test=6)


@pytest.mark.parametrize(
    ("accuracy", "speedup", "errors"), [([0.5, 0.8, 0.9], 110 / 6, 0.5), ([0.5, 0.79, 0.7], 0, 1.5)]
)
def test_a_race_by_hand(accuracy, speedup, errors):
    race = Race.between("ours", Curve(seconds=[4, 6, 8], accuracy=accuracy), "peer", PEER)
    assert (race.round_speedup, race.time_to_accuracy_speedup) == (20, speedup)
    assert race.error_ratio == pytest.approx(errors)


def test_a_peer_without_errors_gives_no_ratio():
    assert Race.between("ours", PEER, "peer", Curve(seconds=[1, 2], accuracy=[1, 1])).error_ratio is None


@pytest.mark.parametrize(("last", "hardest"), [(0.9, "quick"), (0.75, "slow"), (0.55, "slow")])
def test_the_hardest_peer_is_the_one_against_which_the_first_recipe_gains_least(last, hardest):
    own = {"first": Curve(seconds=[4, 6], accuracy=[0.5, last]), "second": Curve(seconds=[1, 2], accuracy=[0, 0])}
    race = contest.hardest(
        contest.races_between(own, {"quick": Curve(seconds=[8, 9], accuracy=[0, 0.6]), "slow": PEER})
    )
    assert (race.recipe, race.peer) == ("first", hardest)


@pytest.mark.parametrize(("best", "tries"), [(1e-3, 3), (1e-1, 7), (3.2e-5, 6)])
def test_the_grid_of_rates_grows_until_its_best_is_inside(best, tries):
    rate, scores = rates.tune(lambda rate: -abs(math.log(rate / best)), 1e-3)
    assert (rate, len(scores)) == (best, tries)
    assert min(scores) < rate < max(scores)


def test_equal_scores_end_the_tuning():
    assert rates.tune(lambda rate: min(rate, 0.01), 1e-3)[0] == 0.01
    assert rates.tune(lambda rate: 1, 1e-3) == (1e-3, {3.2e-4: 1, 1e-3: 1, 3.2e-3: 1})


@pytest.mark.slow
def test_the_clock_counts_a_childs_work():
    started = processor_seconds()
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: pass"], check=True)
    assert processor_seconds() - started > 0.25


@pytest.mark.slow
def test_each_job_starts_with_an_empty_cache_and_none_follows_a_failure(tmp_path, monkeypatch):
    caches = []
    run = subprocess.run

    def watched(command, env, **options):
        caches.append(env["FEDLEAF_CACHE"])
        assert not list(tmp_path.glob("*/*")) and env["FEDLEAF_CACHE"].startswith(str(tmp_path))
        return run(command, env=env, stderr=subprocess.DEVNULL, **options)

    monkeypatch.setattr(subprocess, "run", watched)
    jobs = Jobs(tmp_path, 1, Progress())
    jobs.run("Sound", "peer_files", "caching_file")
    for _ in range(2):
        with pytest.raises(FedleafError, match="failed"):
            jobs.run("Broken", "task", "load")
    assert len(set(caches)) == len(caches) == 2


@pytest.mark.slow
def test_the_peers_embedding_is_the_whole_networks_and_its_tail_starts_where_ours_does():
    member = MemberRecipe(backbone="vit_small_patch14_dinov2.lvd142m", size=56)
    pixels = torch.randint(256, (2, 56, 56, 3), generator=torch.Generator().manual_seed(0))
    network = PeerNetwork(member, None)
    frozen = Backbone(member.model_copy(update={"frozen": True, "tail_stages": 0}), None)
    with torch.no_grad():
        output = network.trunk_output(pixels)
        assert torch.allclose(network.tail(output), frozen.trunk_output(pixels), atol=1e-3)
        assert torch.allclose(network.shrink(output), Backbone(member, None).trunk_output(pixels), atol=1e-3)


@pytest.mark.slow
def test_the_peers_get_the_split_and_the_batches_of_a_simulation(site, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(contest, "PEER_RECIPE", recipe)
    task = contest.task_for([site], Settings(labs_per_site=2, rounds=2), [], Progress())
    request = SimulationRequest([site], tmp_path / "run", task.settings, recipe=load_recipe(recipe))
    for lab, trainer in zip(task.labs, setup.prepare(request, Progress()).trainers, strict=True):
        for side, rows in lab.plain.items():
            assert [task.rows[row].sha256 for row in rows] == [photo.digest for photo in trainer.dataset.on(side)]
        theirs = [[(task.rows[row].sha256, task.rows[row].view) for row in batch] for batch in lab.rounds[1]]
        batches = trainer.batches(trainer.own_pipeline, 2)
        assert theirs == [[(view.photo.digest, view.number) for view in batch] for batch in batches]


def test_a_job_can_tell_which_settings_were_given(site, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(contest, "PEER_RECIPE", recipe)
    contest.task_for([site], Settings(labs_per_site=2), [], Progress()).save(tmp_path)
    settings = load(tmp_path).settings
    assert (settings.labs_per_site, settings.alone) == (2, False)
    assert "rounds" not in settings.model_fields_set


@pytest.mark.slow
def test_all_sides_learn_and_a_peer_pays_for_one_rate(fedleaf, site, recipe, tmp_path, monkeypatch):
    """The jobs run in this process, which saves ten starts of PyTorch."""
    turn = threading.Lock()
    charged = {}

    def run_here(jobs, title, module, function, *arguments):
        with turn:
            getattr(importlib.import_module(f"{contest.__package__}.{module}"), function)(
                jobs.folder, *map(str, arguments)
            )
        if function == "score_test":
            trial = files.load(peer_files.Trial, peer_files.trial_file(jobs.folder, *arguments))
            charged[arguments[0]] = trial.seconds[-1]
            charged["caching"] = files.load(peer_files.Caching, peer_files.caching_file(jobs.folder)).seconds

    monkeypatch.setattr(Jobs, "run", run_here)
    monkeypatch.setattr(contest, "PEER_RECIPE", recipe)
    options = "--recipe", recipe, "--labs-per-site", 2, "--rounds", 3, "--seed", 2**64
    error, out = fedleaf("bench", site, *options, "--json", "--plot", tmp_path / "race.svg")
    assert not error
    result = json.loads(out)
    for side in (*result["ours"].values(), *result["peers"].values()):
        assert len(side["seconds"]) == len(side["accuracy"]) == 3
        assert side["accuracy"][-1] > 0.8, "a guess would get a third of 18 photos right"
    for name, peer in result["peers"].items():
        ((model, tuned),) = peer["rates"].items()
        assert peer["seconds"][-1] == pytest.approx(charged["caching"][name] + charged[model])
        assert tuned["validation"][str(tuned["rate"])] == max(tuned["validation"].values())
    (race,) = (race for race in result["races"] if race["peer"] == result["hardest_peer"])
    assert all(result[key] == race[key] for key in ("round_speedup", "time_to_accuracy_speedup"))
    assert "Stock Flower: linear head" in (tmp_path / "race.svg").read_text()


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ((), "needs two labs"),
        (("--rounds", 1), "--rounds 2"),
        (("--device", "cuda"), "processor time"),
        (("--recipe", "groundnut"), "name anchors"),
    ],
)
def test_what_cannot_be_compared_is_refused(fedleaf, site, recipe, options, refusal):
    assert refusal in fedleaf("bench", site, "--recipe", recipe, *options)[0]
