"""The command that improves a lab's labels."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedleaf.commands import output
from fedleaf.commands.options import Device, Json, Weights, group
from fedleaf_common.config.settings import load_settings
from fedleaf_common.progress import Progress

app = group("")


@app.command()
def review(
    photos: Annotated[Path, Argument(help="A lab's folder, or its table of photos and labels.")],
    as_json: Json = False,
    unlabelled: Annotated[
        list[Path] | None, Option(metavar="DIR", help="More photos to label. Repeat the option.")
    ] = None,
    run: Annotated[
        Path | None, Option("--run", metavar="RUN|HOME|MODEL", help="Show this model's wrong test answers too.")
    ] = None,
    recipe: Annotated[
        str | None, Option(metavar="NAME|FILE", help="What looks at the photos. fast is quicker, and finds fewer.")
    ] = None,
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 8766,
    weights: Weights = None,
    device: Device = None,
) -> None:
    """Find wrong labels, and label new photos, on a page in your browser."""
    from fedleaf_client.diagnosis.web import serving
    from fedleaf_client.review import answers, listing, session, web

    progress = Progress()
    settings = load_settings(None, recipe=recipe, weights=weights, device=device)
    opened = session.open_review(photos, unlabelled or [], run, settings, progress)
    for note in (*listing.notes(opened), *([answers.FLATTERY] if run else [])):
        progress.warn(note)
    if as_json:
        output.say(listing.listing(opened).model_dump_json(indent=1))
        return
    reason = ", since the lab's folder was read-only" if opened.book.is_spare else ""
    progress.note(f"Decisions go to {opened.book.file}{reason}. Training reads them there.")
    with suppress(KeyboardInterrupt):
        serving.serve(web.web_app(opened), web.HOST, port, progress)
