"""The commands for recipes and their stages."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedleaf.commands import output
from fedleaf.commands.options import RecipeName, group
from fedleaf_common.config.preprocessing import SEGMENTERS
from fedleaf_common.config.recipe import built_in, load_recipe, recipe_file
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress

app = group("")


@app.command()
def recipes(
    name: Annotated[str | None, Argument(help="A recipe to print, for you to copy and change.")] = None,
) -> None:
    """List the built-in recipes, or print one."""
    if name:
        load_recipe(name)
        sys.stdout.write(recipe_file(name).read_text(encoding="utf-8-sig"))
        return
    for known, path in built_in().items():
        print(f"{known:<11}{path.read_text().splitlines()[0].removeprefix('#')}")


@app.command()
def preview(
    photos: Annotated[Path, Argument(help="A lab's folder.")],
    out: Annotated[Path, Option(metavar="FILE", help="The picture to write.")] = Path("preview.png"),
    recipe: RecipeName = None,
    count: Annotated[int, Option(metavar="N", min=1, max=50, help="Photos to show.")] = 4,
) -> None:
    """Show a few photos after each stage of a recipe."""
    from fedleaf_client.inspection.preview import write_preview

    print(write_preview(photos, out, recipe=recipe, count=count))


@app.command()
def segment(
    photos: Annotated[list[Path], Argument(help="Photos, or folders of them.")],
    out: Annotated[Path, Option(metavar="DIR", help="For the masks, the overlays and areas.csv.")],
    method: Annotated[str, Option(metavar="NAME", help=f"One of {', '.join(SEGMENTERS)}.")] = SEGMENTERS[0],
) -> None:
    """Mark the leaf and its lesions, and measure the share affected."""
    from fedleaf_client.imaging.mask_files import segment_all

    chosen = next((known for known in SEGMENTERS if known == method.casefold().replace("_", "-")), None)
    if chosen is None:
        raise FedleafError(f"There is no method {method}. Choose one of: {', '.join(SEGMENTERS)}.")
    done, unread = segment_all(photos, out, chosen, Progress())
    output.show_areas(done)
    if unread:
        raise FedleafError("\n".join(map(str, unread)))
