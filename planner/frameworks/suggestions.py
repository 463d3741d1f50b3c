"""Finds the smallest changes to a config that make it run, or run faster.

Each is found by reading the changed config.
"""

import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from realplan.planner.cost.step.prediction import LEAST_SAFE_SHARE
from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Settings
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.export import changed_experiment
from realplan.planner.frameworks.reading.command_line import words_of
from realplan.planner.frameworks.reading.plan_cache import PlanCache
from realplan.planner.frameworks.reading.reader import Facts, Reading, read

# A smaller gain is within the cost model's error.
WORTHWHILE_GAIN = 0.03
_MOST_MOVES, _MOST_DOUBLINGS, _STARTS, _SHOWN = 8, 4, 3, 2


@dataclass(frozen=True)
class Trial:
    changes: Settings
    reading: Reading

    def trouble(self, room: float = 1.0) -> tuple[float, float]:
        """Count the rules broken, and memory beyond `room` as a share of the limit, summed over calls."""
        notes, plan = self.reading.notes, self.reading.plan
        if not plan:
            return len(notes.violations) + 100, math.inf
        predicted = plan.predict()
        peaks = (predicted.peak_memory_gib, *(call.peak_memory_gib for call in predicted.calls.values()))
        excess = [peak / predicted.memory_limit_gib - room for peak in peaks]
        # The job's margin is that of a device. A host keeps only a little free.
        host_room = max(room, 1 - LEAST_SAFE_SHARE)
        excess.append(predicted.peak_host_memory_gib / predicted.host_memory_limit_gib - host_room)
        return len(notes.violations), sum(max(0.0, share) for share in excess) + bool(notes.starved)

    @property
    def works(self) -> bool:
        return self.trouble() == (0, 0)

    @property
    def step_s(self) -> float:
        return self.reading.plan.predict().step_s if self.reading.plan else math.inf

    @property
    def devices(self) -> int:
        return self.reading.job.cluster.devices

    @property
    def fullness(self) -> float:
        assert self.reading.plan
        return self.reading.plan.predict().peak_memory_gib / self.reading.plan.predict().memory_limit_gib


