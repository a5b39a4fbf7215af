"""The last part of an exported graph: calibrated probabilities, how strange the picture is, and the heat map."""

import torch
from torch import Tensor, nn

from fedleaf_client.diagnosis.metadata import HEAT_SIDE
from fedleaf_client.export import heat_cells, ood_statistics
from fedleaf_client.export.graph import MemberHeads
from fedleaf_client.export.ood_statistics import LowRankGaussian, OodStatistics
from fedleaf_common.arrays import Floats
from fedleaf_common.fusion import calibration

ALL_STRANGE = 2.0


class OutputModule(nn.Module):
    """The module from the taps' outputs to the model's three outputs.

    `limits` holds, for each class, the distance at which a photo with that answer has a strangeness of 1.
    """

    def __init__(self, members: MemberHeads, temperature: float, known: OodStatistics | None, limits: Floats) -> None:
        super().__init__()
        self.members = members
        self.temperature = temperature
        self.limits = torch.from_numpy(limits)
        self.clouds = [LowRankGaussian(*map(torch.from_numpy, cloud)) for cloud in known.clouds] if known else []

    def forward(self, body: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        values, *signatures = body
        fusion = self.members.fusion
        members = self.members(values.flatten(0, 1)).unflatten(1, (-1, 1 + heat_cells.CELLS))
        probabilities = calibration.calibrated(fusion, members[:, :, 0], self.temperature, torch)
        winner = probabilities.argmax(-1)
        limit = self.limits[winner]
        distance = ood_statistics.distance(self.clouds, signatures, torch) if self.clouds else ALL_STRANGE * limit

        # The heat of a cell is the gain in the winner's log-odds as the pooled features move towards that cell's.
        blend = calibration.blend(fusion, members, torch)
        won = torch.arange(len(self.limits)) == winner[:, None, None]
        odds = ((blend * won).sum(-1) + 1e-30).log() - ((blend * ~won).sum(-1) + 1e-30).log()
        return probabilities, distance / limit, (odds[:, 1:] - odds[:, :1]).unflatten(1, (HEAT_SIDE, HEAT_SIDE))
