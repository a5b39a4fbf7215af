"""Pretrained timm networks, from the model hub or from a folder. There is no fallback to random weights."""

import difflib
import hashlib
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from torch import nn

from fedleaf_client.models import weight_files
from fedleaf_client.models.ecnn import Ecnn
from fedleaf_common.config.recipe import ECNN, MemberRecipe, Recipe, load_recipe, recipe_file
from fedleaf_common.errors import FedleafError


def load(member: MemberRecipe, folder: Path | None) -> tuple[nn.Module, str]:
    """The network, and the SHA-256 of the weights that it starts from."""
    if member.backbone == ECNN:
        network = Ecnn()
        return network, hashlib.sha256(b"".join(w.detach().numpy().tobytes() for w in network.parameters())).hexdigest()
    file = _find(member.backbone, folder)
    return create_network(member, file.path), file.sha256


def checked_recipe(name_or_file: str) -> Recipe:
    """A recipe whose backbones all exist, which only timm can tell."""
    recipe = load_recipe(name_or_file)
    for number, backbone in enumerate(recipe.backbones, 1):
        try:
            if backbone != ECNN:
                require_backbone(backbone)
        except FedleafError as error:
            raise FedleafError(f"{recipe_file(name_or_file)}: members.{number}.backbone: {error}") from error
    return recipe


def weights_file(backbone: str, folder: Path | None) -> Path:
    """The backbone's file in `folder` if one is given. Otherwise the hub's copy, downloaded once."""
    return _find(backbone, folder).path


def copy_weights(backbone: str, folder: Path) -> Path:
    return weight_files.copy_to_folder(_find(backbone, None), backbone, folder)


def count_weights(backbone: str) -> int:
    """Without downloading or allocating them."""
    if backbone == ECNN:
        return sum(weight.numel() for weight in Ecnn().parameters())
    require_backbone(backbone)
    with torch.device("meta"):
        return sum(weight.numel() for weight in timm.create_model(backbone, num_classes=0).parameters())


def create_network(member: MemberRecipe, file: Path) -> nn.Module:
    fixed = timm.get_pretrained_cfg_value(member.backbone, "fixed_input_size")
    sized: dict[str, Any] = {"img_size": member.size} if fixed else {}
    source = {"file": str(file), "custom_load": False}
    try:
        network: nn.Module = timm.create_model(
            member.backbone, pretrained=True, num_classes=0, pretrained_cfg_overlay=source, **sized
        )
    except (RuntimeError, SafetensorError, KeyError) as error:
        raise FedleafError(f"{file} does not hold the weights of {member.backbone}. Download it again.") from error
    return network.eval()


def require_backbone(backbone: str) -> str:
    """Returns its repository on the model hub."""
    known = timm.list_pretrained()
    if backbone not in known:
        close = [name for name in known if name.startswith(f"{backbone}.")] or difflib.get_close_matches(
            backbone, known
        )
        hint = f"Did you mean {' or '.join(close[:3])}?" if close else "Choose one from timm.list_pretrained()."
        raise FedleafError(f"timm has no pretrained backbone named {backbone}. {hint}")
    return str(timm.get_pretrained_cfg_value(backbone, "hf_hub_id"))


def _find(backbone: str, folder: Path | None) -> weight_files.WeightFile:
    repository = require_backbone(backbone)
    return weight_files.from_folder(backbone, folder) if folder else weight_files.from_hub(backbone, repository)
