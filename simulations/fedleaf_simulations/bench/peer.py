"""The peer: Flower's simulation and FedAvg, with the whole backbone trained in ordinary PyTorch under local heads."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import timm
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision.transforms import v2

from fedleaf_common.storage import files
from fedleaf_simulations.bench.records import Curve, Labelled, Task
from fedleaf_simulations.runtime import ray_cluster
from fedleaf_simulations.runtime.in_process import PARTITION, InProcessGrid

CURVE_FILE = "curve.json"
_MAX_WORKERS = 4


class _Photos(Dataset[tuple[Tensor, int]]):
    """Labelled photos as normalised tensors, decoded anew at each use."""

    def __init__(self, photos: Labelled, framing: Sequence[Any]) -> None:
        scaling = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
        normalise = v2.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        self._photos = photos
        self._transform = v2.Compose([*framing, *scaling, normalise])

    def __len__(self) -> int:
        return len(self._photos)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self._photos[index]
        return self._transform(ImageOps.exif_transpose(Image.open(path)).convert("RGB")), label


def accuracies(task: Task, folder: Path, side: str) -> list[float]:
    """The mean accuracy over labs after each round. It is worked out afterwards, so it costs the peer no time."""
    network = _network(task).eval()
    sets = [getattr(lab, side) for lab in task.labs]
    rows = {path: row for row, path in enumerate(dict.fromkeys(path for photos in sets for path, _ in photos))}
    loader = DataLoader(_Photos([(path, 0) for path in rows], [v2.Resize((task.size, task.size))]), 16)
    network = network.to(_device(task), memory_format=torch.channels_last)
    curve = []
    for round_number in range(1, task.settings.rounds + 1):
        network.load_state_dict(load_file(folder / f"{round_number}.safetensors"))
        with torch.no_grad():
            embeddings = torch.cat([network(pictures.to(_device(task))).cpu() for pictures, _ in loader])
        scores = []
        for lab, photos in ((lab, photos) for lab, photos in enumerate(sets) if photos):
            head = load_file(folder / f"{round_number}-{lab}.safetensors")
            answers = nn.functional.linear(embeddings[[rows[path] for path, _ in photos]], **head).argmax(1)
            scores.append(fmean(answer == label for answer, (_, label) in zip(answers.tolist(), photos, strict=True)))
        curve.append(fmean(scores))
    return curve


def _train(task: Task, folder: Path, rate: float, message: Message, context: Context) -> Message:
    lab = int(context.node_config[PARTITION])
    round_number = int(str(message.content["config"]["server-round"]))
    torch.manual_seed(task.settings.seed + 1000 * lab + round_number)
    photos = task.labs[lab]
    network = _network(task, pretrained=False)
    device = _device(task)
    network.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    head = nn.Linear(network.head_hidden_size, photos.classes)
    if "head" in context.state:
        head.load_state_dict(context.state.array_records["head"].to_torch_state_dict())
    model = nn.Sequential(network, nn.Dropout(0.2), head).to(device).train()
    optimiser = torch.optim.Adam(model.parameters(), lr=rate)
    framing = [v2.RandomResizedCrop(task.size, (0.6, 1)), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]
    order = torch.tensor(list(RandomSampler(photos.train, num_samples=photos.shown)))
    batches = [batch.tolist() for batch in order.tensor_split(photos.steps)]
    for pictures, labels in DataLoader(_Photos(photos.train, framing), batch_sampler=batches):
        optimiser.zero_grad()
        loss = nn.functional.cross_entropy(model(pictures.to(device)), labels.to(device), label_smoothing=0.1)
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()
    context.state["head"] = ArrayRecord(head.cpu().state_dict())
    save_file(head.state_dict(), folder / f"{round_number}-{lab}.safetensors")
    metrics = MetricRecord({"num-examples": len(photos.train)})
    return Message(RecordDict({"arrays": ArrayRecord(network.state_dict()), "metrics": metrics}), reply_to=message)


def _server(task: Task, folder: Path, started: float) -> Callable[[Grid, Context], None]:
    def main(grid: Grid, context: Context) -> None:
        seconds = []
        labs = len(task.labs)
        paused = 0.0

        def keep(round_number: int, arrays: ArrayRecord) -> None:
            nonlocal paused
            now = time.time()
            save_file(arrays.to_torch_state_dict(), folder / f"{round_number}.safetensors")
            seconds.append(now - started - paused)
            paused += time.time() - now

        strategy = FedAvg(fraction_evaluate=0, min_train_nodes=labs, min_available_nodes=labs)
        strategy.start(grid, ArrayRecord(_network(task).state_dict()), task.settings.rounds, 10**6, evaluate_fn=keep)
        files.save(folder / CURVE_FILE, Curve(seconds=seconds[1:]))

    return main


def _network(task: Task, *, pretrained: bool = True) -> Any:
    source = {"file": str(task.weights), "custom_load": False}
    return timm.create_model(task.backbone, pretrained=pretrained, num_classes=0, pretrained_cfg_overlay=source)


def _device(task: Task) -> str:
    return "cuda" if task.settings.device != "cpu" and torch.cuda.is_available() else "cpu"


def run(task: Task, folder: Path, started: float, rate: float) -> None:
    """Run the peer at one learning rate. Ray's workers divide the machine, which beats one lab at a time."""
    client = ClientApp()
    main = _server(task, folder, started)
    client.train()(partial(_train, task, folder, rate))
    if not ray_cluster.has_ray():
        logging.getLogger("flwr").setLevel(logging.ERROR)
        grid = InProcessGrid(client, range(2, 2 + len(task.labs)))
        main(grid, grid.server_context)
        return
    with ray_cluster.connected(None) as (machine,):
        cpus = max(1, int(machine["CPU"]) // _MAX_WORKERS)
        gpus = 1 / _MAX_WORKERS if _device(task) == "cuda" else 0
        ray_cluster.run_apps(main, client, len(task.labs), cpus=cpus, gpus=gpus)
