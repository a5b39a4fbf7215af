"""What the jobs of a bench are told: for our side the folders, and for the peers the split and batches that result."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import field_serializer

from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Settings
from fedleaf_common.storage import files
from fedleaf_common.storage.files import Record, Stored

Side = Literal["train", "validation", "test"]
SIDES: tuple[Side, ...] = ("train", "validation", "test")
LINEAR_HEAD = "linear head"
TAILS = "tails"
"""The names of the peers. The first has one model, of the same name, and the second one for each backbone."""

_FILE = "task.json"


class Row(Record):
    """One view of a photo, which is one row of the peers' cached features. `label` counts all labs' classes."""

    path: Path
    sha256: str
    view: int
    label: int


class LabRows(Record):
    """One lab, by the numbers of its rows: the plain views of each side, and each round's batches.

    It has training photos of its `own` classes, and answers with any of its `classes` that some lab trains.
    """

    own: list[int]
    classes: list[int]
    plain: dict[Side, list[int]]
    rounds: list[list[list[int]]]


class Task(Stored):
    """What all jobs are to do. The peers use the backbones, views and training settings of `peer_recipe`."""

    photos: list[Path]
    settings: Settings
    recipes: list[Recipe]
    peer_recipe: Recipe
    rows: list[Row]
    labs: list[LabRows]

    @field_serializer("settings")
    def _only_as_given(self, settings: Settings) -> dict[str, Any]:
        """Leave out what the user did not set, so that a recipe's own rounds still hold in its job."""
        return settings.model_dump(mode="json", exclude_unset=True)

    def plain(self, side: Side) -> list[int]:
        """The plain rows of one side, each once."""
        return _distinct(lab.plain[side] for lab in self.labs)

    def batched(self) -> list[int]:
        """The rows that some round's batch holds, each once."""
        return _distinct(batch for lab in self.labs for batches in lab.rounds for batch in batches)

    def save(self, folder: Path) -> None:
        """Leave the task for the jobs."""
        files.save(folder / _FILE, self)


def load(folder: Path) -> Task:
    """The task that was left in a folder."""
    return files.load(Task, folder / _FILE)


def _distinct(lists: Iterable[Sequence[int]]) -> list[int]:
    return sorted({row for rows in lists for row in rows})
