"""A lab's folder with its lab.toml, and the one way to refuse a folder that can be read in several ways."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fedleaf_client.data.labels.file_index import Side, side_named, toml
from fedleaf_client.data.labels.folders import Folder
from fedleaf_client.data.labels.lab_file import LabFile
from fedleaf_common.classes.names import normalise
from fedleaf_common.errors import FedleafError

IsClass = Callable[[str], bool]
Choices = dict[str, Mapping[str, object]]
"""Readings in plain words, each with the keys of `[labels]` that choose it."""


@dataclass(frozen=True)
class LabFolder:
    """A lab's tree of folders, with its lab.toml.

    `is_class` knows names that are surely classes: a model's, or those of a run that has begun.
    """

    top: Folder
    lab_file: LabFile
    lab_file_path: Path
    is_class: IsClass

    def side(self, name: str) -> Side | None:
        """The side that a folder's name or a cell stands for."""
        meanings = self.lab_file.labels.sides.items()
        return side_named(next((side for written, side in meanings if normalise(written) == normalise(name)), name))

    def side_at(self, path: Path) -> Side | None:
        """The side that a path's own name gives, or else that of a folder between it and the top."""
        parts = path.relative_to(self.top.path).parts if self.top.path in path.parents else ()
        return next(filter(None, map(self.side, reversed(parts))), None)

    def refusal(self, problem: str, choices: Choices) -> FedleafError:
        """The error for a problem that has these readings, with the lines that choose each."""
        lines = [problem, f"Put the lines for the right reading at the end of {self.lab_file_path}."]
        if chosen := self.lab_file.labels.model_dump(exclude_defaults=True):
            lines[-1] += " They replace its [labels]."
        for reading, keys in choices.items():
            lines += ["", f"{reading}:", "  [labels]", *(f"  {k} = {toml(v)}" for k, v in {**chosen, **keys}.items())]
        return FedleafError("\n".join(lines))

    def as_sides(self, largest_first: Iterable[str]) -> Choices:
        """The choice of taking these names for sides, if they are no more than the sides."""
        names = list(largest_first)
        known = [side for name in names if (side := self.side(name))]
        free = [side for side in ("train", "test", "validation") if side not in known]
        unknown = [name for name in names if not self.side(name)]
        sides = self.lab_file.labels.sides | dict(zip(unknown, free or ["test"], strict=False))
        reading = "They are your own split (check which is which)"
        return {reading: {"sides": sides}} if sides.keys() >= set(unknown) else {}
