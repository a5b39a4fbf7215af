"""The figures on reading photos in docs/benchmarks.md. Large sets are generated from the real photos in LEAVES.

python -m benchmarks.photos copies|inspect|phone|scale LEAVES OUT
"""

import io
import json
import os
import random
import shutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import typer
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.measuring import measure
from fedleaf_client.data import duplicates, signatures
from fedleaf_client.data.decoding.decode import decode, to_input

app = typer.Typer(add_completion=False)

_CLASSES = 37
_COPY_EVERY = 10
_CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "flipped": ImageOps.mirror,
    "turned": lambda picture: picture.transpose(Image.Transpose.ROTATE_90),
    "squeezed to 128 pixels": lambda picture: picture.resize((128, 128)),
    "a quarter brighter": lambda picture: ImageEnhance.Brightness(picture).enhance(1.25),
    "turned by 30 degrees": lambda picture: picture.rotate(30, Image.Resampling.BILINEAR),
    "cropped by 2%": lambda picture: ImageOps.crop(picture, (picture.width // 100, picture.height // 100)),
    "cropped by 10%": lambda picture: ImageOps.crop(picture, (picture.width // 20, picture.height // 20)),
}


@app.command("copies")
def find_copies(leaves: Path) -> None:
    """The share of altered copies of every tenth real photo that are found, and the groups among the photos alone."""
    paths = sorted(leaves.rglob("*.jpg"))
    seen = [signatures.look_of(decode(path, signatures.SIDE)) for path in paths]
    names = [f"{index:032}" for index in range(len(paths))]
    figures: dict[str, float] = {"photos": len(paths), "pictures": len({*duplicates.originals(names, seen).values()})}
    for change, apply in _CHANGES.items():
        made = {
            f"copy {name}": _saved(apply(Image.open(path))) for name, path in zip(names[::10], paths[::10], strict=True)
        }
        found = duplicates.originals([*names, *made], [*seen, *map(signatures.look_of, made.values())])
        figures[change] = round(float(np.mean([found[name] == found[f"copy {name}"] for name in names[::10]])), 3)
    print(json.dumps(figures))


@app.command()
def inspect(leaves: Path, out: Path, photos: int = 125_000) -> None:
    """`fedleaf inspect` on a quarter of the photos and on all, and again with nothing changed."""
    os.environ["FEDLEAF_CACHE"] = str(out / "cache")
    shutil.rmtree(out / "cache", ignore_errors=True)
    for name, count in (("quarter", photos // 4), ("all", photos), ("again", photos)):
        folder = _generate(leaves, out / f"photos-{count}", count)
        with (out / "found.json").open("w") as file:
            cost = measure(["-m", "fedleaf", "inspect", folder, "--json", "--out", out / "page.html"], file)
        groups = [
            {Path(path).stem for path in same} for same in json.loads((out / "found.json").read_text())["duplicates"]
        ]
        right = sum(len({stem.removesuffix("-copy") for stem in same}) == 1 for same in groups)
        found = {"planted": len(range(1, count, _COPY_EVERY)), "found": right, "false": len(groups) - right}
        print(json.dumps({"run": name, "photos": count} | cost._asdict() | found))


@app.command()
def phone(leaves: Path, out: Path) -> None:
    """12-megapixel JPEGs, tiled from real photos at their own scale so that they hold as much detail."""
    paths = sorted(leaves.rglob("*.jpg"))
    rng = random.Random(0)
    out.mkdir(parents=True, exist_ok=True)
    readers: dict[str, Callable[[Path], object]] = {
        "full_ms": lambda path: to_input(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), 224),
        "ours_ms": lambda path: to_input(decode(path, 224), 224),
    }
    for zoom in (1, 2, 4):
        times: dict[str, list[float]] = {name: [] for name in readers}
        for number in range(8):
            sheet = Image.new("RGB", (4000 // zoom, 3000 // zoom))
            path = out / f"{zoom}-{number}.jpg"
            for corner in ((x, y) for x in range(0, sheet.width, 224) for y in range(0, sheet.height, 224)):
                sheet.paste(Image.open(rng.choice(paths)), corner)
            sheet.resize((4000, 3000), Image.Resampling.LANCZOS).save(path, quality=92)
            for name, read in [*readers.items()] * 3:
                started = time.perf_counter()
                read(path)
                times[name].append(1000 * (time.perf_counter() - started))
        figures = {name: round(median(values), 1) for name, values in times.items()}
        size = round(sum(path.stat().st_size for path in out.glob(f"{zoom}-*")) / 8e6, 1)
        print(json.dumps({"megabytes": size, **figures, "speedup": round(figures["full_ms"] / figures["ours_ms"], 1)}))


@app.command()
def scale(leaves: Path, out: Path, labs: int = 1, each: int = 10_000, recipe: str = "fast") -> None:
    """`fedleaf simulate` on so many labs of generated photos: with a cold cache, and again with a tenth more photos.

    The second run's cache lacks only the new photos. A third repeats it with a full cache, and so has no passes.
    """
    os.environ["FEDLEAF_CACHE"] = str(out / "cache")
    site = _generate(leaves, out / "site", labs * each, classes=6)
    costs = {}
    for season in ("first", "second", "without passes"):
        options: list[object] = ["--recipe", recipe, "--labs-per-site", labs, "--out", out / season]
        if season == "second":
            more = _generate(leaves, out / "more", labs * each // 10, first=labs * each, classes=6)
            for photo in more.glob("*/*"):
                photo.rename(site / photo.parent.name / f"new-{photo.name}")
        if season != "first":
            options += ["--from", out / "first"]
        costs[season] = measure(["-m", "fedleaf", "simulate", site, *options])._asdict()
        for model in (out / season).glob("labs/*/model.onnx"):
            model.unlink()
    print(json.dumps(costs))


def _generate(leaves: Path, folder: Path, count: int, first: int = 0, classes: int = _CLASSES) -> Path:
    """In a process of its own: Linux counts this one's peak memory in that of every command that it starts."""
    if not folder.exists():
        with ProcessPoolExecutor(1) as pool:
            pool.submit(_write, leaves, folder, count, first, classes).result()
    return folder


def _write(leaves: Path, folder: Path, count: int, first: int, classes: int) -> None:
    """Each picture blends crops of two real photos. Every tenth is a turned, smaller copy of the one before it."""
    sources = [Image.open(path).resize((384, 384)) for path in sorted(leaves.rglob("*.jpg"))[::2]]
    for label in range(classes):
        (folder / f"class {label}").mkdir(parents=True)

    def write(number: int) -> None:
        is_copy = number % _COPY_EVERY == 1
        original = number - 1 if is_copy else number
        picture = _blend(sources, first + original)
        name = f"{original}.jpg"
        if is_copy:
            picture = picture.transpose(Image.Transpose.ROTATE_90).resize((200, 200))
            name = f"{original}-copy.jpg"
        picture.save(folder / f"class {original % classes}" / name, quality=80)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, range(count)))


def _blend(sources: Sequence[Image.Image], seed: int) -> Image.Image:
    rng = random.Random(seed)
    corners = [(rng.randrange(128), rng.randrange(128)) for _ in range(2)]
    first, second = (rng.choice(sources).crop((x, y, x + 256, y + 256)) for x, y in corners)
    return Image.blend(first, second, 0.5)


def _saved(picture: Image.Image) -> Image.Image:
    picture.save(data := io.BytesIO(), "JPEG", quality=75)
    return Image.open(data)


if __name__ == "__main__":
    app()
