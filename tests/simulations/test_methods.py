"""The baselines, sampled labs and dropouts, and the same run on Ray."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from fedleaf_common.config.settings import Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_simulations.simulate import simulate
from processes import Process, free_port
from support import CLASSES, MOBILENET, cli, command, make_lab, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return make_lab(tmp_path_factory.mktemp("methods") / "site", CLASSES[:3], train=24)


@pytest.fixture
def trial(site, recipe, tmp_path):
    def attempt(name, **options):
        settings = Settings(recipe=recipe, export=False, **{"rounds": 3, "labs_per_site": 3, "alone": False} | options)
        results = simulate([site], tmp_path / name, settings, Progress(), cache=tmp_path / "cache")
        state = Checkpoint.load(tmp_path / name / "server")
        assert not results.unfinished
        accuracy = np.mean([lab.test.federated.accuracy for lab in results.labs.values()])
        return SimpleNamespace(
            results=results,
            offset=state.current.offsets[MOBILENET],
            pin=state.history.pins[MOBILENET],
            accuracy=accuracy,
        )

    return attempt


def test_fedprox_is_plain_fedavg_held_nearer_its_start(trial):
    plain, held = trial("a", method="fedavg"), trial("b", method="fedprox", proximal=100)
    assert plain.results.plan.local_heads
    assert {summary.server_steps[MOBILENET] for summary in plain.results.rounds} == {1}
    assert 0 < np.linalg.norm(held.offset) < 0.7 * np.linalg.norm(plain.offset)


def test_whole_trains_the_first_layer_too(trial):
    whole = trial("a", method="whole")
    assert next(iter(whole.pin.shapes.values())) == (16, 3, 3, 3)
    assert whole.offset[:432].any()
    assert whole.accuracy > 0.6


def test_pooled_trains_once_on_all_photos_and_leaves_each_lab_a_model(site, recipe, tmp_path):
    results = run(
        [site], tmp_path, recipe, rounds=2, labs_per_site=3, partition="lacking", method="pooled", alone=False
    )
    assert (
        sorted(path.name for path in (tmp_path / "labs").iterdir())
        == list(results.labs)
        == ["site-1", "site-2", "site-3"]
    )
    assert all(lab.test.federated.accuracy > 0.75 for lab in results.labs.values())
    assert {point.loss for lab in results.labs.values() for point in lab.curves["federated"].values()} == {None}
    assert len(list(tmp_path.glob("labs/*/model.onnx"))) == 3
    assert "stands for a baseline" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("masking", [False, True])
def test_a_round_sums_the_sampled_labs_that_did_not_drop_out(trial, masking):
    results = trial("a", labs_per_site=8, share=0.75, dropouts=0.25, masking=masking).results
    for summary in results.rounds:
        assert len(summary.summed[f"tail/{MOBILENET}"]) + len(summary.left_out) == 6
        assert summary.fate == "kept"
    assert any(summary.left_out for summary in results.rounds)


def test_the_median_cannot_be_masked(trial):
    with pytest.raises(FedleafError, match="median does not go with --masking"):
        trial("a", method="median", masking=True)


def test_compare_sets_methods_side_by_side(fedleaf, site, recipe, tmp_path):
    methods = [word for method in ("fedleaf", "Alone", "median") for word in ("--method", method)]
    options = ["--recipe", recipe, "--rounds", 2, "--seeds", 1, "--labs-per-site", 3, "--partition", "lacking"]
    assert not fedleaf("compare", site, "--out", tmp_path, *options, *methods)[0]
    rows = json.loads((tmp_path / "comparison.json").read_text())["rows"]
    assert rows["alone"]["accuracy"] <= 2 / 3 < min(rows["fedleaf"]["accuracy"], rows["median"]["accuracy"])


def test_ray_agrees_with_one_process_though_it_was_stopped(site, recipe, tmp_path, request):
    options = ["--recipe", recipe, "--rounds", 3, "--labs-per-site", 4, "--dropouts", 0.3, "--masking", "--no-alone"]
    (tmp_path / "two.toml").write_text("ray_cpus = 1\nbfloat16 = false")
    options += ["--config", tmp_path / "two.toml"]
    stopped = Process(command("simulate", site, "--out", tmp_path / "ray", *options, "--ray"), tmp_path / "log")
    request.addfinalizer(stopped.kill)
    stopped.until(lambda: any(tmp_path.glob("ray/labs/*/federated.safetensors"))).popen.terminate()
    assert "Stopped. Run the same command" in stopped.ends(130) and "SIGTERM" not in stopped.output
    ended = cli("simulate", site, "--out", "ray", *options, "--ray", cwd=tmp_path)
    assert not ended.returncode, ended.stderr
    same = {"rounds": 3, "labs_per_site": 4, "dropouts": 0.3, "masking": True, "alone": False, "bfloat16": False}
    run([site], tmp_path / "here", recipe, export=False, **same)
    here, there = (Checkpoint.load(tmp_path / name / "server") for name in ("here", "ray"))
    assert [s.summed for s in here.history.rounds] == [s.summed for s in there.history.rounds]
    expected, found = (state.current.offsets[MOBILENET] for state in (here, there))
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    assert len(list(tmp_path.glob("ray/labs/*/model.onnx"))) == 4


def test_a_cluster_that_is_not_there_is_named(fedleaf, site, recipe, tmp_path):
    for address, reason in ((f"127.0.0.1:{free_port()}", "refused"), ("no-port", "HOST:PORT")):
        assert reason in fedleaf("simulate", site, "--out", tmp_path, "--recipe", recipe, "--ray-address", address)[0]
