"""Follows the groups of a framework's rollout that does more than decode one batch to its end.

Time is counted here in the tokens that each running response gains, which no layout changes, and groups are counted
in batches. A cohort is all that is started for one batch. Where responses outlive a step, a cohort starts at every
sync, on top of the earlier ones, and a step is as short as leaves no more in flight than the staleness allows.

Say that half of the groups take 1,000 tokens and half take 3,000. With nothing to spare, a step takes 3,000. With half
a batch to spare it takes 1,500: its own long groups are then in flight, and those of the step before have just ended.
"""

import math
from functools import lru_cache
from itertools import count
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.workload import drain, rarest_share
from realplan.planner.cost.engine_model import Flow
from realplan.planner.cost.values import Values
from realplan.planner.spec.lengths import LEVELS, Length

_TICKS, _STRETCHES, _PERIODS = 512, 16, 12
# A count of groups is an expectation, so less than this many is none.
_NO_GROUPS = 0.4


class Groups(NamedTuple):
    """Describes a step's batch, and the share of groups that a filter keeps."""

    response: Length
    prompts: int
    samples_per_prompt: int
    kept_share: float = 1.0


class Load(NamedTuple):
    """Holds, in batches, the kept groups that are still to come, those in flight, and their running responses."""

    lacking: Values
    groups: Values
    alive: Values
    # The running responses, each counted as often as it has tokens.
    tokens: Values


class Periods(NamedTuple):
    """Holds steady states, with a row for each length of a step, the shortest first, and a column for each stretch."""

    steps: Values
    load: Load
    # What is in flight when a step begins.
    carried: Load
    # The batches that a step starts.
    started: float
    # For each part in which the trainer takes the batch, the tokens into the step at which it is complete.
    ready: Values


class _Cohort(NamedTuple):
    tick_tokens: float
    # By tick.
    load: Load
    started: float

    @property
    def tokens(self) -> float:
        return self.tick_tokens * len(self.load.alive)

    def piled(self, curve: Values, periods: Values, positions: Values, since: int = 0) -> Values:
        """Return a curve's sum over the cohorts that start a period apart, at each row's positions in the newest."""
        ages = periods[:, None, None] * np.arange(since, self.tokens / periods.min() + 1) + positions[..., None]
        return np.interp(ages, self.tick_tokens * (np.arange(len(curve)) + 0.5), curve, right=0).sum(axis=-1)

    def mean(self, curve: Values, periods: Values, borders: Values) -> Values:
        """Return the same sum's mean between each row's borders."""
        ages = periods[:, None, None] * np.arange(self.tokens / periods.min()) + borders[..., None]
        totals = np.interp(ages / self.tick_tokens, np.arange(len(curve) + 1), np.cumsum([0, *curve]))
        return np.diff(totals.sum(axis=-1)) * self.tick_tokens / np.diff(borders)


@lru_cache(maxsize=64)
def periods_of(flow: Flow, groups: Groups) -> Periods:
    """Return the steady states from the shortest step that the flow allows to one that a whole cohort fits in."""
    kept, spare, none = groups.kept_share, flow.spare_batches, _NO_GROUPS / groups.prompts
    if flow.refill == "batch" and flow.unfinished == "resumed":
        # What it starts and does not finish goes on, so a step starts only as many as it finishes.
        spare = kept * flow.started_batches * math.ceil(1 / (kept * flow.started_batches) - 1e-9) - 1
        flow = flow._replace(started_batches=1 / kept, refill="round")
    cohort = _cohort(flow, groups)
    periods = np.array([cohort.tokens])
    if flow.unfinished == "resumed":
        shortest = _shortest_period(cohort, spare + none)
        periods = np.geomspace(shortest, cohort.tokens, _PERIODS if flow.streamed_parts else 1)
    # Most responses end early, so the first stretches are the shortest.
    borders = periods[:, None] * np.linspace(0, 1, _STRETCHES + 1) ** 2
    load = Load(*(cohort.mean(curve, periods, borders) for curve in cohort.load))
    carried = Load(*(cohort.piled(curve, periods, borders[:, :1], since=1) for curve in cohort.load))

    positions = periods[:, None] * np.linspace(0, 1, 8 * _STRETCHES + 1)
    lacking = cohort.piled(cohort.load.lacking, periods, positions)
    allowed = spare + none + np.linspace(1, 0, flow.streamed_parts + 1)[1:]
    ready = np.array([np.interp(-allowed, -each, at) for each, at in zip(lacking, positions, strict=True)])
    repeats = _repeats(flow, groups)
    return Periods(repeats * np.diff(borders), load, carried, repeats * cohort.started, ready)


