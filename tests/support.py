"""Small labs of generated leaves, and ways to run them."""

import subprocess
import sys

import numpy as np
from PIL import Image

from fedleaf_client.training.features import BackbonePool, FeatureExtractor
from fedleaf_common.config.ensemble_spec import EnsembleSpec
from fedleaf_common.config.settings import Settings
from fedleaf_common.progress import Progress
from fedleaf_common.seeds import derive_seed
from fedleaf_simulations.demo import run as demo
from fedleaf_simulations.demo.generated_leaves import Symptom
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
MOBILENET, RESNET = "mobilenetv3_large_100.ra_in1k", "resnet18.a1_in1k"


def make_lab(root, classes, train=8, test=4):
    demo.draw_lab(root, "testcrop", SHAPE, {name: SYMPTOMS[name] for name in classes}, {"train": train, "test": test})
    return root


def noise(*seed, side=24):
    return Image.fromarray(
        np.random.default_rng(derive_seed(*seed)).integers(256, size=(side, side, 3), dtype=np.uint8)
    )


def put(path, picture=None):
    """Save a picture, by default one that no other path gets."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (picture or noise(str(path.parts[-4:]))).save(path, "PNG" if path.suffix == ".png" else "JPEG", quality=90)
    return path


def fill(root, counts):
    for folder, count in counts.items():
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            put(root / folder / f"{number}.png", noise(folder, number))
    return root


def small_recipe(path, *backbones):
    path.write_text("".join(f'[[members]]\nbackbone = "{name}"\nsize = 64\n' for name in backbones or [MOBILENET]))
    return str(path)


def extractor(recipe, cache, **settings):
    return FeatureExtractor(EnsembleSpec(recipe), BackbonePool(Settings(**settings), cache, Progress()))


def run(labs, out, recipe, start_from=None, **settings):
    return simulate(labs, out, Settings(recipe=recipe, **settings), Progress(), start_from=start_from)


def command(*arguments):
    return [sys.executable, "-m", "fedleaf", *map(str, arguments)]


def cli(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, check=False, **options)
