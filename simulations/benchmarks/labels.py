"""How the time to read labels grows, for docs/benchmarks.md. The photos are empty files, since none is decoded.

python -m benchmarks.labels OUT
"""

import json
import random
import string
import time
from collections.abc import Callable
from pathlib import Path

import openpyxl
import typer

from fedleaf_client.data import near_misses
from fedleaf_client.data.labels.layout import read_layout

_SIZES = (400, 10_000, 100_000)


def main(out: Path) -> None:
    """Time the reading of tables of three sizes, and the search for near misses among class names."""
    seconds = {}
    for rows in _SIZES:
        # Every folder repeats the same twenty names, and the table has another machine's paths.
        lab = out / str(rows)
        table = [["photo", "label"]]
        for number in range(rows):
            photo = lab / f"visit {number // 20}" / f"IMG_{number % 20}.jpg"
            photo.parent.mkdir(parents=True, exist_ok=True)
            photo.touch()
            table.append([f"D:\\field\\{photo.parent.name}\\{photo.name}", f"disease {number % 7}"])
        (lab / "labels.csv").write_text("".join(f"{photo},{label}\n" for photo, label in table))
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        for row in table:
            sheet.append(row)
        book.save(lab / "labels.xlsx")
        for name in ("labels.csv", "labels.xlsx"):
            seconds[f"{rows} rows of {name}"] = _timed(read_layout, lab / name)
    rng = random.Random(0)
    for count in (500, 1000, 2000):
        names = [" ".join("".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(3)) for _ in range(count)]
        seconds[f"near misses among {count} classes"] = _timed(near_misses.near, names, names)
    print(json.dumps(seconds, indent=1))


def _timed(work: Callable[..., object], *arguments: object) -> float:
    started = time.process_time()
    work(*arguments)
    return round(time.process_time() - started, 3)


if __name__ == "__main__":
    typer.run(main)
