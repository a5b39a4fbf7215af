"""Training one model of a peer with Flower's own FedAvg, on cached features and under one head that all labs share."""

import itertools
import logging
import random
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fedleaf_common import schedule
from fedleaf_common.seeds import derive_seed
from fedleaf_common.storage import files
from fedleaf_simulations.bench import peer_files, scoring, task
from fedleaf_simulations.bench.clock import processor_seconds
from fedleaf_simulations.bench.peer_files import FEATURES, LOGITS, Trial
from fedleaf_simulations.bench.peer_networks import PeerNetwork, from_storing
from fedleaf_simulations.bench.task import LINEAR_HEAD, LabRows, Task
from fedleaf_simulations.runtime.in_process import PARTITION, InProcessGrid

_LINEAR_PASSES = 5
"""A pass over cached embeddings costs next to nothing, so a round of the linear head makes several."""
_HEAD_FACTOR = 3
"""A new head learns this many times faster than the pretrained tail under it."""
_SCORING_BATCH = 32
_FIRST_NODE_ID = 2


class _Model(nn.Module):
    """A head on a backbone's tail, or with the name LINEAR_HEAD on the joined embeddings. Its input is row numbers."""

    def __init__(self, folder: Path, given: Task, name: str) -> None:
        super().__init__()
        members = {member.backbone: member for member in given.peer_recipe.members}
        self.is_linear = name == LINEAR_HEAD
        self.features = load_file(peer_files.features_file(folder, name))[FEATURES]
        self.tail = nn.Sequential() if self.is_linear else PeerNetwork(members[name], given.settings.weights).tail
        self.head = nn.Linear(self._embedded([0]).shape[1], 1 + max(row.label for row in given.rows))
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def forward(self, rows: list[int], dropout: float = 0) -> Tensor:
        logits: Tensor = self.head(nn.functional.dropout(self._embedded(rows), dropout))
        return logits

    def shared(self) -> dict[str, Tensor]:
        """The weights that train, and so travel."""
        return {name: weight.detach() for name, weight in self.named_parameters() if weight.requires_grad}

    def logits(self, weights: Path, rows: list[int]) -> Tensor:
        """The logits of some rows under stored weights."""
        self.load_state_dict(load_file(weights), strict=False)
        with torch.no_grad():
            return torch.cat([self(rows[at : at + _SCORING_BATCH]) for at in range(0, len(rows), _SCORING_BATCH)])

    def optimiser(self, rate: float) -> torch.optim.Adam:
        """Adam for all that trains."""
        tail = [weight for weight in self.tail.parameters() if weight.requires_grad]
        head_rate = rate if self.is_linear else _HEAD_FACTOR * rate
        groups = [{"params": list(self.head.parameters()), "lr": head_rate}, {"params": tail, "lr": rate}]
        return torch.optim.Adam(groups, fused=True)

    def _embedded(self, rows: list[int]) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.features.dtype == torch.bfloat16):
            embedding: Tensor = self.tail(from_storing(self.features[rows]))
        return embedding.float()


def train(folder: Path, name: str, rate_text: str) -> None:
    """Run all rounds of a model at one rate, and store each round's weights and the `Trial`.

    Its validation accuracy is the mean over the last quarter of the rounds, which is steadier than any one of them.
    """
    given = task.load(folder)
    rate = float(rate_text)
    model = _Model(folder, given, name)
    rounds = given.settings.rounds
    seconds = _federate(folder, given, model, name, rate)
    rows = given.plain("validation")
    accuracies = []
    for round_number in range(1 + rounds * 3 // 4, rounds + 1):
        logits = model.logits(peer_files.weights_file(folder, name, rate, round_number), rows)
        accuracies.append(scoring.peer_accuracy(given, "validation", logits.numpy()[None]))
    trial = Trial(seconds=seconds, validation=scoring.mean_accuracy(accuracies))
    files.save(peer_files.trial_file(folder, name, rate), trial)


def score_test(folder: Path, name: str, rate_text: str) -> None:
    """Store a trial's logits for the test photos after each round."""
    given = task.load(folder)
    model = _Model(folder, given, name)
    rounds = range(1, given.settings.rounds + 1)
    weights = [peer_files.weights_file(folder, name, float(rate_text), round_number) for round_number in rounds]
    logits = torch.stack([model.logits(file, given.plain("test")) for file in weights])
    save_file({LOGITS: logits}, peer_files.logits_file(folder, name))


def _federate(folder: Path, given: Task, model: _Model, name: str, rate: float) -> list[float]:
    """The processor seconds of the rounds so far, after each. Storing the weights is not counted."""
    client = ClientApp()
    durations = []
    resumed = 0.0

    @client.train()
    def train_lab(message: Message, context: Context) -> Message:
        lab_number = int(context.node_config[PARTITION])
        round_number = int(str(message.content["config"]["server-round"]))
        lab = given.labs[lab_number]
        torch.manual_seed(derive_seed(given.settings.seed, name, lab_number, round_number))
        model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict(), strict=False)
        _train_round(model, given, lab, round_number, rate)
        metrics = MetricRecord({"num-examples": len(lab.plain["train"])})
        return Message(RecordDict({"arrays": ArrayRecord(model.shared()), "metrics": metrics}), reply_to=message)

    def keep(round_number: int, arrays: ArrayRecord) -> None:
        nonlocal resumed
        if round_number:
            durations.append(processor_seconds() - resumed)
            weights = {key: weight.contiguous() for key, weight in arrays.to_torch_state_dict().items()}
            save_file(weights, peer_files.weights_file(folder, name, rate, round_number))
        resumed = processor_seconds()

    logging.getLogger("flwr").setLevel(logging.ERROR)
    random.seed(given.settings.seed)  # Flower draws the order of the labs from it, which decides how sums round.
    labs = len(given.labs)
    grid = InProcessGrid(client, range(_FIRST_NODE_ID, _FIRST_NODE_ID + labs))
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=labs, min_available_nodes=labs)
    strategy.start(grid, ArrayRecord(model.shared()), given.settings.rounds, evaluate_fn=keep)
    return list(itertools.accumulate(durations))


def _train_round(model: _Model, given: Task, lab: LabRows, round_number: int, rate: float) -> None:
    """One lab's round, with the recipe's schedule, dropout and smoothing. The loss covers only its own classes."""
    training = given.peer_recipe.training
    optimiser = model.optimiser(rate * schedule.lr_scale(round_number, given.settings.rounds))
    batches = _linear_batches(lab, training.batch_size) if model.is_linear else lab.rounds[round_number - 1]
    for rows in batches:
        targets = torch.tensor([lab.own.index(given.rows[row].label) for row in rows])
        logits = model(rows, training.dropout)[:, lab.own]
        loss = nn.functional.cross_entropy(logits, targets, label_smoothing=training.label_smoothing)
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()


def _linear_batches(lab: LabRows, size: int) -> list[list[int]]:
    rows = torch.tensor(lab.plain["train"])
    passes = (rows[torch.randperm(len(rows))] for _ in range(_LINEAR_PASSES))
    return [batch.tolist() for shuffled in passes for batch in torch.split(shuffled, size)]
