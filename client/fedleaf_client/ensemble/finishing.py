"""The local finish: a lab fits the delivered backbones to its own photos, where that helps. Nothing of it is sent."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from fedleaf_client.training.local_baseline import train_round
from fedleaf_client.training.state import TrainingState
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common.arrays import Floats


@dataclass(frozen=True)
class Finishing:
    """The backbones that a lab has finished. `unseen` has the delivered offsets of solved ones that lacked its work."""

    backbones: list[str] = field(default_factory=list)
    unseen: dict[str, Floats] = field(default_factory=dict)


def finish_solved(trainer: LocalTrainer, state: TrainingState, lacking_its_work: Collection[str]) -> Finishing:
    """Take one more step of each shared solved member, and keep it if it gets more validation photos right.

    A member that holds none of the lab's work always gets that step. Any other gets none if the lab learns classes
    from its partners: the step weakens those, and no validation photo would show it.
    The state is changed, but not saved.
    """
    finished = []
    unseen = {}
    for name in trainer.extractor.spec.solved:
        borrows = state.log.predictable != trainer.own
        if name in state.log.local or (borrows and name not in lacking_its_work):
            continue
        solver = trainer.solver(name, state.heads)
        delivered = state.offsets[name]
        offset = solver.finished(delivered, holds_own_work=name not in lacking_its_work)
        if name in lacking_its_work:
            unseen[name] = delivered
        if name in unseen or _right(trainer, state, name, offset) > _right(trainer, state, name, delivered):
            state.offsets[name] = offset
            finished.append(name)
    state.rescore(finished)
    return Finishing(finished, unseen)


def _right(trainer: LocalTrainer, state: TrainingState, name: str, offset: Floats) -> int:
    """The validation photos that one member gets right. Its error would be no guide: any step lowers that by scale."""
    columns = np.array(state.log.predictable)
    (logits,) = trainer.logits({name: offset}, state.heads, trainer.validation)
    return int((columns[logits[:, columns].argmax(1)] == trainer.truth(trainer.validation)).sum())


def finish_trained(trainer: LocalTrainer, state: TrainingState, advance: Callable[[], None]) -> list[str]:
    """Train on from the shared tails for as long as training alone takes. Returns the backbones so trained.

    This is for a lab with a privacy budget, whose noisy rounds taught them little of its photos. A backbone under
    a fitted head is left, as that head is the lab's own already. The state is changed, but not saved.
    """
    spec = trainer.extractor.spec
    left = {*state.log.local, *spec.solved, *(spec.own_backbones if spec.fits_heads else ())}
    members = [name for name in spec.anchored if name not in left]
    federated_log = state.log.model_copy(deep=True)
    for round_number in range(1, trainer.extractor.plan.rounds + 1):
        train_round(trainer, state, members, round_number)
        advance()
    state.log = federated_log
    state.rescore(members)
    return members
