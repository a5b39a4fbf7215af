"""What `server export` makes the network's model from: the current run, and a crop's classes on the agreed list."""

import difflib

from fedleaf_common.classes.class_list import ClassList
from fedleaf_common.classes.names import normalise
from fedleaf_common.errors import FedleafError
from fedleaf_common.shared_model import SharedModel
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.handover import current_run
from fedleaf_server.deployment.seasons import runs_in
from fedleaf_server.shared_model import shared_model


def current_model(folder: ServerFolder) -> SharedModel:
    """Return the shared model of the last complete run. Raises FedleafError if none may be given out."""
    if run := current_run(folder):
        return shared_model(Checkpoint.load(run.folder), run.manifest.briefing.recipe, run.lineage)
    if folder.roster.read().unsettled:
        raise FedleafError("A withdrawn lab's work is not deleted yet. Run `fedleaf server withdraw` again for it.")
    runs = runs_in(folder.runs)
    if runs and runs[-1].erased:
        raise FedleafError(
            f"The weights of run {runs[-1].number} are deleted, because a lab has withdrawn. "
            "Train anew with `fedleaf server start`, then export."
        )
    raise FedleafError("No run is complete yet. Let `fedleaf server start` run to its end, then export.")


def agreed_classes(agreed: ClassList, crop: str | None) -> tuple[str | None, list[str]]:
    """Return a crop as the list spells it, and its classes there. An entry without a crop fits any.

    Without a `crop`, the list's only one is meant. If it names none, that is None: the labs that give no crop.
    """
    if not agreed.classes:
        raise FedleafError(
            "The server has no list of classes, and labs never send theirs. Ask them how they spell their crop and "
            "classes, publish those with `fedleaf server classes`, and export again. No new run is needed."
        )
    spellings = {normalise(entry.crop): entry.crop for entry in reversed(agreed.classes) if entry.crop}
    crops = ", ".join(sorted(spellings.values()))
    if crop is None and len(spellings) > 1:
        raise FedleafError(f"The list of classes has several crops: {crops}. Choose one with --crop.")
    if crop is None:
        crop = next(iter(spellings.values()), None)
    wanted = normalise(crop or "")
    classes = [entry.name for entry in agreed.classes if entry.crop is None or normalise(entry.crop) == wanted]
    if not classes:
        close = difflib.get_close_matches(wanted, spellings, 1)
        hint = f"Did you mean {spellings[close[0]]}?" if close else f"Give --crop one of: {crops}."
        raise FedleafError(f'The list of classes has no crop "{crop}". {hint}')
    return spellings.get(wanted, crop), classes
