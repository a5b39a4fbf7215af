"""A Flower strategy in fedleaf's rounds. Its own `configure_train` and `aggregate_train` do the arithmetic."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Bulyan, FedAvg, MultiKrum, Strategy

from fedleaf_common.arrays import Floats
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.protocol.messages import BackboneSpec
from fedleaf_common.updates import OFFSET, UpdateKey, squared_norm
from fedleaf_server.aggregation.decoding import RoundUpdates
from fedleaf_server.checkpoint import Backbones, History
from fedleaf_server.strategies import choice, state
from fedleaf_server.strategies.rule import Step
from fedleaf_server.strategies.state import StrategyState

_log = logging.getLogger(__name__)

_PATIENCE_S = 60
_NEVER_CALLED = ("configure_evaluate", "aggregate_evaluate", "start")

Offsets = Mapping[UpdateKey, Floats]


class FlowerRule:
    """The `Rule` that asks a Flower strategy.

    The strategy sees an array for each trained tensor, named `backbone/tensor`, which holds the tensor's distance
    from its pretrained value. It gets a reply from each lab, or else one reply with their weighted mean.
    """

    def __init__(self, strategy: Strategy, history: History, progress: Progress) -> None:
        self.description = state.describe(strategy)
        self.needs_each_update = choice.needs_each_update(strategy)
        self._strategy = strategy
        self._name = type(strategy).__name__
        self._history = history
        self._progress = progress
        self._given = state.as_given(strategy)
        self._instructions: dict[str, Message] = {}
        self._unstorable: set[str] = set()
        if ignored := _never_called(strategy):
            progress.warn(f"fedleaf runs and scores the rounds itself, so it never calls {', '.join(ignored)}.")
        if isinstance(strategy, MultiKrum | Bulyan):
            progress.warn(
                f"{self._name} drops some labs' updates in every round. A class that only such a lab has may stay "
                "untrained, though the reports count it as trained. Use it with labs that have the same classes."
            )

    def begin_round(self, round_number: int, current: Backbones, asked: Sequence[str]) -> None:
        nodes = {lab: node for node, lab in enumerate(sorted(self._history.labs), 1)}
        self._require_enough_labs(available=len(nodes), asked=len(asked))
        self._require_the_same_arrays_from_all()
        remembered = StrategyState.unpacked(current.strategy_state) if current.strategy_state else self._given
        offsets = self._parts_of(current)
        with self._calling():
            remembered.put_into(self._strategy, keep=self._given.texts)
            grid = cast(Grid, _Nodes(list(nodes.values())))
            instructions = list(
                self._strategy.configure_train(round_number, self._record(offsets), ConfigRecord(), grid)
            )
        by_node = {message.metadata.dst_node_id: message for message in instructions}
        if by_node.keys() != set(nodes.values()):
            raise FedleafError(
                f"{self._name}.configure_train must address every node, since fedleaf picks a round's labs itself. "
                "To sample labs, give share."
            )
        self._require_plain(instructions, self._record(offsets))
        self._instructions = {lab: by_node[node] for lab, node in nodes.items()}

    def step(self, updates: RoundUpdates, current: Backbones) -> Step:
        before = self._parts_of(current)
        after: dict[UpdateKey, Floats] = {}
        for keys, replies in self._replies(updates, before):
            with self._calling():
                arrays, metrics = self._strategy.aggregate_train(updates.request.number, replies)
            if metrics:
                _log.info("%s in round %d: %s", self._name, updates.request.number, dict(metrics))
            if arrays is not None:
                after |= {key: self._offset_in(arrays, key) for key in keys}
        self._report_unstorable()
        offsets = {key.backbone: current.offsets[key.backbone].copy() for key in after}
        for key, offset in after.items():
            offsets[key.backbone][self._history.pins[key.backbone].parts[key.part]] = offset
        steps = {}
        for name, parts in updates.by_backbone().items():
            if name in offsets:
                mean = sum(squared_norm(updates.mean(key)) for key in parts)
                steps[name] = math.sqrt(squared_norm(offsets[name] - current.offsets[name]) / mean) if mean else 1.0
        return Step(offsets, steps, StrategyState.of(self._strategy).packed())

    def _replies(self, updates: RoundUpdates, before: Offsets) -> Iterator[tuple[list[UpdateKey], list[Message]]]:
        """The replies for each call of `aggregate_train`, with the parts that they cover.

        Flower wants the same arrays in all replies, so parts that different labs train go in different calls.
        """
        summed = updates.total.summed
        if not self.needs_each_update:
            labs = sorted({lab for key in updates.keys for lab in summed[key.change]})
            mean = {**before, **{key: before[key] + updates.mean(key) for key in updates.keys}}
            yield list(before), [self._reply(labs, mean, updates)]
            return
        keys_by_labs: dict[tuple[str, ...], list[UpdateKey]] = {}
        for key in updates.keys:
            keys_by_labs.setdefault(tuple(summed[key.change]), []).append(key)
        for group, keys in keys_by_labs.items():
            replies = [
                self._reply([lab], {key: before[key] + updates.change_by(lab, key) for key in keys}, updates)
                for lab in group
            ]
            yield keys, replies

    def _reply(self, labs: list[str], offsets: Offsets, updates: RoundUpdates) -> Message:
        content = RecordDict(
            {
                getattr(self._strategy, "arrayrecord_key", "arrays"): self._record(offsets),
                "metrics": MetricRecord({"num-examples": updates.weight(labs)}),
                "from": ConfigRecord({"labs": labs}),
            }
        )
        return Message(content, reply_to=self._instructions[labs[0]])

    def _parts_of(self, current: Backbones) -> Offsets:
        """The offsets that the strategy sees. Labs' own replies lack the parts that no lab trains."""
        pins = self._history.pins
        keys = [key for key in self._history.update_keys if self._history.holders(key) or not self.needs_each_update]
        return {key: current.offsets[key.backbone][pins[key.backbone].parts[key.part]] for key in keys}

    def _record(self, offsets: Offsets) -> ArrayRecord:
        record = ArrayRecord()
        for key, offset in offsets.items():
            shapes = _tensors(key, self._history.pins[key.backbone])
            ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
            for (name, shape), values in zip(shapes.items(), np.split(offset, ends[:-1]), strict=True):
                record[name] = Array(values.reshape(shape))
        return record

    def _offset_in(self, arrays: ArrayRecord, key: UpdateKey) -> Floats:
        """One part's new offset, from the strategy's answer."""
        tensors = []
        for name, shape in _tensors(key, self._history.pins[key.backbone]).items():
            if name not in arrays or tuple(arrays[name].shape) != shape:
                raise FedleafError(
                    f"{self._name}.aggregate_train returned no array {name} of shape {shape}. "
                    "Return every array of the replies, under its name."
                )
            tensors.append(arrays[name].numpy().ravel())
        offset: Floats = np.concatenate(tensors)
        if not np.abs(offset).max() <= np.finfo(OFFSET).max:
            raise FedleafError(
                f"{self.description} gave {key.backbone} weights that are huge or no numbers. "
                "Start a new run with a smaller learning rate for the strategy."
            )
        return offset.astype(np.float32)

    def _require_enough_labs(self, *, available: int, asked: int) -> None:
        """Flower would wait for more nodes for ever."""
        for part in state.with_inner_strategies(self._strategy).values():
            for option, labs in (("min_available_nodes", available), ("min_train_nodes", asked)):
                if getattr(part, option, 0) > labs:
                    raise FedleafError(
                        f"{type(part).__name__} has {option}={getattr(part, option)}, and this run can give it "
                        f"only {labs}. Lower {option}, or add labs."
                    )
            if isinstance(part, MultiKrum) and asked < (needed := 2 * part.num_malicious_nodes + 3):
                raise FedleafError(
                    f"{type(part).__name__} needs {needed} labs to tell which of them agree, and this round has "
                    f"{asked}. Add labs, or choose another strategy."
                )

    def _require_the_same_arrays_from_all(self) -> None:
        """A strategy that remembers things cannot be asked about a few arrays at a time."""
        groups = {tuple(self._history.holders(key)) for key in self._history.update_keys} - {()}
        if len(groups) > 1 and self.needs_each_update and not choice.is_stateless(self._strategy):
            raise FedleafError(
                f"{self._name} takes each lab's update, and these labs do not all train the same weights. Give them "
                "one recipe, or set needs_each_update = False in the class if it uses only the weighted mean."
            )

    def _require_plain(self, instructions: Sequence[Message], current: ArrayRecord) -> None:
        """Refuse what `configure_train` would send beyond the current weights, since it would never reach a lab."""
        for message in instructions:
            keys = {key for config in message.content.config_records.values() for key in config}
            keys |= {key for metrics in message.content.metric_records.values() for key in metrics}
            extra = sorted(keys - {"server-round"})
            if [dict(record) for record in message.content.array_records.values()] != [dict(current)]:
                extra.append("arrays other than the current weights")
            if extra:
                raise FedleafError(
                    f"{self._name}.configure_train would send the labs {', '.join(extra)}, and labs take only the "
                    "current weights from the server. To change how they train, pass a training hook."
                )

    def _report_unstorable(self) -> None:
        if new := sorted(set(state.unstorable(self._strategy)) - self._unstorable):
            self._unstorable.update(new)
            self._progress.warn(
                f"These attributes of {self._name} cannot be checkpointed, so a resumed or rolled-back run will not "
                f"get their values back: {', '.join(new)}. Keep state in numbers, NumPy arrays, lists and dicts."
            )

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """A block that calls the strategy. Flower's log lines go to our own log, at the level DEBUG."""

        def divert(record: logging.LogRecord) -> bool:
            _log.debug("Flower: %s", record.getMessage())
            return False

        flower_log = logging.getLogger("flwr")
        flower_log.addFilter(divert)
        try:
            yield
        finally:
            flower_log.removeFilter(divert)
            state.remember_run(self._strategy, self._given)


