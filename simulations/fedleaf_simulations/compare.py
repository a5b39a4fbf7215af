"""Several variants over the same folds or seeds. Each run is stored as it ends, so a stopped comparison resumes."""

import shutil
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import numpy as np

from fedleaf_client.photos import listing, split
from fedleaf_client.photos.collection import read_collection
from fedleaf_common import files, ranking
from fedleaf_common.config import Plan, Settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.recipe import Recipe
from fedleaf_common.reports.page import render_comparison
from fedleaf_common.results import Comparison, Contestant, Results
from fedleaf_simulations.run_folder import RunFolder
from fedleaf_simulations.simulate import Trial, simulate


class _Terms(files.Stored):
    """What all runs in the folder have in common. Variants and seeds may be added later."""

    plan: Plan
    common: str | None
    folds: int | None
    labs: dict[str, str]


class _Measured(files.Stored):
    """Means over the labs that have test photos. `rules` gives the accuracy under each fusion rule."""

    accuracy: float
    macro_f1: float
    seconds: float
    labs: dict[str, float]
    rules: dict[str, float]


def compare(
    photos: Sequence[Path],
    out: Path,
    recipes: Mapping[str, Recipe],
    settings: Settings,
    progress: Progress,
    *,
    folds: int | None,
    seeds: int,
    fusions: bool,
) -> Comparison:
    """With `fusions`, each recipe's fusion rules are the contestants. They cost no further training."""
    if len(recipes) < 2 and not fusions:
        raise FedleafError("There is only one thing to compare. Add a --recipe, --backbone or --without, or --fusions.")
    settings, terms_file = settings.model_copy(update={"alone": False}), out / "terms.json"
    RunFolder(out).require_apart(photos)
    if files.occupied(out, terms_file):
        raise FedleafError(f"{out} already holds something that is no comparison. Give another --out.")
    labs = {lab.name: listing.fingerprint(lab) for lab in (read_collection(site, progress) for site in photos)}
    terms = _Terms(plan=settings.plan, common=settings.common, folds=folds, labs=labs)
    with files.exclusive(out):
        if terms_file.exists() and any(out.glob("runs/*.json")) and files.load(_Terms, terms_file) != terms:
            raise FedleafError(f"{out} holds a comparison with other photos, folds or settings. Give another --out.")
        files.save(terms_file, terms)
        measured: dict[str, list[_Measured]] = {name: [] for name in recipes}
        for name, recipe in recipes.items():
            for index in range(folds or seeds):
                progress.note(f"{name}: {'fold' if folds else 'seed'} {index + 1} of {folds or seeds}")
                measured[name].append(_measure(photos, out, recipe, settings, progress, index, folds))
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
    folder = out / "runs" / f"{recipe.digest[:16]}-{index + 1}"
    if not (path := folder.with_suffix(".json")).exists():
        trial = Trial(recipe, partial(split.fold, index=index, folds=folds) if folds else split.split, out / "cache")
        seeded, started = (
            settings.model_copy(update={"seed": settings.seed + (0 if folds else index)}),
            time.monotonic(),
        )
        results = simulate(photos, folder, seeded, progress, trial=trial)
        files.save(path, _figures(results, time.monotonic() - started))
    shutil.rmtree(folder, ignore_errors=True)
    return files.load(_Measured, path)


def _figures(results: Results, seconds: float) -> _Measured:
    tests = {name: lab.test.federated for name, lab in results.labs.items() if lab.test.federated}
    if results.unfinished or not tests:
        cause = "a lab did not finish" if results.unfinished else "no lab has test photos"
        raise FedleafError(f"A run cannot be scored, because {cause}. Fix that, then run the same command again.")
    fused = len(results.fusion.backbones) > 1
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
            seconds=fmean(run.seconds for run in runs),
            labs={lab: fmean(run.labs[lab] for run in runs if lab in run.labs) for lab in runs[0].labs},
        )
        for rule in runs[0].rules if fusions else ():
            if all(rule in run.rules for run in runs):
                rows[f"{name}: {rule}"] = _contestant([run.rules[rule] for run in runs])
    scores = np.array([row.accuracies for row in rows.values()]).T
    tested = min(scores.shape) > 1
    return Comparison(plan=plan, folds=folds, rows=rows, ranking=ranking.rank(list(rows), scores) if tested else None)


def _contestant(accuracies: list[float], **figures: object) -> Contestant:
    deviation = stdev(accuracies) if len(accuracies) > 1 else None
    return Contestant.model_validate(
        {"accuracies": accuracies, "accuracy": fmean(accuracies), "deviation": deviation} | figures
    )
