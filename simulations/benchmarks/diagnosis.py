"""The figures on diagnosis in docs/benchmarks.md, for the models of a finished run of the scenario `twelve`.

`declining` also takes one of `sources`.

python -m benchmarks.diagnosis declining|speed|int8|heat LEAVES RUN
"""

import io
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import numpy as np
import torch
import typer
from PIL import Image, ImageEnhance, ImageFilter

from benchmarks.measuring import measure
from benchmarks.non_leaves import non_leaves
from benchmarks.scenarios import CROPS, DEVELOPMENT, TEST, classes_of
from fedleaf_client.data.decoding.decode import decode, to_input
from fedleaf_client.diagnosis import shrinking
from fedleaf_client.diagnosis.answers import is_sure
from fedleaf_client.diagnosis.metadata import HEAT_SIDE
from fedleaf_client.diagnosis.model import Model
from fedleaf_client.models import pretrained
from fedleaf_common.results import Results
from fedleaf_common.storage import files

app = typer.Typer(add_completion=False)

_EACH_KIND = 10
_TUNED_ON = 10
_BLANKED_CELLS = 10


@app.command()
def declining(leaves: Path, run: Path, development: bool = False) -> None:
    """The share of each kind of picture that is declined. Every lab gets other pictures."""
    declined: dict[str, list[bool]] = defaultdict(list)
    for seed, (lab, model) in enumerate(_models(run)):
        for kind, picture in _strangers(leaves, lab, seed, DEVELOPMENT if development else TEST):
            reading = model.read(Path(), _saved(picture))
            sure = is_sure(reading.probabilities, np.array(reading.strangeness), model.metadata.sure_from)
            declined[kind].append(not sure)
    print(json.dumps({kind: [round(fmean(flags), 3), len(flags)] for kind, flags in declined.items()}))


@app.command()
def speed(leaves: Path, run: Path) -> None:
    """From a photo's file to its probabilities, against timm's networks in eager PyTorch, taking turns."""
    model = next(_models(run))[1]
    photos = _scored(leaves, "beans", TEST)[:30]
    with TemporaryDirectory() as scratch:
        Path(scratch, "small").write_bytes(shrinking.quantised(model))
        small = Model(Path(scratch, "small"))
    members = [one for member in files.load(Results, run / "results.json").recipe.members for one in member.networks]
    networks = [pretrained.load(member, None)[0] for member in members]
    heads = [torch.nn.LazyLinear(len(model.labels)) for _ in networks]

    @torch.inference_mode()
    def eager(photo: Path) -> object:
        pixels = torch.tensor(to_input(decode(photo, model.metadata.size), model.metadata.size))
        inputs = (pixels.permute(2, 0, 1)[None].contiguous() / 255 - 0.45) / 0.225
        outputs = [
            head(network(torch.nn.functional.interpolate(inputs, member.size, mode="bilinear")))
            for member, network, head in zip(members, networks, heads, strict=True)
        ]
        return torch.stack(outputs).softmax(-1).mean(0)

    ways: dict[str, Callable[[Path], object]] = {
        "eager": eager,
        "onnx": model.probabilities,
        "with area": model.predict,
        "int8": small.probabilities,
    }
    times = defaultdict(list)
    for name, way in [*ways.items()] * 3:
        for photo, _ in photos:
            started = time.perf_counter()
            way(photo)
            times[f"{name} ms"].append(1000 * (time.perf_counter() - started))
    starts: dict[str, list[object]] = {
        "first answer": ["-m", "fedleaf", "predict", model.path, photos[0][0]],
        "imports": ["-c", "import torch, timm"],
    }
    for name, arguments in [*starts.items()] * 5:
        times[f"{name} ms"].append(1000 * measure(arguments).seconds)
    print(json.dumps({name: round(median(values), 1) for name, values in times.items()}))


