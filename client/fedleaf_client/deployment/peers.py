"""The peers' keys that a lab has pinned. A changed key is used only after someone at the lab accepts it."""

import unicodedata
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from fedleaf_common import identity
from fedleaf_common.classes import names
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.storage import files


class PeerKeys(files.Checksummed, frozen=False):
    """The keys that the lab has accepted, and those `waiting`, which the server gave and the lab has not accepted.

    `unverified` names the peers that were pinned on the server's word alone. `verifies` means that someone at the lab
    has confirmed a fingerprint, after which no peer is pinned in that way. `gone` holds the pinned keys that the server
    has said to be shut out for good.
    """

    format: int = 3
    pinned: dict[str, str] = {}
    waiting: dict[str, str] = {}
    unverified: list[str] = []
    verifies: bool = False
    gone: list[str] = []


class Peers:
    """A home's file of peers' keys. It is read at each use, so `client trust` takes effect while the agent runs."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._path = home / "peers.json"

    def read(self) -> PeerKeys:
        """The keys as they are now stored."""
        return files.load(PeerKeys, self._path) if self._path.exists() else PeerKeys()

    def accept(self, offered: Mapping[str, str], *, pin_new: bool, progress: Progress) -> dict[str, str]:
        """The offered keys that the lab accepts. Without `pin_new`, those are only the verified ones."""
        with self._edit() as peers:
            if not pin_new:
                peers.pinned = {lab: key for lab, key in peers.pinned.items() if lab not in peers.unverified}
                peers.unverified = []
            known = set(map(_spelling, peers.pinned))
            for lab, key in offered.items():
                if pin_new and not peers.verifies and _spelling(lab) not in known:
                    known.add(_spelling(lab))
                    peers.pinned[lab] = key
                    peers.unverified.append(lab)
                    peers.waiting.pop(lab, None)
                    progress.note(f"Peer {lab}: key {identity.fingerprint(key)}, now pinned.")
                elif key not in (peers.pinned.get(lab), peers.waiting.get(lab)):
                    peers.waiting[lab] = key
                    progress.note(
                        f"Peer {lab} has a key that this lab has not accepted: {identity.fingerprint(key)}. "
                        "Ask that lab for its fingerprint, then run `fedleaf client trust HOME LAB FINGERPRINT`."
                    )
        return {lab: key for lab, key in offered.items() if peers.pinned.get(lab) == key and key not in peers.gone}

    def part_from(self, gone: Collection[str], progress: Progress) -> None:
        """Never again accept those of these keys that are pinned.

        A lab changes circles when a peer has gone. A server that only claims so loses that peer all the same.
        """
        with self._edit() as peers:
            for lab, key in peers.pinned.items():
                if key in gone and key not in peers.gone:
                    peers.gone.append(key)
                    progress.note(
                        f"The server has shut out the key of {lab}, so this lab is never summed with it again. To hide "
                        "that peer's part in earlier totals, it now leaves some validation photos unscored."
                    )

    def trust(self, name: str, fingerprint: str) -> str:
        """Pin the key with this fingerprint, among those seen under this name in any spelling. Returns its lab."""
        with self._edit() as peers:
            seen = [*peers.pinned.items(), *peers.waiting.items()]
            named = [(lab, key) for lab, key in seen if _spelling(lab) == _spelling(name)]
            if not named:
                known = ", ".join(peers.pinned | peers.waiting) or "none yet"
                raise FedleafError(f"This lab has seen no peer {name}. It knows: {known}.")
            matching = [
                (lab, key) for lab, key in named if _spelling(identity.fingerprint(key)) == _spelling(fingerprint)
            ]
            if not matching:
                raise FedleafError(
                    f"That is not the fingerprint of the key that the server gives for {name}. Check it for typing "
                    "mistakes. If it is right, the key is not theirs: tell the coordinator and the other labs."
                )
            lab, key = matching[0]
            if key in peers.gone:
                raise FedleafError(f"The server has shut that key out for good. {lab} needs a new home and invite.")
            peers.pinned[lab] = key
            if peers.waiting.get(lab) == key:
                del peers.waiting[lab]
            peers.unverified = [other for other in peers.unverified if other != lab]
            peers.verifies = True
        return lab

    @contextmanager
    def _edit(self) -> Iterator[PeerKeys]:
        with FileLock(self._home / ".peers.lock"):
            before = self.read()
            peers = before.model_copy(deep=True)
            yield peers
            if peers != before:
                files.save(self._path, peers)


def _spelling(text: str) -> str:
    """What a reader would go by: the text without case, spaces, punctuation or invisible characters."""
    return "".join(c for c in names.normalise(text) if unicodedata.category(c)[0] not in "PC")
