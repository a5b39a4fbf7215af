"""A diagnosis, when it counts as sure, and how those of one plant combine."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

import numpy as np

from fedleaf_common.arrays import Flags, Floats

Doubt = Literal["unfamiliar", "unclear", "conflicting", "set_aside"]


@dataclass(frozen=True)
class SetAside:
    """A photo that a plant's answer does not rest on. An unfamiliar one has the `label` that it pointed to."""

    photo: str
    reason: Literal["unfamiliar", "unreadable"]
    label: str | None = None


@dataclass(frozen=True)
class Plant:
    """The photos behind a plant's answer. It `rests_on` those in `seen_on`, each listed under its likeliest class."""

    photos: int
    rests_on: int
    seen_on: dict[str, list[str]]
    set_aside: list[SetAside]


@dataclass(frozen=True)
class Diagnosis:
    """The answer for one photo or one plant.

    `label` is the likeliest class even if the answer is not `sure`. Then `doubt` says why not.

    `unverified` marks a class that only other labs had photos of. `affected` is the lesions' share of the leaf, where
    the leaf could be outlined. A file that could not be read has an `error`, and no label. Only an answer from several
    photos has a `plant`.
    """

    photo: str
    label: str | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    sure: bool = False
    doubt: Doubt | None = None
    unverified: bool = False
    affected: float | None = None
    error: str | None = None
    plant: Plant | None = None


def sure_from(classes: int) -> float:
    """The probability that an answer needs: clearly more than all others together."""
    return 0.5 + 0.25 / classes


def is_sure(probabilities: Floats, strangeness: Floats, least: float) -> Flags:
    """For each photo, whether it is familiar and its likeliest class reaches the probability `least`."""
    return np.asarray((probabilities.max(-1) >= least) & (strangeness <= 1))


def combine(plant: str, diagnoses: Sequence[Diagnosis], least: float, unverified: Collection[str]) -> Diagnosis:
    """The mean over the familiar photos. Photos of one plant err together, so more of them add no certainty.

    If sure photos disagree, the plant is not sure: two healthy leaves must not outvote a sick one. Nor is it sure if
    half its photos are set aside, or one that points elsewhere: a badly diseased leaf often looks unfamiliar.
    """
    read = [diagnosis for diagnosis in diagnoses if diagnosis.label is not None]
    familiar = [diagnosis for diagnosis in read if diagnosis.doubt != "unfamiliar"]
    evidence = _evidence(diagnoses)
    if not read:
        return Diagnosis(plant, error="none of its photos could be read", plant=evidence)
    probabilities = {label: fmean(d.probabilities[label] for d in familiar or read) for label in read[0].probabilities}
    label = max(probabilities, key=probabilities.__getitem__)
    points_elsewhere = any(photo.label not in (None, label) for photo in evidence.set_aside)
    doubts: dict[Doubt, bool] = {
        "unfamiliar": not familiar,
        "conflicting": any(diagnosis.sure and diagnosis.label != label for diagnosis in familiar),
        "set_aside": points_elsewhere or len(evidence.set_aside) >= evidence.rests_on,
        "unclear": probabilities[label] < least,
    }
    doubt = next((doubt for doubt, holds in doubts.items() if holds), None)
    areas = [diagnosis.affected for diagnosis in familiar if diagnosis.affected is not None]
    return Diagnosis(
        photo=plant,
        label=label,
        probabilities=probabilities,
        sure=not doubt,
        doubt=doubt,
        unverified=label in unverified,
        affected=fmean(areas) if areas else None,
        plant=evidence,
    )


def _evidence(diagnoses: Sequence[Diagnosis]) -> Plant:
    seen_on: dict[str, list[str]] = {}
    set_aside = []
    for diagnosis in diagnoses:
        if diagnosis.label is None:
            set_aside.append(SetAside(diagnosis.photo, "unreadable"))
        elif diagnosis.doubt == "unfamiliar":
            set_aside.append(SetAside(diagnosis.photo, "unfamiliar", diagnosis.label))
        else:
            seen_on.setdefault(diagnosis.label, []).append(diagnosis.photo)
    return Plant(len(diagnoses), len(diagnoses) - len(set_aside), seen_on, set_aside)
