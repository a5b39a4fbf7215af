"""Where a lab's file of decisions lies."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from fedleaf_client.data.labels.decision_file import NAME
from fedleaf_client.data.labels.folders import absolute
from fedleaf_client.data.labels.lab_folder import LabFolder
from fedleaf_common.errors import FedleafError


class Place(NamedTuple):
    """Where a lab's decisions are kept: in the lab's `folder`, or in the `spare` file if that is read-only.

    The photos' paths start at the `folder` in both cases.
    """

    folder: Path
    own: Path
    spare: Path

    @property
    def has_spare(self) -> bool:
        """Whether the spare file is in use. A service may not be let into its home folder, and then has none."""
        return os.path.exists(self.spare)  # noqa: PTH110

    @property
    def file(self) -> Path:
        """The file that holds the decisions, if there are any."""
        return self.spare if self.has_spare else self.own


def place_of(lab: LabFolder) -> Place:
    """The place of a lab's decisions. The folder of one side shares that of the whole lab."""
    found = [path for path in lab.top.all_files() if path.name.casefold() == NAME]
    if len(found) > 1:
        raise FedleafError(
            f"{found[0]} and {found[1]} both hold decisions of `fedleaf review`. Give each lab's own folder, or move "
            "the rows of one file into the other, and delete it."
        )
    own = found[0] if found else (_whole_lab(lab) or lab.lab_file_path.parent) / NAME
    key = hashlib.sha256(os.fsencode(own.parent.resolve())).hexdigest()[:16]
    return Place(absolute(own.parent), own, platformdirs.user_data_path("fedleaf", appauthor=False) / key / NAME)


def _whole_lab(lab: LabFolder) -> Path | None:
    """The folder above, if the given one is a side that lies beside another."""
    top = absolute(lab.top.path)
    with suppress(OSError):
        if lab.side(top.name) and any(lab.side(other.name) and other != top for other in top.parent.iterdir()):
            return top.parent
    return None