@dataclass(frozen=True)
class _Nodes:
    """The one thing that a strategy may ask of its Grid: the ids of the labs' nodes."""

    ids: list[int]
    since: float = field(default_factory=time.monotonic)

    def get_node_ids(self) -> list[int]:
        if time.monotonic() - self.since > _PATIENCE_S:
            raise FedleafError(
                f"The strategy keeps waiting for more than the run's {len(self.ids)} labs. Let it ask for fewer."
            )
        return list(self.ids)


def _tensors(key: UpdateKey, pin: BackboneSpec) -> dict[str, tuple[int, ...]]:
    """The shapes of one part's tensors, by the names that a strategy sees."""
    return {f"{key.backbone}/{name}": shape for name, shape in pin.shapes.items() if pin.part_of(name) == key.part}


def _never_called(strategy: Strategy) -> list[str]:
    """The strategy's own code that fedleaf's rounds have no place for."""
    if not isinstance(strategy, FedAvg):
        return ["configure_evaluate", "aggregate_evaluate"]
    names = [name for name in _NEVER_CALLED if getattr(type(strategy), name) is not getattr(FedAvg, name)]
    if strategy.evaluate_metrics_aggr_fn != FedAvg().evaluate_metrics_aggr_fn:
        names.append("evaluate_metrics_aggr_fn")
    return names
