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
from fedleaf_common.config.experiment import SHORT_NAMES, Baseline
from fedleaf_common.config.recipe import Recipe
from fedleaf_common.config.settings import Plan, Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.metrics import ranking
from fedleaf_common.progress import Progress
from fedleaf_common.reports.page import render_comparison
from fedleaf_common.results import Comparison, ComparisonRow, Evaluation, Results, TrainingMode
from fedleaf_common.storage import files, output_paths, run_manifest
from fedleaf_simulations import baselines
from fedleaf_simulations.simulate import simulate

_TERMS_FILE = "terms.json"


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
    """Measure each recipe under each method, and write comparison.json and comparison.html in `out`.

    With `fusions`, each recipe's fusion rules get rows too. They cost no further training.
    """
    methods = list(dict.fromkeys(methods or [settings.method]))
    if len(recipes) * len(methods) < 2 and not fusions:
        raise FedleafError(
            "There is only one thing to compare. Add a --recipe, --backbone, --without, --method or --fusions."
        )
    settings = settings.model_copy(update={"alone": False, "method": "fedleaf", "export": False})
    settings = settings.with_rounds_of(max(recipes.values(), key=lambda recipe: recipe.rounds))
    for method in methods:
        baselines.settled(settings.model_copy(update={"method": method}))
    output_paths.require_outside(out, photos)
    output_paths.require_own_folder(out / _TERMS_FILE, "comparison", "Give another --out.")
    labs = {lab.name: snapshot.fingerprint(lab) for lab in (read_dataset(site, progress) for site in photos)}
    repeats = folds or seeds
    with files.exclusive(out):
        _claim(out, _Terms(plan=settings.plan, common=settings.common, folds=folds, labs=labs))
        measured: dict[str, list[_Measured]] = {}
        # Training alone goes first: it comes with a federated run, which then need not be repeated.
        methods.sort(key=lambda method: method != "alone")
        for name, recipe in recipes.items():
            for method, index in itertools.product(methods, range(repeats)):
                row = _row_name(name, method, recipes=len(recipes), methods=len(methods))
                progress.note(f"{row}: {'fold' if folds else 'seed'} {index + 1} of {repeats}")
                varied = settings.model_copy(update={"method": method})
                measured.setdefault(row, []).append(_measure(photos, out, recipe, varied, progress, index, folds))
            shutil.rmtree(out / "cache", ignore_errors=True)
        comparison = _summarise(measured, settings.plan, folds, fusions=fusions)
        files.save(out / "comparison.json", comparison)
        files.write_atomically(out / "comparison.html", render_comparison(comparison).encode())
    return comparison


def _claim(out: Path, terms: _Terms) -> None:
    """Store the terms, or if the folder has measured a run already, require that they are the same."""
    if any(out.glob("runs/*.json")):
        stored = files.load(_Terms, out / _TERMS_FILE)
        differences = run_manifest.differences(stored.plan, terms.plan)
        differences += run_manifest.differences(stored, terms, only=["common", "folds"])
        if stored.labs != terms.labs:
            differences.append("other photos")
        subject = f"{out} holds a comparison with other photos, folds or settings:"
        run_manifest.require_same(differences, subject, "Give another --out.")
    files.save(out / _TERMS_FILE, terms)


def _row_name(recipe: str, method: Baseline, *, recipes: int, methods: int) -> str:
    """A row is named after what varies."""
    if methods == 1:
        return recipe
    if recipes == 1:
        return method
    return f"{recipe}, {method}"


def _measure(
    photos: Sequence[Path],
    out: Path,
    recipe: Recipe,
    settings: Settings,
    progress: Progress,
    index: int,
    folds: int | None,
) -> _Measured:
    """The figures of one fold or seed, from its file if it was measured before."""

    def file_of(method: Baseline) -> Path:
        return out / "runs" / f"{recipe.digest[:16]}-{SHORT_NAMES.get(method, method)}-{index + 1}.json"

    path = file_of(settings.method)
    folder = path.with_suffix("")
    if not path.exists():
        resplit = partial(split.fold, index=index, folds=folds) if folds else None
        seeded = settings if folds else settings.model_copy(update={"seed": settings.seed + index})
        started = time.monotonic()
        results = simulate(photos, folder, seeded, progress, recipe=recipe, resplit=resplit, cache=out / "cache")
        if settings.method == "alone":
            if not file_of("fedleaf").exists():
                files.save(file_of("fedleaf"), _figures(results, "federated", None))
            files.save(path, _figures(results, "alone", None))
        else:
            files.save(path, _figures(results, "federated", time.monotonic() - started))
    shutil.rmtree(folder, ignore_errors=True)
    return files.load(_Measured, path)


def _figures(results: Results, mode: TrainingMode, seconds: float | None) -> _Measured:
    tests: dict[str, Evaluation] = {n: test for n, lab in results.labs.items() if (test := getattr(lab.test, mode))}
    if results.unfinished or not tests:
        cause = "a lab did not finish" if results.unfinished else "no lab has test photos"
        raise FedleafError(f"A run cannot be scored, because {cause}. Fix that, then run the same command again.")
    fused = len(results.fusion.backbones) > 1 and mode == "federated"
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
        times = [run.seconds for run in runs if run.seconds]
        rows[name] = _row(
            [run.accuracy for run in runs],
            macro_f1=fmean(run.macro_f1 for run in runs),
            seconds=fmean(times) if times else None,
            labs={lab: fmean(run.labs[lab] for run in runs if lab in run.labs) for lab in runs[0].labs},
        )
        for rule in runs[0].rules:
            if fusions and all(rule in run.rules for run in runs):
                rows[f"{name}: {rule}"] = _row([run.rules[rule] for run in runs])
    scores = np.array([row.accuracies for row in rows.values()]).T
    tested = min(scores.shape) > 1
    return Comparison(plan=plan, folds=folds, rows=rows, ranking=ranking.rank(list(rows), scores) if tested else None)


def _row(accuracies: list[float], **figures: object) -> ComparisonRow:
    deviation = stdev(accuracies) if len(accuracies) > 1 else None
    return ComparisonRow.model_validate(
        {"accuracies": accuracies, "accuracy": fmean(accuracies), "deviation": deviation} | figures
    )
