"""Stored files under a power cut, a virus scanner and a failing disk."""

import errno
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files


class Note(files.Stored):
    spent: float = 1.25


class CheckedNote(files.Checksummed):
    spent: dict[int, float] = {10: 1e16, 9: 0.1}
    name: str = "Côte"


ARRAYS = {
    "turned": np.arange(1, 7, dtype=np.float32).reshape(2, 3).T,
    "counts": np.array([7, 8], np.int16),
    "empty": np.zeros((0, 3), np.float32),
}


def damaged_copies(whole):
    """With each byte zeroed, and with each of its lowest two bits flipped."""
    for place, byte in enumerate(whole):
        for other in {0, byte ^ 1, byte ^ 2} - {byte}:
            yield whole[:place] + bytes([other]) + whole[place + 1 :]


def test_a_record_and_its_arrays_come_back_as_they_were(tmp_path):
    files.save_with_arrays(tmp_path / "state", Note(), ARRAYS)
    record, arrays = files.load_with_arrays(Note, tmp_path / "state")
    assert record == Note()
    np.testing.assert_equal(arrays, ARRAYS)
    assert files.load_with_arrays(Note, tmp_path / "state", only={"counts"})[1].keys() == {"counts"}


def test_the_same_content_gives_the_same_bytes(tmp_path):
    for number in range(12):
        files.save_with_arrays(tmp_path / str(number), Note(), ARRAYS)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_damage_to_any_byte_of_a_file_with_arrays_is_named(tmp_path):
    files.save_with_arrays(path := tmp_path / "state", Note(), ARRAYS)
    whole = path.read_bytes()
    # Under another name the checksums are just one more array, beside others that are whole.
    for content in [*(copy for copy in damaged_copies(whole) if b"crc32" in copy), whole[:-1], b""]:
        path.write_bytes(content)
        with pytest.raises(FedleafError, match="state is damaged"):
            files.load_with_arrays(Note, path)


def test_damage_to_any_byte_of_a_checksummed_record_is_named(tmp_path):
    files.save(path := tmp_path / "state", CheckedNote())
    assert files.load(CheckedNote, path) == CheckedNote()
    for content in damaged_copies(path.read_bytes()):
        with pytest.raises(FedleafError, match="state is damaged"):
            files.parse(CheckedNote, content, path)


def test_files_from_before_the_checksums_open(tmp_path):
    safetensors.numpy.save_file({"counts": ARRAYS["counts"]}, tmp_path / "old", {"fedleaf": Note().model_dump_json()})
    record, arrays = files.load_with_arrays(Note, tmp_path / "old")
    assert (record, arrays["counts"].tolist()) == (Note(), [7, 8])
    assert files.parse(CheckedNote, CheckedNote().model_dump_json(), tmp_path) == CheckedNote()


def test_the_remedy_names_the_run_that_a_damaged_file_belongs_to(tmp_path):
    files.write_atomically(tmp_path / "first" / "run.json", b"{}")
    files.write_atomically(state := tmp_path / "first" / "labs" / "north" / "track", bytes(100))
    with pytest.raises(FedleafError, match=f"move the folder {tmp_path / 'first'} away"):
        files.load_with_arrays(Note, state)


@pytest.fixture
def synced(monkeypatch):
    """For each sync: the file's inode, and what it held if it is a folder."""
    calls = []

    def fsync(descriptor):
        opened = Path(f"/dev/fd/{descriptor}")
        calls.append((opened.stat().st_ino, opened.is_dir() and [path.name for path in opened.iterdir()]))

    monkeypatch.setattr(os, "fsync", fsync)
    return calls


def test_new_folders_the_content_and_then_the_name_reach_the_disk(tmp_path, synced):
    files.save(path := tmp_path / "home" / "runs" / "state", Note())
    home, runs = tmp_path / "home", path.parent
    expected = [(tmp_path, ["home"]), (home, ["runs"]), (path, False), (runs, ["state"])]
    assert synced == [(place.stat().st_ino, held) for place, held in expected]
    files.remove(path)
    assert synced[-1] == (runs.stat().st_ino, [])


def test_a_private_or_locked_folder_reaches_the_disk(tmp_path, synced):
    files.make_private(tmp_path / "home")
    with files.exclusive(tmp_path / "home" / "run"):
        assert [held for _, held in synced] == [["home"], ["run"]]


def test_macos_is_asked_to_empty_the_drives_own_cache(tmp_path, synced, monkeypatch):
    commands = []
    fcntl = SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda descriptor, command: commands.append(command))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fcntl", fcntl)
        patch.setattr(sys, "platform", "darwin")
        files.save(tmp_path / "state", Note())
    assert (commands, synced) == ([51, 51], [])


@pytest.mark.parametrize(("number", "passes"), [(errno.EINVAL, True), (errno.EIO, False)])
def test_a_folder_that_cannot_be_synced_is_borne_but_a_failing_disk_is_not(tmp_path, monkeypatch, number, passes):
    def fsync(descriptor):
        if Path(f"/dev/fd/{descriptor}").is_dir():
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    if passes:
        files.save(tmp_path / "state", Note())
        assert files.load(Note, tmp_path / "state") == Note()
    else:
        with pytest.raises(OSError, match="Input/output"):
            files.save(tmp_path / "state", Note())


@pytest.fixture
def scanner(monkeypatch):
    """Makes this Windows, where each open, replace or delete is refused so many times before it works."""

    def hold(times):
        def refusing(real):
            left = times

            def call(*arguments, **options):
                nonlocal left
                if left:
                    left -= 1
                    raise PermissionError(errno.EACCES, "The file is being used by another process")
                left = times
                return real(*arguments, **options)

            return call

        monkeypatch.setattr(files, "sys", SimpleNamespace(platform="win32"))
        for name in ("open", "replace", "unlink"):
            monkeypatch.setattr(Path, name, refusing(getattr(Path, name)))

    return hold


def test_a_file_that_a_scanner_holds_is_waited_for(tmp_path, scanner):
    scanner(times=2)
    files.save(tmp_path / "record", Note())
    files.save_with_arrays(tmp_path / "arrays", Note(), ARRAYS)
    assert files.load(Note, tmp_path / "record") == files.load_with_arrays(Note, tmp_path / "arrays")[0] == Note()
    files.remove(tmp_path / "record")
    assert [path.name for path in tmp_path.iterdir()] == ["arrays"]


def test_a_file_that_stays_held_gives_the_systems_error_and_keeps_its_content(tmp_path, scanner, monkeypatch):
    files.save(tmp_path / "state", Note())
    monkeypatch.setattr(files, "_PATIENCE_S", 0.05)
    scanner(times=10**6)
    with pytest.raises(PermissionError):
        files.save(tmp_path / "state", Note(spent=2))
    monkeypatch.undo()
    assert files.load(Note, tmp_path / "state") == Note()
