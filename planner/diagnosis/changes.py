"""Ranks the changes that would make a run's step faster, each priced under the run's correction."""

from dataclasses import replace

from realplan.planner.correction import repriced
from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.diagnosis.evidence import Change
from realplan.planner.errors import DoesNotFitError
from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.reading.reader import Facts, Reading, read
from realplan.planner.frameworks.suggestions import WORTHWHILE_GAIN, Adviser, Trial, describe_changes, old_values
from realplan.planner.plan import Plan
from realplan.planner.search.search import search
from realplan.planner.spec.generation_engine import with_engines_of

_MOST_SINGLE_CHANGES = 6
_SEARCH_MINUTES = 0.25


def faster_configs(dialect: Dialect, config: Config, facts: Facts, notes: Notes) -> list[Change]:
    """Return changes to a framework's config, the largest gain first."""
    reading = replace(read(dialect, config, facts), notes=notes)
    trials = _AdviserOfARun(dialect, config, facts, reading).suggestions()
    descriptions = [describe_changes(dialect, config, trial.changes) for trial in trials]
    return [
        Change(
            described["change"],
            described["settings"],
            _prediction(trial.reading),
            _prediction(reading).step_s,
            may_not_fit=not ((reading.fits and trial.reading.fits) or _needs_no_more(trial.reading, reading, room=0.0)),
            old_values=old_values(dialect, config, trial.changes),
        )
        for described, trial in zip(descriptions, trials, strict=True)
    ]


def faster_plans(plan: Plan, correction: Profile) -> list[Change]:
    """Return the plan that a short search finds for one of our runs, if it gains enough."""
    try:
        found = search(with_engines_of(plan.job, plan.calls), correction, _SEARCH_MINUTES, None, 0)
    except DoesNotFitError:
        return []
    unchanged_s = repriced(plan, correction).predict().step_s
    if found.predict().step_s >= unchanged_s * (1 - WORTHWHILE_GAIN):
        return []
    changed = {name: call for name, call in found.calls.items() if call != plan.calls[name]}
    moves = [f"{name} on {call.layout}" for name, call in changed.items() if call.layout != plan.calls[name].layout]
    engine = " --engine vllm and" * any(call.layout.engine == "vllm" for call in plan.calls.values())
    text = f"search again with{engine} this run's correction as --profile ({'; '.join(moves) or 'same layouts'})"
    entries = {name: call.to_entry().model_dump(mode="json", exclude_none=True) for name, call in changed.items()}
    return [Change(text, entries, found.predict(), unchanged_s)]


class _AdviserOfARun(Adviser):
    """Advises on a config that is known to run, whatever the rules and the predicted memory say of it."""

    def suggestions(self) -> list[Trial]:
        """Return each single change that gains enough, and before them the best that changes reach together."""
        start = Trial({}, self.reading)
        singles = self._single_gains(start)[:_MOST_SINGLE_CHANGES]
        together = self._walk(start, self._speed_gain)
        return [together, *singles] if self._gains(together, singles[0] if singles else start) else singles

    def _may_follow(self, trial: Trial, other: Trial) -> bool:
        return self._is_as_safe(other) and not _shrinks_cache(other.reading, trial.reading)

    def _is_as_safe(self, trial: Trial) -> bool:
        """Say whether a change breaks no further rule, and fills no memory beyond both the margin and the run."""
        before, after = self.reading, trial.reading
        if not after.plan or after.notes.starved not in (None, before.notes.starved):
            return False
        if not set(after.notes.violations) <= set(before.notes.violations):
            return False
        return _needs_no_more(after, before, room=1 - before.job.cluster.memory_margin)


def _prediction(reading: Reading) -> Prediction:
    assert reading.plan
    return reading.plan.predict()


def _shrinks_cache(changed: Reading, earlier: Reading) -> bool:
    """Say whether a change takes KV cache from the same engines. They wake sooner, but starve as responses grow."""
    after, before = changed.entries["actor_generate"], earlier.entries["actor_generate"]
    return after.tp == before.tp and (after.kv_cache_gib or 0) < (before.kv_cache_gib or 0)


def _needs_no_more(changed: Reading, as_run: Reading, room: float) -> bool:
    """Say whether no memory is fuller than it was in the run, apart from those that stay within the share `room`."""
    shares = zip(_memory_shares(_prediction(changed)), _memory_shares(_prediction(as_run)), strict=True)
    return all(after <= max(room, before) for after, before in shares)


def _memory_shares(prediction: Prediction) -> list[float]:
    """Return how full a node's host memory gets, and a device in the whole step and in each call."""
    peaks_gib = (prediction.peak_memory_gib, *(call.peak_memory_gib for _, call in sorted(prediction.calls.items())))
    host = prediction.peak_host_memory_gib / prediction.host_memory_limit_gib
    return [host, *(peak_gib / prediction.memory_limit_gib for peak_gib in peaks_gib)]
