"""Reads a console log in one pass, and finds out on the way whose it is."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from realplan.planner.diagnosis.logs.areal import ArealLog
from realplan.planner.diagnosis.logs.base import LogReader
from realplan.planner.diagnosis.logs.history import LoggedConfig
from realplan.planner.diagnosis.logs.scanning import Scanner, opened
from realplan.planner.diagnosis.logs.slime import SlimeLog
from realplan.planner.diagnosis.logs.verl import VerlLog
from realplan.planner.errors import InputError
from realplan.planner.report.terminal import printable

_ERROR = re.compile(r"\b(?:[A-Z]\w{0,40})?(?:Error|Exception): .{1,160}")

_LOG_SUFFIXES = {".log", ".out", ".txt"}


@dataclass(frozen=True)
class Log:
    path: Path
    reader: LogReader
    # The last Python error after the last line that was of use, if any.
    error: str | None


def read_log(path: Path) -> Log:
    """Return a log that has at least one finished step, or raise an `InputError` with the cause."""
    readers = _readers()
    ending = _scan(path, readers)
    errors = _ERROR.findall(re.split(r"timing_s/step:|perf/train_time|timeperf/", ending)[-1])
    error = errors[-1].strip() if errors else None
    if found := next((reader for reader in readers if reader.history.has_steps), None):
        return Log(path, found, error)
    last_error = f"; its last error is: {printable(error)}" if error else ""
    raise InputError(f"{path}: {_cause(readers, ending)}{last_error}")


def read_config(path: Path, kind: type[LogReader]) -> LoggedConfig:
    """Return the config in another log of the same run, such as W&B's debug.log."""
    reader = kind()
    _scan(path, [reader])
    if not reader.history.config:
        raise InputError(f"{path}: has no whole config of {reader.dialect.title}; {reader.config_advice}")
    return reader.history.config


def reader_if_log(path: Path) -> LogReader | None:
    """Return what a file shows if it has a log's name, and a finished step or a config."""
    if not (_LOG_SUFFIXES & {*map(str.lower, path.suffixes)} and os.path.isfile(path)):  # noqa: PTH113 (Path's raises)
        return None
    readers = _readers()
    _scan(path, readers)
    found = [reader for reader in readers if reader.history.has_steps]
    # A text file with only a launch may as well be a script.
    if path.suffix.lower() != ".txt":
        found += [reader for reader in readers if reader.history.config]
    return found[0] if found else None


def _readers() -> list[LogReader]:
    return [VerlLog(), SlimeLog(), ArealLog()]


def _scan(path: Path, readers: list[LogReader]) -> str:
    """Give each reader the lines that have its markers, and return the log's ending."""
    by_marker = {marker: reader for reader in readers for marker in reader.markers}

    def markers() -> tuple[str, ...]:
        """Return all the markers, until a step has shown whose log it is."""
        return next((reader.markers for reader in readers if reader.history.has_steps), tuple(by_marker))

    with opened(path) as file:
        scanner = Scanner(file, markers)
        for hit in scanner:
            by_marker[hit.marker].read(hit)
    for reader in readers:
        reader.finish()
    return scanner.ending


def _cause(readers: list[LogReader], ending: str) -> str:
    if not ending.strip():
        return "is empty"
    if reader := next((reader for reader in readers if reader.history.config), None):
        return f"has the config of a run of {reader.dialect.title}, but no finished step, which is {reader.step_lines}"
    if ending.count("\ufffd") + ending.count("\0") > len(ending) / 10:
        return "is not UTF-8 text; unpack it if it is an archive, or save it as UTF-8"
    lines = "; ".join(f"{reader.dialect.title}: {reader.step_lines}" for reader in readers)
    return f"has no finished step of a known framework ({lines}); for a run of realplan, give its folder"
