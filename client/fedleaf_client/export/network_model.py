"""The network's model of one crop: the shared members on name anchors, for someone who is no lab."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import nn

from fedleaf_client.data.dataset import Photo
from fedleaf_client.diagnosis import answers
from fedleaf_client.diagnosis.metadata import INPUT, PREPARED_INPUT
from fedleaf_client.export import model_card
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.export.graph import Graph, MemberHead, MemberHeads, Tap
from fedleaf_client.export.network_plan import NetworkPlan, NoNetworkModelError
from fedleaf_client.export.outputs import OutputModule
from fedleaf_client.export.strangeness import ByRemoteness
from fedleaf_client.imaging.views import View, ViewTransform
from fedleaf_client.models import solved
from fedleaf_client.models.backbone import Backbone
from fedleaf_client.training.features import FeatureExtractor
from fedleaf_common.arrays import Flags, Floats
from fedleaf_common.classes import names
from fedleaf_common.fusion import calibration


class Answers(NamedTuple):
    """For each photo, the probability of each class in the order of `NetworkPlan.classes`, and whether it is sure."""

    probabilities: Floats
    sure: Flags


class NetworkModel:
    """A plan with its backbones, which must include its members' with the pretrained weights that the labs had."""

    def __init__(self, plan: NetworkPlan, backbones: Mapping[str, Backbone]) -> None:
        for name, digest in plan.shared.pins.items():
            if name not in backbones or backbones[name].pin.digest != digest:
                raise NoNetworkModelError(
                    f"The labs trained {name} from other pretrained weights than this machine has. Give --weights "
                    "a folder that one of them made with `fedleaf weights`."
                )
        self.plan = plan
        self._backbones = backbones
        self._offsets = plan.shared.offsets
        self._anchors = names.anchors(list(plan.classes))
        self._transform = ViewTransform(plan.preparation, plan.shared.recipe.augmentation, 0, list(plan.members))

    def answers(self, extractor: FeatureExtractor, photos: Sequence[Photo]) -> Answers:
        """Return what the written model would say of some photos, from the cache of an extractor with its backbones."""
        plan = self.plan
        if not photos:
            return Answers(np.zeros((0, len(plan.classes))), np.zeros(0, bool))
        views = [View(self._transform, photo, exact=True) for photo in photos]
        logits = [extractor.projected(name, self._offsets[name], views) @ self._rows(name).T for name in plan.members]
        members = softmax(np.array(logits, float), axis=-1)
        probabilities = calibration.calibrated(plan.calibration.fusion, members, plan.calibration.temperature)
        measure = self._remoteness().to(extractor.hardware.device)
        remoteness = extractor.mapped(plan.judge, views, measure)[:, 0]
        strangeness = np.exp(remoteness - plan.limit)
        return Answers(probabilities, answers.is_sure(probabilities, strangeness, answers.sure_from(len(plan.classes))))

    def write(self, path: Path, exporter: Exporter, device: torch.device, *, generated: bool = False) -> None:
        """Write the model, and its card beside it. `device` is where the backbones are."""
        plan = self.plan
        graph = self._graph()
        columns = len(plan.classes)
        place = [tap.name for tap in graph.taps].index(plan.judge)
        strangeness = ByRemoteness(place, self._remoteness().cpu(), [0] * columns, [plan.limit] * columns)
        answer = OutputModule(graph.members, plan.calibration.temperature, strangeness)
        metadata = model_card.metadata_of(plan, generated=generated)
        exporter.export_without_photos(path, graph, answer, self._offsets, metadata, device)
        model_card.write_beside(path, metadata)

    def _graph(self) -> Graph:
        """The graph, laid out as a lab's is, so that the two share their traces."""
        plan = self.plan
        used, kept = plan.calibration.fusion.without_idle_members()
        answering = [plan.calibration.members[place] for place in used]
        source = PREPARED_INPUT if plan.preparation.stages else INPUT
        taps = [Tap(name, self._backbones[name], source, True) for name in dict.fromkeys([*answering, plan.judge])]
        heads = [self._head(name, place) for place, name in enumerate(answering)]
        return Graph(taps, None, MemberHeads(heads, kept).eval(), {source: self._transform})

    def _head(self, name: str, place: int) -> MemberHead:
        """The head of the member whose tap is at a place."""
        rows = nn.Linear(names.ANCHOR_WIDTH, len(self._anchors), bias=False)
        rows.weight.data = torch.tensor(self._rows(name))
        span = slice(place * names.ANCHOR_WIDTH, (place + 1) * names.ANCHOR_WIDTH)
        return MemberHead(span, rows, torch.eye(len(self._anchors)))

    def _rows(self, name: str) -> Floats:
        return solved.head_for(self._anchors) if self._backbones[name].member.solved else self._anchors

    def _remoteness(self) -> solved.Remoteness:
        judge = self.plan.judge
        with self._backbones[judge].using(self._offsets[judge]) as model:
            assert isinstance(model, solved.SolvedModel)
            return solved.Remoteness(model, [self.plan.crop], self._rows(judge))


def export_alone(plan: NetworkPlan, path: Path, weights: Path | None) -> None:
    """Write a network's model where no lab has loaded its backbones. `weights` is a folder of pretrained ones."""
    backbones = {name: Backbone(member, weights) for name, member in plan.members.items()}
    NetworkModel(plan, backbones).write(path, Exporter(), torch.device("cpu"))
