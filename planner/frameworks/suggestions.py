"""Finds the smallest changes to a config that make it run, or run faster.

Each is found by reading the changed config.
"""

import math
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from realplan.planner.cost.step.prediction import LEAST_SAFE_SHARE
from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Settings
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.frameworks.environment import shrinks_uncounted_rollout
from realplan.planner.frameworks.reading.command_line import words_of
from realplan.planner.frameworks.reading.plan_cache import PlanCache
from realplan.planner.frameworks.reading.reader import Facts, Reading, read
from realplan.planner.frameworks.round_trip import changed_experiment
from realplan.planner.frameworks.shell.values import readable
from realplan.planner.report.source import engine_priced_as_vllm

# A smaller gain is within the cost model's error.
WORTHWHILE_GAIN = 0.03
_MOST_DOUBLINGS, _STARTS, _SHOWN = 4, 3, 2
# The trials' calls add up to at most this, so that the answer takes about a second, and is the same on any machine.
_MOST_CALLS = 450
_CALLS_A_DOUBLING = 100
_CALLS_WITH_DOUBLINGS = _MOST_CALLS + _MOST_DOUBLINGS * _CALLS_A_DOUBLING


@dataclass(frozen=True)
class Trial:
    """Holds some changes to a config, and what the changed config is read as."""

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

    def is_repaired(self, room: float) -> bool:
        return not any(self.trouble(room))

    @property
    def works(self) -> bool:
        return self.is_repaired(1.0)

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


# Says by how much the second trial improves on the first.
_Gain = Callable[[Trial, Trial], float]


@dataclass
class Adviser:
    """Walks from a config by its dialect's moves, which are small changes that keep the experiment."""

    dialect: Dialect
    config: Config
    facts: Facts
    reading: Reading
    _tried: dict[str, Trial | None] = field(default_factory=dict)
    # For the keys of each move, by how much it last improved on a trial.
    _promise: dict[frozenset[str], float] = field(default_factory=dict)
    _plans: PlanCache = field(default_factory=PlanCache)
    _most_calls: int = _MOST_CALLS

    def suggestions(self) -> list[Trial]:
        """Return the changes to suggest, the smallest first.

        There are none for a config that works and is nearly as fast as its neighbours. A faster one leaves the
        job's margin free, or else as much as the config does.
        """
        start = Trial({}, self.reading)
        if start.works:
            found = self._single_gains(start)[:_SHOWN]
        else:
            found = self._repairs(start, self._room) or self._last_resorts(start)
        if best := min(found, key=lambda trial: trial.step_s, default=start if start.works else None):
            fastest = self._walk(best, self._speed_gain)
            if self._gains(fastest, best):
                found.append(fastest)
        return found

    @property
    def _room(self) -> float:
        """Return the share of a device that a suggestion may fill."""
        return 1 - self.reading.job.cluster.memory_margin

    @property
    def _spent_calls(self) -> int:
        return len(self._tried) * len(self.reading.job.dataflow.calls)

    @staticmethod
    def _gains(trial: Trial, over: Trial) -> bool:
        return trial.step_s < over.step_s * (1 - WORTHWHILE_GAIN)

    def _try(self, changes: Settings, is_owed: bool = False) -> Trial | None:
        """Try some changes once. When the budget of trials is spent, only those that are owed are still tried."""
        changes = {key: value for key, value in changes.items() if self.config.differs(key, value)}
        if (key := repr(sorted(changes.items()))) not in self._tried:
            if self._spent_calls >= self._most_calls and not is_owed:
                return None
            self._tried[key] = self._trial(changes)
        return self._tried[key]

    def _trial(self, changes: Settings) -> Trial | None:
        """Try some changes. Return None if they alter the experiment or what is modelled, or rest on unknown turns."""
        config = self.config.changed(changes)
        try:
            reading = self._plans.shared(read(self.dialect, config, self.facts))
        except InputError:
            return None
        before = self.reading
        if shrinks_uncounted_rollout(before.plan, reading.plan):
            return None
        is_same = not changed_experiment(before.job, reading.job) or bool(before.notes.violations)
        is_modelled = reading.notes.unmodelled.keys() <= before.notes.unmodelled.keys() or not before.plan
        drops_nothing = set(reading.notes.side_effects) <= set(before.notes.side_effects)
        return Trial(changes, reading) if is_same and is_modelled and drops_nothing else None

    def _moves(self, trial: Trial) -> list[Settings]:
        config = self.config.changed(trial.changes)
        try:
            moves = list(self.dialect.moves(config, trial.reading.job))
        except InputError:
            return []
        differing = ({key: value for key, value in move.items() if config.differs(key, value)} for move in moves)
        return [move for move in differing if move and all(self.dialect.has_key(k, config.changed(move)) for k in move)]

    def _better(self, trial: Trial, gain: _Gain) -> Iterator[Trial]:
        """Yield the neighbours that improve on a trial, beginning with the moves that did most for earlier ones."""
        moves, tried_here = self._moves(trial), set()
        for move in sorted(moves, key=lambda move: -self._promise.get(frozenset(move), 0.0)):
            # "Already good" speaks of every single move.
            other, keys = self._try(trial.changes | move, is_owed=not trial.changes), frozenset(move)
            gained = gain(trial, other) if other else -1.0
            self._promise[keys] = max(gained, self._promise[keys]) if keys in tried_here else gained
            tried_here.add(keys)
            if other and gained > 0:
                yield other

    def _walk(self, trial: Trial, gain: _Gain, is_done: Callable[[Trial], bool] = lambda trial: False) -> Trial:
        while not is_done(trial) and (following := next(self._better(trial, gain), None)):
            trial = following
        return trial

    def _single_gains(self, start: Trial) -> list[Trial]:
        """Return the moves that gain enough, the fastest first and each with keys of its own."""
        faster = _one_of_a_kind([*self._better(start, self._speed_gain)])
        return [trial for trial in faster if self._gains(trial, start)]

    def _speed_gain(self, trial: Trial, other: Trial) -> float:
        return 1 - WORTHWHILE_GAIN / 3 - other.step_s / trial.step_s if self._may_follow(trial, other) else -1.0

    def _may_follow(self, trial: Trial, other: Trial) -> bool:
        # What is not modelled may need the room that a change takes.
        is_as_sure = bool(other.reading.fits) or not trial.reading.fits
        return other.works and is_as_sure and other.fullness <= max(self._room, trial.fullness)

    def _repairs(self, start: Trial, room: float) -> list[Trial]:
        easier = [*self._better(start, partial(_relief, room))]
        easier.sort(key=lambda other: (other.trouble(room), other.step_s))
        if at_once := [trial for trial in easier if trial.is_repaired(room)]:
            return _one_of_a_kind(at_once)[:_SHOWN]
        firsts = list({frozenset(trial.changes): trial for trial in reversed(easier)}.values())
        repairs: list[Trial] = []
        for first in sorted(firsts, key=lambda trial: trial.trouble(room))[:_STARTS]:
            if not (repair := self._repair_from(first, start, room)):
                break
            repairs.append(repair)
        return sorted(_one_of_a_kind(repairs), key=lambda trial: len(trial.changes))[:_SHOWN]

    def _repair_from(self, first: Trial, start: Trial, room: float) -> Trial | None:
        end = self._walk(first, partial(_relief, room), lambda trial: trial.is_repaired(room))
        return self._pruned(end, start, room) if end.is_repaired(room) else None

    def _pruned(self, trial: Trial, start: Trial, room: float) -> Trial:
        """Return the trial without the moves that later ones made needless.

        The keys of one move go or stay together.
        """
        for move in self._moves(start):
            rest = {key: value for key, value in trial.changes.items() if key not in move}
            if rest != trial.changes:
                fewer = self._try(start.changes | rest)
                if fewer and fewer.devices <= trial.devices and fewer.is_repaired(room):
                    trial = fewer
        return trial

    def _last_resorts(self, start: Trial) -> list[Trial]:
        """Return a repair that fits without the margin, and one that keeps it on more devices."""
        return [*self._repairs(start, 1)[:1], *self._with_more_devices(self._room)] or self._with_more_devices(1)

    def _with_more_devices(self, room: float) -> list[Trial]:
        changes: Settings = {}
        for _ in range(_MOST_DOUBLINGS):
            changes |= self.dialect.doubled(self.config.changed(changes))
            # The repairs that failed on fewer devices may have used up every trial.
            self._most_calls = max(self._most_calls, min(self._spent_calls + _CALLS_A_DOUBLING, _CALLS_WITH_DOUBLINGS))
            start = self._try(changes)
            if start and (repair := self._repair_from(start, start, room)):
                return [repair]
            if start and start.reading.plan and set(start.reading.notes.violations) & {*self.reading.notes.violations}:
                break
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


