"""The one clock of a bench."""

import os
import time


def processor_seconds() -> float:
    """The processor time that this process has used since it began, with that of its threads and ended children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system
