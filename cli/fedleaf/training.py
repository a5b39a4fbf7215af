"""The part of the Python API that trains, and that opens what a run left."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Unpack

from fedleaf.settings import AnyPath, SimulationSettings
from fedleaf_common.errors import FedleafError

if TYPE_CHECKING:
    from flwr.serverapp.strategy import Strategy

    from fedleaf_client.export.torch_model import TorchModel
    from fedleaf_client.training.hooks import TrainingHook
    from fedleaf_common.config.recipe import Recipe
    from fedleaf_common.results import Results


def simulate(
    photos: Iterable[AnyPath] | AnyPath,
    *,
    out: AnyPath,
    strategy: "Strategy | str | None" = None,
    recipe: "Recipe | AnyPath | None" = None,
    hook: "TrainingHook | None" = None,
    on_round: Callable[[dict[str, float]], object] | None = None,
    start_from: AnyPath | None = None,
    config: AnyPath | None = None,
    verbose: bool = False,
    **settings: Unpack[SimulationSettings],
) -> "Results":
    """Federate photo folders on this machine, and return the record of `out`/results.json. The same call resumes.

    Args:
        photos: Each lab's folder, or its table of photos and labels.
        out: The run's folder.
        strategy: How the server combines updates: a Flower strategy, or the name of a stock one.
        recipe: The backbones and training settings: a built-in name, a TOML file or a `Recipe`.
        hook: A change to the labs' training, such as `FedProx()`.
        on_round: Is given each round's figures, as a flat dictionary of numbers, once that round is stored.
        start_from: The folder of a finished run, whose backbones this one starts from.
        config: A TOML file of settings. The arguments win over it.
        verbose: Show progress on stderr as the command does, instead of logging to the logger "fedleaf".
        settings: The keys of `--config`.

    Raises:
        FedleafError: For a problem that the caller can fix. What a hook, stage or strategy raises passes unchanged.
    """
    from fedleaf import arguments
    from fedleaf_common.config.recipe import Recipe
    from fedleaf_common.progress import LOGGER, Progress

    folders = arguments.photo_folders(photos)
    out = arguments.path(out, "out")
    earlier = None if start_from is None else arguments.path(start_from, "start_from")
    if on_round is not None and not callable(on_round):
        raise FedleafError("on_round cannot be called. Give a function that takes a round's figures, such as print.")
    named: dict[str, object] = {}
    if isinstance(recipe, str | os.PathLike):
        named["recipe"] = recipe
        recipe = None
    if isinstance(strategy, str):
        named["strategy"] = strategy
        strategy = None
    over_config = {} if strategy is None else {"strategy": "default", "strategy_options": {}}
    checked = arguments.settings(config, {**over_config, **settings, **named})

    # These load Flower and PyTorch, which a mistake in the settings need not wait for.
    from flwr.serverapp.strategy import Strategy

    from fedleaf_client.training.hooks import TrainingHook
    from fedleaf_simulations import simulate as simulation

    progress = Progress() if verbose else Progress(LOGGER)
    return simulation.simulate(
        folders,
        out,
        checked,
        progress,
        start_from=earlier,
        recipe=arguments.instance(recipe, Recipe, "recipe", "a name, a TOML file or a fedleaf.Recipe"),
        strategy=arguments.instance(strategy, Strategy, "strategy", "a name, or one from flwr.serverapp.strategy"),  # type: ignore[type-abstract]
        hook=arguments.instance(hook, TrainingHook, "hook", "an object of a subclass of fedleaf.TrainingHook"),
        on_round=on_round,
    )


def load_results(run: AnyPath) -> "Results":
    """The record of results.json in the folder of a finished simulation, or in a lab's home."""
    from fedleaf import arguments
    from fedleaf_common.results import Results
    from fedleaf_common.storage import files

    folder = arguments.path(run, "run")
    if not (folder / "results.json").is_file():
        raise FedleafError(f"{folder} holds no results.json. Give the folder of a finished run.")
    return files.load(Results, folder / "results.json")


def round_figures(run: "Results | AnyPath") -> list[dict[str, float]]:
    """A flat dictionary of numbers for each round of a finished run, given as its results or its folder."""
    from fedleaf_common.results import Results
    from fedleaf_simulations import figures

    return figures.of_run(run if isinstance(run, Results) else load_results(run))


def load_module(run: AnyPath, lab: str | None = None, *, weights: AnyPath | None = None) -> "TorchModel":
    """A lab's trained model as a `torch.nn.Module`. Give a simulation's folder and a lab's name, or the lab's folder.

    `weights` is a folder of pretrained weights, if they are not to come from the model hub's cache.
    """
    from fedleaf import arguments
    from fedleaf_client.export import torch_model

    folder = arguments.path(run, "run")
    if lab is not None or (folder / "labs").is_dir():
        labs = list(load_results(folder).labs)
        if lab is None or lab not in labs:
            raise FedleafError(f"Each lab of {folder} has its own model. Name one of them: {', '.join(labs)}.")
        folder = folder / "labs" / lab
    return torch_model.load_module(folder, weights)
