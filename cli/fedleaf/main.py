"""The `fedleaf` command. Each command imports what it needs, so that diagnosis never loads PyTorch."""

import io
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedleaf import client, diagnosis, methods, output, server
from fedleaf.shared import (
    Alone,
    Common,
    Config,
    Crop,
    Epsilon,
    Json,
    LocalHeads,
    RecipeName,
    Rounds,
    Seed,
    Weights,
    group,
    resumable,
    typed,
)
from fedleaf_common import files
from fedleaf_common.class_list import read_class_list
from fedleaf_common.config import load_settings
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.recipe import ECNN
from fedleaf_common.results import Results

app = group("Train leaf-disease classifiers together while every lab keeps its photos.")
app.add_typer(diagnosis.app)
app.add_typer(methods.app)
app.add_typer(server.app, name="server")
app.add_typer(client.app, name="client")

Out = Annotated[Path, Option(metavar="RUN", help="The run's folder. The same command resumes it.")]


@app.command()
def demo(out: Out = Path("fedleaf-demo"), weights: Weights = None) -> None:
    """Run five labs of generated leaves through the real pipeline."""
    with resumable():
        from fedleaf_simulations.demo import PHOTOS_FOLDER, run_demo

        _conclude(run_demo(out, weights, Progress()), out)
    example = [out / "labs" / "jute" / "model.onnx", out / PHOTOS_FOLDER / "jute" / "test"]
    print(f"\nTry a model:\n  {typed('predict', *example)}")
    print("Now with your own photos (a folder for each lab, holding a folder for each class):")
    print(f"  {typed()} simulate photos/lab-a photos/lab-b --out runs/first")


@app.command()
def inspect(
    photos: Annotated[Path, Argument(help="A lab's folder, or its CSV of photos and labels.")],
    as_json: Json = False,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="The page to write.  [default: <lab>-inspection.html; none with --json]"),
    ] = None,
    classes: Annotated[Path | None, Option(metavar="FILE", help="The coordinator's list of agreed classes.")] = None,
    crop: Crop = None,
) -> None:
    """Check a lab's photos before training: classes, skipped files, copies and backgrounds."""
    from fedleaf_client.inspection import findings, page

    place = page.place_for(photos, out) if out or not as_json else None
    inspection = findings.inspect(photos, crop, read_class_list(classes).classes if classes else (), Progress())
    if as_json:
        print(inspection.findings.model_dump_json(indent=1))
    else:
        output.show_inspection(inspection)
    if place:
        files.write_atomically(place, page.render(inspection).encode())
        print(f"Contact sheets: {place}", file=sys.stderr if as_json else sys.stdout)
    if inspection.findings.problem:
        raise FedleafError(inspection.findings.problem)


@app.command()
def simulate(
    photos: Annotated[list[Path], Argument(help="Each lab's folder, or its CSV of photos and labels.")],
    out: Out,
    recipe: RecipeName = None,
    common: Common = None,
    rounds: Rounds = None,
    seed: Seed = None,
    labs_per_site: Annotated[int | None, Option(metavar="N", help="Deal each folder's photos to N labs.")] = None,
    config: Config = None,
    start_from: Annotated[Path | None, Option("--from", metavar="RUN", help="Start from its backbones.")] = None,
    alone: Alone = None,
    masking: Annotated[bool | None, Option("--masking", help="Sum under masks, as deployed labs do.")] = None,
    local_heads: LocalHeads = None,
    epsilon: Epsilon = None,
    weights: Weights = None,
) -> None:
    """Federate photo folders on this machine, and leave each lab a model."""
    settings = load_settings(
        config,
        recipe=recipe,
        common=common,
        rounds=rounds,
        seed=seed,
        labs_per_site=labs_per_site,
        alone=alone,
        weights=weights,
        masking=masking,
        local_heads=local_heads,
        epsilon=epsilon,
    )
    with resumable():
        from fedleaf_simulations.simulate import simulate

        _conclude(simulate(photos, out, settings, Progress(), start_from=start_from), out)


@app.command("weights")
def save_weights(folder: Annotated[Path, Argument(metavar="DIR")], recipe: RecipeName = None) -> None:
    """Save pretrained weights for a machine without internet."""
    from fedleaf_client.training.pretrained import checked_recipe, copy_weights

    for backbone in checked_recipe(recipe or "default").backbones:
        if backbone != ECNN:
            print(copy_weights(backbone, folder))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        app(prog_name="fedleaf")
    except FedleafError as error:
        sys.exit(f"Error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"Error: This command needs {error.name}, which is missing. Run `pip install .` in fedleaf's folder.")
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{where}. Check the path, its permissions and the free disk space.")


def _conclude(results: Results, out: Path) -> None:
    output.show_run(results, out)
    if results.unfinished:
        raise FedleafError(
            f"These labs have no model: {', '.join(results.unfinished)}. Fix the cause above, then run the same "
            "command again. A lab that completed no round needs a new run."
        )