def _shortest_period(cohort: _Cohort, allowed: float) -> float:
    """Return the fewest tokens in a step after which no more than so many batches are lacking."""
    # By Little's law, a step that is much shorter than this leaves too many in flight.
    lifetime = cohort.load.lacking.sum() * cohort.tick_tokens
    low, high = min(lifetime / (2 + allowed), cohort.tokens), cohort.tokens
    for _ in range(16):
        period = math.sqrt(low * high)
        lacking = cohort.piled(cohort.load.lacking, np.array([period]), np.zeros((1, 1)), since=1).item()
        low, high = (period, high) if lacking > allowed else (low, period)
    return high


def _repeats(flow: Flow, groups: Groups) -> float:
    """Return the cohorts of a step: its rounds, or a part of one that serves several steps."""
    if flow.unfinished == "awaited" and flow.refill == "each":
        return 1 / flow.started_batches
    if flow.unfinished != "awaited" or flow.refill != "round":
        return 1.0
    kept, prompts = groups.kept_share, flow.started_batches * groups.prompts
    started = prompts * np.arange(1, 3 + 4 * groups.prompts / (kept * prompts))
    # One more round follows wherever too few of those before it are kept.
    deviations = (groups.prompts - 0.5 - kept * started) / np.sqrt(kept * (1 - kept) * started + 1e-9)
    return 1 + sum(map(NormalDist().cdf, deviations))


def _cohort(flow: Flow, groups: Groups) -> _Cohort:
    """Start a step's groups, and replace those that a filter drops as the flow says, until the step has its batch."""
    kept, none = groups.kept_share, _NO_GROUPS / groups.prompts
    # The fewer groups are kept, the more follow one another, and the less their lengths need to be resolved.
    tick_tokens, alive = _survival(groups, flow.started_batches, math.ceil(_TICKS * min(1, 2 * kept)))
    running = 1 - (1 - alive) ** groups.samples_per_prompt
    ending = -np.diff(running, prepend=1, append=0)
    starts, finished_by_tick = [flow.started_batches], []
    in_flight, finished, owed = flow.started_batches, 0.0, 0.0
    # The groups that will end in each of the next ticks.
    due = flow.started_batches * ending
    for tick in count():
        ended, due = due[0], np.append(due[1:], 0)
        in_flight, finished = in_flight - ended, finished + ended
        is_full = kept * finished >= 1 - none
        owed = 0.0 if is_full else owed + 2 * (1 - kept) * ended
        refill = {
            "each": (1 - kept) * ended,
            "twice": max(0.0, min(owed, 1 - in_flight)),
            "batch": flow.started_batches * (in_flight + kept * finished < 1 - none),
            "round": 0.0,
        }[flow.refill]
        owed, in_flight, starts[-1] = owed - refill, in_flight + refill, starts[-1] + refill
        due[:-1] += refill * ending[1:]
        due[0] += refill * ending[0]
        if tick and (is_full if flow.unfinished == "dropped" else in_flight < none):
            break
        finished_by_tick.append(finished)
        starts.append(0.0)
    ages = tick_tokens * (np.arange(len(alive)) + 0.5)
    curves = (np.convolve(starts, curve)[: len(finished_by_tick)] for curve in (running, alive, alive * ages))
    lacking = np.maximum(0, 1 - kept * np.array(finished_by_tick))
    return _Cohort(tick_tokens, Load(lacking, *curves), float(sum(starts)))


def _survival(groups: Groups, batches: float, ticks: int) -> tuple[float, Values]:
    """Return the tokens of a tick, and the share of responses that run in each, up to these batches' longest."""
    sequences = round(batches * groups.prompts * groups.samples_per_prompt)
    longest = 1 + float(drain(groups.response, sequences).steps.sum())
    fractions = np.clip(LEVELS, 1e-6, 1 - 1e-6)
    lengths = [groups.response.quantile(fraction) for fraction in fractions]
    shares = np.interp((np.arange(ticks) + 0.5) * longest / ticks, lengths, 1 - fractions, left=1)
    return longest / ticks, np.maximum(shares, rarest_share(sequences))
