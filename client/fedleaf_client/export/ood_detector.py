"""What lets a model decline a picture: its knowledge of how its crops' photos look, at its lab or at any."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import nn

from fedleaf_client.data.dataset import Photo
from fedleaf_client.data.digests import shuffled_order
from fedleaf_client.data.labels.lab_file import UNSPECIFIED
from fedleaf_client.ensemble.members import Ensemble
from fedleaf_client.export import ood_statistics
from fedleaf_client.export.graph import Graph, Tap
from fedleaf_client.export.strangeness import ByDistance, ByRemoteness
from fedleaf_client.imaging.views import View
from fedleaf_client.models.solved import Remoteness, SolvedModel
from fedleaf_common import remoteness
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.results import NetworkCalibration

_MAX_PHOTOS = 800


@dataclass(frozen=True)
class OodDetector:
    """An ensemble's detector of unfamiliar pictures. `module` is exported, and rests on so many own `photos`."""

    ensemble: Ensemble
    graph: Graph
    module: nn.Module
    photos: int
    familiar_from: Literal["lab", "network"]

    def strangeness(self, photos: Sequence[Photo], answers: Integers) -> Floats:
        """Each photo's strangeness, as the exported model gives it. `answers` index the lab's classes."""
        if not photos:
            return np.zeros(0)
        signatures = [torch.from_numpy(values) for values in _signatures(self.ensemble, self.graph, photos, exact=True)]
        columns = torch.from_numpy(np.searchsorted(self.ensemble.predictable, answers))
        return np.asarray(self.module(signatures, columns).numpy())


def detector_for(
    ensemble: Ensemble,
    graph: Graph,
    network: NetworkCalibration | None,
    *,
    is_alone: bool = False,
    unseen: Mapping[str, Floats] | None = None,
) -> OodDetector:
    """The best detector that an ensemble can have.

    That is its first solved member's, if there is a limit for each crop. Otherwise the distance from the lab's own
    photos serves. `unseen` has the delivered offsets of solved members that held none of the lab's work.
    """
    has_no_crop = any(leaf_class.crop == UNSPECIFIED for leaf_class in ensemble.trainer.dataset.classes)
    for name in ensemble.spec.solved[:1]:
        is_own = is_alone or name in ensemble.state.log.local
        if has_no_crop and not is_own:
            break  # Labs that name no crop teach one matrix together, though their crops may differ.
        shared = network.remoteness if network and not is_own and _first_solved(ensemble, network) == name else {}
        start = (unseen or {}).get(name)
        own = _own_limits(ensemble, name, start) if is_own or start is not None else {}
        if module := _by_remoteness(ensemble, graph, name, shared, own):
            photos = len(ensemble.trainer.dataset.on("train"))
            return OodDetector(ensemble, graph, module, photos, "network" if shared else "lab")
    return _by_distance(ensemble, graph)


def _first_solved(ensemble: Ensemble, network: NetworkCalibration) -> str | None:
    return next((name for name in network.members if name in ensemble.spec.solved), None)


def _own_limits(ensemble: Ensemble, name: str, start: Floats | None) -> dict[str, float | None]:
    """Each crop's limit by the lab's own photos: the validation photos, and the others left out in turn."""
    trainer = ensemble.trainer
    solver = trainer.solver(name, ensemble.state.heads)
    photos = list(trainer.validation)
    values = solver.remoteness(ensemble.state.offsets[name], photos, ensemble.predictable)
    if (left_out := solver.left_out_remoteness(start, ensemble.predictable)) is not None:
        photos += solver.photos
        values = np.concatenate([values, left_out])
    if len(photos) < ood_statistics.MIN_PHOTOS:
        return {}
    crops = np.array(solver.crop_indexes([photo.label for photo in photos]))
    return {crop: remoteness.own_limit(values[crops == place], crop) for place, crop in enumerate(solver.crops)}


def _by_remoteness(
    ensemble: Ensemble, graph: Graph, name: str, shared: remoteness.Table, own: Mapping[str, float | None]
) -> ByRemoteness | None:
    """The module with each crop's wider limit, or None if a crop that the model can answer has neither."""
    trainer = ensemble.trainer
    columns = ensemble.predictable
    limits = []
    for crop in (trainer.dataset.classes[label].crop for label in columns):
        known = [limit for limit in (remoteness.limit(shared, crop), own.get(crop)) if limit is not None]
        if not known:
            return None
        limits.append(max(known))
    solver = trainer.solver(name, ensemble.state.heads)
    with trainer.extractor.backbones[name].using(ensemble.state.offsets[name]) as model:
        assert isinstance(model, SolvedModel)
        measure = Remoteness(model, solver.crops, trainer.rows(name, ensemble.state.heads)[columns]).cpu()
    place = [tap.name for tap in graph.taps].index(name)
    return ByRemoteness(place, measure, solver.crop_indexes(columns), limits)


def _by_distance(ensemble: Ensemble, graph: Graph) -> OodDetector:
    trainer = ensemble.trainer
    photos = _even_sample([*trainer.dataset.on("train"), *trainer.validation])
    groups = np.unique([photo.group for photo in photos], return_inverse=True)[1]
    known = None
    if len(photos) >= ood_statistics.MIN_PHOTOS:
        known = ood_statistics.fit(_signatures(ensemble, graph, photos, exact=False), trainer.truth(photos), groups)
    own, unseen = (known.limit, known.unseen_limit) if known else (1, 1)
    limits = np.where(np.isin(ensemble.predictable, trainer.own), own, unseen).astype(np.float32)
    return OodDetector(ensemble, graph, ByDistance(known, limits), len(photos) if known else 0, "lab")


def _signatures(ensemble: Ensemble, graph: Graph, photos: Sequence[Photo], *, exact: bool) -> list[Floats]:
    return [
        _signature(ensemble, tap, [View(graph.transforms[tap.input], photo, exact=exact) for photo in photos])
        for tap in graph.taps
    ]


def _signature(ensemble: Ensemble, tap: Tap, views: Sequence[View]) -> Floats:
    extractor = ensemble.trainer.extractor
    if tap.backbone.member.solved:
        return extractor.mapped(tap.name, views, lambda features: features)
    if tap.signs_by_trunk:
        return extractor.moments(tap.name, views)
    with tap.backbone.using(ensemble.state.offsets[tap.name]) as model:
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
