"""The commands that use a lab's model. None of them needs PyTorch or Flower."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.filesize import decimal
from typer import Argument, Option

import fedleaf
from fedleaf.commands import output
from fedleaf.commands.options import Json, group
from fedleaf_common.display import one_line, visible
from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress
from fedleaf_common.reports.wording import percent

if TYPE_CHECKING:
    from fedleaf_client.diagnosis.model import Model
    from fedleaf_client.diagnosis.web.local_words import LocalWords

app = group("")

ModelFile = Annotated[Path, Argument(help="A lab's model.onnx.")]
Labelled = Annotated[Path, Argument(help="A folder of labelled photos, or a table.")]
Words = Annotated[
    Path | None, Option(metavar="FILE", help="Local names, advice and a translation: see `fedleaf words`.")
]


@app.command()
def predict(
    model: ModelFile,
    photos: Annotated[list[Path], Argument(help="Photos, or folders of them.")],
    as_json: Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    plant: Annotated[bool, Option("--plant", help="One answer for each folder, and one for all files.")] = False,
    heat: Annotated[Path | None, Option(metavar="DIR", help="Write a heat map of each photo here.")] = None,
) -> None:
    """Diagnose photos."""
    from fedleaf_client.diagnosis import batch, wording

    if as_json and as_csv:
        raise FedleafError("Both --json and --csv are given. Choose one.")
    loaded = _load(model)
    diagnoses, unread = batch.diagnose(loaded, photos, Progress(), plants=plant, heat=heat)
    if as_json:
        output.write_json(diagnoses)
    elif as_csv:
        sys.stdout.write(wording.csv_text(diagnoses, loaded.labels, one_line if sys.stdout.isatty() else str))
    else:
        output.show_diagnoses(diagnoses)
    if unread:
        raise FedleafError("\n".join(one_line(str(error)) for error in unread))


@app.command()
def serve(
    model: ModelFile,
    host: Annotated[str, Option(metavar="ADDRESS", help="0.0.0.0 lets phones on your network in.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes any free one.")] = 8765,
    words: Words = None,
) -> None:
    """Diagnose photos on a page in your browser."""
    from fedleaf_client.diagnosis.web import serving
    from fedleaf_client.diagnosis.web.app import web_app

    with suppress(KeyboardInterrupt):
        loaded = _load(model)
        serving.serve(web_app(loaded, _local_words(words, loaded), host), host, port, Progress())


@app.command("app")
def write_app(
    model: ModelFile,
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write. An earlier app there is replaced.")],
    words: Words = None,
    runtime: Annotated[
        Path | None, Option(metavar="FILE", help="The package onnxruntime-web.  [default: fetched with npm]")
    ] = None,
) -> None:
    """Write a web app that diagnoses on a phone, without a network."""
    from fedleaf_client.diagnosis.web import static_app

    loaded = _load(model)
    size = static_app.write_app(loaded, out, _local_words(words, loaded), runtime, Progress())
    print(visible(f"The app is in {out}. A phone downloads {decimal(size)}, once."))
    print("Publish that folder at an https address. Anyone who can open it can copy the model.")
    print(visible(f'To try it here: python -m http.server --bind 127.0.0.1 --directory "{out}"'))


@app.command("words")
def write_words(model: ModelFile, out: Annotated[Path, Option(metavar="FILE", help="The TOML file to write.")]) -> None:
    """Write a file in which to put local names, advice and a translation for `app` and `serve`."""
    from fedleaf_client.diagnosis.web.words_template import write_template

    write_template(fedleaf.load(model).metadata, out)
    print(visible(f"Edit {out}, and give it to fedleaf app or fedleaf serve as --words."))


@app.command()
def evaluate(model: ModelFile, photos: Labelled, as_json: Json = False) -> None:
    """Score a model on labelled photos that it did not train on."""
    evaluation = fedleaf.evaluate(_load(model), photos)
    if as_json:
        print(json.dumps(evaluation.model_dump(mode="json"), indent=1))
    else:
        output.show_evaluation(evaluation)


@app.command()
def shrink(
    model: ModelFile, photos: Labelled, out: Annotated[Path, Option(metavar="FILE", help="The new model.")]
) -> None:
    """Store a model in 8 bits, if that costs under a point of accuracy on your photos."""
    from fedleaf_client.diagnosis import shrinking

    figures = shrinking.shrink(_load(model), photos, out, Progress())
    rows = [
        [str(path), decimal(path.stat().st_size), percent(scored.accuracy), percent(scored.sure_share)]
        for path, scored in zip((model, out), figures, strict=True)
    ]
    output.table(["Model", "Size", "Accuracy", "Sure"], rows)
    print(f"Both were scored on {figures[0].photos} photos.")
    output.show_coverage(figures[0])


def _load(path: Path) -> "Model":
    from fedleaf_client.diagnosis.wording import warnings

    model = fedleaf.load(path)
    for line in warnings(model.metadata):
        print(visible(line), file=sys.stderr)
    return model


def _local_words(path: Path | None, model: "Model") -> "LocalWords":
    from fedleaf_client.diagnosis.web.local_words import LocalWords, read_words
    from fedleaf_client.diagnosis.web.shown_classes import notes

    words = read_words(path) if path else LocalWords()
    for line in notes(model.metadata, words):
        print(one_line(line), file=sys.stderr)
    return words
