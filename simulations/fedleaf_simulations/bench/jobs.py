"""Running the jobs of a bench side by side, each in a fresh process with empty caches."""

import os
import subprocess
import sys
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

from fedleaf_common.errors import FedleafError
from fedleaf_common.progress import Progress


class Jobs:
    """The means to run jobs on the task in `folder`, where they also leave their results.

    Each job computes with `threads` threads, and waits its turn until the machine has that many cores for it.
    """

    def __init__(self, folder: Path, threads: int, progress: Progress) -> None:
        self.folder = folder
        self._threads = threads
        self._progress = progress
        self._turns = threading.Semaphore(max(1, _cores() // threads))
        self._stopped = False

    def run(self, title: str, module: str, function: str, *arguments: object) -> None:
        """Call a function of this package with the folder and the arguments as text, and wait for its end."""
        command = [sys.executable, "-P", "-m", __package__, module, function, self.folder, *arguments]
        with self._turns, TemporaryDirectory(dir=self.folder) as cache:
            if not self._stopped:
                self._progress.note(title)
                ended = subprocess.run(
                    list(map(str, command)), stdout=subprocess.DEVNULL, env=self._environment(cache), check=False
                )
                if not ended.returncode:
                    return
                self.stop()
        raise FedleafError("A part of the bench failed, as shown above. Fix that cause, and run it again.")

    def stop(self) -> None:
        """Start no more jobs."""
        self._stopped = True

    def _environment(self, cache: str) -> dict[str, str]:
        """Threads sleep while they wait, since spinning would count as processor time."""
        threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(self._threads))
        return os.environ | threads | {"OMP_WAIT_POLICY": "PASSIVE", "FEDLEAF_CACHE": cache}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
