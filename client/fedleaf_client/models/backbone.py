"""The one resident copy of a backbone, which the labs of a process borrow in turn."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from fedleaf_client.models import families, pretrained
from fedleaf_client.models.member_model import MemberModel
from fedleaf_client.models.partial_layers import narrow
from fedleaf_client.models.solved import SolvedModel
from fedleaf_common.arrays import Floats
from fedleaf_common.config.recipe import MemberRecipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.protocol.messages import BackboneSpec


class Backbone:
    """A member's network at its starting weights. A lab's weights are those plus an offset, in one flat vector.

    The trunk is the same for all labs. The rest is reached only through `using`, so no lab gets another's weights.
    """

    def __init__(self, member: MemberRecipe, folder: Path | None) -> None:
        """`folder` holds the pretrained weights, if they are not to be downloaded."""
        networks, digests = zip(*(pretrained.load(network, folder) for network in member.networks), strict=True)
        sha256 = hashlib.sha256(ascii((digests, member.joined)).encode()).hexdigest() if member.joined else digests[0]
        self.member = member
        self._model = _model_of(networks, member)
        self._model.is_usable = False
        self._trained = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}
        self._starting_weights = self._flat()
        self._borrowed_at: Tensor | None = None
        self.pin = BackboneSpec(
            pretrained_sha256=sha256,
            tail_stages=member.tail_stages,
            size=member.size,
            shapes={name: tuple(weight.shape) for name, weight in self._trained.items()},
        )

    @property
    def width(self) -> int:
        """The length of an embedding."""
        return self._model.width

    @property
    def has_trunk_maps(self) -> bool:
        """Whether the trunk has weights of its own and ends before the pooling."""
        return self.member.tail_stages > 0 and bool(list(self._model.trunk.parameters()))

    def trunk_output(self, pixels: Tensor) -> Tensor:
        """The trunk's output, which no offset changes."""
        return self._model.trunk_output(pixels)

    @contextmanager
    def using(self, offset: Floats) -> Iterator[MemberModel]:
        """Lend the model, with the starting weights plus `offset`, for the length of a `with` block."""
        if self._borrowed_at is not None:
            raise RuntimeError(f"{self.member.backbone} is already in use. End one `with` block before the next.")
        self._borrowed_at = self._load(offset)
        self._model.is_usable = True
        try:
            yield self._model
        finally:
            self._borrowed_at = None
            self._model.is_usable = False

    def change(self) -> Floats:
        """How far the trained weights have moved since the present `using` block began."""
        if self._borrowed_at is None:
            raise RuntimeError("A change can be measured only inside `with backbone.using(offset)`.")
        return self._flat().sub_(self._borrowed_at).cpu().numpy()

    def copy_with(self, offset: Floats) -> MemberModel:
        """A model of the caller's own, with the starting weights plus `offset`."""
        with self.using(offset) as model:
            return copy.deepcopy(model)

    def move_to(self, device: torch.device) -> None:
        """Move the weights to a device."""
        self._model.zero_grad()
        self._model.to(device)
        self._starting_weights = self._starting_weights.to(device)

    @torch.no_grad()
    def _load(self, offset: Floats) -> Tensor:
        flat = self._starting_weights + torch.from_numpy(offset).to(self._starting_weights.device)
        weights = list(self._trained.values())
        for weight, part in zip(weights, torch.split(flat, [weight.numel() for weight in weights]), strict=True):
            weight.copy_(part.view(weight.shape))
            weight.grad = None
        return flat

    def _flat(self) -> Tensor:
        return torch.cat([weight.detach().reshape(-1) for weight in self._trained.values()])


def _model_of(networks: Sequence[nn.Module], member: MemberRecipe) -> MemberModel:
    """The model of a member's networks, in which no more weights train than the member allows."""
    try:
        if member.solved:
            model: MemberModel = SolvedModel(networks, member)
        else:
            model = MemberModel(families.cut(networks[0], member), member.size)
    except (RuntimeError, AssertionError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise FedleafError(f"{member.backbone} cannot take {member.size} pixels ({cause}). Raise its size.") from error
    if member.max_weights and member.tail_stages:
        fixed = sum(weight.numel() for weight in model.projection.parameters())
        with torch.no_grad():
            example = model.trunk(torch.zeros(2, 3, member.size, member.size))
        if not narrow(model.tail, example, member.max_weights - fixed):
            raise FedleafError(f"The projection of {member.backbone} alone has {fixed} weights. Raise its max_weights.")
    model.to(memory_format=torch.channels_last)
    return model.eval()
