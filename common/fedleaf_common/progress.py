"""How work reports on itself: lines through `logging`, and bars on stderr."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from rich.console import Console, ConsoleRenderable
from rich.logging import RichHandler
from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars
from rich.text import Text

from fedleaf_common.display import visible

LOGGER = logging.getLogger("fedleaf")
"""Where the Python API reports. It has no handler, so Python shows its warnings unless the program says otherwise."""

_LOG_INTERVAL_S = 15


class Advance(Protocol):
    """Moves a bar on."""

    def __call__(self, steps: int = 1) -> None: ...


class _BareHandler(RichHandler):
    """Rich's handler, which keeps lines clear of the bars, without its columns for time, level and source."""

    def render(self, *, record: logging.LogRecord, **_: Any) -> ConsoleRenderable:
        return Text(visible(self.format(record)))


_CONSOLE = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_COMMAND_LOGGER = LOGGER.getChild("command")
_COMMAND_LOGGER.addHandler(_BareHandler(console=_CONSOLE))
_COMMAND_LOGGER.setLevel(logging.INFO)
_COMMAND_LOGGER.propagate = False


class Progress:
    """Reports to `logger`, which by default is the command's and writes to stderr.

    Bars show in a terminal if the logger takes INFO. Elsewhere an occasional line stands for them.
    """

    def __init__(self, logger: logging.Logger = _COMMAND_LOGGER, *, quiet: bool = False) -> None:
        self._logger = logger
        self._quiet = quiet
        self._logged_at = time.monotonic()
        self._shows_bars = not quiet and _CONSOLE.is_terminal and logger.isEnabledFor(logging.INFO)
        self._bars = Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=_CONSOLE,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=not self._shows_bars,
        )

    def note(self, text: str) -> None:
        """Log a line on how the work is going."""
        self._log(logging.INFO, text)

    def warn(self, text: str) -> None:
        """Log a line on something that bears on the result."""
        self._log(logging.WARNING, text)

    def error(self, text: str, error: BaseException) -> None:
        """Log an error that nobody foresaw, with its traceback."""
        self._log(logging.ERROR, text, error)

    @contextmanager
    def bar(self, description: str, total: int, done: int = 0) -> Iterator[Advance]:
        """Show a bar while the block runs, and yield the function that moves it on. Bars may nest."""
        task_id = self._bars.add_task(visible(description), total=total, completed=done)
        task = self._bars.tasks[-1]

        def advance(steps: int = 1) -> None:
            self._bars.advance(task_id, steps)
            overdue = time.monotonic() - self._logged_at > _LOG_INTERVAL_S
            if overdue and task.time_remaining and not self._shows_bars:
                self._logged_at = time.monotonic()
                minutes, seconds = divmod(int(task.time_remaining), 60)
                self.note(f"{description}: {task.percentage:.0f}%, {minutes}:{seconds:02} left")

        self._bars.start()
        try:
            yield advance
        finally:
            self._bars.remove_task(task_id)
            if self._shows_bars and not self._bars.tasks:
                self._bars.stop()

    def _log(self, level: int, text: str, error: BaseException | None = None) -> None:
        """The text may quote another machine, so whatever could steer a terminal is escaped."""
        if not self._quiet:
            self._logger.log(level, visible(text), exc_info=error)
