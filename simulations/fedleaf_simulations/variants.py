"""What `fedleaf compare` sets against each other: recipes, single backbones, and recipes without one of their parts."""

import itertools
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from fedleaf_client.models.pretrained import checked_recipe, require_backbone
from fedleaf_common.config.recipe import MemberRecipe, Recipe, built_in, load_recipe
from fedleaf_common.config.user_files import validate
from fedleaf_common.errors import FedleafError


def variants(
    recipes: Sequence[str], backbones: Sequence[str], without: Sequence[str], usual: str = "default"
) -> dict[str, Recipe]:
    """The recipes to compare, by the names of their rows. With neither recipes nor backbones, the `usual` recipe."""
    if not recipes and not backbones:
        recipes = [usual]
    chosen: dict[str, Recipe] = {}
    for given in recipes:
        chosen[_free_name(Path(given).stem, chosen)] = checked_recipe(given)
    parts = {name: _ablations(recipe) for name, recipe in chosen.items()}
    for part in (written.strip().casefold().replace("-", "_") for written in without):
        having = {name: changes[part] for name, changes in parts.items() if part in changes}
        if not having:
            valid = ", ".join(dict.fromkeys(key for changes in parts.values() for key in changes)) or "none"
            raise FedleafError(f"--without {part}: no recipe here has that part. Their parts are: {valid}.")
        for name, change in having.items():
            chosen[f"{name} without {part}"] = validate(Recipe, dict(chosen[name]) | change, f"{name} without {part}")
    return chosen | {backbone: _alone(backbone) for backbone in backbones}


def _free_name(stem: str, taken: Container[str]) -> str:
    names = itertools.chain([stem], (f"{stem} ({count})" for count in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _ablations(recipe: Recipe) -> dict[str, dict[str, Any]]:
    """For each part that a recipe has, the change that takes it out."""
    changes: dict[str, dict[str, Any]] = {}
    for stage in recipe.preprocess:
        changes[stage.stage] = {"preprocess": [other for other in recipe.preprocess if other.stage != stage.stage]}
    if recipe.preprocess:
        changes["preprocess"] = {"preprocess": ()}
    augmentation = recipe.augmentation
    if augmentation.views > 1:
        for name in ("augmentation", augmentation.kind):
            members = [member.model_copy(update={"views": 1}) for member in recipe.members]
            changes[name] = {"augmentation": dict(augmentation) | {"views": 1}, "members": members}
    if augmentation.colour:
        changes["colour"] = {"augmentation": dict(augmentation) | {"colour": 0}}
    changes |= {name: {"balance": dict(recipe.balance) | {name: False}} for name, used in recipe.balance if used}
    if recipe.fusion.optimiser != "none" and len(recipe.members) > 1 and not recipe.head.concatenate:
        changes["tuning"] = {"fusion": dict(recipe.fusion) | {"optimiser": "none"}}
    return changes


def _alone(backbone: str) -> Recipe:
    """A recipe of one backbone that trains its whole tail, with the cut and rate of a built-in recipe that has it."""
    require_backbone(backbone)
    recipes = [load_recipe(name) for name in sorted(built_in(), key=lambda name: name != "tuned")]
    known = (m for recipe in recipes for m in recipe.members if m.backbone == backbone and not m.solved)
    member = next(known, MemberRecipe(backbone=backbone, learning_rate=1e-4))
    return Recipe(members=[member.model_copy(update={"layers": None, "max_weights": None})])
