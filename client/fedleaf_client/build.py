"""Setting up a lab's masking and its differential privacy for one run."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from fedleaf_client.privacy.masking import Accept, Masker
from fedleaf_client.training.trainer import LocalTrainer

if TYPE_CHECKING:
    from fedleaf_client.privacy.dp_trainer import DpTrainer


def masker_for(trainer: LocalTrainer, run: str, *, home: Path, min_labs: int, accept: Accept) -> Masker:
    """A lab may change circles when its counts change: with new photos, or in each run if they are noisy."""
    plan, counted = trainer.extractor.plan, trainer.validation or trainer.dataset.on("train")
    basis = run if plan.epsilon else hashlib.sha256("".join(photo.digest for photo in counted).encode()).hexdigest()
    lab = trainer.dataset.name
    return Masker(home, lab=lab, run_id=run, seed=plan.seed, basis=basis, min_labs=min_labs, accept=accept)


def dp_trainer_for(trainer: LocalTrainer, run: str, *, home: Path, folder: Path) -> "DpTrainer | None":
    """The lab's differential privacy, if its plan has any. `home` keeps the budget, and `folder` this run's files."""
    plan = trainer.extractor.plan
    if plan.epsilon is None:
        return None
    from fedleaf_client.privacy.dp_trainer import DpTrainer
    from fedleaf_client.privacy.ledger import Ledger  # Opacus takes seconds to import.

    ledger = Ledger(home, plan.epsilon, plan.delta)
    return trainer.extractor.within_memory(lambda: DpTrainer(trainer, ledger, run, folder))
