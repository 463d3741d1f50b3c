"""Collects a run's steps and its config in the order of its log, through restarts."""

import re
from collections import OrderedDict
from dataclasses import dataclass

from realplan.planner.frameworks.config import Settings

# Older steps are only counted, which bounds the memory.
MOST_STEPS = 50_000

# Settings that differ between two starts of one job.
_BOOKKEEPING = re.compile(
    r"(experiment|trial|project)_name|resume|recover|wandb|seed|_dir$|^(load|save)$|start-rollout|total_|num-rollout"
    r"|[-_](port|addr|ip)$"
)

Metrics = dict[str, float]


@dataclass(slots=True)
class Step:
    """Holds what was logged of a step, by verl's names. Timers go without their `timing_s/`."""

    number: int
    metrics: Metrics
    # The first step after a start compiles kernels and fills caches.
    warms_up: bool = False


@dataclass(frozen=True)
class LoggedConfig:
    """Holds a config that a log shows: a dump of all its settings, or the `words` of its launch command."""

    settings: Settings
    words: tuple[str, ...] = ()

    def differences(self, other: "LoggedConfig") -> list[str]:
        ours, theirs = self.settings, other.settings
        if ours == theirs:
            return []
        # A command says nothing about the defaults that a dump lists, and has its values as text.
        keys = ours.keys() | theirs.keys() if bool(self.words) == bool(other.words) else ours.keys() & theirs.keys()
        changed = (key for key in keys if str(ours.get(key)).lower() != str(theirs.get(key)).lower())
        return sorted(key for key in changed if not _BOOKKEEPING.search(key))


class History:
    """Keeps the steps under the last config that made any. Of a step that a restart repeats, the later one stays."""

    def __init__(self) -> None:
        self._steps: OrderedDict[int, Step] = OrderedDict()
        self._config: LoggedConfig | None = None
        self._next_config: LoggedConfig | None = None
        self.restarts = self.forgotten = 0
        # The settings that a restart changed, and how many steps before it are left out.
        self.changed: list[str] = []
        self.under_other_configs = 0

    @property
    def config(self) -> LoggedConfig | None:
        return self._config or self._next_config

    @property
    def steps(self) -> list[Step]:
        return [step for step in self._steps.values() if "step" in step.metrics]

    @property
    def has_steps(self) -> bool:
        return any("step" in step.metrics for step in self._steps.values())

    def configure(self, config: LoggedConfig) -> None:
        """Note a config. It counts once a step follows, since a restart may die before its first."""
        self._next_config = config

    def add(self, number: int, metrics: Metrics) -> None:
        """Note some metrics of a step, which may come in several lines, or twice."""
        if metrics.get("step") == 0:
            return
        steps = self._steps
        if (known := steps.get(number)) and not self._next_config and _agree(known.metrics, metrics):
            known.metrics |= metrics
            return
        starts = not steps or bool(self._next_config) or number <= next(reversed(steps))
        if starts:
            self._start_at(number)
        steps[number] = Step(number, metrics, starts)
        if len(steps) > MOST_STEPS:
            steps.popitem(last=False)
            self.forgotten += 1

    def _start_at(self, number: int) -> None:
        steps = self._steps
        self.restarts += bool(steps)
        if self._config and self._next_config and (changed := self._config.differences(self._next_config)):
            self.changed = changed
            self.under_other_configs += len(self.steps) + self.forgotten
            steps.clear()
        while steps and next(reversed(steps)) >= number:
            steps.popitem()
        if not steps:
            self.forgotten = 0
        self._config, self._next_config = self._next_config or self._config, None


def _agree(known: Metrics, metrics: Metrics) -> bool:
    return all(known[key] == metrics[key] for key in ("step", "gen") if key in known and key in metrics)
