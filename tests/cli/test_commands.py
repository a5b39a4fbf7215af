"""The command as a whole: what it imports, its answers to bad input, and the demo."""

import os
import subprocess
import sys

import pytest

from fedleaf_simulations import sites
from fedleaf_simulations.demo import run
from support import CLASSES, cli, make_lab


def test_diagnosis_imports_neither_torch_nor_flower(federation, model):
    program = """
import sys, fedleaf, fedleaf.main
model = fedleaf.load(sys.argv[1])
print(model.predict(sys.argv[2]).label in model.labels, fedleaf.evaluate(model, sys.argv[3]).photos)
print(sorted({"torch", "flwr", "timm"} & set(sys.modules)))
"""
    arguments = [model, next(federation.root.rglob("*.jpg")), federation.root / "east"]
    assert subprocess.check_output([sys.executable, "-c", program, *arguments], text=True) == "True 12\n[]\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("simulate nowhere --out run", "nowhere does not exist"),
        ("simulate empty --out run", "no class folder"),
        ("simulate single --out run", "only one class"),
        ("simulate a/lab b/Lab --out run", "Two labs would be named"),
        ("simulate a/lab --out run --config bad.toml", "unknown key ronds"),
        ("simulate a/lab --out run --rounds 0", "rounds"),
        ("simulate a/lab --out run --recipe nothing", "no recipe nothing"),
        ("simulate a/lab --out run --weights empty", "fedleaf weights"),
        ("simulate a/lab --out run --from empty", "holds no fedleaf run"),
        ("simulate a/lab --out a/lab/run", "inside the photo folder"),
        ("predict bad.toml a", "no fedleaf model"),
        ("predict nowhere.onnx a", "no model file"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(fedleaf, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for folder, classes in (("a/lab", 2), ("b/Lab", 2), ("single", 1)):
        make_lab(tmp_path / folder, CLASSES[:classes], train=1, test=0)
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.toml").write_text("ronds = 3")
    before = sorted(tmp_path.rglob("*"))
    error, out = fedleaf(*arguments.split())
    cause, *reading = error.splitlines()
    assert message in cause
    assert all(line.startswith("- Classes come from") for line in reading)
    assert not out
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.slow
def test_weights_that_cannot_be_downloaded_stop_the_run(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    ended = cli("simulate", make_lab(tmp_path / "lab", CLASSES[:2], 1, 0), "--out", tmp_path / "run", env=offline)
    assert ended.returncode == 1
    assert "--weights DIR" in ended.stderr
    assert "Traceback" not in ended.stderr


@pytest.mark.slow
def test_the_demo_says_generated_and_ends_with_the_next_command(fedleaf, recipe, tmp_path, monkeypatch):
    small = sites.checked_recipe(recipe)
    monkeypatch.setattr(sites, "checked_recipe", lambda _: small)
    monkeypatch.setattr(run, "_PER_CLASS", {"train": 3, "test": 1})
    monkeypatch.setattr(run, "ROUNDS", 1)
    error, out = fedleaf("demo", "--out", tmp_path)
    assert not error
    assert "on generated leaves" in out
    assert "fedleaf simulate" in out.splitlines()[-1]
    assert "Generated leaves" in (tmp_path / "report.html").read_text()
    labs = sorted(path.parent.name for path in tmp_path.glob("labs/*/model.onnx"))
    assert labs == ["cassava", "groundnut", "jasmine", "jute", "plantifydr"]
    assert not fedleaf(*out.split("Try a model:")[1].split()[1:4])[0]
