"""Ranks the changes that would make a run's step faster, each priced under the run's correction."""

from dataclasses import dataclass, replace

from realplan.planner.correction import repriced
from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.diagnosis.evidence import Suggestion
from realplan.planner.diagnosis.logs.base import LogReader
from realplan.planner.errors import DoesNotFitError
from realplan.planner.frameworks.check import Verdict
from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.reading.reader import Facts, Reading, read
from realplan.planner.frameworks.suggestions import WORTHWHILE_GAIN, Adviser, Trial
from realplan.planner.plan import Plan
from realplan.planner.search.search import search

_MOST_SINGLE_CHANGES = 6
_SEARCH_MINUTES = 0.25


def faster_configs(log: LogReader, config: Config, facts: Facts, notes: Notes) -> list[Suggestion]:
    """Return changes to a framework's config, the largest gain first.

    `fits` is None for one that needs more memory than the run did, where the predicted memory is in doubt.
    """
    dialect, known_keys = log.dialect, log.history.config.known_keys if log.history.config else frozenset[str]()
    reading = replace(read(dialect, config, facts), notes=notes)
    found = _AdviserOfARun(dialect, config, facts, reading, known_keys=known_keys).suggestions()
    trials = [replace(trial, changes=trial.changes | log.needed_with(trial.changes)) for trial in found]
    verdict = Verdict(dialect, config, reading, trials)
    described = verdict.to_dict()
    return [
        suggestion
        | _gain(described["step_s"], trial.step_s)
        | {"fits": True if verdict.fits or _needs_no_more(trial.reading, reading, room=0.0) else None}
        for suggestion, trial in zip(described["suggestions"], trials, strict=True)
    ]


def faster_plans(plan: Plan, correction: Profile) -> list[Suggestion]:
    """Return the plan that a short search finds for one of our runs, if it gains enough."""
    try:
        found = search(plan.job, correction, _SEARCH_MINUTES, None, 0)
    except DoesNotFitError:
        return []
    now_s, prediction = repriced(plan, correction).predict().step_s, found.predict()
    if prediction.step_s >= now_s * (1 - WORTHWHILE_GAIN):
        return []
    changed = {name: call for name, call in found.calls.items() if call != plan.calls[name]}
    moves = [f"{name} on {call.layout}" for name, call in changed.items() if call.layout != plan.calls[name].layout]
    suggestion = {
        "change": f"search again with this run's correction as --profile ({'; '.join(moves) or 'same layouts'})",
        "settings": {
            name: call.to_entry().model_dump(mode="json", exclude_none=True) for name, call in changed.items()
        },
        "step_s": prediction.step_s,
        "peak_memory_gib": prediction.peak_memory_gib,
        "fits": True,
        "devices": plan.job.cluster.devices,
    }
    return [suggestion | _gain(now_s, prediction.step_s)]


def _gain(now_s: float, changed_s: float) -> Suggestion:
    return {"gain_s": now_s - changed_s, "gain_share": 1 - changed_s / now_s}


@dataclass
class _AdviserOfARun(Adviser):
    """Advises on a config that is known to run, whatever today's rules and the predicted memory say of it."""

    known_keys: frozenset[str] = frozenset()

    def suggestions(self) -> list[Trial]:
        """Return each single change that gains enough, and before them the best that changes reach together."""
        start = Trial({}, self.reading)
        singles = [trial for trial in self._faster(start) if self._gains(trial, start)][:_MOST_SINGLE_CHANGES]
        together = self._walk(start, lambda trial: next(iter(self._faster(trial)), None))
        return [together, *singles] if self._gains(together, singles[0] if singles else start) else singles

    def _faster(self, trial: Trial) -> list[Trial]:
        fastest: dict[frozenset[str], Trial] = {}
        for other in sorted(self._neighbours(trial), key=lambda other: other.step_s):
            if other.step_s < trial.step_s * (1 - WORTHWHILE_GAIN / 3) and self._is_as_safe(other):
                fastest.setdefault(frozenset(other.changes), other)
        return list(fastest.values())

    def _is_as_safe(self, trial: Trial) -> bool:
        """Say whether a change breaks no further rule, and fills no memory beyond both the margin and the run."""
        before, after = self.reading, trial.reading
        if not after.plan or after.notes.starved not in (None, before.notes.starved):
            return False
        # Keys of the rollout engine's own are passed through, so a dump need not list them.
        new_keys = {key for key in trial.changes if self.dialect.word(key) == key} - self.known_keys
        if (self.known_keys and new_keys) or not set(after.notes.violations) <= set(before.notes.violations):
            return False
        return _needs_no_more(after, before, room=1 - before.job.cluster.memory_margin)


def _needs_no_more(changed: Reading, as_run: Reading, room: float) -> bool:
    """Say whether no memory is fuller than it was in the run, apart from those that stay within the share `room`."""
    assert changed.plan
    assert as_run.plan
    shares = zip(_memory_shares(changed.plan.predict()), _memory_shares(as_run.plan.predict()), strict=True)
    return all(after <= max(room, before) for after, before in shares)


def _memory_shares(prediction: Prediction) -> list[float]:
    """Return how full a node's host memory gets, and a device in the whole step and in each call."""
    peaks_gib = (prediction.peak_memory_gib, *(call.peak_memory_gib for _, call in sorted(prediction.calls.items())))
    host = prediction.peak_host_memory_gib / prediction.host_memory_limit_gib
    return [host, *(peak_gib / prediction.memory_limit_gib for peak_gib in peaks_gib)]
