"""The one way to build a lab, in a simulation and in a deployment."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedleaf_client.data.dataset import Dataset
from fedleaf_client.export.exporter import Exporter
from fedleaf_client.export.trial import require_exportable
from fedleaf_client.lab import Lab
from fedleaf_client.privacy.masking import Accept, Masker
from fedleaf_client.privacy.uncounted import uncounted
from fedleaf_client.training.features import BackbonePool, FeatureExtractor
from fedleaf_client.training.hooks import TrainingHook
from fedleaf_client.training.trainer import LocalTrainer
from fedleaf_common.config.ensemble_spec import EnsembleSpec
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.messages import Finish

if TYPE_CHECKING:
    from fedleaf_client.privacy.dp_trainer import DpTrainer


@dataclass(frozen=True)
class Masking:
    """How a lab masks its values. `run_id` binds the masks to one run, and `accept` picks the peers' keys to trust.

    `gone` are the keys of the peers that had left for good when the run began.
    """

    run_id: str
    accept: Accept
    gone: Sequence[str] = ()


def build_trainer(
    dataset: Dataset,
    spec: EnsembleSpec,
    backbone_pool: BackbonePool,
    *,
    seed_name: str | None = None,
    hook: TrainingHook | None = None,
) -> LocalTrainer:
    """The first step: a lab's split photos with its backbones loaded. It writes nothing in the lab's folders."""
    return LocalTrainer(dataset, FeatureExtractor(spec, backbone_pool), seed_name=seed_name, hook=hook)


def build_lab(
    trainer: LocalTrainer,
    progress: Progress,
    *,
    home: Path,
    folder: Path,
    run_id: str,
    min_labs: int,
    masking: Masking | None,
    exporter: Exporter | None,
    generated: bool = False,
    has_yardstick: bool = True,
    on_finish: Callable[[Finish], None] = lambda request: None,
) -> Lab:
    """The second step: the lab as its files stand. `home` keeps its key and budget, and `folder` this run's files."""
    masker = None
    if masking:
        masker = masker_for(
            trainer, masking.run_id, home=home, min_labs=min_labs, accept=masking.accept, gone=masking.gone
        )
    return Lab(
        trainer,
        folder,
        exporter,
        progress,
        generated=generated,
        min_labs=min_labs,
        masker=masker,
        privacy=dp_trainer_for(trainer, run_id, home=home, folder=folder),
        has_yardstick=has_yardstick,
        on_finish=on_finish,
    )


def require_ready(lab: Lab) -> None:
    """Refuse before the rounds what would stop the lab later: a damaged file, or a model that cannot be exported."""
    if not lab.finished:
        lab.require_whole_states()
        if lab.exporter:
            require_exportable(lab.trainer, lab.exporter)


def fill_cache(labs: Sequence[Lab], progress: Progress, *, test_photos: bool) -> None:
    """Cache the trunks' output for the labs that have yet to finish, so that the rounds take an even time."""
    needed = [
        (lab.trainer.extractor, [view for view in lab.trainer.views_needed() if test_photos or not view.exact])
        for lab in labs
        if not lab.finished
    ]
    # Every lab claims what is cached before any adds to it, which could evict what a later lab needs.
    work = [(extractor, extractor.uncached(views)) for extractor, views in needed]
    with progress.bar("Caching trunk output", sum(len(views) for _, views in work)) as advance:
        for extractor, views in work:
            extractor.prepare(views, advance)


def masker_for(
    trainer: LocalTrainer, run: str, *, home: Path, min_labs: int, accept: Accept, gone: Sequence[str] = ()
) -> Masker:
    """The lab's masker. It may change circles when its counts change.

    They do with new photos, in each run if noisy, and when a peer has `gone`: the trainer then leaves some unscored.
    """
    plan = trainer.extractor.plan
    basis = run
    if not plan.epsilon:
        scored = [photo.digest for photo in trainer.validation or trainer.stand_ins]
        trainer.leave_unscored(uncounted(home, scored, gone))
        counted = [photo.digest for photo in trainer.validation or trainer.dataset.on("train")]
        basis = hashlib.sha256("".join([*counted, *gone]).encode()).hexdigest()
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