def old_values(dialect: Dialect, config: Config, changes: Settings) -> str:
    """Say what the config has for the settings that change, other than switches. Each goes by its last word."""
    values = {key: config.get(key) for key, new in changes.items() if not isinstance(new, bool)}
    names = {key: config.spellings.get(key, dialect.spelling(key)).removeprefix("--") for key in values}
    parts = (f"{names[key].rpartition('.')[2]} {old}" for key, old in values.items() if old is not None)
    return readable(", ".join(parts))


def engine_proviso(before: Reading, after: Reading) -> str:
    """Return a clause for a change that shortens generation on an engine which is only priced as vLLM, or else ""."""
    engine = engine_priced_as_vllm(before.notes.unmodelled)
    if not (engine and before.plan and after.plan):
        return ""
    was_s, now_s = (plan.predict().calls[GENERATE].time_s for plan in (before.plan, after.plan))
    return f", if {engine} behaves as vLLM does" if now_s < was_s * (1 - WORTHWHILE_GAIN) else ""


def _relief(room: float, trial: Trial, other: Trial) -> float:
    (rules, excess), (rules_left, excess_left) = trial.trouble(room), other.trouble(room)
    return rules - rules_left or (0.0 if excess == excess_left else 1 - excess_left / max(excess, 1e-9))


def _one_of_a_kind(trials: list[Trial]) -> list[Trial]:
    """Keep only the fastest of the trials that change the same keys."""
    fastest: dict[frozenset[str], Trial] = {}
    for trial in sorted(trials, key=lambda trial: trial.step_s):
        fastest.setdefault(frozenset(trial.changes), trial)
    return list(fastest.values())
