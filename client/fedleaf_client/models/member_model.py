"""The model of one member: trunk, tail, dropout, projection and head."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedleaf_client.models.families import Cut
from fedleaf_common.classes.names import ANCHOR_WIDTH

Dropout = Callable[[Tensor], Tensor]


class MemberModel(nn.Module):
    """One member, from pixels to logits. Training caches the trunk's output, and so enters at `from_trunk`.

    The head is an argument, since a lab keeps it while the rest is shared. The names `tail` and `projection` begin
    the keys of `BackboneSpec.shapes`, which are stored.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, cut: Cut, size: int) -> None:
        super().__init__()
        self.size = size
        self.is_usable = True
        self.register_buffer("mean", 255 * torch.tensor(cut.mean).view(1, 3, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor(cut.deviation).view(1, 3, 1, 1))
        self.trunk: nn.Module = cut.trunk
        self.tail: nn.Module = cut.tail
        with torch.no_grad():
            self.width: int = self.tail(self.trunk(torch.zeros(2, 3, size, size))).shape[1]
        self.projection: nn.Module = nn.Linear(self.width, ANCHOR_WIDTH)
        for weight in self.projection.parameters():
            nn.init.zeros_(weight)

    def forward(self, pixels: Tensor, head: Tensor | None = None) -> Tensor:
        """The logits under a head shaped (classes, ANCHOR_WIDTH), or without one the projection's output."""
        return self.from_trunk(self.trunk_output(pixels), head)

    def from_trunk(self, features: Tensor, head: Tensor | None = None, dropout: Dropout | None = None) -> Tensor:
        """As `forward`, from the trunk's output."""
        return self.from_embedding(self.embed(features), head, dropout)

    def from_embedding(self, embedding: Tensor, head: Tensor | None = None, dropout: Dropout | None = None) -> Tensor:
        """As `forward`, from the tail's output."""
        self._require_usable()
        projected: Tensor = self.projection(dropout(embedding) if dropout else embedding)
        return projected if head is None else projected @ head.T

    def trunk_output(self, pixels: Tensor) -> Tensor:
        """The trunk's output for pictures of 0 to 255, shaped (photos, side, side, 3) and resized if need be."""
        pictures = pixels.permute(0, 3, 1, 2).to(self.mean.dtype)
        if pictures.shape[-1] != self.size:
            pictures = nn.functional.interpolate(pictures, (self.size, self.size), mode="bilinear")
        features: Tensor = self.trunk((pictures - self.mean) / self.deviation)
        return features

    def embed(self, features: Tensor) -> Tensor:
        """The tail's output, one vector for each photo. Features in bfloat16 pass through it in that precision."""
        self._require_usable()
        halved = features.dtype == torch.bfloat16
        with ExitStack() as modes:
            if halved:
                modes.enter_context(torch.autocast(features.device.type, torch.bfloat16))
            if features.is_cuda:  # CUDA's fused attention adds up its gradients in no fixed order.
                modes.enter_context(sdpa_kernel(SDPBackend.MATH))
            embedding: Tensor = self.tail(features)
        return embedding.to(self.mean.dtype) if halved else embedding

    def _require_usable(self) -> None:
        if not self.is_usable:
            raise RuntimeError("This model was used after its `with backbone.using(offset)` block had ended.")
