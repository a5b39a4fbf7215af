"""Who is there to be asked, and the rules on waiting for the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, Self

from pydantic import Field, model_validator

from fedleaf_common.errors import FedleafError
from fedleaf_common.storage.files import Record
from fedleaf_common.updates import MAX_LABS


class QuorumPolicy(Record):
    """How many labs a deployment waits for, and how long.

    `labs` must be there for the first round, and `quorum` in every round's sum. None means the default.
    `deadline` is the time in seconds that a lab has to work on one request. Its transfers may add twice as much.
    """

    labs: int | None = Field(None, ge=2, le=MAX_LABS)
    quorum: int | None = Field(None, ge=2, le=MAX_LABS)
    deadline: float = Field(3600, ge=1, le=36_000)

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.labs and self.quorum and self.quorum > self.labs:
            raise ValueError(f"--quorum ({self.quorum}) must not exceed --labs ({self.labs})")
        return self


class Presence(Protocol):
    """Which labs may take part in a run, which of them are there, and how to wait for the others."""

    @property
    def deadline(self) -> float | None:
        """The seconds that a lab has for one request, or None for no limit."""

    @property
    def expected(self) -> int:
        """The labs that must be there before a run begins."""

    @property
    def quorum(self) -> int:
        """The labs that each round's sum needs."""

    def public_keys(self) -> Mapping[str, str]:
        """Return the public key of each lab that may take part."""

    def present(self) -> Mapping[str, int]:
        """Return the node id of each admitted lab that can be asked now."""

    def wait(self, problem: str, *, failures: int = 0) -> None:
        """Let time pass, the more so after repeated `failures`. Raises FedleafError where waiting cannot help."""

    def gather(self, labs: set[str]) -> None:
        """Give absent labs a chance to come back for a sum that can do without them."""

    def await_any(self, labs: set[str]) -> bool:
        """Return whether one of these labs is there, or comes soon."""


@dataclass(frozen=True)
class AlwaysPresent:
    """Labs in the server's own process: always there, never late, and no better for being asked twice."""

    nodes: Mapping[str, int]
    keys: Mapping[str, str] = field(default_factory=dict)
    deadline: None = None
    expected: int = 1
    quorum: int = 1

    def public_keys(self) -> Mapping[str, str]:
        return {lab: self.keys.get(lab, "") for lab in self.nodes}

    def present(self) -> Mapping[str, int]:
        return self.nodes

    def wait(self, problem: str, *, failures: int = 0) -> None:
        raise FedleafError(f"{problem} Fix the cause above, then run the same command again.")

    def gather(self, labs: set[str]) -> None:
        """Nobody is ever absent."""

    def await_any(self, labs: set[str]) -> bool:
        return bool(labs)
