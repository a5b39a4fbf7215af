"""What lets a lab's model decline a picture: its knowledge of how the lab's own photos look."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fedleaf_client.data.dataset import Photo
from fedleaf_client.data.digests import shuffled_order
from fedleaf_client.ensemble.members import Ensemble
from fedleaf_client.export import ood_statistics
from fedleaf_client.export.graph import Graph, Tap
from fedleaf_client.export.outputs import ALL_STRANGE
from fedleaf_client.imaging.views import View
from fedleaf_common.arrays import Floats, Integers

_MAX_PHOTOS = 800


class OodDetector:
    """The detector of unfamiliar pictures, fitted on a lab's training and validation photos.

    `limits` has a distance for each of the model's classes.
    """

    def __init__(self, ensemble: Ensemble, graph: Graph) -> None:
        self._ensemble = ensemble
        self._graph = graph
        trainer = ensemble.trainer
        photos = _even_sample([*trainer.dataset.on("train"), *trainer.validation])
        groups = np.unique([photo.group for photo in photos], return_inverse=True)[1]
        self.known = ood_statistics.fit(self._signatures(photos, exact=False), trainer.truth(photos), groups)
        self.photos = len(photos) if self.known else 0
        own = self.known.limit if self.known else 1
        unseen = self.known.unseen_limit if self.known else 1
        self.limits: Floats = np.where(np.isin(ensemble.predictable, trainer.own), own, unseen).astype(np.float32)

    def strangeness(self, photos: Sequence[Photo], answers: Integers) -> Floats:
        """Each photo's strangeness, as the exported model gives it. `answers` index the lab's classes."""
        if not (self.known and photos):
            return np.full(len(photos), ALL_STRANGE)
        distances = ood_statistics.distance(self.known.clouds, self._signatures(photos, exact=True))
        return np.asarray(distances / self.limits[np.searchsorted(self._ensemble.predictable, answers)])

    def _signatures(self, photos: Sequence[Photo], *, exact: bool) -> list[Floats]:
        return [self._signature(tap, photos, exact) for tap in self._graph.taps]

    def _signature(self, tap: Tap, photos: Sequence[Photo], exact: bool) -> Floats:
        extractor = self._ensemble.trainer.extractor
        views = [View(self._graph.transforms[tap.input], photo, exact=exact) for photo in photos]
        if tap.signs_by_trunk:
            return extractor.moments(tap.name, views)
        with tap.backbone.using(self._ensemble.state.offsets[tap.name]) as model:
            embed = tap.own_tail or model.embed
            return extractor.mapped(tap.name, views, lambda features: embed(features.float()))


def _even_sample(photos: Sequence[Photo]) -> list[Photo]:
    """One copy of each picture. If they are many, each class gives its first, then its second, and so on."""
    turns: Counter[int] = Counter()

    def turn(photo: Photo) -> int:
        turns[photo.label] += 1
        return turns[photo.label]

    distinct = {photo.original: photo for photo in photos}.values()
    return sorted(sorted(distinct, key=lambda photo: shuffled_order(photo.digest)), key=turn)[:_MAX_PHOTOS]
