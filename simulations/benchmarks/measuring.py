"""The time and memory of a command, for the benchmarks."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import IO, NamedTuple


class Cost(NamedTuple):
    """What a process took: time by the clock, time on all cores, and its peak memory."""

    seconds: float
    cpu_seconds: float
    peak_gb: float


def measure(arguments: Sequence[object], out: IO[str] = sys.stderr) -> Cost:
    """Run Python with these arguments in a fresh process."""
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=out)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(os.waitstatus_to_exitcode(status))
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    return Cost(round(time.monotonic() - started, 2), round(usage.ru_utime + usage.ru_stime, 1), round(peak, 2))
