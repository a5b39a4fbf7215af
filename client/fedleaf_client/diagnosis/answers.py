"""A diagnosis, when it counts as sure, and how those of one plant combine."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

import numpy as np

from fedleaf_common.arrays import Flags, Floats

Doubt = Literal["unfamiliar", "unclear", "conflicting"]


@dataclass(frozen=True)
class Diagnosis:
    """`label` is the likeliest class even if the answer is not `sure`. Then `doubt` says why not.

    `unverified` marks a class that only other labs had photos of. `affected` is the lesions' share of the leaf, where
    the leaf could be outlined. A file that could not be read has an `error`, and no label.
    """

    photo: str
    label: str | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    sure: bool = False
    doubt: Doubt | None = None
    unverified: bool = False
    affected: float | None = None
    error: str | None = None


def sure_from(classes: int) -> float:
    """The probability that an answer needs: clearly more than all others together."""
    return 0.5 + 0.25 / classes


def is_sure(probabilities: Floats, strangeness: Floats, least: float) -> Flags:
    return np.asarray((probabilities.max(-1) >= least) & (strangeness <= 1))


def combine(plant: str, diagnoses: Sequence[Diagnosis], least: float, unverified: Collection[str]) -> Diagnosis:
    """The mean over the familiar photos. Photos of one plant err together, so more of them add no certainty.

    If sure photos disagree, the plant is not sure: two healthy leaves must not outvote a sick one.
    """
    read = [diagnosis for diagnosis in diagnoses if diagnosis.label is not None]
    if not read:
        return Diagnosis(plant, error="none of its photos could be read")
    familiar = [diagnosis for diagnosis in read if diagnosis.doubt != "unfamiliar"]
    probabilities = {label: fmean(d.probabilities[label] for d in familiar or read) for label in read[0].probabilities}
    label = max(probabilities, key=probabilities.__getitem__)
    doubts: dict[Doubt, bool] = {
        "unfamiliar": not familiar,
        "conflicting": any(diagnosis.sure and diagnosis.label != label for diagnosis in familiar),
        "unclear": probabilities[label] < least,
    }
    doubt = next((doubt for doubt, holds in doubts.items() if holds), None)
    areas = [diagnosis.affected for diagnosis in familiar if diagnosis.affected is not None]
    return Diagnosis(
        plant, label, probabilities, not doubt, doubt, label in unverified, fmean(areas) if areas else None
    )
