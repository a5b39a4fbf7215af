"""A server's folder, and the commands that only change what is in it."""

import ipaddress
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pydantic import Field

from fedleaf_common.classes.class_list import ClassList
from fedleaf_common.config.user_files import validate
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol.enrolment import Handover, Invite, address_of
from fedleaf_common.storage import files
from fedleaf_server.deployment.certificates import Certificates
from fedleaf_server.deployment.roster import RosterFile

_HOST_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9_]([a-z0-9_-]{0,62})(\.[a-z0-9_][a-z0-9_-]{0,62})*")


class ServerAddress(files.Stored):
    """Where labs find the server."""

    host: str
    port: int = Field(ge=1, le=65535)

    @property
    def address(self) -> str:
        """The address as HOST:PORT."""
        return address_of(self.host, self.port)


class ServerFolder:
    """The folder that holds a server's address, certificates, roster and runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.certificates = Certificates(path / "tls")
        self.roster = RosterFile(path / "roster.json")
        self.runs = path / "runs"
        self.live = path / "live.json"
        self.link = path / "link"
        self._site = path / "server.json"
        self._classes = path / "classes.json"

    @classmethod
    def open(cls, path: Path) -> "ServerFolder":
        """Return the folder of a server that has been set up."""
        folder = cls(path)
        if not (folder._site.is_file() and folder.certificates.authority.is_file()):
            raise FedleafError(f"{path} holds no fedleaf server. Check the path, or run `fedleaf server init` first.")
        return folder

    @property
    def site(self) -> ServerAddress:
        """Where labs find this server."""
        return files.load(ServerAddress, self._site)

    @property
    def class_list(self) -> ClassList:
        """The agreed class names, if any were published."""
        return files.load(ClassList, self._classes) if self._classes.exists() else ClassList()

    def publish(self, classes: ClassList) -> None:
        """Replace the agreed class names."""
        files.save(self._classes, classes)

    def create(self, host: str, port: int) -> None:
        """Set the server up. With the same address a repeat changes nothing, so a start-up script may call it."""
        site = _checked_site(host, port)
        if files.occupied(self.path, self._site):
            raise FedleafError(f"{self.path} already holds something that is no fedleaf server. Give a new folder.")
        if self._site.exists() and self.site != site:
            raise FedleafError(
                f"{self.path} already holds the server for {self.site.address}. "
                "Move it with `fedleaf server renew --host NAME --port N`, or give a new folder."
            )
        files.make_private(self.path)
        files.save(self._site, site)
        if not self.certificates.authority.exists():
            self.certificates.create(site.host)
        elif not self.certificates.server.exists():
            self.certificates.issue(site.host)

    def renew(self, host: str | None = None, port: int | None = None) -> None:
        """Issue a new certificate, for the same address or another."""
        site = _checked_site(self.site.host if host is None else host, self.site.port if port is None else port)
        self.certificates.issue(site.host)
        files.save(self._site, site)

    def invite(self, lab: str, out: Path, days: float, handover: Handover | None = None) -> Invite:
        """Write a lab's invite to `out`, and return it."""
        if not 0 < days <= 365:
            raise FedleafError("--days must be above 0 and at most 365. Correct it and run again.")
        if out.exists() and not _is_invite_for(out, lab):
            raise FedleafError(f"{out} already exists, and is no invite for {lab}. Give another --out.")
        site = self.site
        expires = datetime.now(UTC) + timedelta(days=days)
        with self.roster.edit() as roster:
            token = roster.invite(lab, expires, handover.briefing.run_id if handover else None)
            certificate = self.certificates.authority.read_text()
            invite = Invite(
                lab=lab,
                host=site.host,
                port=site.port,
                certificate=certificate,
                token=token,
                expires=expires,
                handover=handover,
            )
            files.save(out, invite, secret=True)
        return invite


def _checked_site(host: str, port: int) -> ServerAddress:
    host = host.strip().strip("[]").removesuffix(".").lower()
    try:
        usable = not ipaddress.ip_address(host).is_unspecified and "%" not in host
    except ValueError:
        usable = bool(_HOST_NAME.fullmatch(host))
    if not usable:
        raise FedleafError(
            f"Labs cannot dial {host!r}. Give --host this machine's public name or IP address alone, "
            "such as leaves.example.org."
        )
    return validate(ServerAddress, {"host": host, "port": port}, "The options")


def _is_invite_for(path: Path, lab: str) -> bool:
    try:
        return path.is_file() and files.load(Invite, path).lab == lab
    except FedleafError:
        return False
