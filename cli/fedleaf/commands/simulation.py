"""The commands that run many labs on one machine."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import fedleaf
from fedleaf.commands import output
from fedleaf.commands.options import (
    Alone,
    Common,
    Config,
    Crops,
    Device,
    Dropouts,
    Epsilon,
    Json,
    LabFolders,
    LabsPerSite,
    LocalHeads,
    Partition,
    RecipeName,
    Rounds,
    Seed,
    Share,
    Skew,
    StrategyName,
    StrategyOptions,
    TestPerClass,
    TrainPerClass,
    Weights,
    group,
    resumable,
    typed,
)
from fedleaf_common.config.settings import load_settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.results import Results
from fedleaf_common.storage import files

app = group("")

Out = Annotated[Path, Option(metavar="RUN", help="The run's folder. The same command resumes it.")]
_METHODS = "One of fedleaf, alone, pooled, fedavg-local-heads, fedprox-local-heads, whole and median."


@app.command()
def demo(out: Out = Path("fedleaf-demo"), weights: Weights = None, device: Device = None) -> None:
    """Run five labs of generated leaves through the real pipeline."""
    settings = load_settings(None, weights=weights, device=device)
    with resumable():
        from fedleaf_simulations.demo.run import PHOTOS_FOLDER, run_demo

        _conclude(run_demo(out, settings, Progress()), out)
    example = [out / "labs" / "jute" / "model.onnx", out / PHOTOS_FOLDER / "jute" / "test"]
    print(f"\nTry a model:\n  {typed('predict', *example)}")
    print("Now with your own photos (a folder for each lab, holding a folder for each class):")
    print(f"  {typed()} simulate photos/lab-a photos/lab-b --out runs/first")


@app.command()
def simulate(
    photos: LabFolders,
    out: Out,
    recipe: RecipeName = None,
    common: Common = None,
    rounds: Rounds = None,
    seed: Seed = None,
    config: Config = None,
    start_from: Annotated[Path | None, Option("--from", metavar="RUN", help="Start from its backbones.")] = None,
    alone: Alone = None,
    hold_out: Annotated[
        list[str] | None, Option(metavar="LAB", help="Keep one of the folders out, and test the models on it.")
    ] = None,
    masking: Annotated[bool | None, Option("--masking", help="Sum under masks, as deployed labs do.")] = None,
    local_heads: LocalHeads = None,
    epsilon: Epsilon = None,
    weights: Weights = None,
    device: Device = None,
    labs_per_site: LabsPerSite = None,
    partition: Partition = None,
    skew: Skew = None,
    crops: Crops = None,
    train_per_class: TrainPerClass = None,
    test_per_class: TestPerClass = None,
    share: Share = None,
    dropouts: Dropouts = None,
    method: Annotated[str | None, Option(metavar="NAME", help=_METHODS)] = None,
    strategy: StrategyName = None,
    strategy_options: StrategyOptions = None,
    ray: Annotated[bool | None, Option("--ray", help="Run the labs on Flower's Ray runtime.")] = None,
    ray_address: Annotated[str | None, Option(metavar="HOST:PORT", help="Use this Ray cluster.")] = None,
) -> None:
    """Federate photo folders on this machine, and leave each lab a model."""
    options = _given(
        recipe=recipe,
        common=common,
        rounds=rounds,
        seed=seed,
        alone=alone,
        hold_out=hold_out or None,
        masking=masking,
        local_heads=local_heads,
        epsilon=epsilon,
        weights=weights,
        device=device,
        labs_per_site=labs_per_site,
        partition=partition,
        skew=skew,
        crops=crops,
        train_per_class=train_per_class,
        test_per_class=test_per_class,
        share=share,
        dropouts=dropouts,
        method=method,
        strategy=strategy,
        strategy_options=strategy_options or None,
        ray=ray,
        ray_address=ray_address,
    )
    with resumable():
        results = fedleaf.simulate(photos, out=out, config=config, start_from=start_from, verbose=True, **options)
    _conclude(results, out)


@app.command()
def compare(
    photos: LabFolders,
    out: Annotated[Path, Option(metavar="DIR", help="The comparison's folder. The same command resumes it.")],
    recipes: Annotated[
        list[str] | None, Option("--recipe", metavar="NAME|FILE", help="A recipe. Repeat the option.")
    ] = None,
    backbone: Annotated[list[str] | None, Option(metavar="NAME", help="A single backbone. Repeat the option.")] = None,
    methods: Annotated[
        list[str] | None, Option("--method", metavar="NAME", help=f"{_METHODS} Repeat the option.")
    ] = None,
    without: Annotated[list[str] | None, Option(metavar="PART", help="Also try each recipe without this.")] = None,
    fusions: Annotated[bool, Option("--fusions", help="Also compare each recipe's fusion rules.")] = False,
    folds: Annotated[int | None, Option(metavar="K", min=2, max=20, help="Cross-validate over all photos.")] = None,
    seeds: Annotated[int | None, Option(metavar="N", min=1, max=100, help="Repeat with N seeds.  [default: 3]")] = None,
    rounds: Rounds = None,
    seed: Seed = None,
    common: Common = None,
    weights: Weights = None,
    device: Device = None,
    config: Config = None,
    labs_per_site: LabsPerSite = None,
    partition: Partition = None,
    skew: Skew = None,
    crops: Crops = None,
    train_per_class: TrainPerClass = None,
    test_per_class: TestPerClass = None,
    share: Share = None,
    dropouts: Dropouts = None,
) -> None:
    """Compare recipes, backbones, baselines, fusion rules or ablations."""
    if folds and seeds:
        raise FedleafError("Both --folds and --seeds are given. Choose one.")
    settings = load_settings(
        config,
        rounds=rounds,
        seed=seed,
        common=common,
        weights=weights,
        device=device,
        labs_per_site=labs_per_site,
        partition=partition,
        skew=skew,
        crops=crops,
        train_per_class=train_per_class,
        test_per_class=test_per_class,
        share=share,
        dropouts=dropouts,
    )
    named = [load_settings(None, method=method).method for method in methods or []]
    with resumable():
        from fedleaf_simulations.baselines import usual_recipe
        from fedleaf_simulations.compare import compare
        from fedleaf_simulations.variants import variants

        if not recipes and settings.recipe:
            recipes = [settings.recipe]
        usual = usual_recipe(named or [settings.method], alters_training=bool(settings.strategy))
        chosen = variants(recipes or [], backbone or [], without or [], usual)
        result = compare(
            photos, out, chosen, settings, Progress(), methods=named, folds=folds, seeds=seeds or 3, fusions=fusions
        )
    output.show_comparison(result, out)


@app.command()
def bench(
    photos: LabFolders,
    as_json: Json = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Write accuracy against time, as a new SVG file.")] = None,
    recipe: Annotated[
        list[str] | None,
        Option(metavar="NAME|FILE", help="A recipe to measure. Repeat it for more.  [default: default, fast, tuned]"),
    ] = None,
    threads: Annotated[
        int, Option(min=1, max=256, help="Threads for each job. More end sooner, and add processor time.")
    ] = 1,
    rounds: Rounds = None,
    seed: Seed = None,
    weights: Weights = None,
    device: Device = None,
    config: Config = None,
    labs_per_site: LabsPerSite = None,
    partition: Partition = None,
    skew: Skew = None,
    crops: Crops = None,
    train_per_class: TrainPerClass = None,
    test_per_class: TestPerClass = None,
) -> None:
    """Compare accuracy and processor time with a linear head and with tails trained on stock Flower."""
    settings = load_settings(
        config,
        rounds=rounds,
        seed=seed,
        weights=weights,
        device=device,
        labs_per_site=labs_per_site,
        partition=partition,
        skew=skew,
        crops=crops,
        train_per_class=train_per_class,
        test_per_class=test_per_class,
    )
    if plot and (plot.exists() or plot.suffix.casefold() != ".svg"):
        raise FedleafError(f"Give --plot a name that is free and ends in .svg, which {plot} is not.")
    from fedleaf_common.reports.charts import accuracy_over_time
    from fedleaf_simulations.bench.contest import bench

    result = bench(photos, settings, Progress(), recipes=recipe or (), threads=threads)
    if as_json:
        print(result.model_dump_json(indent=1))
    else:
        output.show_bench(result)
    if plot:
        ours = {name: (curve.seconds, curve.accuracy) for name, curve in result.ours.items()}
        peers = {name: (curve.seconds, curve.accuracy) for name, curve in result.peers.items()}
        files.write_atomically(plot, accuracy_over_time(ours, peers))


def _given(**options: object) -> dict[str, Any]:
    """The options that the user gave."""
    return {key: value for key, value in options.items() if value is not None}


def _conclude(results: Results, out: Path) -> None:
    """Show a run's results, and fail if a lab did not finish."""
    output.show_run(results, out)
    if results.unfinished:
        raise FedleafError(
            f"These labs have no model: {', '.join(results.unfinished)}. Fix the cause above, then run the same "
            "command again."
        )
