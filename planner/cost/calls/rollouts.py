"""Works out the steady state of partial rollouts and dynamic sampling: the groups of a step, and their tokens' ages.

Say that a round gives a response at most 100 tokens, and that half the responses have 50 tokens and half 150. Each
round then ends the 150s of the round before, so it runs 1.5 sequences for each that it starts. With one sample for each
prompt, the first 100 tokens of a 150 are one version old when they are trained on, which is half of all tokens.

A group's lengths are taken to be independent, of each other and of whether the group is kept.
"""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.workload import RUNAWAY_SHARE
from realplan.planner.cost.values import Values
from realplan.planner.program.admission import Admission, Counts
from realplan.planner.spec.job import Job
from realplan.planner.spec.lengths import Length

# A round that fewer steps than this need is left out.
_LEAST_CHANCE = 1e-3
_NORMAL = NormalDist()


class SteadyState(NamedTuple):
    """Holds the means of a step, late in a run. Ages count versions of the weights, over all the trained tokens."""

    rounds: float
    groups_started: float
    # The groups that a step's first round runs, whether it starts them or goes on with them.
    groups_in_flight: float
    stale_token_share: float
    mean_age: float
    # The most that a response gains in a round, and the tokens of earlier rounds that a step prefills again.
    segment_tokens: float = math.inf
    prefilled_again_tokens: float = 0.0


def steady_state_of(job: Job) -> SteadyState:
    """Return the steady state of the native runtime's rollout buffer."""
    prompts, staleness = job.batch.prompts, job.training.staleness
    if not (admission := Admission.of(job)):
        return SteadyState(1.0, prompts, prompts, float(staleness > 0), staleness)
    sampling = job.algorithm.dynamic_sampling
    kept_share, most_rounds = (sampling.kept_share, sampling.max_rounds) if sampling else (1.0, 1)
    filtered = _filtered(admission, kept_share, most_rounds)
    if not (segment_tokens := job.training.partial_rollout_tokens):
        return filtered
    samples = job.batch.samples_per_prompt
    return _interrupted(admission, kept_share, filtered.rounds, job.lengths.response, samples, segment_tokens)


def runs_out_of_rounds(job: Job) -> bool:
    """Say whether a run's first step is expected to stop it. That step begins with one batch, and has the least."""
    if not ((sampling := job.algorithm.dynamic_sampling) and (admission := Admission.of(job))):
        return False
    counts, ready = Counts(), 0.0
    for _ in range(sampling.max_rounds + (admission.longest_rounds or 1) - 1):
        ready += sampling.kept_share * admission.groups_to_start(counts, unfinished=0, ready=int(ready))
        if ready > admission.prompts - 0.5:
            return False
        counts = Counts(1, 1, sampling.kept_share)
    return True


@lru_cache(maxsize=64)
def _filtered(admission: Admission, kept_share: float, most_rounds: int) -> SteadyState:
    """Follow a step that starts from nothing. Each round keeps about a normal number of groups, and may fall short."""
    chances: list[float] = []
    started, counts, chance, ready = [], Counts(1, 1, kept_share), 1.0, 0.0
    while chance >= _LEAST_CHANCE and len(chances) < most_rounds:
        groups = admission.groups_to_start(counts, unfinished=0, ready=round(ready))
        chances.append(chance)
        started.append(groups)
        ready, deviation = ready + groups * kept_share, math.sqrt(groups * kept_share * (1 - kept_share)) + 1e-9
        z = (admission.prompts - 0.5 - ready) / deviation
        chance *= _NORMAL.cdf(z)
        ready -= deviation * _NORMAL.pdf(z) / max(_NORMAL.cdf(z), _LEAST_CHANCE)
    staleness = admission.staleness
    return SteadyState(sum(chances), float(np.dot(chances, started)), started[0], float(staleness > 0), staleness)


@lru_cache(maxsize=64)
def _interrupted(
    admission: Admission, kept_share: float, rounds: float, response: Length, samples: int, segment_tokens: int
) -> SteadyState:
    """Return the steady state in which no surplus is lost. Each array has an entry for each round of a group's life."""
    drawn = survival(response, segment_tokens)
    goes_on = np.append(drawn[1:, 0], 0.0)
    group_ended, others_ended = (1 - goes_on) ** samples, (1 - goes_on) ** (samples - 1)
    life = 1 + np.sum(1 - group_ended)
    # For one response: the tokens that it has so far, and those of them that belong to a group which has ended.
    so_far, reach = drawn.sum(axis=1).cumsum(), segment_tokens * np.arange(1, len(drawn) + 1)
    ended = (so_far - reach * goes_on) * others_ended
    fresh = (drawn.sum(axis=1) - segment_tokens * goes_on) * others_ended

    # The reserve waits for a step. It is of the youngest groups, since the oldest are trained on first.
    ends = np.diff(group_ended, prepend=0)
    reserve = admission.reserve(life, kept_share) / admission.prompts
    waits = np.clip((reserve - (group_ended - ends)) / np.maximum(ends, 1e-12), 0, 1)
    age = (np.sum(so_far - ended) + np.sum(waits * np.diff(ended, prepend=0))) / so_far[-1]

    started = admission.started_per_step(kept_share)
    return SteadyState(
        rounds=rounds,
        groups_started=started,
        groups_in_flight=float(started * life / rounds),
        stale_token_share=1.0 if admission.staleness else float(1 - np.sum(fresh * (1 - waits)) / so_far[-1]),
        mean_age=float(admission.staleness + age / rounds),
        segment_tokens=segment_tokens,
        prefilled_again_tokens=float(started * samples * np.sum(reach * goes_on)),
    )


@lru_cache(maxsize=8)
def survival(response: Length, segment_tokens: int) -> Values:
    """Return the chance that a response draws each of its tokens, with a row for each round."""
    shares = np.unique(np.concatenate([np.linspace(1e-3, 1 - 1e-6, 400), np.geomspace(1e-7, 1 - 1e-6, 400)]))[::-1]
    ends = [response.quantile(1 - share) for share in shares]
    drawn = np.interp(np.arange(response.max) + 0.5, ends, shares, left=1.0, right=0.0)
    if response.mean or response.median:
        drawn = np.maximum(drawn, RUNAWAY_SHARE)
    width = min(segment_tokens, response.max)
    return np.pad(drawn, (0, -response.max % width)).reshape(-1, width)
