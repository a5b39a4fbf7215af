"""Small labs of generated leaves, and ways to run them."""

import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from fedleaf_client.training.features import BackbonePool, FeatureExtractor
from fedleaf_common.config.ensemble_spec import EnsembleSpec
from fedleaf_common.config.settings import Settings
from fedleaf_common.progress import Progress
from fedleaf_common.seeds import derive_seed
from fedleaf_simulations.demo import run as demo
from fedleaf_simulations.demo.generated_leaves import Symptom
from fedleaf_simulations.runtime.in_process import InProcessGrid
from fedleaf_simulations.simulate import simulate

SHAPE = demo.LABS["groundnut"][1]
SYMPTOMS = {
    "Healthy Leaf": Symptom(),
    "black_spot": Symptom("spots", (20, 15, 10), 40, 14),
    "golden-mosaic": Symptom("mottle", (250, 220, 40), 9),
    "purple <b>$blotch$": Symptom("spots", (150, 30, 200), 40, 16),
    "=white mildew": Symptom("spots", (250, 250, 250), 40, 16),
}
CLASSES = list(SYMPTOMS)
MOBILENET = "mobilenetv3_large_100.ra_in1k"
RESNET = "resnet18.a1_in1k"


def make_lab(root, classes, train=8, test=4):
    """Draw a lab with so many generated leaves of each class, and return its folder."""
    demo.draw_lab(root, "testcrop", SHAPE, {name: SYMPTOMS[name] for name in classes}, {"train": train, "test": test})
    return root


def noise(*seed, side=24):
    """A picture of random pixels, the same for the same seed."""
    return Image.fromarray(
        np.random.default_rng(derive_seed(*seed)).integers(256, size=(side, side, 3), dtype=np.uint8)
    )


def put(path, picture=None):
    """Save a picture, by default one that no other path gets."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture or noise(str(path.parts[-4:]))).save(path, "PNG" if path.suffix == ".png" else "JPEG", quality=90)
    return path


def fill(root, counts):
    """Put `counts[folder]` pictures of noise in each folder under `root`."""
    for folder, count in counts.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            put(root / folder / f"{number}.png", noise(folder, number))
    return root


def small_recipe(path, *backbones, max_weights=None):
    """Write a recipe for pictures of 64 pixels, and return its path as text."""
    limit = f"max_weights = {max_weights}\n" if max_weights else ""
    members = [f'[[members]]\nbackbone = "{name}"\nsize = 64\n{limit}' for name in backbones or [MOBILENET]]
    path.write_text("".join(members))
    return str(path)


def extractor(recipe, cache, **settings):
    """A feature extractor with backbones of its own."""
    return FeatureExtractor(EnsembleSpec(recipe), BackbonePool(Settings(**settings), cache, Progress()))


def run(labs, out, recipe, start_from=None, **settings):
    """Simulate in this process. Add `export=False` and `alone=False` unless the test is about them."""
    return simulate(labs, out, Settings(recipe=recipe, **settings), Progress(), start_from=start_from)


@contextmanager
def captured():
    """The `requests` and `replies` that cross the Grid of the simulations in this block."""
    seen = SimpleNamespace(requests=[], replies=[])
    send = InProcessGrid.send_and_receive

    def capture(grid, messages, **options):
        seen.requests.extend(messages)
        for reply in send(grid, messages, **options):
            seen.replies.append(reply)
            yield reply

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InProcessGrid, "send_and_receive", capture)
        yield seen


def command(*arguments):
    """The words that run fedleaf in a fresh Python."""
    return [sys.executable, "-m", "fedleaf", *map(str, arguments)]


def cli(*arguments, **options):
    """Run fedleaf in a fresh Python. The `fedleaf` fixture saves that start."""
    return subprocess.run(command(*arguments), capture_output=True, text=True, check=False, **options)