@app.command()
def int8(leaves: Path, run: Path, development: bool = False) -> None:
    """Each crop's first lab in 8 bits, on its test photos. The full models' accuracies are those in the run."""
    results = files.load(Results, run / "results.json")
    figures = defaultdict(list)
    with TemporaryDirectory() as scratch:
        for lab, model in list(_models(run))[::3]:
            Path(scratch, lab).write_bytes(shrinking.quantised(model))
            small = Model(Path(scratch, lab))
            before = results.labs[lab].exported_test
            photos = _scored(leaves, lab.partition("-")[0], DEVELOPMENT if development else TEST)
            answers = [(small.predict(photo), label) for photo, label in photos]
            assert before
            figures["accuracy"].append((before.accuracy, fmean(answer.label == label for answer, label in answers)))
            figures["sure"].append((before.sure_share or 0, fmean(answer.sure for answer, _ in answers)))
            figures["megabytes"].append((model.path.stat().st_size / 1e6, small.path.stat().st_size / 1e6))
    print(json.dumps({name: np.mean(pairs, 0).round(4).tolist() for name, pairs in figures.items()}))


@app.command()
def heat(leaves: Path, run: Path) -> None:
    """The answer's probability after blurring the hottest cells, or as many others, on photos of diseased leaves."""
    left = defaultdict(list)
    rng = np.random.default_rng(0)
    for lab, model in list(_models(run))[::3]:
        sick = [photo for photo, label in _scored(leaves, lab.partition("-")[0], TEST) if "healthy" not in label]
        for photo in sick[:: len(sick) // 20][:20]:
            reading = model.read(photo)
            winner = reading.probabilities.argmax()
            picture = reading.picture
            left["whole"].append(float(reading.probabilities[winner]))
            for name, order in (("hottest", np.asarray(reading.heat).ravel()), ("random", rng.random(HEAT_SIDE**2))):
                cells = (order >= np.sort(order)[-_BLANKED_CELLS]).reshape(HEAT_SIDE, HEAT_SIDE)
                mask = Image.fromarray(cells).resize(picture.size, Image.Resampling.NEAREST)
                blanked = Image.composite(picture.filter(ImageFilter.GaussianBlur(12)), picture, mask)
                left[name].append(float(model.read(Path(), _saved(blanked)).probabilities[winner]))
    print(json.dumps({name: round(fmean(values), 3) for name, values in left.items()}))


def _models(run: Path) -> Iterator[tuple[str, Model]]:
    return ((path.parent.name, Model(path)) for path in sorted(run.glob("labs/*/model.onnx")))


def _scored(leaves: Path, crop: str, scored: slice) -> list[tuple[Path, str]]:
    return [(photo, label) for label, photos in classes_of(leaves, CROPS[crop]) for photo in photos[scored]]


def _strangers(leaves: Path, lab: str, seed: int, scored: slice) -> Iterator[tuple[str, Image.Image]]:
    crop = lab.partition("-")[0]
    rng = np.random.default_rng(seed)

    def some(photos: Sequence[Path], count: int) -> list[Image.Image]:
        return [Image.open(photos[i]).convert("RGB") for i in rng.choice(len(photos), count, replace=False)]

    def of(crop: str) -> list[Path]:
        return [photo for photo, _ in _scored(leaves, crop, scored)]

    for other in sorted(CROPS.keys() - {crop, "tomato"}):
        yield from (("another crop", picture) for picture in some(of(other), _EACH_KIND))
    classes = classes_of(leaves, "plantvillage/*")
    studio = [p for label, photos in classes if not label.lower().startswith(crop) for p in photos[_TUNED_ON:]]
    is_alike = crop == "tomato" or lab.endswith("plantvillage")
    kind = "another PlantVillage crop, at a PlantVillage lab" if is_alike else "another crop"
    yield from ((kind, picture) for picture in some(studio, (8 if is_alike else 2) * _EACH_KIND))
    yield from non_leaves(_EACH_KIND, 100 + seed)
    for picture in some(of(crop), _EACH_KIND) if crop in CROPS else ():
        yield "blurred", picture.filter(ImageFilter.GaussianBlur(picture.width / 50))
        yield "dark", ImageEnhance.Brightness(picture).enhance(0.1)


def _saved(picture: Image.Image) -> bytes:
    picture.save(data := io.BytesIO(), "BMP")
    return data.getvalue()


if __name__ == "__main__":
    app()
