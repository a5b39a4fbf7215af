"""Running a user's training hook in a simulation, with the tensors that it keeps and averages between rounds.

Each lab's tensors are stored by round, and a round reads only those of rounds that the server kept. So a round that is
repeated after a crash, or that follows a rollback, sees exactly what belongs to the weights that it starts from.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from fedleaf_client.training.hooks import LocalRound, TrainingHook
from fedleaf_common.describing import described
from fedleaf_common.errors import FedleafError, mark_for_caller
from fedleaf_common.storage import files
from fedleaf_server.checkpoint import History, read_history
from fedleaf_simulations.run_folder import RunFolder

_STATE = "state/"
_TO_AVERAGE = "to_average/"


class _Tensors(files.Stored):
    """The record in a file of one lab's tensors after one round. The arrays are its `state` and its `to_average`."""


def describe(hook: TrainingHook) -> str:
    """A hook's class and settings, by which a resumed run knows it. Its settings are its public attributes."""
    settings = (f"{name}={described(value)}" for name, value in sorted(vars(hook).items()) if name[0] != "_")
    return f"{type(hook).__qualname__}({', '.join(settings)})"


class HookRunner(TrainingHook):
    """Stands between the labs' trainers and a user's hook. `weights` are the labs' weights in a mean."""

    def __init__(self, hook: TrainingHook, folder: RunFolder, weights: Mapping[str, int]) -> None:
        self._hook = hook
        self._folder = folder
        self._weights = weights
        self._means: dict[str, tuple[int, dict[str, Tensor]]] = {}

    def before_round(self, local: LocalRound) -> None:
        """Hand the hook its lab's state and the labs' means, and call it."""
        if self._hook.stateful:
            history = read_history(self._folder.server)
            device = next(iter(local.parameters.values())).device
            state = self._latest(history, local.lab, local.backbone, _STATE)
            mean = self._mean(history, local)
            local.state.update({key: tensor.to(device) for key, tensor in state.items()})
            local.averaged.update({key: tensor.to(device, copy=True) for key, tensor in mean.items()})
            self._forget_old_rounds(history, local)
        _call(self._hook.before_round, local)

    def before_step(self, local: LocalRound) -> None:
        """Call the hook."""
        _call(self._hook.before_step, local)

    def after_round(self, local: LocalRound) -> None:
        """Call the hook, and store what it keeps and gives."""
        _call(self._hook.after_round, local)
        _call(self._require_storable, local)
        if self._hook.stateful:
            arrays = {_STATE + key: tensor.numpy(force=True) for key, tensor in local.state.items()}
            arrays |= {_TO_AVERAGE + key: tensor.numpy(force=True) for key, tensor in local.to_average.items()}
            files.save_with_arrays(self._file(local.lab, local.backbone, local.number), _Tensors(), arrays)

    def _require_storable(self, local: LocalRound) -> None:
        name = type(self._hook).__name__
        if not self._hook.stateful and (local.state or local.to_average):
            raise FedleafError(f"{name} fills local.state or local.to_average. Give its class `stateful = True`.")
        for key, value in (*local.state.items(), *local.to_average.items()):
            if not (isinstance(key, str) and isinstance(value, Tensor)):
                raise FedleafError(f"{name} keeps a {type(value).__name__} under {key!r}. Keep tensors, under texts.")

    def _mean(self, history: History, local: LocalRound) -> dict[str, Tensor]:
        """The weighted mean of what the labs last gave for a backbone. It is worked out once in a round."""
        round_number, mean = self._means.get(local.backbone, (0, {}))
        if round_number != local.number:
            sums: dict[str, Tensor] = {}
            total_weights: dict[str, int] = defaultdict(int)
            for lab, weight in self._weights.items():
                for key, tensor in self._latest(history, lab, local.backbone, _TO_AVERAGE).items():
                    sums[key] = weight * tensor + sums.get(key, 0)
                    total_weights[key] += weight
            mean = {key: total / total_weights[key] for key, total in sums.items()}
            self._means[local.backbone] = (local.number, mean)
        return mean

    def _latest(self, history: History, lab: str, backbone: str, prefix: str) -> dict[str, Tensor]:
        """One kind of a lab's tensors, after its last round that counts. None before its first."""
        rounds = _rounds_that_count(history, lab, backbone)
        if not rounds:
            return {}
        path = self._file(lab, backbone, rounds[-1])
        try:
            self._folder.require_files(path)
            _, arrays = files.load_with_arrays(_Tensors, path)
        except FedleafError as error:
            mark_for_caller(error, "The other labs' means rest on this file too, so the run stops.")
            raise
        return {key.removeprefix(prefix): torch.tensor(arrays[key]) for key in arrays if key.startswith(prefix)}

    def _forget_old_rounds(self, history: History, local: LocalRound) -> None:
        """Delete the lab's files of the rounds before the last to which the server could still go back."""
        rounds = _rounds_that_count(history, local.lab, local.backbone)
        settled = [round_number for round_number in rounds if round_number <= (history.good_after or 0)]
        for round_number in settled[:-1]:
            files.remove(self._file(local.lab, local.backbone, round_number))

    def _file(self, lab: str, backbone: str, round_number: int) -> Path:
        return self._folder.hook_state / lab / backbone / f"{round_number}.safetensors"


def _rounds_that_count(history: History, lab: str, backbone: str) -> list[int]:
    """The rounds whose change to the backbone is in the current weights, and holds this lab's."""
    return [
        summary.number
        for summary in history.rounds
        if summary.fate == "kept"
        and backbone in summary.server_steps
        and backbone in history.shared_by(lab)
        and any(lab in labs for labs in summary.summed.values())
    ]


def _call(method: Callable[[LocalRound], None], local: LocalRound) -> None:
    """Call a hook's method. Whatever it raises is the user's to see, except a full GPU, which the lab gets over."""
    try:
        method(local)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        mark_for_caller(error, f"In the hook, at lab {local.lab}, in round {local.number} of {local.backbone}.")
        raise
