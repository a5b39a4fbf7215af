"""One job of a bench, which imports only what it needs itself: MODULE FUNCTION FOLDER [ARGUMENT...]."""

import gc
import importlib
import sys
from pathlib import Path

gc.set_threshold(50_000)  # As the command does. The peers gain from it too.
module, function, folder, *arguments = sys.argv[1:]
getattr(importlib.import_module(f"{__package__}.{module}"), function)(Path(folder), *arguments)
