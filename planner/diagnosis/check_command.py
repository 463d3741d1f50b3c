"""Writes the `check` command that reads a config as a diagnosis did."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from realplan.planner.io.quoting import as_argument, command_line

SOME_CORRECTION = Path("correction.json")


class CheckCommand(NamedTuple):
    # The file that has the config. Without one, the settings are the whole launch.
    source: Path | None
    options: Sequence[str]
    settings: Sequence[str]

    def line(self, profile: Path) -> str:
        source = []
        if self.source:
            # A pipe cannot be read again.
            source = [as_argument(self.source) if self.source.is_file() else "SCRIPT"]
        correction = ["--profile", as_argument(profile)]
        return command_line(["realplan", "check", *source, *self.options, *correction, "--", *self.settings])
