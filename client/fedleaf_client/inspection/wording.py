"""An inspection's findings in plain words, for the terminal and for the page."""

from collections.abc import Sequence

from fedleaf_client.inspection.findings import TINY_SIDE, Findings
from fedleaf_common.reports import wording

_IMBALANCED = 3
_FEW = 10


def headline(found: Findings) -> str:
    """One line on the lab's photos, classes and crops."""
    plots = f", from {found.plots} plants or plots" if found.plots else ""
    photos = sum(found.classes.values())
    named = wording.crops_named(found.crops)
    crops = f"Crop: {named}" if named else "No crop is named"
    return f"{photos:,} usable photos in {len(found.classes)} classes{plots}. {crops}."


def cautions(found: Findings) -> list[str]:
    """All that deserves a look, but for the skipped files."""
    lines = [*found.names, *found.notes]
    held = {label: count for label, count in found.classes.items() if count}
    if found.imbalance >= _IMBALANCED:
        most = max(held, key=lambda label: held[label])
        least = min(held, key=lambda label: held[label])
        lines.append(f"{most} has {found.imbalance:.1f} times as many photos as {least}. Go by each class's recall.")
    if few := [label for label, count in held.items() if count < _FEW]:
        lines.append(f"Under {_FEW} photos, too few to test: {', '.join(few)}.")
    if wanted := [label for label, sides in found.sides.items() if not sides["train"]]:
        lines.append(f"No training photos, so only other labs can teach these: {', '.join(wanted)}.")
    if found.duplicates:
        copies = sum(len(same) - 1 for same in found.duplicates)
        lines.append(
            f"Copies of other photos: {copies:,}, as in {_some(found.duplicates[0])}. Each group stays on one side of "
            "the split."
        )
    if found.conflicts:
        lines.append(
            f"Pictures filed under two classes: {len(found.conflicts):,}, as in {_some(found.conflicts[0])}. "
            "Keep each in the right one."
        )
    kinds = {"Very dark": found.dark, "Blurred": found.blurred, f"Under {TINY_SIDE} pixels": found.tiny}
    lines += [
        f"{kind}, but still used: {len(paths):,}, such as {_some(paths)}." for kind, paths in kinds.items() if paths
    ]
    return lines


def background(found: Findings) -> str:
    """The result of the background check, in words."""
    check = found.background
    if check is None:
        return "Too few photos, plants or plots to check whether the background gives the class away."
    return wording.background(check)


def _some(paths: Sequence[str]) -> str:
    return ", ".join(paths[:3])
