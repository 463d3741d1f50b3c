"""Defines the interface behind which each framework's way of logging lives."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from typing import ClassVar

from realplan.planner.diagnosis.logs.history import History, LoggedConfig
from realplan.planner.diagnosis.logs.scanning import Hit
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.base import PROGRAM, Dialect
from realplan.planner.frameworks.reading.command_line import settings_of

# It may be wrapped, as in np.float64(1.5). Digits that end a cut line are no number, because more may have followed.
NUMBER = r"(?:[a-z][\w.]{0,12}\()?(\d{1,7}(?:\.\d+|(?=[^\d.]))(?:e-\d+|e\+?0\d\b)?)(?![\de])"


class LogReader(ABC):
    """Reads the lines of one framework's log that have one of its `markers`, into `history`."""

    dialect: ClassVar[Dialect]
    markers: ClassVar[tuple[str, ...]]
    # What the lines that time a step look like, and how to get the config of a log that has none.
    step_lines: ClassVar[str]
    config_advice: ClassVar[str] = "give the launch script with --config SCRIPT"
    # Whether, in an asynchronous run, `gen` times only the trainer's wait for a batch.
    times_the_wait: ClassVar[bool] = True
    # Whether the old log-probabilities are part of `gen` in a log that has no timer for them.
    hides_logprobs_in_gen: ClassVar[bool] = False

    def __init__(self) -> None:
        self.history = History()
        # A GPU's whole memory, if the log prints it.
        self.device_gib: float | None = None

    @abstractmethod
    def read(self, hit: Hit) -> None: ...

    def finish(self) -> None:  # noqa: B027 (optional)
        """Take in what the last lines left open."""

    def implied(self, config: Config, stages_s: Mapping[str, float], notes: Notes) -> Settings:
        """Return the settings that account for work which the log shows, and its config does not ask for."""
        return {}

    def fork(self, config: Config) -> str | None:
        """Return the name of the fork that a config shows itself to be for."""
        return None

    def shared_devices(self, config: Config) -> int | None:
        """Return how many GPUs the run had, if its roles shared fewer than they are priced on."""
        return None


@lru_cache(maxsize=4)
def launch_in(dialect: Dialect, line: str) -> LoggedConfig | None:
    """Return the launch command on a line, as `set -x` and Ray print it. It is split into words, and never run."""
    try:
        words = shlex.split(line)
    except ValueError:
        words = line.split()
    settings = settings_of(dialect, words, Notes())
    return LoggedConfig(settings, tuple(words[words.index(settings[PROGRAM]) :])) if PROGRAM in settings else None
