"""Diagnoses in plain words, and as a spreadsheet."""

from collections.abc import Sequence

from fedleaf_client.diagnosis.answers import Diagnosis, Doubt
from fedleaf_client.diagnosis.metadata import Metadata
from fedleaf_common import sheets
from fedleaf_common.reports.wording import percent

DOUBTS: dict[Doubt, str] = {
    "unfamiliar": "This is unlike the photos that the model learned from: another crop, no leaf, or a poor photo.",
    "unclear": "No class stands out. Try a closer, sharper photo, or several of the plant.",
    "conflicting": "The photos give different answers. Look at each one.",
}
UNVERIFIED = "Unverified locally: only other labs had photos of this class."


def sentence(diagnosis: Diagnosis) -> str:
    if diagnosis.label is None:
        return f"not read, as {diagnosis.error}"
    if diagnosis.doubt == "unfamiliar":
        return f"not sure. {DOUBTS[diagnosis.doubt]}"
    answer = f"{diagnosis.label} ({percent(diagnosis.probabilities[diagnosis.label])})"
    answer += f", {percent(diagnosis.affected)} of the leaf affected" if diagnosis.affected is not None else ""
    answer = f"not sure, perhaps {answer}. {DOUBTS[diagnosis.doubt]}" if diagnosis.doubt else f"{answer}."
    return f"{answer} {UNVERIFIED}" if diagnosis.unverified else answer


def warnings(metadata: Metadata) -> list[str]:
    """What anyone who uses this model must be told."""
    lines = {
        "This model knows only the demo's generated leaves. Do not trust it on real photos.": metadata.generated,
        "This model is from fedleaf 0.1.0: it is not calibrated, and answers even for a picture with no leaf. "
        "Train it again.": not metadata.safeguards,
        "This model had too few photos to learn how the crop looks, so it is never sure.": (
            metadata.safeguards and not metadata.safeguards.familiar_photos
        ),
    }
    return [line for line, holds in lines.items() if holds]


def csv_text(diagnoses: Sequence[Diagnosis], labels: Sequence[str]) -> str:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.6f}"

    header = [
        "photo",
        "label",
        "sure",
        *(f"p({label})" for label in labels),
        "doubt",
        "unverified",
        "affected",
        "error",
    ]
    rows = (
        [
            *(d.photo, d.label or "", str(d.sure).lower()),
            *(number(d.probabilities.get(label)) for label in labels),
            *(d.doubt or "", str(d.unverified).lower(), number(d.affected), d.error or ""),
        ]
        for d in diagnoses
    )
    return sheets.csv_text([header, *rows])