@dataclass
class Adviser:
    dialect: Dialect
    config: Config
    facts: Facts
    reading: Reading
    _tried: dict[str, Trial | None] = field(default_factory=dict)
    _plans: PlanCache = field(default_factory=PlanCache)

    def suggestions(self) -> list[Trial]:
        """Return the changes to suggest, the smallest first.

        There are none for a config that works and is nearly as fast as its neighbours. A faster one leaves the
        job's margin free, or else as much as the config does.
        """
        start = Trial({}, self.reading)
        if start.works:
            found = [trial for trial in self._faster(start) if self._gains(trial, start)][:_SHOWN]
        else:
            found = self._repairs(start, self._room) or self._last_resorts(start)
        if best := min(found, key=lambda trial: trial.step_s, default=start if start.works else None):
            fastest = self._walk(best, lambda trial: next(iter(self._faster(trial)), None))
            if self._gains(fastest, best):
                found.append(fastest)
        return found

    @property
    def _room(self) -> float:
        """Return the share of a device that a suggestion may fill."""
        return 1 - self.reading.job.cluster.memory_margin

    @staticmethod
    def _gains(trial: Trial, over: Trial) -> bool:
        return trial.step_s < over.step_s * (1 - WORTHWHILE_GAIN)

    def _try(self, changes: Settings) -> Trial | None:
        changes = {key: value for key, value in changes.items() if self.config.differs(key, value)}
        if (key := repr(sorted(changes.items()))) not in self._tried:
            self._tried[key] = self._trial(changes)
        return self._tried[key]

    def _trial(self, changes: Settings) -> Trial | None:
        """Try some changes. Return None if the version lacks them, or they alter the experiment or what is modelled."""
        config = self.config.changed(changes)
        if not all(self.dialect.has_key(key, config) for key in changes):
            return None
        try:
            reading = self._plans.shared(read(self.dialect, config, self.facts))
        except InputError:
            return None
        before = self.reading
        is_same = not changed_experiment(before.job, reading.job) or bool(before.notes.violations)
        is_modelled = reading.notes.unmodelled.keys() <= before.notes.unmodelled.keys() or not before.plan
        return Trial(changes, reading) if is_same and is_modelled else None

    def _moves(self, trial: Trial) -> list[Settings]:
        try:
            return list(self.dialect.moves(self.config.changed(trial.changes), trial.reading.job))
        except InputError:
            return []

    def _neighbours(self, trial: Trial) -> list[Trial]:
        tried = (self._try(trial.changes | move) for move in self._moves(trial))
        distinct = {repr(sorted(other.changes.items())): other for other in tried if other}
        return [other for other in distinct.values() if other.changes != trial.changes]

    def _faster(self, trial: Trial) -> list[Trial]:
        """Return the trials that are faster than this one, the fastest first and each with keys of its own."""
        room = max(self._room, trial.fullness)
        working = (other for other in self._neighbours(trial) if other.works and other.fullness <= room)
        return _one_of_a_kind([other for other in working if other.step_s < trial.step_s * (1 - WORTHWHILE_GAIN / 3)])

    def _easier(self, trial: Trial, room: float) -> list[Trial]:
        if not any(trouble := trial.trouble(room)):
            return []
        easier = [other for other in self._neighbours(trial) if other.trouble(room) < trouble]
        return sorted(easier, key=lambda other: (other.trouble(room), other.step_s))

    @staticmethod
    def _walk(trial: Trial, step: Callable[[Trial], Trial | None]) -> Trial:
        for _ in range(_MOST_MOVES):
            if not (following := step(trial)):
                break
            trial = following
        return trial

    def _repairs(self, start: Trial, room: float, starts: int = _STARTS) -> list[Trial]:
        easier = self._easier(start, room)
        if at_once := [trial for trial in easier if not any(trial.trouble(room))]:
            return _one_of_a_kind(at_once)[:_SHOWN]
        firsts = list({frozenset(trial.changes): trial for trial in reversed(easier)}.values())
        firsts = sorted(firsts, key=lambda trial: trial.trouble(room))[:starts]
        ends = [self._walk(first, lambda trial: next(iter(self._easier(trial, room)), None)) for first in firsts]
        repairs = _one_of_a_kind([self._pruned(end, start, room) for end in ends if not any(end.trouble(room))])
        return sorted(repairs, key=lambda trial: len(trial.changes))[:_SHOWN]

    def _pruned(self, trial: Trial, start: Trial, room: float) -> Trial:
        """Return the trial without the moves that later ones made needless.

        The keys of one move go or stay together.
        """
        for move in self._moves(start):
            rest = {key: value for key, value in trial.changes.items() if key not in move}
            if rest != trial.changes:
                fewer = self._try(start.changes | rest)
                if fewer and fewer.devices <= trial.devices and not any(fewer.trouble(room)):
                    trial = fewer
        return trial

    def _last_resorts(self, start: Trial) -> list[Trial]:
        """Return a repair that fits without the margin, and one that keeps it on more devices."""
        return [*self._repairs(start, 1)[:1], *self._with_more_devices(self._room)] or self._with_more_devices(1)

    def _with_more_devices(self, room: float) -> list[Trial]:
        changes: Settings = {}
        for _ in range(_MOST_DOUBLINGS):
            changes |= self.dialect.doubled(self.config.changed(changes))
            start = self._try(changes)
            if start and not any(start.trouble(room)):
                return [start]
            if start and (repairs := self._repairs(start, room, starts=1)):
                return repairs[:1]
        return []


def describe_changes(dialect: Dialect, config: Config, changes: Settings) -> dict[str, Any]:
    """Return some changes as text to paste, and under the names that the config uses."""
    named = {
        config.spellings.get(key, dialect.spelling(key)).removeprefix("--"): value for key, value in changes.items()
    }
    dropped = [
        f"--{key}" for key, value in named.items() if dialect.syntax == "flags" and (value is None or value is False)
    ]
    parts = [shlex.join(words_of(dialect, named)), f"remove {' '.join(dropped)}" if dropped else ""]
    return {"change": ", and ".join(filter(None, parts)), "settings": named}


def _one_of_a_kind(trials: list[Trial]) -> list[Trial]:
    """Keep only the fastest of the trials that change the same keys."""
    fastest: dict[frozenset[str], Trial] = {}
    for trial in sorted(trials, key=lambda trial: trial.step_s):
        fastest.setdefault(frozenset(trial.changes), trial)
    return list(fastest.values())
