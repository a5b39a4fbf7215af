"""The last part of an exported graph: calibrated probabilities, how strange the picture is, and the heat map."""

import torch
from torch import Tensor, nn

from fedleaf_client.diagnosis.metadata import HEAT_SIDE
from fedleaf_client.export import heat_cells
from fedleaf_client.export.graph import MemberHeads
from fedleaf_common.fusion import calibration


class OutputModule(nn.Module):
    """The module from the taps' outputs to the model's three outputs.

    `strangeness` is one of the modules in `strangeness.py`. All that differs between labs is held in buffers, so that
    they share one trace.
    """

    temperature: Tensor

    def __init__(self, members: MemberHeads, temperature: float, strangeness: nn.Module) -> None:
        super().__init__()
        self.members = members
        self.strangeness = strangeness
        self.register_buffer("temperature", torch.tensor([temperature]))

    def forward(self, body: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        values, *signatures = body
        fusion = self.members.fusion
        members = self.members(values.flatten(0, 1)).unflatten(1, (-1, 1 + heat_cells.CELLS))
        probabilities = calibration.calibrated(fusion, members[:, :, 0], self.temperature, torch)
        winner = probabilities.argmax(-1)

        # The heat of a cell is the gain in the winner's log-odds as the pooled features move towards that cell's.
        blend = calibration.blend(fusion, members, torch)
        won = torch.arange(probabilities.shape[-1]) == winner[:, None, None]
        odds = ((blend * won).sum(-1) + 1e-30).log() - ((blend * ~won).sum(-1) + 1e-30).log()
        heat = (odds[:, 1:] - odds[:, :1]).unflatten(1, (HEAT_SIDE, HEAT_SIDE))
        return probabilities, self.strangeness(signatures, winner), heat
