"""Pretrained timm networks, from the model hub or from a folder. There is no fallback to random weights."""

import difflib
import hashlib
import logging
import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
import timm
import torch
from safetensors import SafetensorError
from torch import nn

from fedleaf_client.training.ecnn import Ecnn
from fedleaf_common.errors import FedleafError
from fedleaf_common.recipe import ECNN, MemberRecipe, Recipe, load_recipe, recipe_file

_HUB_FILE = "model.safetensors"


def load(member: MemberRecipe, folder: Path | None) -> tuple[nn.Module, str]:
    """The network, and the SHA-256 of the weights that it starts from."""
    if member.backbone == ECNN:
        network = Ecnn()
        return network, hashlib.sha256(b"".join(w.detach().numpy().tobytes() for w in network.parameters())).hexdigest()
    file = weights_file(member.backbone, folder)
    with file.open("rb") as content:
        return create_network(member, file), hashlib.file_digest(content, "sha256").hexdigest()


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
    repository = require_backbone(backbone)
    if folder:
        path = folder / f"{backbone}.safetensors"
        if not path.is_file():
            raise FedleafError(f"{path} is missing. Fill the folder with `fedleaf weights` on a machine with internet.")
        return path
    cached = huggingface_hub.try_to_load_from_cache(repository, _HUB_FILE)
    if isinstance(cached, str):
        return Path(cached)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _HUB_FILE))
    except Exception as error:  # the hub raises its own errors, its HTTP client's and the system's
        raise FedleafError(
            f"Cannot download the weights of {backbone} from huggingface.co. Check the connection, or run "
            "`fedleaf weights DIR` on a machine with internet, copy DIR here, and add `--weights DIR`."
        ) from error


def copy_weights(backbone: str, folder: Path) -> Path:
    source = weights_file(backbone, None)
    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copyfile(source, folder / f"{backbone}.safetensors"))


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
