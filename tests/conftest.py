"""The fixtures that several files share, and the order in which the tests run."""

import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from fedleaf import main
from support import CLASSES, MOBILENET, captured, make_lab, run, small_recipe

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
# A shell starts background jobs with Ctrl-C ignored, which the commands that we interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

SLOW_FIXTURES = {"federation", "leaves"}
LONGEST_FIRST = (
    "test_two_seasons",
    "federation",
    "test_recipes_together",
    "test_methods",
    "test_runs",
    "test_real_photos",
    "test_bench",
    "test_released",
    "test_deploy_files",
    "test_refusals",
    "test_poor_links",
)
"""The groups that start first, so that no worker is left with a long one at the end."""


def group_of(item):
    """The name of the tests that one worker runs together, so that their fixtures are built once."""
    return "federation" if "federation" in item.fixturenames else item.path.stem


@pytest.hookimpl(tryfirst=True)  # Before xdist and `-m` read the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
    places = {group: place for place, group in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(group_of(item), len(places)))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """One cache for all workers, in place of the user's, so that each network is traced once."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    os.environ["FEDLEAF_CACHE"] = str(folder / "cache")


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
    """The folder of real photos. A test that asks for it skips without one."""
    folder = os.environ.get("FEDLEAF_LEAVES")
    if not (folder and Path(folder).is_dir()):
        pytest.skip("set FEDLEAF_LEAVES to a folder of real photos")
    return Path(folder)


@pytest.fixture(scope="session")
def chromium():
    """The browser's program. A test that asks for it skips without one."""
    return shutil.which("chromium") or pytest.skip("install chromium")


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    """The file of a recipe with one small member."""
    return small_recipe(tmp_path_factory.mktemp("recipe") / "small.toml")


@pytest.fixture(scope="session")
def federation(tmp_path_factory):
    """A whole run of three unlike labs, with every message that crossed the Grid.

    `east` has 3 classes and `west` 5, one of them missing from its test folder. `south` has a class of one photo,
    wants a class that the others have, and wants one that nobody has.
    """
    root = tmp_path_factory.mktemp("federation")
    east = make_lab(root / "east", CLASSES[:3])
    west = make_lab(root / "west", CLASSES, train=12)
    shutil.rmtree(west / "test" / "black_spot")
    south = make_lab(root / "south", CLASSES[:4])
    for photo in [*(south / "train" / "black_spot").iterdir(), *sorted((south / "train" / CLASSES[3]).iterdir())[1:]]:
        photo.unlink()
    (south / "train" / "aardvark wilt").mkdir()
    recipe = small_recipe(root / "two.toml", MOBILENET, "vit_small_patch14_dinov2.lvd142m")
    Path(recipe).write_text(Path(recipe).read_text().replace("size = 64", "size = 96", 1).replace("64", "70"))

    with captured() as messages:
        results = run([east, west, south], root / "run", recipe, rounds=6)
    return SimpleNamespace(root=root, out=root / "run", results=results, **vars(messages))


@pytest.fixture(scope="session")
def model(federation):
    """The model file of the lab with five classes."""
    return federation.out / "labs" / "west" / "model.onnx"
