"""Diagnoses in plain words, and as a spreadsheet."""

from collections.abc import Callable, Sequence

from fedleaf_client.diagnosis.answers import Diagnosis, Doubt, Plant
from fedleaf_client.diagnosis.metadata import Metadata
from fedleaf_common.display import one_line
from fedleaf_common.reports.wording import TELLING_BACKGROUND, percent
from fedleaf_common.storage import sheets

DOUBTS: dict[Doubt, str] = {
    "unfamiliar": "This is unlike the photos that the model learned from: another crop, no leaf, or a poor photo.",
    "unclear": "No class stands out. Try a closer, sharper photo, or several of the plant.",
    "conflicting": "The photos give different answers. Look at each one.",
    "set_aside": "Half the photos or more were set aside, or one that pointed elsewhere. Look at those leaves.",
}
UNVERIFIED = "Unverified locally: only other labs had photos of this class."
WARNINGS = {
    "warning_generated": "This model knows only the demo's generated leaves. Do not trust it on real photos.",
    "warning_uncalibrated": (
        "This model is from fedleaf 0.1.0: it is not calibrated, and answers even for a picture with no leaf. "
        "Train it again."
    ),
    "warning_never_sure": "This model had too few photos to learn how the crop looks, so it is never sure.",
    "warning_background": TELLING_BACKGROUND,
    "warning_network": "This is the network's model, and no lab's. First check it on plants that you know.",
}


def sentence(diagnosis: Diagnosis) -> str:
    """A diagnosis in one line."""
    if diagnosis.label is None:
        return f"not read, as {diagnosis.error}"
    if diagnosis.doubt == "unfamiliar":
        return f"not sure. {DOUBTS[diagnosis.doubt]}"
    answer = f"{diagnosis.label} ({percent(diagnosis.probabilities[diagnosis.label])})"
    answer += f", {percent(diagnosis.affected)} of the leaf affected" if diagnosis.affected is not None else ""
    answer = f"not sure, perhaps {answer}. {DOUBTS[diagnosis.doubt]}" if diagnosis.doubt else f"{answer}."
    return f"{answer} {UNVERIFIED}" if diagnosis.unverified else answer


def evidence(plant: Plant) -> list[str]:
    """What a plant's answer rests on, line by line."""
    count = f"Rests on {plant.rests_on} of {plant.photos} {'photo' if plant.photos == 1 else 'photos'}."
    return [count, *_seen_on(plant), *(f"Set aside as {line}" for line in _set_aside(plant))]


def _seen_on(plant: Plant) -> list[str]:
    return [f"{label}: {', '.join(photos)}" for label, photos in plant.seen_on.items()]


def _set_aside(plant: Plant) -> list[str]:
    """Without any familiar photo there may be no leaf, and then no class is named."""
    by_reason: dict[str, list[str]] = {}
    for aside in plant.set_aside:
        reason = f"{aside.reason}, but nearest to {aside.label}" if aside.label and plant.rests_on else aside.reason
        by_reason.setdefault(reason, []).append(aside.photo)
    return [f"{reason}: {', '.join(photos)}" for reason, photos in by_reason.items()]


def warnings(metadata: Metadata) -> list[str]:
    """What anyone who uses this model must be told."""
    return [WARNINGS[key] for key in warning_keys(metadata)]


def warning_keys(metadata: Metadata) -> list[str]:
    """The keys of the `WARNINGS` that hold for this model."""
    holds = {
        "warning_generated": metadata.generated,
        "warning_uncalibrated": not metadata.safeguards,
        "warning_never_sure": metadata.safeguards and not (metadata.safeguards.familiar_photos or metadata.card),
        "warning_background": metadata.telling_background,
        "warning_network": metadata.card,
    }
    return [key for key in WARNINGS if holds[key]]


def csv_text(diagnoses: Sequence[Diagnosis], labels: Sequence[str], shown: Callable[[str], str] = str) -> str:
    """The columns about plants appear only if a row is a plant's. `shown` is applied to every cell."""

    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.6f}"

    def about(plant: Plant | None) -> list[str]:
        if plant is None:
            return [""] * len(plant_columns)
        return [str(plant.rests_on), str(plant.photos), "; ".join(_seen_on(plant)), "; ".join(_set_aside(plant))]

    plant_columns = ["rests_on", "out_of", "seen_on", "set_aside"] if any(d.plant for d in diagnoses) else []
    header = [
        *("photo", "label", "sure"),
        *(f"p({one_line(label)})" for label in labels),
        *("doubt", "unverified", "affected", "error"),
        *plant_columns,
    ]
    rows = (
        [
            *(d.photo, one_line(d.label or ""), str(d.sure).lower()),
            *(number(d.probabilities.get(label)) for label in labels),
            *(d.doubt or "", str(d.unverified).lower(), number(d.affected), d.error or ""),
            *map(one_line, about(d.plant)),
        ]
        for d in diagnoses
    )
    return sheets.csv_text([shown(cell) for cell in row] for row in (header, *rows))
