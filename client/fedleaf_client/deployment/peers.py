"""The peers' keys that a lab has pinned. A changed key is used only after someone at the lab accepts it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from fedleaf_common import files, identity, names
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress


class PeerKeys(files.Stored, frozen=False):
    """`waiting` holds the keys that the server gave and the lab has not accepted."""

    pinned: dict[str, str] = {}
    waiting: dict[str, str] = {}


class Peers:
    """The file is read at each use, so `client trust` takes effect while the agent runs."""

    def __init__(self, home: Path) -> None:
        self._home, self._path = home, home / "peers.json"

    def read(self) -> PeerKeys:
        return files.load(PeerKeys, self._path) if self._path.exists() else PeerKeys()

    def accept(self, offered: Mapping[str, str], *, pin_new: bool, progress: Progress) -> dict[str, str]:
        """The offered keys that are pinned, after pinning those of new peers if that is allowed."""
        with self._edit() as peers:
            for lab, key in offered.items():
                if lab not in peers.pinned and pin_new:
                    peers.pinned[lab] = key
                    peers.waiting.pop(lab, None)
                    progress.note(f"Peer {lab}: key {identity.fingerprint(key)}, now pinned.")
                elif key not in (peers.pinned.get(lab), peers.waiting.get(lab)):
                    peers.waiting[lab] = key
                    progress.note(
                        f"Peer {lab} has a key that this lab has not accepted: {identity.fingerprint(key)}. "
                        "Ask that lab for its fingerprint, then run `fedleaf client trust HOME LAB FINGERPRINT`."
                    )
        return {lab: key for lab, key in offered.items() if peers.pinned.get(lab) == key}

    def trust(self, name: str, fingerprint: str) -> str:
        with self._edit() as peers:
            keys = peers.pinned | peers.waiting
            lab = name if name in keys else next((lab for lab in keys if lab.casefold() == name.casefold()), None)
            if lab is None:
                raise FedleafError(f"This lab has seen no peer {name}. It knows: {', '.join(keys) or 'none yet'}.")
            if names.normalise(fingerprint.replace(":", "")) != names.normalise(identity.fingerprint(keys[lab])):
                raise FedleafError(
                    f"That is not the fingerprint of the key that the server gives for {lab}. Check it for typing "
                    "mistakes. If it is right, the key is not theirs: tell the coordinator and the other labs."
                )
            peers.pinned[lab] = keys[lab]
            peers.waiting.pop(lab, None)
        return lab

    @contextmanager
    def _edit(self) -> Iterator[PeerKeys]:
        with FileLock(self._home / ".peers.lock"):
            before = self.read()
            peers = before.model_copy(deep=True)
            yield peers
            if peers != before:
                files.save(self._path, peers)
