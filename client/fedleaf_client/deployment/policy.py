"""The server's settings are data, and a lab checks them before it downloads or trains anything."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from fedleaf_client.data.dataset import Photo
from fedleaf_client.deployment.settings import LabSettings
from fedleaf_client.imaging.preparation import prepare
from fedleaf_client.models.pretrained import count_weights
from fedleaf_common.config.preprocessing import Custom, Preparation
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.errors import FedleafError

_MIN_ROUND_PHOTOS = 32
_MIN_LEARNING_RATE = 1e-5
_MAX_MEMBERS = 16
_MAX_HEAD_STEPS = 50_000
_MAX_HEAD_UNITS = 8192
_MIN_CONTRAST = 0.2


def check_rounds(rounds: int, settings: LabSettings) -> None:
    """Refuse more rounds than this lab allows."""
    if rounds > settings.max_rounds:
        _refuse(f"it has {rounds} rounds, and this lab allows {settings.max_rounds}", "raise max_rounds in --config")


def check_recipe(recipe: Recipe, settings: LabSettings) -> None:
    """Refuse a server's recipe that would expose a lab or cost too much. A lab's own recipe is not checked."""
    for stage in recipe.preprocess:
        if isinstance(stage, Custom):
            _refuse(f"its recipe has the custom stage {stage.name}, and a server may not choose code for a lab to run")
    training = recipe.training
    head = recipe.head
    if training.batch_size * training.max_steps < _MIN_ROUND_PHOTOS:
        _refuse(f"a round would rest on fewer than {_MIN_ROUND_PHOTOS} photos, which exposes them")
    rates = [training.projection_learning_rate, *(member.learning_rate for member in recipe.members)]
    if min(rates) < _MIN_LEARNING_RATE:
        _refuse(
            f"with a learning rate under {_MIN_LEARNING_RATE:g}, this lab's change would be too small to hide the "
            "other labs' in a sum"
        )
    if len(recipe.members) > _MAX_MEMBERS:
        _refuse(f"its ensemble has more than {_MAX_MEMBERS} members")
    steps = head.epochs * head.epoch_steps * (head.evaluations if head.kind == "issae" else 1)
    widths = max(sum(member.layers or head.layers) for member in recipe.members)
    if steps > _MAX_HEAD_STEPS or widths > _MAX_HEAD_UNITS:
        _refuse("its heads would take far more work than any published method's")
    millions = sum(count_weights(backbone) for backbone in recipe.backbones) / 1e6
    if millions > settings.max_million_weights:
        problem = (
            f"its backbones have {millions:.0f} million weights, and this lab allows {settings.max_million_weights:g}"
        )
        _refuse(problem, "raise max_million_weights in --config")


def check_preprocessing(recipe: Recipe, photos: Sequence[Photo]) -> None:
    """Refuse stages that wipe out this lab's photos: its change would then hide no other lab's in a sum."""

    def contrast(preparation: Preparation) -> float:
        pictures = (prepare(photo.open(preparation.size), preparation) for photo in photos[:4])
        return float(sum(np.ptp(np.percentile(pixels, (5, 95))) for pixels in pictures))

    if contrast(recipe.preparation) < _MIN_CONTRAST * contrast(Preparation(size=recipe.preparation.size)):
        _refuse("its preprocessing leaves almost nothing of this lab's photos")


def _refuse(problem: str, remedy: str = "") -> NoReturn:
    choice = f", or {remedy}" if remedy else ""
    raise FedleafError(f"This lab refuses the server's run: {problem}. Ask the coordinator to change it{choice}.")
