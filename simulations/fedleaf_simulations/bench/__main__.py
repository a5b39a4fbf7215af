"""One side, which imports only what it needs itself: SIDE TASK FOLDER STARTED [RATE]."""

import importlib
import sys
from pathlib import Path

from fedleaf_common.storage import files
from fedleaf_simulations.bench.records import Task

side, task, folder, *numbers = sys.argv[1:]
importlib.import_module(f"{__package__}.{side}").run(files.load(Task, Path(task)), Path(folder), *map(float, numbers))
