"""Several variants over the same folds or seeds. Each run is stored as it ends, so a stopped comparison resumes."""

import itertools
import shutil
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from fedleaf_client.data import snapshot, split
from fedleaf_client.data.dataset import read_dataset
from fedleaf_common.config.experiment import Baseline
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Plan, Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.metrics import ranking
from fedleaf_common.progress import Progress
from fedleaf_common.reports.page import render_comparison
from fedleaf_common.results import Comparison, ComparisonRow, Evaluation, Results, TrainingMode
from fedleaf_common.storage import files
from fedleaf_simulations import baselines
from fedleaf_simulations.run_folder import RunFolder
from fedleaf_simulations.simulate import simulate


class _Terms(files.Stored):
    """What all runs in the folder have in common. Variants and seeds may be added later."""

    plan: Plan
    common: str | None
    folds: int | None
    labs: dict[str, str]


class _Measured(files.Checksummed):
    """Means over the labs that have test photos. `rules` gives the accuracy under each fusion rule."""

    format: int = 2
    accuracy: float
    macro_f1: float
    seconds: float | None
    labs: dict[str, float]
    rules: dict[str, float]


def compare(
    photos: Sequence[Path],
    out: Path,
    recipes: Mapping[str, Recipe],
    settings: Settings,
    progress: Progress,
    *,
    methods: Sequence[Baseline] = (),
    folds: int | None,
    seeds: int,
    fusions: bool,
) -> Comparison:
    """With `fusions`, each recipe's fusion rules are the contestants. They cost no further training."""
    methods = list(dict.fromkeys(methods or [settings.method]))
    if len(recipes) * len(methods) < 2 and not fusions:
        raise FedleafError(
            "There is only one thing to compare. Add a --recipe, --backbone, --without, --method or --fusions."
        )
    settings, terms_file = settings.model_copy(update={"alone": False, "method": "fedleaf"}), out / "terms.json"
    for method in methods:
        baselines.settled(settings.model_copy(update={"method": method}))
    RunFolder(out).require_apart(photos)
    if files.occupied(out, terms_file):
        raise FedleafError(f"{out} already holds something that is no comparison. Give another --out.")
    labs = {lab.name: snapshot.fingerprint(lab) for lab in (read_dataset(site, progress) for site in photos)}
    terms = _Terms(plan=settings.plan, common=settings.common, folds=folds, labs=labs)
    with files.exclusive(out):
        if terms_file.exists() and any(out.glob("runs/*.json")) and files.load(_Terms, terms_file) != terms:
            raise FedleafError(f"{out} holds a comparison with other photos, folds or settings. Give another --out.")
        files.save(terms_file, terms)
        measured: dict[str, list[_Measured]] = {}
        for name, recipe in recipes.items():
            # Training alone comes with a federated run, which then need not be repeated.
            for method, index in itertools.product(sorted(methods, key="alone".__ne__), range(folds or seeds)):
                row = name if len(methods) == 1 else method if len(recipes) == 1 else f"{name}, {method}"
                progress.note(f"{row}: {'fold' if folds else 'seed'} {index + 1} of {folds or seeds}")
                varied = settings.model_copy(update={"method": method})
                measured.setdefault(row, []).append(_measure(photos, out, recipe, varied, progress, index, folds))
            shutil.rmtree(out / "cache", ignore_errors=True)
        comparison = _summarise(measured, settings.plan, folds, fusions=fusions)
        files.save(out / "comparison.json", comparison)
        files.write_atomically(out / "comparison.html", render_comparison(comparison).encode())
    return comparison


def _measure(
    photos: Sequence[Path],
    out: Path,
    recipe: Recipe,
    settings: Settings,
    progress: Progress,
    index: int,
    folds: int | None,
) -> _Measured:
    def place(method: Baseline) -> Path:
        return out / "runs" / f"{recipe.digest[:16]}-{method}-{index + 1}.json"

    folder = (path := place(settings.method)).with_suffix("")
    if not path.exists():
        resplit = partial(split.fold, index=index, folds=folds) if folds else None
        seeded, started = (
            settings.model_copy(update={"export": False, "seed": settings.seed + (0 if folds else index)}),
            time.monotonic(),
        )
        results = simulate(photos, folder, seeded, progress, recipe=recipe, resplit=resplit, cache=out / "cache")
        if settings.method == "alone":
            if not place("fedleaf").exists():
                files.save(place("fedleaf"), _figures(results, "federated", None))
            files.save(path, _figures(results, "alone", None))
        else:
            files.save(path, _figures(results, "federated", time.monotonic() - started))
    shutil.rmtree(folder, ignore_errors=True)
    return files.load(_Measured, path)


def _figures(results: Results, kind: TrainingMode, seconds: float | None) -> _Measured:
    tests: dict[str, Evaluation] = {n: test for n, lab in results.labs.items() if (test := getattr(lab.test, kind))}
    if results.unfinished or not tests:
        cause = "a lab did not finish" if results.unfinished else "no lab has test photos"
        raise FedleafError(f"A run cannot be scored, because {cause}. Fix that, then run the same command again.")
    fused = len(results.fusion.backbones) > 1 and kind == "federated"
    rules = {trial.name: results.mean_test_accuracy(trial.name) for trial in results.fusion.trials if fused}
    return _Measured(
        accuracy=fmean(test.accuracy for test in tests.values()),
        macro_f1=fmean(test.macro_f1 for test in tests.values()),
        seconds=seconds,
        labs={name: test.accuracy for name, test in tests.items()},
        rules={rule: accuracy for rule, accuracy in rules.items() if accuracy is not None},
    )


def _summarise(measured: Mapping[str, list[_Measured]], plan: Plan, folds: int | None, *, fusions: bool) -> Comparison:
    rows = {}
    for name, runs in measured.items():
        rows[name] = _contestant(
            [run.accuracy for run in runs],
            macro_f1=fmean(run.macro_f1 for run in runs),
            seconds=fmean(times) if (times := [run.seconds for run in runs if run.seconds]) else None,
            labs={lab: fmean(run.labs[lab] for run in runs if lab in run.labs) for lab in runs[0].labs},
        )
        for rule in runs[0].rules if fusions else ():
            if all(rule in run.rules for run in runs):
                rows[f"{name}: {rule}"] = _contestant([run.rules[rule] for run in runs])
    scores = np.array([row.accuracies for row in rows.values()]).T
    tested = min(scores.shape) > 1
    return Comparison(plan=plan, folds=folds, rows=rows, ranking=ranking.rank(list(rows), scores) if tested else None)


def _contestant(accuracies: list[float], **figures: object) -> ComparisonRow:
    deviation = stdev(accuracies) if len(accuracies) > 1 else None
    return ComparisonRow.model_validate(
        {"accuracies": accuracies, "accuracy": fmean(accuracies), "deviation": deviation} | figures
    )
