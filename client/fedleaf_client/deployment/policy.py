"""The server's settings are data, and a lab checks them before it downloads or trains anything."""

from fedleaf_client.deployment.settings import LabSettings
from fedleaf_client.training.pretrained import count_weights
from fedleaf_common.config import Recipe
from fedleaf_common.errors import FedleafError

_MIN_ROUND_PHOTOS = 32
_MIN_LEARNING_RATE = 1e-5
_MAX_MEMBERS = 16


def check_rounds(rounds: int, settings: LabSettings) -> None:
    if rounds > settings.max_rounds:
        _refuse(f"it has {rounds} rounds, and this lab allows {settings.max_rounds}", "raise max_rounds in --config")


def check_recipe(recipe: Recipe, settings: LabSettings) -> None:
    """For the server's recipe. A lab's own is its own affair."""
    training, own = recipe.training, "give this lab its own --recipe"
    if training.batch_size * training.max_steps < _MIN_ROUND_PHOTOS:
        _refuse(f"a round would rest on fewer than {_MIN_ROUND_PHOTOS} photos, which exposes them", own)
    rates = [training.projection_learning_rate, *(member.learning_rate for member in recipe.members)]
    if min(rates) < _MIN_LEARNING_RATE:
        _refuse(f"with a learning rate under {_MIN_LEARNING_RATE:g}, this lab would be no cover for its peers", own)
    if len(recipe.members) > _MAX_MEMBERS:
        _refuse(f"it has more than {_MAX_MEMBERS} members", own)
    millions = sum(count_weights(backbone) for backbone in recipe.backbones) / 1e6
    if millions > settings.max_million_weights:
        problem = (
            f"its backbones have {millions:.0f} million weights, and this lab allows {settings.max_million_weights:g}"
        )
        _refuse(problem, "raise max_million_weights in --config")


def _refuse(problem: str, remedy: str) -> None:
    raise FedleafError(f"This lab refuses the server's run: {problem}. Ask the coordinator to change it, or {remedy}.")
