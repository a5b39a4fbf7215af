"""A lab's trained model as a plain PyTorch module, and the small file beside model.onnx from which it is rebuilt.

The file holds only what the run learned. The pretrained weights come from where the run got them.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedleaf_client.data.decoding.decode import decode
from fedleaf_client.export import head_layout
from fedleaf_client.export.graph import Graph, MemberHeads
from fedleaf_client.imaging.preparation import prepare
from fedleaf_client.models import partial_layers
from fedleaf_client.models.backbone import Backbone
from fedleaf_client.models.member_model import MemberModel
from fedleaf_client.models.weight_files import WeightFile
from fedleaf_client.training.fitted_head import track_statistics
from fedleaf_client.training.trainer import Offsets
from fedleaf_common.arrays import Floats
from fedleaf_common.config.preprocessing import Preparation
from fedleaf_common.config.recipe import Head, MemberRecipe
from fedleaf_common.errors import FedleafError
from fedleaf_common.fusion import calibration
from fedleaf_common.storage import files

MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "model.safetensors"
_HEADS = "heads/"


class _StoredTap(files.Record):
    """One `Tap` of the graph. `pin` is the digest of its backbone's `BackboneSpec`."""

    name: str
    member: MemberRecipe
    pin: str
    input: str
    projected: bool
    own_tail: bool


class _StoredModel(files.Stored):
    """The layout of a model, stored with its arrays. `onnx_sha256` names the model.onnx that it equals."""

    onnx_sha256: str
    classes: tuple[str, ...]
    inputs: dict[str, Preparation]
    taps: tuple[_StoredTap, ...]
    head: Head
    members: head_layout.Fused
    temperature: float


class TorchModel(nn.Module):
    """A lab's whole ensemble, from pictures to the calibrated probabilities that its model.onnx gives.

    `classes` names the output's columns. `inputs` names the pictures that `forward` takes, in order, with the way in
    which each is prepared: most models have one. `read` makes them from photo files.
    """

    def __init__(self, stored: _StoredModel, backbones: Sequence[MemberModel], members: MemberHeads) -> None:
        super().__init__()
        self.classes = list(stored.classes)
        self.inputs = stored.inputs
        self.temperature = stored.temperature
        self.backbones = nn.ModuleList(backbones)
        self.heads = members
        self._input_of = [list(stored.inputs).index(tap.input) for tap in stored.taps]

    def forward(self, *pictures: Tensor) -> Tensor:
        """Probabilities shaped (photos, classes), for RGB pictures shaped (photos, side, side, 3).

        Their values run from 0 to 255, as uint8 or, for gradients with respect to them, as floats.
        """
        if len(pictures) != len(self.inputs) or any(batch.ndim != 4 or batch.shape[3] != 3 for batch in pictures):
            shapes = [f"{name} (photos, {steps.size}, {steps.size}, 3)" for name, steps in self.inputs.items()]
            raise FedleafError(f"This model takes {' and '.join(shapes)}. Call it as model(*model.read(paths)).")
        outputs = [backbone(pictures[place]) for backbone, place in zip(self.backbones, self._input_of, strict=True)]
        members: Tensor = self.heads(torch.cat(outputs, 1))
        return calibration.calibrated(self.heads.fusion, members, self.temperature, torch)

    def read(self, photos: Iterable[str | os.PathLike[str]]) -> tuple[Tensor, ...]:
        """The arguments of `forward` for some photo files, as uint8 on the model's device."""
        paths = [Path(photos)] if isinstance(photos, str | os.PathLike) else [Path(photo) for photo in photos]
        if not paths:
            raise FedleafError("The list of photos is empty. Give at least one.")
        device = next(self.parameters()).device
        return tuple(
            torch.from_numpy(np.stack([prepare(decode(path, steps.size), steps) for path in paths])).to(device)
            for steps in self.inputs.values()
        )


