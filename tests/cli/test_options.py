"""`--version`, `--device`, and the commands that fedleaf prints for its users to type."""

import subprocess
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedleaf.commands import options as shared
from fedleaf_common.errors import FedleafError


def test_the_version_is_the_installed_one(fedleaf):
    assert fedleaf("--version") == (0, f"fedleaf {version('fedleaf')}\n")


@pytest.mark.parametrize(
    ("words", "worker", "position"),
    [
        ("demo", "fedleaf_simulations.demo.run.simulate", 2),
        ("simulate photos --out run", "fedleaf_simulations.simulate.simulate", 2),
        ("compare photos --out run --recipe default", "fedleaf_simulations.compare.compare", 3),
        ("bench photos", "fedleaf_simulations.bench.contest.bench", 1),
        ("client join invite --photos photos --home home", "fedleaf_client.deployment.join.join", 3),
    ],
)
def test_the_device_reaches_the_work(fedleaf, monkeypatch, words, worker, position):
    def stop(*arguments, **options):
        raise FedleafError(dict(arguments[position])["device"])

    monkeypatch.setattr("fedleaf_simulations.demo.run.LABS", {})
    monkeypatch.setattr(worker, stop)
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")
    assert fedleaf(*words.split(), "--device", "cuda")[0] == "Error: cuda"


@pytest.mark.parametrize("words", ["demo", "simulate photos --out run", "compare photos --out run", "bench photos"])
def test_an_unknown_device_is_refused_first(fedleaf, words):
    assert "device: Input should be 'auto', 'cpu' or 'cuda'" in fedleaf(*words.split(), "--device", "gpu")[0]


def test_sh_reads_a_printed_command_back_word_for_word():
    words = ["my leaves/a.jpg", "l'été", "R&D (1);x", "$HOME", "`id`", 'a"b', "a\\", "5%PATH%", "~", "*", "", "a!b"]
    line = shared.typed(*words, anywhere=True)
    read = subprocess.run(["sh", "-c", f"printf '%s\\n' {line}"], capture_output=True, text=True, check=True).stdout
    assert read.splitlines() == ["fedleaf", *words]


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_usual_names_are_quoted_alike_for_every_shell(monkeypatch, platform):
    monkeypatch.setattr(shared, "sys", SimpleNamespace(platform=platform))
    line = shared.typed(Path("my run/model.onnx"), "R&D", "l'été", "a,b", "--out", "Côte", anywhere=True)
    assert line == """fedleaf "my run/model.onnx" "R&D" "l'été" "a,b" --out Côte"""


def test_windows_gets_no_single_quotes_and_expands_no_variable(monkeypatch):
    monkeypatch.setattr(shared, "sys", SimpleNamespace(platform="win32", argv=[r".venv\Scripts\fedleaf"]))
    line = shared.typed(r".venv\Scripts\x", "a $b!", "5% more", "a%PATH%b", anywhere=True)
    assert line == r'fedleaf .venv\Scripts\x "a $b!" "5% more" "a"^%"PATH"^%"b"'
