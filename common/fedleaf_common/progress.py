"""Progress on stderr: bars in a terminal, and occasional plain lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from fedleaf_common.display import visible

_LOG_INTERVAL_S = 15


class Advance(Protocol):
    def __call__(self, steps: int = 1) -> None: ...


class Progress:
    def __init__(self, *, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._logged_at = time.monotonic()
        self._bars = Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=not self._console.is_terminal,
        )

    def note(self, text: str) -> None:
        """Print a line. It may quote another machine, so nothing in it can steer the terminal."""
        self._console.print(visible(text))

    @contextmanager
    def bar(self, description: str, total: int, done: int = 0) -> Iterator[Advance]:
        """Show a bar while the block runs, and yield the function that moves it on. Bars may nest."""
        task_id = self._bars.add_task(visible(description), total=total, completed=done)
        task = self._bars.tasks[-1]

        def advance(steps: int = 1) -> None:
            self._bars.advance(task_id, steps)
            overdue = time.monotonic() - self._logged_at > _LOG_INTERVAL_S
            if overdue and task.time_remaining and not self._console.is_terminal:
                self._logged_at = time.monotonic()
                minutes, seconds = divmod(int(task.time_remaining), 60)
                self.note(f"{description}: {task.percentage:.0f}%, {minutes}:{seconds:02} left")

        self._bars.start()
        try:
            yield advance
        finally:
            self._bars.remove_task(task_id)
            if not self._bars.tasks and self._console.is_terminal:
                self._bars.stop()
