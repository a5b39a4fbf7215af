"""How well a run's released weights tell a training photo from another photo of the same lab.

    python -m benchmarks.membership PHOTOS RUN

PHOTOS holds the labs' folders, as `benchmarks.accuracy` leaves them. Each attack knows a photo and its class, and gives
it a score. The figure is the area under the ROC curve of that score, as a mean over labs: 0.5 is a guess.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import typer
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from fedleaf_client.data.dataset import Photo
from fedleaf_client.models import solved
from fedleaf_client.training.trainer import LocalTrainer, Offsets
from fedleaf_common.arrays import Floats
from fedleaf_common.config.settings import Settings
from fedleaf_common.progress import Progress
from fedleaf_server.checkpoint import Checkpoint
from fedleaf_simulations import setup
from fedleaf_simulations.request import SimulationRequest
from fedleaf_simulations.run_folder import RunFolder


def _attacks(trainer: LocalTrainer, offsets: Offsets, photos: Sequence[Photo]) -> Iterator[tuple[str, Floats]]:
    """Each attack's scores, which are higher for a photo that looks trained on."""
    truth = trainer.truth(photos)
    members = softmax(trainer.logits(offsets, {}, photos), -1)[:, range(len(photos)), truth]
    yield "the right class's probability", members.mean(0)
    nearness = []
    for name, offset in offsets.items():
        projected = trainer.projected(name, offset, photos, exact=False)
        is_solved = name in trainer.extractor.spec.solved
        centres = (
            trainer.anchors[truth] if is_solved else np.array([np.median(projected[truth == c], 0) for c in truth])
        )
        nearness.append(-np.log(np.square(projected - centres).sum(1)))
        yield f"distance from the class, {name}", nearness[-1]
        if is_solved:
            yield "familiarity", -_imitation_error(trainer, name, offset, photos)
    yield "distance from the class, all members", np.mean(nearness, 0)


@torch.no_grad()
def _imitation_error(trainer: LocalTrainer, name: str, offset: Floats, photos: Sequence[Photo]) -> Floats:
    """The familiarity weights' part in remoteness, for a lab of one crop."""
    with trainer.extractor.backbones[name].using(offset) as model:
        assert isinstance(model, solved.SolvedModel)
        no_scores = np.zeros_like(trainer.anchors)
        measure = solved.Remoteness(model, [trainer.dataset.classes[0].crop], no_scores)
        return trainer.extractor.mapped(name, trainer.plain_views(name, photos), measure)[:, 0]


def main(photos: Path, run: Path) -> None:
    """Print each attack's area under the curve."""
    manifest = RunFolder(run).begun()
    if manifest is None:
        raise typer.BadParameter(f"{run} holds no run.")
    request = SimulationRequest(sorted(photos.iterdir()), run, Settings(**dict(manifest.plan)), recipe=manifest.recipe)
    offsets = Checkpoint.load(RunFolder(run).server).weights()[1]
    areas = defaultdict(list)
    for trainer in setup.prepare(request, Progress(quiet=True)).trainers:
        known = [photo for photo in trainer.dataset.photos if photo.label in trainer.own]
        for attack, scores in _attacks(trainer, offsets, known):
            areas[attack].append(roc_auc_score([photo.side == "train" for photo in known], scores))
    print(json.dumps({attack: round(fmean(values), 3) for attack, values in areas.items()}))


if __name__ == "__main__":
    typer.run(main)
