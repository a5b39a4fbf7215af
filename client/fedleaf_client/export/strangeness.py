"""The two modules that say how strange a picture is, from each tap's signature and the column of the answer.

A picture is unfamiliar if its strangeness is above 1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedleaf_client.export import ood_statistics
from fedleaf_client.export.ood_statistics import LowRankGaussian, OodStatistics
from fedleaf_client.models.solved import Remoteness
from fedleaf_common.arrays import Floats

ALL_STRANGE = 2.0


class ByRemoteness(nn.Module):
    """Strangeness by the solved member at the tap `place`: how remote a picture is from the crop of its answer.

    `crops` gives each column's crop, and `limits` each column's highest familiar remoteness.
    """

    crops: Tensor
    limits: Tensor

    def __init__(self, place: int, remoteness: Remoteness, crops: Sequence[int], limits: Sequence[float]) -> None:
        super().__init__()
        self.place = place
        self.remoteness = remoteness
        self.register_buffer("crops", torch.tensor(crops))
        self.register_buffer("limits", torch.tensor(limits, dtype=torch.float32))

    def forward(self, signatures: list[Tensor], answers: Tensor) -> Tensor:
        remoteness: Tensor = self.remoteness(signatures[self.place]).gather(1, self.crops[answers][:, None])[:, 0]
        return (remoteness - self.limits[answers]).exp()


class ByDistance(nn.Module):
    """Strangeness by the distance from a lab's own photos. `limits` has each column's highest familiar distance."""

    limits: Tensor

    def __init__(self, known: OodStatistics | None, limits: Floats) -> None:
        super().__init__()
        self.clouds = nn.ModuleList(map(_Cloud, known.clouds if known else ()))
        self.register_buffer("limits", torch.from_numpy(limits))

    def forward(self, signatures: list[Tensor], answers: Tensor) -> Tensor:
        limits = self.limits[answers]
        if not self.clouds:
            return ALL_STRANGE * limits / limits
        clouds = [LowRankGaussian(*cloud.buffers()) for cloud in self.clouds]
        strangeness: Tensor = ood_statistics.distance(clouds, signatures, torch) / limits
        return strangeness


class _Cloud(nn.Module):
    """A `LowRankGaussian` as buffers."""

    def __init__(self, cloud: LowRankGaussian) -> None:
        super().__init__()
        for name, values in cloud._asdict().items():
            self.register_buffer(name, torch.from_numpy(values))
