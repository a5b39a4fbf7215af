"""Which Flower strategy a run uses, and whether fedleaf can honour it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import Strategy
from pydantic import Field, create_model

from fedleaf_common.config.settings import Plan, Settings
from fedleaf_common.config.user_files import validate
from fedleaf_common.errors import FedleafError
from fedleaf_common.storage.files import Record
from fedleaf_server.strategies.state import with_inner_strategies

_POSITIVE = Annotated[float, Field(gt=0)]
_DECAY = Annotated[float, Field(ge=0, lt=1)]
_OPTION_TYPES: dict[str, Any] = {
    "server_learning_rate": _POSITIVE,
    "server_momentum": _DECAY,
    "eta": _POSITIVE,
    "tau": _POSITIVE,
    "beta_1": _DECAY,
    "beta_2": _DECAY,
    "beta": Annotated[float, Field(ge=0, lt=0.5)],
    "num_malicious_nodes": Annotated[int, Field(ge=0)],
    "num_nodes_to_select": Annotated[int, Field(ge=1)],
}


@dataclass(frozen=True)
class Named:
    """A stock strategy that can be chosen by name, with the options that it takes and their defaults."""

    kind: type[flower.FedAvg]
    defaults: Mapping[str, float] = field(default_factory=dict)


NAMED = {
    "fedavg": Named(flower.FedAvg),
    "fedavgm": Named(flower.FedAvgM, {"server_learning_rate": 1.0, "server_momentum": 0.5}),
    "fedadam": Named(flower.FedAdam, {"eta": 0.003, "beta_1": 0.9, "beta_2": 0.99, "tau": 1e-3}),
    "fedyogi": Named(flower.FedYogi, {"eta": 0.003, "beta_1": 0.9, "beta_2": 0.99, "tau": 1e-3}),
    "fedadagrad": Named(flower.FedAdagrad, {"eta": 0.002, "tau": 1e-3}),
    "fedmedian": Named(flower.FedMedian),
    "fedtrimmedavg": Named(flower.FedTrimmedAvg, {"beta": 0.2}),
    "krum": Named(flower.Krum, {"num_malicious_nodes": 0}),
    "multikrum": Named(flower.MultiKrum, {"num_malicious_nodes": 0, "num_nodes_to_select": 2}),
}

_MEAN_ONLY = (flower.FedAvg, flower.FedAvgM, flower.FedAdam, flower.FedYogi, flower.FedAdagrad)
_STATELESS = (flower.FedMedian, flower.FedTrimmedAvg, flower.MultiKrum, flower.Bulyan)

_NO_PRIVACY_WRAPPER = (
    "its noise cannot be repeated when a run resumes, and fedleaf's privacy ledger would not count it. "
    "Give epsilon instead, with which each lab adds its own noise"
)
_NO_TREES = "it joins decision trees, and fedleaf trains neural networks. Choose another strategy"
_REFUSED: dict[type[Strategy], str] = {
    flower.FedProx: (
        "it only sends proximal_mu in a config, and labs take no config from the server. "
        "Use the method fedprox-local-heads, or pass fedleaf's own FedProx as the training hook"
    ),
    flower.QFedAvg: "it needs each lab's training loss, which labs do not send. Choose another strategy",
    flower.FedXgbBagging: _NO_TREES,
    flower.FedXgbCyclic: _NO_TREES,
    flower.DifferentialPrivacyClientSideAdaptiveClipping: _NO_PRIVACY_WRAPPER,
    flower.DifferentialPrivacyClientSideFixedClipping: _NO_PRIVACY_WRAPPER,
    flower.DifferentialPrivacyServerSideAdaptiveClipping: _NO_PRIVACY_WRAPPER,
    flower.DifferentialPrivacyServerSideFixedClipping: _NO_PRIVACY_WRAPPER,
}


def chosen(strategy: Strategy | None, plan: Plan) -> Strategy | None:
    """Return the Flower strategy of a run: the caller's object, or a new one that the plan names, or None."""
    if strategy is not None and plan.strategy:
        raise FedleafError(f"There are two strategies: an object, and the name {plan.strategy}. Leave one of them out.")
    if plan.strategy_options and not plan.strategy:
        raise FedleafError("Strategy options go with a strategy's name. Add --strategy, or leave them out.")
    if plan.method == "median":
        if strategy is not None or plan.strategy:
            raise FedleafError("--method median is the strategy fedmedian. Leave out the method or the strategy.")
        return _by_name("fedmedian", {})
    return _by_name(plan.strategy, plan.strategy_options) if plan.strategy else strategy


