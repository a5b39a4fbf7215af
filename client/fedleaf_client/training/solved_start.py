"""A solved start for a member that trains by gradients: its projection is solved before its tail moves."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedleaf_client.imaging.views import View
from fedleaf_client.models.member_model import MemberModel
from fedleaf_client.training.features import FeatureExtractor
from fedleaf_client.training.least_squares import BLOCK, LeastSquares

_LOGIT = 3.0
"""The right class's logit in a solved projection. Training with smoothed labels ends near it."""
_RIDGE_PER_PHOTO = 0.003


@torch.no_grad()
def solve_projection(
    extractor: FeatureExtractor, name: str, model: MemberModel, views: Sequence[View], head: Tensor
) -> float:
    """Move a model's projection by one proximal step of least squares. Returns the cross-entropy before it."""
    problem = LeastSquares()
    length = 0.0
    loss = 0.0
    for start in range(0, len(views), BLOCK):
        block = views[start : start + BLOCK]
        labels = [view.photo.label for view in block]
        embedding = head.new_tensor(extractor.mapped(name, block, model.embed))
        length = length or float(embedding.norm(dim=1).mean()) + 1e-9
        projected = model.from_embedding(embedding)
        problem.add(embedding / length, _LOGIT * head[labels] - projected)
        loss -= float((projected @ head.T).log_softmax(1)[range(len(block)), labels].sum())
    weight, bias = model.projection.parameters()
    change = problem.change(_RIDGE_PER_PHOTO * len(views))
    weight.add_(change[: weight.numel()].view(weight.shape) / length)
    bias.add_(change[weight.numel() :])
    return loss / len(views)