def load_module(lab_folder: str | os.PathLike[str], weights: str | os.PathLike[str] | None = None) -> TorchModel:
    """The model of a run's labs/<lab> folder, or the current one of a lab's home, on the CPU and in eval mode.

    It needs no photos. The pretrained weights come from the folder `weights`, or else from the model hub's cache.
    """
    path = _weights_path(Path(lab_folder))
    stored, arrays = files.load_with_arrays(_StoredModel, path)
    folder = Path(weights).expanduser() if weights else None
    with torch.random.fork_rng(devices=[]):
        backbones = [_rebuilt(tap, arrays, folder) for tap in stored.taps]
        members = head_layout.build(stored.members, stored.head)
    members.load_state_dict(_state_in(arrays, _HEADS))
    return TorchModel(stored, backbones, members).requires_grad_(True).eval()


def save(folder: Path, graph: Graph, offsets: Offsets, head: Head, temperature: float, classes: Sequence[str]) -> None:
    """Store what `load_module` needs beside the folder's model.onnx, which was exported from `graph`."""
    arrays = _arrays_of(graph.members, _HEADS)
    taps = []
    for tap in graph.taps:
        arrays[f"offsets/{tap.name}"] = offsets[tap.name]
        if tap.own_tail is not None:
            arrays |= _arrays_of(tap.own_tail, f"tails/{tap.name}/")
        member = tap.backbone.member
        taps.append(
            _StoredTap(
                name=tap.name,
                member=member.model_copy(update={"tail_stages": 1}) if member.tail_stages == 0 else member,
                pin=tap.backbone.pin.digest,
                input=tap.input,
                projected=tap.projected,
                own_tail=tap.own_tail is not None,
            )
        )
    stored = _StoredModel(
        onnx_sha256=WeightFile.at(folder / MODEL_FILE).sha256,
        classes=tuple(classes),
        inputs={name: graph.transforms[name].preparation for name in sorted(graph.transforms)},
        taps=tuple(taps),
        head=head,
        members=head_layout.describe(graph.members),
        temperature=temperature,
    )
    files.save_with_arrays(folder / WEIGHTS_FILE, stored, arrays)


def _weights_path(folder: Path) -> Path:
    """The file that belongs to a folder's model.onnx. A home keeps it with the run that made its current model."""
    if folder.is_file() and folder.name in (MODEL_FILE, WEIGHTS_FILE):
        folder = folder.parent
    if not (folder / MODEL_FILE).is_file():
        if (folder / WEIGHTS_FILE).is_file():
            return folder / WEIGHTS_FILE
        raise FedleafError(f"{folder} holds no model. Give RUN/labs/<lab> of a finished run, or a lab's home.")
    sha256 = WeightFile.at(folder / MODEL_FILE).sha256
    for path in (*folder.glob(WEIGHTS_FILE), *sorted(folder.glob(f"runs/*/{WEIGHTS_FILE}"), reverse=True)):
        if files.load_with_arrays(_StoredModel, path)[0].onnx_sha256 == sha256:
            return path
    raise FedleafError(
        f"No {WEIGHTS_FILE} in {folder} belongs to its {MODEL_FILE}. Copy the one that the run left beside that model. "
        "A run finished by fedleaf 0.2.0 or earlier left none: use its model with fedleaf.load, or train again."
    )


def _rebuilt(tap: _StoredTap, arrays: Mapping[str, Floats], folder: Path | None) -> MemberModel:
    """A tap's model, with plain layers only."""
    member = tap.member.model_copy(update={"tail_stages": 0}) if tap.member.frozen or tap.member.solved else tap.member
    backbone = Backbone(member, folder)
    if backbone.pin.digest != tap.pin:
        raise FedleafError(
            f"The run began from other weights of {member.backbone} than are here. Give `weights` the folder that the "
            "run used, or register the backbone as the run did."
        )
    model = backbone.copy_with(arrays[f"offsets/{tap.name}"])
    if tap.own_tail:
        track_statistics(model.tail)
        model.tail.load_state_dict(_state_in(arrays, f"tails/{tap.name}/"))
    if not tap.projected:
        model.projection = nn.Identity()
    partial_layers.merge_for_good(model)
    return model


def _arrays_of(module: nn.Module, prefix: str) -> dict[str, Floats]:
    return {prefix + key: value.cpu().contiguous().numpy() for key, value in module.state_dict().items()}


def _state_in(arrays: Mapping[str, Floats], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): torch.tensor(value) for key, value in arrays.items() if key.startswith(prefix)}