def require_usable(strategy: Strategy | None, settings: Settings) -> None:
    """Refuse, before any work, a strategy that these settings cannot honour."""
    usable(strategy, settings.plan, masked=settings.masking)


def usable(strategy: Strategy | None, plan: Plan, *, masked: bool) -> Strategy | None:
    """Return the `chosen` strategy, once it is known that the run can honour it."""
    strategy = chosen(strategy, plan)
    if strategy is None:
        return None
    if not isinstance(strategy, Strategy):
        raise FedleafError(
            f"{strategy!r} is no strategy object. Give an instance of a class from flwr.serverapp.strategy, "
            "such as FedAvg(), or of your own subclass."
        )
    name = type(strategy).__name__
    for part in with_inner_strategies(strategy).values():
        if reason := _refusal(part):
            raise FedleafError(f"fedleaf cannot use {type(part).__name__}: {reason}.")
    if masked and needs_each_update(strategy):
        raise FedleafError(_not_under_masks(strategy))
    if plan.method != "median" and plan.max_server_step not in (1, Plan().max_server_step):
        raise FedleafError(f"max_server_step belongs to the default strategy, and {name} replaces it. Leave it out.")
    return strategy


def needs_each_update(strategy: Strategy) -> bool:
    """Return whether a strategy must see each lab's update, and not just their weighted mean.

    Code cannot be asked what it looks at. So any `aggregate_train` other than Flower's five on the mean is taken to
    need each update, unless its class, or one below it, sets `needs_each_update = False`.
    """
    for kind in type(strategy).__mro__:
        if "needs_each_update" in vars(kind):
            return bool(getattr(strategy, "needs_each_update"))  # noqa: B009
        if vars(kind).keys() & {"aggregate_train", "_check_and_log_replies"}:
            counts_replies = getattr(strategy, "train_metrics_aggr_fn", None) != flower.FedAvg().train_metrics_aggr_fn
            return kind not in _MEAN_ONLY or counts_replies
    return True


def is_stateless(strategy: Strategy) -> bool:
    """Return whether this is a stock rule that remembers nothing, and so may be asked about a few arrays at a time."""
    return any(type(strategy).aggregate_train is kind.aggregate_train for kind in _STATELESS)


def _by_name(name: str, options: Mapping[str, float]) -> Strategy:
    if name not in NAMED:
        raise FedleafError(f"There is no strategy {name}. Choose default, or one of {', '.join(NAMED)}.")
    named = NAMED[name]
    if unknown := sorted(options.keys() - named.defaults.keys()):
        valid = f"It takes {', '.join(named.defaults)}." if named.defaults else "It takes none."
        raise FedleafError(f"The strategy {name} has no option {unknown[0]}. {valid}")
    fields: dict[str, Any] = {key: (_OPTION_TYPES[key], default) for key, default in named.defaults.items()}
    checked = validate(create_model(name, __base__=Record, **fields), dict(options), f"The options of {name}")
    return named.kind(min_train_nodes=1, min_available_nodes=1, **dict(checked))


def _refusal(strategy: Strategy) -> str | None:
    """Why fedleaf cannot do what this strategy asks, with the next step."""
    for kind, reason in _REFUSED.items():
        if isinstance(strategy, kind):
            return reason
    if not isinstance(strategy, flower.FedAvg):
        return None
    if strategy.fraction_train != 1:
        return (
            "fraction_train would sample labs without a seed, so that the run could not be repeated or resumed. "
            f"Leave it at 1, and give fedleaf share={strategy.fraction_train}"
        )
    if strategy.fraction_evaluate not in (0, 1):
        return "fraction_evaluate has no use here, since each lab that trains also scores the weights. Leave it out"
    if strategy.weighted_by_key != flower.FedAvg().weighted_by_key:
        return f"labs send no {strategy.weighted_by_key} to weigh their updates by. Leave weighted_by_key out"
    return None


def _not_under_masks(strategy: Strategy) -> str:
    on_the_mean = ", ".join(name for name, named in NAMED.items() if named.kind in _MEAN_ONLY)
    text = (
        f"{type(strategy).__name__} needs each lab's update, and masks let the server see only their sum. "
        f"Choose a strategy that needs only the mean ({on_the_mean}), or simulate it without --masking."
    )
    if is_stateless(strategy):
        return text
    return f"{text} If your class uses only the weighted mean, set needs_each_update = False in it."
