"""Bytes that can be made again, kept by key in one SQLite file that several processes may use at once."""

import json
import sqlite3
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from fedleaf_common.storage import files

_PATIENCE_S = 30
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
# The data has a table of its own, so that marking an entry as used does not rewrite it.
_LAYOUT = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY, key TEXT UNIQUE, run INTEGER, size INTEGER);
CREATE TABLE IF NOT EXISTS contents (id INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE, crc32, data);
CREATE INDEX IF NOT EXISTS eviction ON entries (run, id DESC);
PRAGMA user_version = 1;
COMMIT;
"""
_AMONG_KEYS = "key IN (SELECT value FROM json_each(?))"


class DiskCache:
    """A bounded store, private to the user, that never raises: what is damaged or out of reach is absent.

    Each object is one run, and entries go in the order of the last run that used them. A run that would have to evict
    its own entries is `full` instead, since it goes through them in a cycle and would never find one again. The store
    never takes the last of a disk, and gives space back when something else does.
    """

    def __init__(self, path: Path, limit_bytes: int) -> None:
        self._path = path
        self._limit_bytes = limit_bytes
        self._claimed: set[str] = set()
        self._run = 1
        self.full = False
        with self._surviving(), self._opened() as database:
            self._run += database.execute("SELECT coalesce(max(run), 0) FROM entries").fetchone()[0]
        self.is_usable = not self.full
        self.make_way()

    def claim(self, keys: Collection[str]) -> set[str]:
        """The keys that are stored, though an entry may prove damaged. They count as used by this run."""
        if new := [key for key in keys if key not in self._claimed]:
            with self._surviving(), self._opened() as database, database:
                listed = json.dumps(new)
                stored = database.execute(f"SELECT key FROM entries WHERE {_AMONG_KEYS}", (listed,)).fetchall()
                self._claimed.update(key for (key,) in stored)
                if stored:
                    database.execute(f"UPDATE entries SET run = max(run, ?) WHERE {_AMONG_KEYS}", (self._run, listed))
        return self._claimed.intersection(keys)

    def get(self, keys: Collection[str]) -> dict[str, bytes]:
        """The entries that are stored and whole."""
        found: dict[str, bytes] = {}
        if stored := self.claim(keys):
            with self._surviving(), self._opened() as database:
                query = f"SELECT key, crc32, data FROM entries JOIN contents USING (id) WHERE {_AMONG_KEYS}"
                for key, crc32, data in database.execute(query, (json.dumps(list(stored)),)):
                    if key in stored and isinstance(data, bytes) and crc32 == _checksum(key, data):
                        found[key] = data
            self._claimed -= stored - found.keys()
        return found

    def put(self, entries: Mapping[str, bytes]) -> None:
        """Store entries, in place of any under the same keys, unless the cache is full."""
        if self.full or not entries:
            return
        with self._surviving(), self._opened() as database, database:
            database.execute(f"DELETE FROM entries WHERE {_AMONG_KEYS}", (json.dumps(list(entries)),))
            for key, data in entries.items():
                entry = database.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?)", (key, self._run, len(data)))
                database.execute("INSERT INTO contents VALUES (?, ?, ?)", (entry.lastrowid, _checksum(key, data), data))
            self._claimed.update(entries)
        self.make_way()

    def make_way(self) -> None:
        """Evict entries while the cache is over its limit or the disk short. Of one run's, the newest go first."""
        with suppress(OSError):
            while (owed := self._excess_bytes()) > 0:
                if not self._evict(owed):
                    self.full = True
                    return

    def _excess_bytes(self) -> int:
        return max(self._path.stat().st_size - self._limit_bytes, -files.spare_bytes(self._path.parent))

    def _evict(self, owed: int) -> bool:
        """Delete entries of at least this many bytes, or all. Returns whether any went."""
        evicted = []
        with self._surviving(), self._opened() as database:
            with closing(database.execute("SELECT key, run, size FROM entries ORDER BY run, id DESC")) as entries:
                for key, run, size in entries:
                    evicted.append(key)
                    self.full = self.full or run >= self._run
                    owed -= size
                    if owed <= 0:
                        break
            with database:
                deleted = database.execute(f"DELETE FROM entries WHERE {_AMONG_KEYS}", (json.dumps(evicted),)).rowcount
            self._claimed.difference_update(evicted)
            return deleted > 0
        return False

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """A connection for one operation, so that the user may delete the file at any time."""
        if not self._path.exists():
            files.make_private(self._path.parent)
            self._path.touch(0o600)
        with closing(sqlite3.connect(self._path, timeout=_PATIENCE_S)) as database:
            database.executescript("PRAGMA synchronous = OFF; PRAGMA foreign_keys = ON")
            if not database.execute("PRAGMA user_version").fetchone()[0]:
                database.executescript(_LAYOUT)
            yield database

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Begin a damaged file again. After any other failure, such as a full disk, store no more."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self.full = True
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _DAMAGE:
                with suppress(OSError):
                    self._path.unlink()
                    self._claimed.clear()
                    self.full = False


def _checksum(key: str, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(key.encode()))
