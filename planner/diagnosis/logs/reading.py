"""Reads a console log in one pass, and finds out on the way whose it is."""

import re
from dataclasses import dataclass
from pathlib import Path

from realplan.planner.diagnosis.logs.areal import ArealLog
from realplan.planner.diagnosis.logs.base import LogReader
from realplan.planner.diagnosis.logs.scanning import Scanner, opened
from realplan.planner.diagnosis.logs.slime import SlimeLog
from realplan.planner.diagnosis.logs.verl import VerlLog
from realplan.planner.errors import InputError
from realplan.planner.report.terminal import printable

_ERROR = re.compile(r"\b(?:[A-Z]\w{0,40})?(?:Error|Exception): .{1,160}")


@dataclass(frozen=True)
class Log:
    path: Path
    reader: LogReader
    # The last Python error after the last line that was of use, if any.
    error: str | None


def read_log(path: Path) -> Log:
    """Return a log that has at least one finished step, or raise an `InputError` with the cause."""
    readers: list[LogReader] = [VerlLog(), SlimeLog(), ArealLog()]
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
    errors = _ERROR.findall(re.split(r"timing_s/step:|perf/train_time|timeperf/", scanner.ending)[-1])
    error = errors[-1].strip() if errors else None
    if found := next((reader for reader in readers if reader.history.has_steps), None):
        return Log(path, found, error)
    ending = f"; its last error is: {printable(error)}" if error else ""
    raise InputError(f"{path}: {_cause(readers, scanner.ending)}{ending}")


def _cause(readers: list[LogReader], ending: str) -> str:
    if not ending.strip():
        return "is empty"
    if reader := next((reader for reader in readers if reader.history.config), None):
        return f"has the config of a {reader.dialect.title} run, but no finished step, which is {reader.step_lines}"
    if ending.count("\ufffd") + ending.count("\0") > len(ending) / 10:
        return "is not text; unpack it if it is an archive, and give the console's output"
    lines = "; ".join(f"{reader.dialect.title}: {reader.step_lines}" for reader in readers)
    return f"has no finished step of a known framework ({lines}); for a run of realplan, give its folder"
