"""The `fedleaf` command. Each command imports what it needs, so that diagnosis never loads PyTorch."""

import atexit
import gc
import io
import sys
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fedleaf.commands import client, diagnosis, output, recipes, review, server, simulation
from fedleaf.commands.options import Crop, Json, RecipeName, group
from fedleaf_common.classes.class_list import read_class_list
from fedleaf_common.config.recipe import ECNN
from fedleaf_common.display import visible
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.storage import files

app = group("Train leaf-disease classifiers together while every lab keeps its photos.")
app.add_typer(simulation.app)
app.add_typer(diagnosis.app)
app.add_typer(review.app)
app.add_typer(recipes.app)
app.add_typer(server.app, name="server")
app.add_typer(client.app, name="client")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fedleaf {version('fedleaf')}")
        raise Exit


@app.callback()
def options(
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """The options that go before any command."""


@app.command()
def inspect(
    photos: Annotated[Path, Argument(help="A lab's folder, or its table of photos and labels.")],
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
        output.say(inspection.findings.model_dump_json(indent=1))
    else:
        output.show_inspection(inspection)
    if place:
        files.write_atomically(place, page.render(inspection).encode())
        print(visible(f"Contact sheets: {place}"), file=sys.stderr if as_json else sys.stdout)
    if inspection.findings.problem:
        raise FedleafError(inspection.findings.problem)


@app.command("weights")
def save_weights(folder: Annotated[Path, Argument(metavar="DIR")], recipe: RecipeName = None) -> None:
    """Save pretrained weights for a machine without internet."""
    from fedleaf_client.models.pretrained import checked_recipe, copy_weights

    for backbone in checked_recipe(recipe or "default").backbones:
        if backbone != ECNN:
            print(copy_weights(backbone, folder))


def main() -> None:
    """Run the command. A problem that the user can fix ends in one message, and anything else in a traceback."""
    # The libraries make a million lasting objects. Going over them again and again, and at the exit, takes seconds.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # Of broken tags beside sound pixels.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    try:
        app(prog_name="fedleaf")
    except FedleafError as error:
        sys.exit(visible(f"Error: {error}"))
    except ModuleNotFoundError as error:
        sys.exit(f"Error: This command needs {error.name}, which is missing. Run `pip install .` in fedleaf's folder.")
    except OSError as error:
        where = visible(f" ({error.filename})") if error.filename else ""
        sys.exit(f"Error: {error.strerror or error}{where}. Check the path, its permissions and the free disk space.")
