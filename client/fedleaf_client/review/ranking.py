"""What the model makes of a collection under its present labels: the suspects, and the order of the unlabelled."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from fedleaf_client.data.dataset import Photo
from fedleaf_client.review import doubts
from fedleaf_client.review.collection import Collection
from fedleaf_client.review.decision_book import Standing
from fedleaf_client.review.ridge import Ridge
from fedleaf_client.review.teaching import teaching_order
from fedleaf_common.arrays import Floats, Integers

LIKELY = 0.5
"""The doubt from which a label is more likely wrong than right."""

_LISTED = 0.01
_PLANT_PHOTOS = 8
"""A plot of no more photos is taken for one plant, whose photos would vouch for each other's wrong label."""
_SIMILAR = 3
_MAX_EXAMPLES = 2000
_BLOCK = 1024


class Finding(NamedTuple):
    """A photo that deserves a look, with the class that the model would give it, and the one that it puts next.

    `probability` is that of the `suggested` class, and `doubt` the chance that a labelled photo's label is wrong.
    """

    photo: Photo
    suggested: str | None = None
    probability: float | None = None
    doubt: float | None = None
    second: str | None = None


class Ranking:
    """A fit to the `standings` of a collection's photos. `points` has a row for each of its pictures.

    A picture counts once under each label that it has. Those are the `photos`, whose `labels` index the `classes`.
    A class is `unchecked` if all its photos must be left out together, so that nothing is left to judge them by.
    """

    def __init__(self, collection: Collection, points: Floats, standings: Sequence[Standing]) -> None:
        self.standings = standings
        self._collection = collection
        self._points = points
        self._row_of = {photo.original: row for row, photo in enumerate(collection.pictures)}
        labelled: dict[tuple[str, str], tuple[Photo, bool]] = {}
        for photo, (label, decided) in zip(collection.photos, standings, strict=True):
            if label is not None and (decided or (photo.original, label) not in labelled):
                labelled[photo.original, label] = photo, decided
        self.classes = sorted({label for _, label in labelled})
        self.photos = [photo for photo, _ in labelled.values()]
        numbers = {label: number for number, label in enumerate(self.classes)}
        self.labels = np.array([numbers[label] for _, label in labelled], int)
        sizes = Counter(photo.group for photo in self.photos)
        groups = [photo.group if sizes[photo.group] <= _PLANT_PHOTOS else photo.original for photo in self.photos]
        spread = Counter(label for label, _ in set(zip(self.labels.tolist(), groups, strict=True)))
        self.unchecked = [label for label, number in numbers.items() if spread[number] < 2]
        trusted = np.array([decided or spread[numbers[label]] < 2 for (_, label), (_, decided) in labelled.items()])
        self.ridge = Ridge(points, self._rows(self.photos), groups)
        self.beliefs = doubts.weigh(self.ridge, self.labels, trusted) if len(self.classes) > 1 else None

    @cached_property
    def suspects(self) -> list[Finding]:
        """The photos whose label may be wrong, the likeliest first."""
        if self.beliefs is None:
            return []
        found = []
        for place in np.argsort(-self.beliefs.doubts, kind="stable")[: (self.beliefs.doubts >= _LISTED).sum()]:
            others = self.beliefs.probabilities[place].copy()
            others[self.labels[place]] = -1
            doubt = float(self.beliefs.doubts[place])
            found.append(Finding(self.photos[place], self.classes[others.argmax()], float(others.max()), doubt))
        return found

    @cached_property
    def unlabelled(self) -> list[Finding]:
        """The pictures that have no label and no decision, in the order that teaches most."""
        pairs = zip(self._collection.photos, self.standings, strict=True)
        settled = {photo.original for photo, standing in pairs if standing.label or standing.decided}
        photos = [photo for photo in self._collection.pictures if photo.original not in settled]
        rows = self._rows(photos)
        if self.beliefs is None:
            return [Finding(photos[place]) for place in teaching_order(self.ridge, rows, np.zeros((len(rows), 0)))]
        scores = self.beliefs.scores[rows]
        probabilities = softmax(self.beliefs.sharpness * scores, axis=1) if photos else scores
        found = []
        for place in teaching_order(self.ridge, rows, scores):
            best, second = np.argsort(-scores[place])[:2]
            probability = float(probabilities[place, best])
            found.append(Finding(photos[place], self.classes[best], probability, second=self.classes[second]))
        return found

    def similar(self, wanted: Sequence[tuple[Photo, str | None]]) -> list[list[Photo]]:
        """For each photo and class, the other pictures of that class that are most like it. None is a likely error."""
        asking = defaultdict(list)
        for place, (_, label) in enumerate(wanted):
            asking[label].append(place)
        found: list[list[Photo]] = [[] for _ in wanted]
        for number, label in enumerate(self.classes):
            examples = self._examples(number) if label in asking else []
            rows = self._rows(examples)
            points = self._points[rows]
            for start in range(0, len(asking[label]), _BLOCK):
                places = asking[label][start : start + _BLOCK]
                own = self._rows([wanted[place][0] for place in places])
                nearest = np.argsort(-(self._points[own] @ points.T), axis=1)[:, : _SIMILAR + 1]
                for place, row, near in zip(places, own, nearest, strict=True):
                    found[place] = [examples[other] for other in near if rows[other] != row][:_SIMILAR]
        return found

    def _examples(self, number: int) -> list[Photo]:
        sound = self.beliefs.doubts < LIKELY if self.beliefs else True
        return [self.photos[place] for place in np.flatnonzero((self.labels == number) & sound)[:_MAX_EXAMPLES]]

    def _rows(self, photos: Sequence[Photo]) -> Integers:
        return np.array([self._row_of[photo.original] for photo in photos], int)
