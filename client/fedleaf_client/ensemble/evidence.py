"""A lab's terms in the sums that calibrate the network's model, and that compare it with training alone."""

import numpy as np

from fedleaf_client.ensemble.selection import Selection
from fedleaf_client.training.state import TrainingState
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common import remoteness, updates
from fedleaf_common.arrays import Floats, Integers
from fedleaf_common.fusion import calibration
from fedleaf_common.protocol import messages


def calibration_terms(
    trainer: LocalTrainer, state: TrainingState, request: messages.Calibrate, weight: int
) -> dict[str, Integers]:
    """The validation photos' costs at each temperature, and their remoteness under the first solved member."""
    columns = state.log.predictable
    truth = trainer.truth(trainer.validation)
    known = np.isin(truth, columns)
    scored = state.validation()
    members = np.array([scored[name] for name in request.members])[:, known][..., columns]
    by_crop: dict[str, Floats] = {}
    if solved := [name for name in request.members if name in trainer.extractor.spec.solved]:
        solver = trainer.solver(solved[0], state.heads)
        values = solver.remoteness(state.offsets[solved[0]], trainer.validation, columns)
        crops = np.array(solver.crop_indexes(truth.tolist()))
        by_crop = {crop: values[crops == place] for place, crop in enumerate(solver.crops)}
    return {
        updates.COSTS: calibration.encode_costs(
            request.fusion, members, np.searchsorted(columns, truth[known]), weight
        ),
        updates.REMOTENESS: remoteness.encode(by_crop),
    }


def comparison_terms(selection: Selection) -> dict[str, Integers]:
    """The validation photos: all, those that the federated model got right, and those that only one model did."""
    choice = selection.choice
    counts = [choice.validation_photos, selection.right["federated"].sum(), choice.only_federated, choice.only_alone]
    return {updates.COUNTS: np.array(counts, np.int64)}
