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
from fedleaf_common.storage import files


class Membership(files.Checksummed, frozen=False):
    """`lab` and `server` (its authority's fingerprint) are set on enrolment. `invite` is the last one's token hash."""

    format: int = 2
    lab: str | None = None
    server: str | None = None
    invite: str | None = None
    remembered: dict[str, Any] = {}


class Home:
    def __init__(self, path: Path) -> None:
        self.path, self.runs, self.peers = path, path / "runs", Peers(path)
        self._file = path / "lab.json"

    @classmethod
    def open(cls, path: Path) -> "Home":
        home = cls(path)
        if not home._file.is_file():
            raise FedleafError(f"{path} is no lab's home. Give the --home folder of `fedleaf client join`.")
        return home

    @property
    def membership(self) -> Membership:
        return files.load(Membership, self._file) if self._file.exists() else Membership()

    def require_usable(self, invite: Invite, photos: Path) -> None:
        if self.path.resolve().is_relative_to(photos.resolve()):
            raise FedleafError(f"{self.path} lies inside the photo folder {photos}. Give a --home outside it.")
        if files.occupied(self.path, self._file):
            raise FedleafError(f"{self.path} already holds something that is no lab's home. Give a new --home.")
        membership = self.membership
        if membership.server not in (None, identity.fingerprint(invite.certificate)):
            raise FedleafError(f"{self.path} belongs to another server than this invite's. Give a new --home.")
        if membership.lab not in (None, invite.lab):
            raise FedleafError(
                f"{self.path} is the home of {membership.lab}, and the invite is for {invite.lab}. Give a new --home."
            )

    def settings(self, given: Mapping[str, Any]) -> LabSettings:
        return validate(LabSettings, {**self.membership.remembered, **given}, "The options")

    @contextmanager
    def claim(self) -> Iterator[None]:
        files.make_private(self.path)
        with files.exclusive(self.path):
            if not self._file.exists():
                self._save(Membership())
            yield

    def remember(self, settings: LabSettings) -> None:
        self._save(self.membership.model_copy(update={"remembered": settings.model_dump(include=REMEMBERED)}))

    def enrolled(self, invite: Invite) -> None:
        server = identity.fingerprint(invite.certificate)
        self._save(self.membership.model_copy(update={"lab": invite.lab, "server": server, "invite": _hash(invite)}))

    def has_used(self, invite: Invite) -> bool:
        return self.membership.invite == _hash(invite)

    def _save(self, membership: Membership) -> None:
        files.save(self._file, membership)


def _hash(invite: Invite) -> str:
    return hashlib.sha256(invite.token.encode()).hexdigest()
