"""The peers' cached features. Each view passes each trunk once, and is charged to every peer that trains on it."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from fedleaf_client.data.dataset import Photo
from fedleaf_client.imaging.views import PLAIN, ViewTransform
from fedleaf_client.training.device import pick_hardware
from fedleaf_common.progress import Progress
from fedleaf_common.storage import files
from fedleaf_simulations.bench import task
from fedleaf_simulations.bench.clock import processor_seconds
from fedleaf_simulations.bench.peer_files import FEATURES, Caching, caching_file, features_file
from fedleaf_simulations.bench.peer_networks import PeerNetwork, for_storing
from fedleaf_simulations.bench.task import LINEAR_HEAD, TAILS, Row, Task

_BATCH = 8


class _Extractor:
    """The features of a task's rows, and the processor seconds that each row's trunk output and embedding took."""

    def __init__(self, given: Task) -> None:
        recipe = given.peer_recipe
        settings = given.settings
        self.hardware = pick_hardware("cpu", Progress(), bfloat16=settings.bfloat16)
        self.trunk_seconds = np.zeros(len(given.rows))
        self.embedding_seconds = np.zeros(len(given.rows))
        self.features: dict[str, Tensor] = {}
        self._rows = given.rows
        self._networks = {member.backbone: PeerNetwork(member, settings.weights) for member in recipe.members}
        self._transform = ViewTransform(recipe.preparation, recipe.augmentation, settings.seed, recipe.backbones)

    def extract(self, numbers: list[int], *, embed: bool) -> None:
        """Keep the trunk output of a batch of rows. With `embed`, keep the backbones' joined embeddings too."""
        started = processor_seconds()
        pixels = torch.from_numpy(np.stack([self._pixels(self._rows[number]) for number in numbers]))
        with torch.no_grad(), self.hardware.autocast(exact=False):
            outputs = {name: network.trunk_output(pixels) for name, network in self._networks.items()}
            passed = processor_seconds()
            self.trunk_seconds[numbers] = (passed - started) / len(numbers)
            if embed:
                embeddings = [network.tail(outputs[name]).float() for name, network in self._networks.items()]
                self.embedding_seconds[numbers] = (processor_seconds() - passed) / len(numbers)
                self._keep(LINEAR_HEAD, numbers, torch.cat(embeddings, 1))
            for name, network in self._networks.items():
                self._keep(name, numbers, for_storing(network.shrink(outputs[name])).to(self.hardware.dtype))

    def _pixels(self, row: Row) -> np.ndarray:
        return self._transform.pixels(Photo(row.path, row.sha256, row.label, "train"), row.view)

    def _keep(self, model: str, numbers: list[int], features: Tensor) -> None:
        if model not in self.features:
            self.features[model] = features.new_zeros((len(self._rows), *features.shape[1:]))
        self.features[model][numbers] = features


def run(folder: Path) -> None:
    """Store the features of every model, and what they cost each peer. Validation and test photos cost nothing."""
    given = task.load(folder)
    extractor = _Extractor(given)
    start_up = processor_seconds()
    by_plainness = defaultdict(list)
    for number, row in enumerate(given.rows):
        by_plainness[row.view == PLAIN].append(number)
    for is_plain, numbers in by_plainness.items():
        for start in range(0, len(numbers), _BATCH):
            extractor.extract(numbers[start : start + _BATCH], embed=is_plain)
    training = given.plain("train")
    extractor.features[LINEAR_HEAD] = _standardised(extractor.features[LINEAR_HEAD], training)
    for model, features in extractor.features.items():
        save_file({FEATURES: features}, features_file(folder, model))
    seconds = {
        LINEAR_HEAD: start_up + (extractor.trunk_seconds + extractor.embedding_seconds)[training].sum(),
        TAILS: start_up + extractor.trunk_seconds[given.batched()].sum(),
    }
    files.save(caching_file(folder), Caching(seconds=seconds, hardware=str(extractor.hardware)))


def _standardised(embeddings: Tensor, training: list[int]) -> Tensor:
    """Embeddings scaled by the mean and deviation of all training photos, which labs could sum in one exchange."""
    deviation, mean = torch.std_mean(embeddings[training], 0)
    return (embeddings - mean) / (deviation + deviation.mean() / 100)
