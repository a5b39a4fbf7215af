"""What the labs' validation photos say of the finished model: its calibration, and its gain over training alone."""

import numpy as np

from fedleaf_common import remoteness
from fedleaf_common.fusion import calibration
from fedleaf_common.fusion.rules import soft_vote
from fedleaf_common.protocol import messages
from fedleaf_common.results import NetworkCalibration, PooledGain, Tuning
from fedleaf_common.updates import COSTS, COUNTS, REMOTENESS
from fedleaf_server.aggregation.plain import Layout
from fedleaf_server.federation import Federation
from fedleaf_server.fusion_tuning import sum_counts

_CALIBRATION: Layout = {COSTS: (np.int64, calibration.TEMPERATURES.shape), REMOTENESS: (np.int64, remoteness.SHAPE)}


def calibrate(federation: Federation, delivered: str, tuning: Tuning) -> NetworkCalibration | None:
    """Return the calibration of the members that most labs share, or None if too few labs can give one.

    They are fused as `tuning` chose if it was of just those members, and otherwise by the soft vote.
    """
    history = federation.history
    members = tuple(history.naming)
    if not members:
        return None
    fusion = tuning.fusion if tuple(tuning.backbones) == members else soft_vote(len(members))
    labs = [
        lab
        for lab, receipt in history.receipts.items()
        if receipt.calibrates and set(members) <= {*history.shared_by(lab)} & {*receipt.members}
    ]
    # To a member that has barely learned them, a lab's photos are as remote as any picture. They would set no limit.
    labs = [lab for lab in labs if not any(history.lags(lab, member) for member in members)]
    question = messages.Calibrate(delivered=delivered, members=members, fusion=fusion)
    total, _ = sum_counts(federation, question, labs, _CALIBRATION, groups=dict.fromkeys(_CALIBRATION, labs))
    if total is None or total.summed.keys() != _CALIBRATION.keys():
        return None
    return NetworkCalibration(
        members=members,
        fusion=fusion,
        labs=len(total.summed[COSTS]),
        temperature=calibration.summed_temperature(total.arrays[COSTS]),
        remoteness=remoteness.filled_rows(total.arrays[REMOTENESS]),
    )


def compare(federation: Federation, delivered: str, tuning: Tuning) -> PooledGain | None:
    """Return the gain over training alone, or None if too few labs give counts, or honest ones could not have."""
    history = federation.history
    labs = [lab for lab, receipt in history.receipts.items() if receipt.tunes and history.labs[lab].profile.compares]
    question = messages.Compare(delivered=delivered, tuning=tuning)
    with federation.progress.bar("Training alone, to compare", len(labs)) as advance:
        total, _ = sum_counts(federation, question, labs, {COUNTS: (np.int64, (4,))}, advance=advance)
    if total is None or not total.counted:
        return None
    photos, right, only_federated, only_alone = total.arrays[COUNTS].tolist()
    if not (photos > 0 and 0 <= only_federated <= right and 0 <= only_alone <= photos - right):
        return None
    return PooledGain(
        labs=len(total.counted), photos=photos, right=right, only_federated=only_federated, only_alone=only_alone
    )
