import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from fedleaf import main
from fedleaf_simulations.runtime.in_process import InProcessGrid
from support import CLASSES, MOBILENET, make_lab, run, small_recipe

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
# A shell starts background jobs with Ctrl-C ignored, which the commands that we interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["FEDLEAF_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def fedleaf(monkeypatch, capsys):
    """Run the command in this process. Returns its error message, if any, and its stdout."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedleaf", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main.main()
        return ended.value.code, capsys.readouterr().out

    return call


@pytest.fixture(scope="session")
def leaves():
    if "FEDLEAF_LEAVES" not in os.environ:
        pytest.skip("set FEDLEAF_LEAVES to a folder of real photos")
    return Path(os.environ["FEDLEAF_LEAVES"])


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    return small_recipe(tmp_path_factory.mktemp("recipe") / "small.toml")


@pytest.fixture(scope="session")
def federation(tmp_path_factory):
    """A whole run of three unlike labs, with every message that crossed the Grid.

    `east` has 3 classes and `west` 5, one of them missing from its test folder. `south` has a class of one photo,
    wants a class that the others have, and wants one that nobody has.
    """
    root = tmp_path_factory.mktemp("federation")
    east, west = make_lab(root / "east", CLASSES[:3]), make_lab(root / "west", CLASSES, train=12)
    shutil.rmtree(west / "test" / "black_spot")
    south = make_lab(root / "south", CLASSES[:4])
    for photo in [*(south / "train" / "black_spot").iterdir(), *sorted((south / "train" / CLASSES[3]).iterdir())[1:]]:
        photo.unlink()
    (south / "train" / "aardvark wilt").mkdir()
    recipe = small_recipe(root / "two.toml", MOBILENET, "vit_small_patch14_dinov2.lvd142m")
    Path(recipe).write_text(Path(recipe).read_text().replace("size = 64", "size = 96", 1).replace("64", "70"))

    requests, replies, send = [], [], InProcessGrid.send_and_receive

    def capture(grid, messages, **options):
        requests.extend(messages)
        for reply in send(grid, messages, **options):
            replies.append(reply)
            yield reply

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InProcessGrid, "send_and_receive", capture)
        results = run([east, west, south], root / "run", recipe, rounds=6)
    return SimpleNamespace(root=root, out=root / "run", results=results, requests=requests, replies=replies)


@pytest.fixture(scope="session")
def model(federation):
    return federation.out / "labs" / "west" / "model.onnx"
