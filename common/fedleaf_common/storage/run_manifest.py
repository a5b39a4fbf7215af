"""What all kinds of run folder have in common: a manifest, numbering, and the check that a run is the same one.

A manifest is the stored record of all that decides a run's result. A simulation has one run in its folder. A server
and a lab have one for each season, in folders named 001, 002 and so on.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

from fedleaf_common.errors import FedleafError
from fedleaf_common.storage import files
from fedleaf_common.storage.files import Record, S

FILE_NAME = "run.json"


def numbered_runs(kind: type[S], parent: Path) -> list[tuple[Path, S]]:
    """Each numbered folder in `parent` that holds a manifest, with that manifest, the oldest first."""
    return [(folder, files.load(kind, folder / FILE_NAME)) for folder in _numbered_folders(parent)]


def next_folder(parent: Path) -> Path:
    """The numbered folder in which the next run belongs."""
    folders = _numbered_folders(parent)
    last = int(folders[-1].name) if folders else 0
    return parent / f"{last + 1:03}"


def differences(
    stored: Record, wanted: Record, *, only: Collection[str] | None = None, wording: str = "{key} = {was}"
) -> list[str]:
    """A phrase for each setting, or each of `only`, that is not as the run began. It gives the stored value."""
    return [
        wording.format(key=key, was=was)
        for key, was in stored
        if (only is None or key in only) and was != getattr(wanted, key)
    ]


def require_same(found: Sequence[str], subject: str, remedy: str) -> None:
    """Refuse to resume a run if any differences were `found`, with the message "<subject> <differences>. <remedy>"."""
    if found:
        raise FedleafError(f"{subject} {'; '.join(found)}. {remedy}")


def require_files(*paths: Path, remedy: str) -> None:
    """Name the first of a run's stored files that is missing. `remedy` is the way on for someone who has no copy."""
    for path in paths:
        if not path.is_file():
            raise FedleafError(f"{path} is missing. Restore it from a copy, or {remedy}.")


def _numbered_folders(parent: Path) -> list[Path]:
    folders = (manifest.parent for manifest in parent.glob(f"*/{FILE_NAME}") if manifest.parent.name.isdecimal())
    return sorted(folders, key=lambda folder: int(folder.name))
