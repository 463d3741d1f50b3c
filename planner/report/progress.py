"""Shows one line that says what a long command is doing."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from realplan.planner.report.terminal import printable

Status = Callable[[str], None]

_LOG_EVERY_S = 5.0


def no_status(text: str) -> None:
    """Keep quiet."""


@contextmanager
def status_line(console: Console) -> Iterator[Status]:
    """Show the status as a spinner on a terminal.

    In a log, a line when the activity changes, and every few seconds within one.
    """
    if console.is_terminal:
        with console.status("") as spinner:
            yield lambda text: spinner.update(Text(printable(text)))
        return
    last_activity, last_s = "", 0.0

    def log(text: str) -> None:
        nonlocal last_activity, last_s
        activity = text.partition(":")[0]
        if activity != last_activity or time.monotonic() - last_s >= _LOG_EVERY_S:
            last_activity, last_s = activity, time.monotonic()
            console.print(Text(printable(text)), soft_wrap=True)

    yield log
