"""`fedleaf.simulate` and what goes with it, as a program calls them. A tiny backbone keeps the runs short."""

import logging
import runpy
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg, FedAvgM

import fedleaf
from fedleaf import FedleafError
from fedleaf_common.config.settings import Settings
from fedleaf_server.checkpoint import Checkpoint
from support import CLASSES, make_lab

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
TINY = {"backbone": "tiny", "size": 32, "tail_stages": 2, "learning_rate": 0.003}
QUICK = {"rounds": 3, "alone": False, "export": False, "bfloat16": False, "device": "cpu"}


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


Scaffold = example("scaffold")["Scaffold"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    fedleaf.register_backbone("tiny", example("own_parts")["small_cnn"])
    root = tmp_path_factory.mktemp("api")
    classes = {"north": CLASSES[:2], "south": CLASSES[1:3]}
    return [str(make_lab(root / name, own, train=8, test=1)) for name, own in classes.items()]


@pytest.fixture
def simulate(photos, tmp_path):
    def call(out="run", **given):
        defaults = QUICK | {"recipe": fedleaf.Recipe(members=[TINY])}
        return fedleaf.simulate(photos, out=tmp_path / out, **defaults | given)

    return call


def weights(run):
    return Checkpoint.load(run / "server").current.offsets["tiny"]


def stop_after(round_number):
    def on_round(figures):
        if figures["round"] == round_number:
            raise KeyboardInterrupt

    return on_round


def test_the_typed_settings_are_the_keys_of_the_config():
    assert {*fedleaf.SimulationSettings.__annotations__, "recipe", "strategy"} == set(Settings.model_fields)


@pytest.mark.slow
def test_importing_inspecting_and_recipes_load_no_training_library(photos):
    program = (
        "import sys, fedleaf; fedleaf.Recipe, fedleaf.register_stage, fedleaf.__version__;"
        "print(fedleaf.inspect(sys.argv[1]).classes['black_spot'], {'torch', 'flwr'} & sys.modules.keys())"
    )
    ended = subprocess.run([sys.executable, "-c", program, photos[0]], capture_output=True, text=True, check=True)
    assert (ended.stdout, ended.stderr) == ("9 set()\n", "")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"round": 3}, "no setting round. Did you mean rounds"),
        ({"rounds": 0}, "rounds: Input should be greater"),
        ({"recipe": 7}, "recipe cannot be of type int"),
        ({"recipe": Path("none.toml")}, "no recipe none.toml"),
        ({"recipe": fedleaf.Recipe(members=[{"backbone": "resnet19"}])}, "no pretrained backbone named resnet19"),
        ({"strategy": "fedadom"}, "no strategy fedadom"),
        ({"strategy": FedAvg}, r"Give an object of it: FedAvg\(\)"),
        ({"hook": print}, "subclass of fedleaf.TrainingHook"),
        ({"on_round": "print"}, "on_round cannot be called"),
        ({"start_from": 3}, "start_from is 3"),
        ({"hook": Scaffold(), "masking": True}, "stateful hook does not go with masking"),
        ({"hook": fedleaf.FedProx(), "epsilon": 3}, "hook does not go with epsilon"),
        ({"hook": fedleaf.FedProx(), "method": "pooled"}, "hook does not go with the method pooled"),
        ({"hook": fedleaf.FedProx(), "ray": True}, "do not have a hook"),
        ({"ray": True}, "do not have the registered backbone tiny"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(simulate, tmp_path, given, message):
    with pytest.raises(FedleafError, match=message):
        simulate(**given)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_figures_of_a_round_are_the_same_live_and_stored(simulate, tmp_path, capsys, caplog):
    caplog.set_level(logging.INFO, "fedleaf")
    live = []
    results = simulate(on_round=live.append)
    stored = fedleaf.round_figures(str(tmp_path / "run"))
    assert results == fedleaf.load_results(tmp_path / "run")
    assert [row["round"] for row in live] == [1, 2, 3]
    assert all(row.items() <= later.items() for row, later in zip(live, stored, strict=True))
    north, south = (lab.curves["federated"] for lab in results.labs.values())
    assert live[1]["loss"] == pytest.approx((north[2].loss + south[2].loss) / 2)
    assert live[1]["accuracy_before/south"] == stored[0]["accuracy/south"] == south[1].accuracy
    assert {type(value) for row in stored for value in row.values()} == {int, float}
    assert [path.name for path in (tmp_path / "run").rglob("*") if path.suffix in (".onnx", ".html")] == []
    assert "Loading tiny" in caplog.messages
    assert capsys.readouterr().err == ""


@pytest.mark.slow
@pytest.mark.parametrize("bug", [ZeroDivisionError, FileNotFoundError])
def test_a_bug_in_a_hook_reaches_the_caller_with_its_traceback(simulate, bug):
    class Faulty(fedleaf.TrainingHook):
        def before_step(self, local):
            if local.lab == "south":
                raise bug

    with pytest.raises(bug) as caught:
        simulate(hook=Faulty())
    assert traceback.extract_tb(caught.tb)[-1].line == "raise bug"
    assert "at lab south, in round 1" in caught.value.__notes__[0]


@pytest.mark.slow
def test_a_bug_in_a_stage_or_a_strategy_reaches_the_caller(simulate):
    class Faulty(FedAvg):
        def aggregate_train(self, server_round, replies):
            return 1 / 0

    def unreadable(pixels):
        raise FileNotFoundError

    fedleaf.register_stage("faulty", unreadable)
    recipe = fedleaf.Recipe(members=[TINY], preprocess=[{"stage": "custom", "name": "faulty"}])
    with pytest.raises(FileNotFoundError, match="In the preprocessing stage faulty"):
        simulate("stage", recipe=recipe, cache_gb=0)
    with pytest.raises(ZeroDivisionError):
        simulate("strategy", strategy=Faulty())


@pytest.mark.slow
def test_a_hook_that_keeps_state_must_say_so(simulate):
    class Forgetful(Scaffold):
        stateful = False

    with pytest.raises(FedleafError, match="stateful = True"):
        simulate(hook=Forgetful())


@pytest.mark.slow
def test_a_folder_keeps_its_strategy_hook_and_recipe(simulate):
    given = {"rounds": 1, "strategy": FedAvgM(server_momentum=0.5), "hook": fedleaf.FedProx(0.1)}
    results = simulate(**given)
    assert simulate(**given, recipe=None) == results
    for changed, message in [
        ({"strategy": FedAvgM(server_momentum=0.7)}, "different run, with the strategy FedAvgM.*0.5"),
        ({"hook": fedleaf.FedProx(0.2)}, r"different run, with the hook FedProx\(mu=0.1\)"),
        ({"hook": None}, "different run, with the hook"),
    ]:
        with pytest.raises(FedleafError, match=message):
            simulate(**given | changed)


@pytest.mark.slow
def test_a_missing_file_of_a_run_is_named(simulate, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        simulate(hook=Scaffold(), on_round=stop_after(1))
    lost = ["run.json", "trained-photos.json", "server/checkpoint.safetensors", "labs/south/photos.json"]
    for name in [*lost, "labs/south/federated.safetensors", "hook-state/south/tiny/1.safetensors"]:
        shutil.copytree(tmp_path / "run", tmp_path / "copy", dirs_exist_ok=True)
        (tmp_path / "copy" / name).unlink()
        with pytest.raises(FedleafError, match=f"{Path(name).name} is missing. Restore it from a copy, or give"):
            simulate("copy", hook=Scaffold())


class Watched(Scaffold):
    """Records, by lab and round, the projection's gradients before and after SCAFFOLD, and the variates given."""

    NAME = "projection.weight"

    def __init__(self, spoil=None):
        self.raw, self.corrected, self.given, self._spoil = {}, {}, {}, spoil

    def before_step(self, local):
        key, gradient = (local.lab, local.number), local.parameters[self.NAME].grad
        self.given[key] = local.state.get(self.NAME), local.averaged.get(self.NAME)
        self.raw.setdefault(key, []).append(gradient.clone())
        super().before_step(local)
        self.corrected.setdefault(key, []).append(gradient.clone())

    def after_round(self, local):
        super().after_round(local)
        if (local.lab, local.number) == self._spoil:
            local.parameters[self.NAME].data.fill_(torch.nan)

    def variate(self, lab, round_number):
        return torch.stack(self.raw[lab, round_number]).mean(0)


@pytest.mark.slow
def test_scaffold_corrects_by_its_variates_changes_the_result_and_resumes_exactly(photos, simulate, tmp_path):
    hook = Watched()
    simulate("watched", hook=hook, max_server_step=1)
    assert hook.given["north", 1] == (None, None)
    for round_number in (2, 3):
        own, other = (hook.variate(lab, round_number - 1) for lab in ("north", "south"))
        assert (own - other).abs().max() > 1e-4
        torch.testing.assert_close(hook.given["north", round_number], (own, (own + other) / 2))
        key = "north", round_number
        torch.testing.assert_close(hook.corrected[key][-1], hook.raw[key][-1] + (other - own) / 2)

    settings = QUICK | {"recipe": fedleaf.Recipe(members=[TINY])}
    main = example("scaffold")["main"]
    with pytest.raises(KeyboardInterrupt):
        main(tmp_path / "example", photos, on_round=stop_after(2), **settings)
    main(tmp_path / "example", photos, **settings)
    simulate("plain", max_server_step=1)
    assert np.array_equal(weights(tmp_path / "example"), weights(tmp_path / "watched"))
    assert not np.allclose(weights(tmp_path / "example"), weights(tmp_path / "plain"), atol=1e-4)
    assert not (tmp_path / "example" / "hook-state").exists()
    assert len((EXAMPLES / "scaffold.py").read_text().splitlines()) < 100


@pytest.mark.slow
def test_a_lab_that_diverges_is_left_out_with_a_warning_and_so_is_its_state(simulate, caplog):
    hook = Watched(spoil=("south", 2))
    results = simulate(hook=hook)
    assert results.rounds[1].left_out == {"south": "its training diverged"}
    assert "south: training diverged" in caplog.messages
    own, other = hook.variate("south", 1), hook.variate("north", 2)
    torch.testing.assert_close(hook.given["south", 3], (own, (own + other) / 2))


@pytest.mark.slow
def test_a_hooks_state_is_rolled_back_with_the_weights(simulate, monkeypatch):
    verdicts = iter(["good", "good", "collapsed"])
    monkeypatch.setattr("fedleaf_server.rollback._health", lambda *_: next(verdicts, "good"))
    hook = Watched()
    results = simulate(hook=hook, rounds=4)
    assert [summary.fate for summary in results.rounds] == ["kept", "undone", "undone", "kept"]
    torch.testing.assert_close(hook.given["north", 4], hook.given["north", 2], rtol=0, atol=0)


@pytest.mark.slow
def test_the_example_of_own_parts_learns(photos, tmp_path):
    rows = fedleaf.round_figures(example("own_parts")["main"](tmp_path, photos, **QUICK))
    assert rows[-1]["loss"] < rows[0]["loss"]


@pytest.mark.slow
def test_the_first_example_runs(photos, tmp_path, capsys):
    settings = QUICK | {"export": True, "recipe": fedleaf.Recipe(members=[TINY])}
    example("first_run")["main"](tmp_path, photos, **settings)
    shown = capsys.readouterr().out
    assert "Round 3: loss" in shown and "Test accuracy of south" in shown
    diagnosis = fedleaf.load(tmp_path / "labs" / "north" / "model.onnx").predict(min(Path(photos[0]).rglob("*.jpg")))
    assert shown.endswith(f": {diagnosis.label}, {max(diagnosis.probabilities.values()):.1%}\n")
    with pytest.raises(FedleafError, match="Name one of them: north, south"):
        fedleaf.load_module(tmp_path)


@pytest.mark.slow
def test_the_results_name_the_hook_and_a_hook_with_other_settings_is_another_run(simulate):
    class Scheduled(fedleaf.TrainingHook):
        def __init__(self, rates):
            self.rates = rates

    assert simulate(hook=Scheduled([0.1]), rounds=1).hook.endswith("Scheduled(rates=[0.1])")
    with pytest.raises(FedleafError, match="hook"):
        simulate(hook=Scheduled([9.0]), rounds=1)


def test_a_path_may_begin_at_the_home_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(FedleafError, match=f"{tmp_path}/run holds no results"):
        fedleaf.load_results("~/run")
