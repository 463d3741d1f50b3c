"""Defines the command line. Each command imports what it needs itself, which keeps `--help` quick."""

import gc
import io
import logging
import signal
import sys
from typing import Annotated

import typer

from realplan.cli import diagnosing, frameworks, running, searching, starting, viewing
from realplan.cli.shared import say
from realplan.planner import __version__
from realplan.planner.errors import RealplanError
from realplan.planner.io.streams import outlast

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command()(starting.init)
app.command()(running.profile)
app.command()(searching.search)
app.command()(searching.update)
app.command()(viewing.show)
app.command()(running.rehearse)
app.command()(running.run)
app.command()(running.save_actor)
app.command()(searching.sweep)
app.command()(frameworks.check)
app.command()(frameworks.export)
app.command()(diagnosing.diagnose)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"realplan {__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A plan compiler for RLHF: profile layers, search for the fastest plan that fits, and run it on Megatron Core."""


class _Notices(logging.Handler):
    """Looks the stream up each time, because a spinner replaces it while it turns."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), sys.stderr if record.levelno >= logging.WARNING else sys.stdout)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    outlast("stderr")
    logger = logging.getLogger("realplan")
    logger.handlers, logger.propagate = [_Notices()], False
    logger.setLevel(logging.INFO)
    gc.set_threshold(50_000)  # At the usual 700, collections walk numba's many objects again and again.
    # Leaving by an exception lets the launcher stop its workers.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="realplan")
    except RealplanError as error:
        say(f"error: {error}", sys.stderr)
        sys.exit(error.exit_status)
    finally:
        gc.freeze()  # Python's last collection would spend tenths of a second on numba's objects.
