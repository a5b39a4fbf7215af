"""Five labs of generated leaves, through the same pipeline as real photos."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedleaf_client.data.dataset import read_dataset
from fedleaf_client.inspection.preview import preview
from fedleaf_common.config.recipe import load_recipe
from fedleaf_common.config.settings import Machine, Settings
from fedleaf_common.progress import Progress
from fedleaf_common.reports.page import render
from fedleaf_common.results import Results
from fedleaf_common.seeds import derive_seed
from fedleaf_common.storage import files
from fedleaf_simulations.demo.generated_leaves import Shape, Symptom, draw_leaf
from fedleaf_simulations.run_folder import RunFolder
from fedleaf_simulations.simulate import simulate

ROUNDS = 8
PHOTOS_FOLDER = "generated-photos"
_PER_CLASS = {"train": 16, "test": 8}

_YELLOW = (214, 200, 66)
_BROWN = (104, 62, 30)
_BLACK = (42, 32, 24)

LABS: dict[str, tuple[str, Shape, dict[str, Symptom]]] = {
    "jute": (
        "jute",
        Shape((72, 132, 52), 0.19, 0.35, teeth=26),
        {
            "cercospora_leaf_spot": Symptom("spots", _BROWN, 10, 5, _YELLOW),
            "golden_mosaic": Symptom("mottle", _YELLOW, 22),
        },
    ),
    "groundnut": (
        "groundnut",
        Shape((84, 140, 66), 0.29, 0.55),
        {
            "early_leaf_spot": Symptom("spots", _BROWN, 7, 7, _YELLOW),
            "late_leaf_spot": Symptom("spots", _BLACK, 12, 5),
            "rust": Symptom("spots", (190, 104, 36), 70, 2),
        },
    ),
    "cassava": (
        "cassava",
        Shape((54, 116, 58), 0.15, 0.6, lobes=7),
        {
            "bacterial_blight": Symptom("margin", _BROWN, radius=14),
            "brown_streak": Symptom("spots", _BROWN, 22, 3, _YELLOW),
            "mosaic": Symptom("mottle", (190, 206, 110), 28),
        },
    ),
    "jasmine": (
        "night jasmine",
        Shape((48, 102, 50), 0.28, 0.35, teeth=7),
        {
            "leaf_spot": Symptom("spots", _BLACK, 9, 6, _BROWN),
            "yellowing": Symptom("margin", _YELLOW, radius=50),
        },
    ),
    "plantifydr": (
        "tomato",
        Shape((78, 124, 70), 0.24, 0.4, teeth=12),
        {
            "bacterial_spot": Symptom("spots", _BLACK, 45, 2),
            "early_blight": Symptom("spots", _BROWN, 4, 11, _YELLOW),
            "late_blight": Symptom("margin", (84, 74, 56), radius=40),
        },
    ),
}


def run_demo(out: Path, machine: Machine, progress: Progress) -> Results:
    """Draw the labs and federate them. The leaves are the same every time, so a stopped demo resumes."""
    progress.note("The demo's leaves are GENERATED: fedleaf draws them, so its figures say nothing of real crops.")
    with tempfile.TemporaryDirectory() as scratch:
        with progress.bar("Drawing leaves", len(LABS)) as advance:
            for name, (crop, shape, symptoms) in LABS.items():
                draw_lab(Path(scratch, name), crop, shape, {"healthy": Symptom(), **symptoms}, _PER_CLASS)
                advance()
        settings = Settings(rounds=ROUNDS, **machine.model_dump(include=set(Machine.model_fields)))
        results = simulate([Path(scratch, name) for name in LABS], out, settings, progress, generated=True)
        shutil.copytree(scratch, out / PHOTOS_FOLDER, dirs_exist_ok=True)
        previews = {name: preview(read_dataset(Path(scratch, name), progress), load_recipe(name), 2) for name in LABS}
    files.write_atomically(RunFolder(out).report, render(results, previews).encode())
    return results


def draw_lab(
    root: Path, crop: str, shape: Shape, symptoms: Mapping[str, Symptom], per_class: Mapping[str, int]
) -> None:
    """Write `per_class[side]` generated leaves of each class to root/side/class, and a lab.toml."""
    for side, count in per_class.items():
        for label, symptom in symptoms.items():
            (root / side / label).mkdir(parents=True, exist_ok=True)
            for number in range(1, count + 1):
                rng = np.random.default_rng(derive_seed(root.name, side, label, number))
                draw_leaf(shape, symptom, rng).save(root / side / label / f"generated-{number:02}.jpg", quality=90)
    (root / "lab.toml").write_text(f'crop = "{crop}"\n')
