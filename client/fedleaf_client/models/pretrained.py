"""Networks at their starting weights: timm's, from the model hub or a folder, and those built by code."""

import difflib
import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from torch import nn

from fedleaf_client.models import families, registry, weight_files
from fedleaf_common.config.recipe import MemberRecipe, Recipe, load_recipe, recipe_file
from fedleaf_common.errors import FedleafError


def load(member: MemberRecipe, folder: Path | None) -> tuple[nn.Module, str]:
    """A member's network, and the SHA-256 of its starting weights. A timm network never falls back to random ones."""
    if registry.is_built_by_code(member.backbone):
        network = registry.build_network(member.backbone)
        weights = b"".join(tensor.numpy().tobytes() for tensor in network.state_dict().values())
        return network, hashlib.sha256(weights).hexdigest()
    require_usable(member)
    file = _find(member.backbone, folder)
    return create_network(member, file.path), file.sha256


def checked_recipe(given: str | Recipe) -> Recipe:
    """The recipe of a name, a file or an object, once each of its members is known to exist and to be usable."""
    recipe = given if isinstance(given, Recipe) else load_recipe(given)
    source = "The recipe" if isinstance(given, Recipe) else recipe_file(given)
    for position, member in enumerate(recipe.members, 1):
        try:
            for network in recipe.as_trained(member).networks:
                require_usable(network)
        except FedleafError as error:
            raise FedleafError(f"{source}: members.{position}.backbone: {error}") from error
    return recipe


def require_usable(member: MemberRecipe) -> None:
    """Refuse a member that does not exist or cannot be cut as it asks. Nothing is downloaded."""
    families.family_of(_outline(member.backbone), member)


def require_backbone(backbone: str) -> None:
    """Refuse a name that is neither registered nor one of timm's pretrained networks."""
    known = timm.list_pretrained()
    if backbone in known or registry.is_registered(backbone):
        return
    close = [name for name in known if name.startswith(f"{backbone}.")] or difflib.get_close_matches(backbone, known)
    if close:
        hint = f"Did you mean {' or '.join(close[:3])}?"
    else:
        hint = "Choose one from timm.list_pretrained(), or register your own with fedleaf.register_backbone."
    raise FedleafError(f"timm has no pretrained backbone named {backbone}. {hint}")


def weights_file(backbone: str, folder: Path | None) -> Path:
    """The backbone's file in `folder` if one is given. Otherwise the hub's copy, downloaded once."""
    return _find(backbone, folder).path


def copy_weights(backbone: str, folder: Path) -> Path:
    """Copy a backbone's pretrained weights into a folder. Returns the new file."""
    return weight_files.copy_to_folder(_find(backbone, None), backbone, folder)


def count_weights(backbone: str) -> int:
    """The number of weights in a backbone, found without downloading them."""
    return sum(weight.numel() for weight in _outline(backbone).parameters())


def create_network(member: MemberRecipe, file: Path) -> nn.Module:
    """A member's timm network, with the weights in `file`."""
    usual_size = timm.get_pretrained_cfg_value(member.backbone, "input_size")[-1]  # type: ignore[index]
    resized = timm.get_pretrained_cfg_value(member.backbone, "fixed_input_size") and member.size != usual_size
    options: dict[str, Any] = {"img_size": member.size} if resized else {}
    source = {"file": str(file), "custom_load": False}
    try:
        network: nn.Module = timm.create_model(
            member.backbone, pretrained=True, num_classes=0, pretrained_cfg_overlay=source, **options
        )
    except (RuntimeError, SafetensorError, KeyError, TypeError, AssertionError, ValueError) as error:
        if resized:
            raise FedleafError(
                f"{file} does not hold the weights of {member.backbone} for {member.size} pixels. "
                f"Give this member `size = {usual_size}`, or download it again."
            ) from error
        raise FedleafError(f"{file} does not hold the weights of {member.backbone}. Download it again.") from error
    return network.eval()


def _outline(backbone: str) -> nn.Module:
    """A network of which only the layers and their shapes may be used."""
    return registry.build_network(backbone) if registry.is_built_by_code(backbone) else _timm_outline(backbone)


@cache
def _timm_outline(backbone: str) -> nn.Module:
    require_backbone(backbone)
    with torch.device("meta"):
        network: nn.Module = timm.create_model(backbone, num_classes=0)
    return network


def _find(backbone: str, folder: Path | None) -> weight_files.WeightFile:
    require_backbone(backbone)
    if folder:
        return weight_files.from_folder(backbone, folder)
    return weight_files.from_hub(backbone, str(timm.get_pretrained_cfg_value(backbone, "hf_hub_id")))
