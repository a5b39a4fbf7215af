"""Opening each photo once, and remembering what was found until the file changes."""

import hashlib
import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tokenize import TokenError

import numpy as np
import platformdirs
from numpy.typing import NDArray

from fedleaf_client.data import signatures
from fedleaf_client.data.decoding import memory
from fedleaf_client.data.decoding.decode import FORMATS, UnreadablePhotoError, decode
from fedleaf_common.storage import files
from fedleaf_common.storage.disk_cache import DiskCache

FINDING = np.dtype([("stamp", "S32"), ("digest", "S64"), ("fault", "S100"), ("look", signatures.LOOK), ("crc32", "u4")])
"""`fault` is why a file cannot be used, if it cannot. `stamp` is empty until the file has been read."""

_VERSION = 2
_MAX_REMEMBERED_BYTES = 10**9
_MAX_LOOKS_BYTES = 10**8
_THREADS = 8
_CHUNK = 32


def cache_folder() -> Path:
    """The user's folder for what fedleaf may forget at any time."""
    return Path(os.environ.get("FEDLEAF_CACHE") or platformdirs.user_cache_dir("fedleaf"))


def survey(root: Path, paths: Sequence[Path], advance: Callable[[], None]) -> NDArray[np.void]:
    """A FINDING for each path. Those of `root` are kept in the user's cache folder, also after Ctrl-C.

    Looks are also kept by content, so that a photo that was copied or moved is not decoded again.
    """
    store = cache_folder() / "photos" / f"{hashlib.sha256(os.fsencode(root.resolve())).hexdigest()[:32]}-{_VERSION}.npy"
    findings = np.zeros(len(paths), FINDING)
    stamps = [_stamp(path) for path in paths]
    unread = _recall(store, stamps, findings)
    for _ in range(len(paths) - len(unread)):
        advance()

    looks = DiskCache(store.with_name("looks.sqlite"), _MAX_LOOKS_BYTES)

    def read(indices: Sequence[int]) -> None:
        digests = [_digest(paths[index]) for index in indices]
        known = looks.get([_look_key(digest) for digest in digests])
        new = {}
        for index, digest in zip(indices, digests, strict=True):
            finding = findings[index]
            _read(paths[index], stamps[index], digest, known.get(_look_key(digest)), finding)
            if finding["digest"] and _look_key(digest) not in known:
                new[_look_key(finding["digest"].decode())] = finding["look"].tobytes()
            advance()
        looks.put(new)

    pool = ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1))
    try:
        list(pool.map(read, (unread[start : start + _CHUNK] for start in range(0, len(unread), _CHUNK))))
    finally:
        pool.shutdown(cancel_futures=True)
        if unread:
            _remember(store, findings)
    return findings


def _stamp(path: Path) -> bytes:
    """Changes whenever the file does, even if a program puts its date back."""
    try:
        s = path.stat()
    except OSError:
        return b""
    state = os.fsencode(path.absolute()), s.st_size, s.st_mtime_ns, s.st_ctime_ns, FORMATS
    return hashlib.sha256(ascii(state).encode()).hexdigest()[:32].encode()


def _digest(path: Path) -> str:
    """A file's SHA-256. It is empty for one that cannot be read, or is too large to be decoded."""
    with suppress(OSError), path.open("rb") as file:
        if os.fstat(file.fileno()).st_size <= memory.MAX_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def _look_key(digest: str) -> str:
    """A look is not given for a file whose format can no longer be read."""
    return f"{digest} {_VERSION} {' '.join(FORMATS)}"


def _read(path: Path, stamp: bytes, digest: str, look: bytes | None, finding: np.void) -> None:
    """Fill in a file's finding, with its `look` if that is known."""
    try:
        # As stored: a run's split follows from the looks, and must not move with the colour library.
        finding["look"] = (
            np.frombuffer(look, signatures.LOOK)[0]
            if look
            else signatures.look_of(decode(path, signatures.SIDE, to_srgb=False))
        )
        finding["digest"] = digest or hashlib.sha256(path.read_bytes()).hexdigest()
    except UnreadablePhotoError as error:
        finding["fault"] = error.reason.encode()
        if error.__cause__:
            return  # The fault may be the machine's, and pass.
    finding["stamp"] = stamp
    finding["crc32"] = _checksum(finding)


def _checksum(finding: np.void) -> int:
    return zlib.crc32(finding.tobytes()[: -FINDING["crc32"].itemsize])


def _recall(store: Path, stamps: Sequence[bytes], findings: NDArray[np.void]) -> list[int]:
    """Fill in what is known. Returns the indices that are not."""
    try:
        known = np.load(store, mmap_mode="r")
    except (OSError, ValueError, EOFError, SyntaxError, TokenError):
        return list(range(len(stamps)))
    rows = {stamp: row for row, stamp in enumerate(known["stamp"].tolist()) if stamp} if known.dtype == FINDING else {}
    rows = {stamp: row for stamp, row in rows.items() if known[row]["crc32"] == _checksum(known[row])}
    for index, stamp in enumerate(stamps):
        if stamp in rows:
            findings[index] = known[rows[stamp]]
    return [index for index, stamp in enumerate(stamps) if stamp not in rows]


def _remember(store: Path, findings: NDArray[np.void]) -> None:
    """A cache that cannot be written costs only time. The oldest lists go when all of them grow too large."""
    partial = store.with_suffix(f".{os.getpid()}.npy")
    with suppress(OSError):
        files.make_private(store.parent)
        if files.spare_bytes(store.parent) > findings.nbytes:
            np.save(partial, findings)
            partial.replace(store)
        total = 0
        for path in sorted(store.parent.glob("*.npy"), key=lambda path: -path.stat().st_mtime):
            total += path.stat().st_size
            if total > _MAX_REMEMBERED_BYTES and path != store:
                path.unlink()
    with suppress(OSError):
        partial.unlink()
