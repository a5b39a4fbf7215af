"""The bounded store that outlives a run."""

import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedleaf_common.storage import files
from fedleaf_common.storage.disk_cache import DiskCache

ENTRY_BYTES = 100_000
ROOM_FOR_TEN = 1_150_000


def entries(name, count):
    return {f"{name}{number}": f"{name}{number:03}".encode() * (ENTRY_BYTES // 4) for number in range(count)}


def run(path, wanted, limit=ROOM_FOR_TEN):
    """Go through some entries twice, as a run does. Returns how many were there at the start, and the second time."""
    cache = DiskCache(path, limit)
    known = cache.claim(wanted)
    for key in (key for key in wanted if key not in known):
        cache.put({key: wanted[key]})
    found = cache.get(wanted)
    assert found.items() <= wanted.items()
    return len(known), len(found)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "features" / "cache.sqlite"


def test_a_new_run_evicts_what_was_used_longest_ago(path):
    for name in "aba":
        run(path, entries(name, 5))
    assert run(path, entries("c", 5)) == (0, 5)
    assert path.stat().st_size <= ROOM_FOR_TEN
    assert run(path, entries("a", 5)) == (5, 5)
    assert run(path, entries("b", 5)) == (0, 5)


def test_a_run_larger_than_the_cache_keeps_its_first_entries(path):
    assert run(path, entries("a", 30)) == (0, 10)
    assert run(path, entries("a", 30)) == (10, 10)
    assert DiskCache(path, ROOM_FOR_TEN).claim(entries("a", 30)) == set(entries("a", 10))


def test_space_goes_back_under_a_lower_limit_or_on_a_short_disk(path, monkeypatch):
    run(path, entries("a", 10))
    DiskCache(path, 800_000)
    assert 600_000 < path.stat().st_size <= 800_000
    cache = DiskCache(path, ROOM_FOR_TEN)
    monkeypatch.setattr(files, "spare_bytes", lambda folder: 500_000 - path.stat().st_size)
    cache.make_way()
    assert 300_000 < path.stat().st_size <= 500_000
    assert run(path, entries("a", 10), limit=0) == (0, 0)


@pytest.mark.parametrize("place", [0, 20_000, 40_000, -50_000])
def test_damage_is_never_given_out_and_is_mended(path, place):
    run(path, entries("a", 5))
    content = bytearray(path.read_bytes())
    content[place : place + 20_000] = bytes([7]) * 20_000
    path.write_bytes(content)
    cache = DiskCache(path, ROOM_FOR_TEN)
    found = cache.get(entries("a", 5))
    assert len(found) < 5
    assert found.items() <= entries("a", 5).items()
    for _ in range(2):
        cache.put(entries("a", 5))
    assert cache.get(entries("a", 5)) == entries("a", 5)


def test_runs_at_once_get_only_what_was_stored(path):
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda name: run(path, entries(name, 12), limit=10**8), "aabc"))
        assert [found for _, found in counts] == [12] * 4
        list(pool.map(lambda name: run(path, entries(name, 12)), "ddef"))
    assert path.stat().st_size <= ROOM_FOR_TEN


def test_the_file_may_be_deleted_or_out_of_reach(path):
    cache = DiskCache(path, ROOM_FOR_TEN)
    cache.put(entries("a", 1))
    path.unlink()
    assert cache.get(["a0"]) == {}
    cache.put(entries("a", 1))
    assert cache.get(["a0"]) == entries("a", 1)
    assert not DiskCache(path / "below a file", ROOM_FOR_TEN).is_usable
    assert run(path / "below a file", entries("a", 2)) == (0, 0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_only_its_owner_can_read_it(path):
    run(path, entries("a", 1))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
