"""The accuracies and costs in docs/benchmarks.md, on real photos.

    python -m benchmarks.accuracy SCENARIO LEAVES OUT [--recipe NAME]... [--seed N]... [-- options for simulate]

It lays out the labs in OUT/photos-SEED, runs `fedleaf simulate` into OUT/RECIPE-SEED in a fresh process for each recipe
and seed, and prints one JSON object a run.
"""

import json
import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from benchmarks.measuring import measure
from benchmarks.scenarios import Scenario, lay_out
from fedleaf_common.results import LabResult, Results
from fedleaf_common.storage import files

_ENOUGH_PHOTOS = 20


def _means(figures: dict[str, Iterable[float | None]]) -> dict[str, float]:
    measured = {name: [value for value in values if value is not None] for name, values in figures.items()}
    return {name: round(fmean(values), 4) for name, values in measured.items() if values}


def _figures(labs: Sequence[LabResult]) -> dict[str, float]:
    """Means over some labs, and the least sure share of any lab, and of any class with enough test photos."""
    tests = [lab.test.federated for lab in labs if lab.test.federated]
    exported = [lab.exported_test for lab in labs if lab.exported_test]
    abroad = [lab.partners.elsewhere for lab in labs if lab.partners and lab.partners.elsewhere]
    held_out = [trial.federated for lab in labs for trial in lab.hold_out.values()]
    classes = [
        (lab.classes[label], figures)
        for lab in labs
        if lab.exported_test
        for label, figures in lab.exported_test.per_class.items()
    ]
    taught = [figures for info, figures in classes if info.source != "untrained" and info.test >= _ENOUGH_PHOTOS]
    means = _means(
        {
            "federated": (test.accuracy for test in tests),
            "alone": (lab.test.alone.accuracy for lab in labs if lab.test.alone),
            "calibration_error": (test.calibration_error for test in exported),
            "sure": (test.sure_share for test in exported),
            "right_when_sure": (test.sure_accuracy for test in exported),
            "lacking_recall": (figures.recall for info, figures in classes if info.test and not info.train),
            "untaught_sure": (f.sure_share for info, f in classes if info.test and info.source == "untrained"),
            "partners": (trial.federated.accuracy for trial in abroad),
            "partners_alone": (trial.alone.accuracy for trial in abroad if trial.alone),
            "partners_sure": (trial.federated.sure_share for trial in abroad),
            "partners_right_when_sure": (trial.federated.sure_accuracy for trial in abroad),
            "held_out": (score.accuracy for score in held_out),
            "held_out_sure": (score.sure_share for score in held_out),
            "held_out_right_when_sure": (score.sure_accuracy for score in held_out),
        }
    )
    least = {
        "least_sure_lab": [test.sure_share for test in exported],
        "least_sure_class": [f.sure_share for f in taught],
    }
    return means | {name: round(min(share or 0 for share in shares), 4) for name, shares in least.items() if shares}


def _summary(run: Path) -> dict[str, object]:
    """The figures of all labs, of each crop's, and of the network's models."""
    results = files.load(Results, run / "results.json")
    groups = {"all": list(results.labs.values())}
    for name, lab in results.labs.items():
        groups.setdefault(name.partition("-")[0], []).append(lab)
    at_labs = [figures for network in results.network.values() for figures in network.labs.values()]
    network = {
        "accuracy": (figures.accuracy for figures in at_labs),
        "sure": (figures.sure_share for figures in at_labs),
        "right_when_sure": (figures.sure_accuracy for figures in at_labs),
    }
    sizes = {
        "traffic_mb": ((lab.upload_bytes + lab.download_bytes) / 1e6 for lab in results.labs.values()),
        "model_mb": (model.stat().st_size / 1e6 for model in run.glob("labs/*/model.onnx")),
    }
    figures = {group: _figures(labs) for group, labs in groups.items()}
    return {"fusion": results.fusion.chosen, **_means(dict(sizes)), **figures, "network": _means(dict(network))}


def main(
    scenario: Scenario,
    leaves: Path,
    out: Path,
    options: Annotated[list[str] | None, typer.Argument()] = None,
    recipes: Annotated[list[str] | None, typer.Option("--recipe")] = None,
    seeds: Annotated[list[int] | None, typer.Option("--seed", help="Draws the photos, and seeds the run.")] = None,
    development: Annotated[bool, typer.Option(help="Score spare photos, not test photos, to choose settings.")] = False,
    cold: Annotated[bool, typer.Option(help="Give each run an empty cache, so that its time counts.")] = False,
    compare: Annotated[bool, typer.Option(help="Pass the options to `fedleaf compare` instead.")] = False,
) -> None:
    """Run one scenario, and print the accuracy, time and memory of each run."""
    if out.exists():
        raise typer.BadParameter(f"{out} exists, and a resumed run's time would mislead. Give a new folder.")
    for seed in seeds or [0]:
        labs = lay_out(scenario, leaves, out / f"photos-{seed}", development=development, seed=seed)
        if compare:
            measure(["-m", "fedleaf", "compare", *labs, "--out", out / f"comparison-{seed}", *(options or [])])
            continue
        for recipe in recipes or ["default"]:
            run = out / f"{Path(recipe).stem}-{seed}"
            with tempfile.TemporaryDirectory() as empty:
                if cold:
                    os.environ["FEDLEAF_CACHE"] = empty
                chosen = ["--out", run, "--recipe", recipe, "--seed", seed]
                cost = measure(["-m", "fedleaf", "simulate", *labs, *chosen, *(options or [])])
            print(json.dumps({"recipe": recipe, "seed": seed} | cost._asdict() | _summary(run)), flush=True)


if __name__ == "__main__":
    typer.run(main)
