"""A lab's home: what it remembers of itself and of its federation."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedleaf_client.deployment.peers import Peers
from fedleaf_client.deployment.settings import REMEMBERED, LabSettings
from fedleaf_common import identity
from fedleaf_common.config.user_files import validate
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol.enrolment import Invite
from fedleaf_common.storage import files, output_paths

_NEW_HOME = "Give a new --home."


class Membership(files.Checksummed, frozen=False):
    """A home's `lab.json`: which lab it is, of which server, and the settings that it remembers.

    `lab` and `server` (its authority's fingerprint) are set on enrolment, and so is `contact`: the invite without its
    token and its model. `invite` is the hash of the token that enrolled the lab last. `last_run` is the number of the
    newest of the server's runs that the lab knows of.
    """

    format: int = 3
    lab: str | None = None
    server: str | None = None
    invite: str | None = None
    remembered: dict[str, Any] = {}
    contact: Invite | None = None
    last_run: int = 0


class Home:
    """The folder in which a deployed lab keeps its key, its peers' keys and its runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.runs = path / "runs"
        self.peers = Peers(path)
        self._file = path / "lab.json"

    @classmethod
    def open(cls, path: Path) -> "Home":
        """The home at `path`, which must exist."""
        home = cls(path)
        if not home._file.is_file():
            raise FedleafError(f"{path} is no lab's home. Give the --home folder of `fedleaf client join`.")
        return home

    @property
    def membership(self) -> Membership:
        """What the home remembers, which is nothing while it is new."""
        return files.load(Membership, self._file) if self._file.exists() else Membership()

    def require_usable(self, invite: Invite, photos: Path) -> None:
        """Refuse a folder that lies among the photos, holds other things, or is another lab's home."""
        output_paths.require_outside(self.path, [photos], "--home")
        output_paths.require_own_folder(self._file, "lab's home", _NEW_HOME)
        self.require_fits(invite)

    def require_fits(self, invite: Invite) -> None:
        """Refuse an invite of another server, or for another lab."""
        membership = self.membership
        if membership.server not in (None, identity.fingerprint(invite.certificate)):
            raise FedleafError(f"{self.path} belongs to another server than this invite's. {_NEW_HOME}")
        if membership.lab not in (None, invite.lab):
            raise FedleafError(
                f"{self.path} is the home of {membership.lab}, and the invite is for {invite.lab}. {_NEW_HOME}"
            )

    def settings(self, given: Mapping[str, Any]) -> LabSettings:
        """The remembered settings, with those `given` in their place."""
        return validate(LabSettings, {**self.membership.remembered, **given}, "The options")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the home against other processes, and create it if it is new."""
        files.make_private(self.path)
        with files.exclusive(self.path):
            if not self._file.exists():
                self._save(Membership())
            yield

    def remember(self, settings: LabSettings) -> None:
        """Store the settings that last from one command to the next."""
        self._save(self.membership.model_copy(update={"remembered": settings.model_dump(include=REMEMBERED)}))

    def belong_to(self, invite: Invite, *, run: int) -> None:
        """Record which lab this is, of which server, and the number of the run that the server has come to."""
        known = {
            "lab": invite.lab,
            "server": identity.fingerprint(invite.certificate),
            "contact": invite.model_copy(update={"token": "", "handover": None}),
            "last_run": run,
        }
        self._save(self.membership.model_copy(update=known))

    def enrolled(self, invite: Invite, *, run: int) -> None:
        """Record that the server has accepted this invite."""
        self.belong_to(invite, run=run)
        self._save(self.membership.model_copy(update={"invite": _hash(invite)}))

    def has_used(self, invite: Invite) -> bool:
        """Whether this is the invite with which the lab last enrolled."""
        return self.membership.invite == _hash(invite)

    def _save(self, membership: Membership) -> None:
        if not self._file.exists() or membership != self.membership:
            files.save(self._file, membership)


def _hash(invite: Invite) -> str:
    return hashlib.sha256(invite.token.encode()).hexdigest()
