"""A backbone: a frozen trunk, a trained tail, and a projection into the space of name anchors."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedleaf_client.models import families, pretrained
from fedleaf_client.models.partial_layers import narrow
from fedleaf_common.arrays import Floats
from fedleaf_common.classes.names import ANCHOR_WIDTH
from fedleaf_common.config.recipe import MemberRecipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol.messages import BackboneSpec


class Backbone(nn.Module):
    """One resident copy serves every lab in a process: each loads its own offset before it works."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, member: MemberRecipe, folder: Path | None) -> None:
        """`folder` holds the pretrained weights, if they are not to be downloaded."""
        super().__init__()
        network: Any
        network, sha256 = pretrained.load(member, folder)
        self.member = member
        self.register_buffer("mean", 255 * torch.tensor(network.pretrained_cfg["mean"]).view(1, 3, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor(network.pretrained_cfg["std"]).view(1, 3, 1, 1))
        self.trunk, self.tail = families.cut(network, member)
        try:
            with torch.no_grad():
                features = self.trunk(torch.zeros(2, 3, member.size, member.size))
                width = self.tail(features).shape[1]
        except RuntimeError as error:
            raise FedleafError(f"{member.backbone} cannot take {member.size} pixels. Raise its size.") from error
        self.projection = nn.Linear(width, ANCHOR_WIDTH)
        fixed = (width + 1) * ANCHOR_WIDTH
        if member.max_weights and member.tail_stages and not narrow(self.tail, features, member.max_weights - fixed):
            raise FedleafError(f"The projection of {member.backbone} alone has {fixed} weights. Raise its max_weights.")
        nn.init.zeros_(self.projection.weight)
        nn.init.zeros_(self.projection.bias)
        self.to(memory_format=torch.channels_last).eval()
        self._shared = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        self._pretrained = self._flat()
        self.pin = BackboneSpec(
            pretrained_sha256=sha256,
            tail_stages=member.tail_stages,
            size=member.size,
            shapes={name: tuple(weight.shape) for name, weight in self._shared.items()},
        )

    def move_to(self, device: torch.device) -> None:
        self.zero_grad()
        self.to(device)
        self._pretrained = self._pretrained.to(device)

    def features(self, pixels: Tensor) -> Tensor:
        """The trunk's output for uint8 pictures shaped (photos, height, width, 3), resized if they are another size."""
        pictures, size = pixels.permute(0, 3, 1, 2).float(), self.member.size
        if pictures.shape[-1] != size:
            pictures = nn.functional.interpolate(pictures, (size, size), mode="bilinear")
        features: Tensor = self.trunk((pictures - self.mean) / self.deviation)
        return features

    @torch.no_grad()
    def load_offset(self, offset: Floats) -> None:
        """Set the trained weights to the pretrained ones plus `offset`."""
        flat = self._pretrained + torch.from_numpy(offset).to(self._pretrained.device)
        weights = list(self._shared.values())
        for weight, part in zip(weights, torch.split(flat, [weight.numel() for weight in weights]), strict=True):
            weight.copy_(part.view(weight.shape))
            weight.grad = None

    def change_from(self, offset: Floats) -> Floats:
        """How far the trained weights have moved since `load_offset(offset)`."""
        start = self._pretrained + torch.from_numpy(offset).to(self._pretrained.device)
        return self._flat().sub_(start).cpu().numpy()

    def _flat(self) -> Tensor:
        return torch.cat([weight.detach().reshape(-1) for weight in self._shared.values()])
