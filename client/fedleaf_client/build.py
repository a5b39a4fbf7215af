"""Setting up a lab's masking and its differential privacy for one run."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

from fedleaf_client.privacy.masking import Accept, Masker
from fedleaf_client.training.trainer import Learner

if TYPE_CHECKING:
    from fedleaf_client.privacy.dp_trainer import Releases


def masker_for(learner: Learner, run: str, *, home: Path, min_labs: int, accept: Accept) -> Masker:
    """A lab may change circles when its counts change: with new photos, or in each run if they are noisy."""
    plan, counted = learner.workshop.plan, learner.validation or learner.collection.on("train")
    basis = run if plan.epsilon else hashlib.sha256("".join(photo.digest for photo in counted).encode()).hexdigest()
    lab = learner.collection.name
    return Masker(home, lab=lab, run_id=run, seed=plan.seed, basis=basis, min_labs=min_labs, accept=accept)


def releases_for(learner: Learner, run: str, *, home: Path, folder: Path) -> "Releases | None":
    """The lab's differential privacy, if its plan has any. `home` keeps the budget, and `folder` this run's files."""
    plan = learner.workshop.plan
    if plan.epsilon is None:
        return None
    from fedleaf_client.privacy.dp_trainer import Releases
    from fedleaf_client.privacy.ledger import Ledger  # Opacus takes seconds to import.

    ledger = Ledger(home, plan.epsilon, plan.delta)
    return learner.workshop.within_memory(lambda: Releases(learner, ledger, run, folder))
