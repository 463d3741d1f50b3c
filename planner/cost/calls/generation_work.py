"""Says what a generate call has to decode and to prefill in a step, whatever its layout."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.flow_work import flow_of, flow_work
from realplan.planner.cost.calls.rollouts import SteadyState, steady_state_of, survival
from realplan.planner.cost.calls.turns import Pacing, Turns, pacing_of
from realplan.planner.cost.calls.workload import STRETCHES, drain, rarest_share
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.program.admission import Admission
from realplan.planner.program.limits import KV_GROWTH_ALLOWANCE
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.lengths import Length


class GenerationWork(NamedTuple):
    """Holds a step's generation on all replicas together."""

    # Those that the first round runs.
    sequences: float
    groups: float
    # Stretches of decoding, in order along a first axis: the share of `sequences` that runs, and the tokens that each
    # gains. For the mean sequence, the response's tokens halfway and at the end, and those that it claims room for.
    alive: Values
    steps: Values
    age: Values
    held: Values
    claimed: Values
    # The variance of the tokens that a sequence gains in a round, over their squared mean.
    variation: float
    # The prompts that all rounds prefill, as a multiple of `groups`.
    prefills: float = 1.0
    # Responses' tokens that are prefilled again, and how many the response of a random one of them has.
    carried_tokens: float = 0.0
    carried_length: float = 0.0
    # For each stretch, the standard deviation that one running sequence adds to a replica's claims.
    claim_deviation: Values = 0.0


def work_of(costs: CostModel, call: Call) -> GenerationWork:
    job = costs.job
    if flow := flow_of(costs):
        return GenerationWork(**flow_work(job, flow))
    if not Admission.of(job):
        return plain_round(job.lengths.response, call.sequences, job.batch.prompts)
    return _steady_work(job.lengths.response, job.batch.samples_per_prompt, steady_state_of(job))


def pacing_for(costs: CostModel, call: Call, turns: Turns) -> Pacing:
    """Return how turns pace the call's rounds. A framework that leaves responses unfinished waits for none."""
    flow = flow_of(costs)
    awaited = 0 if flow and flow.unfinished != "awaited" else work_of(costs, call).sequences
    return pacing_of(turns, awaited, costs.job.training.partial_rollout_tokens or math.inf)


@lru_cache(maxsize=64)
def _steady_work(response: Length, samples: int, state: SteadyState) -> GenerationWork:
    groups, further = state.groups_in_flight, state.rounds - 1
    if state.segment_tokens < response.max:
        started = state.groups_started / state.rounds * samples
        work = segmented_round(response, started, groups, int(state.segment_tokens))
        carried_tokens = work.carried_tokens * state.rounds
        return work._replace(steps=work.steps * state.rounds, prefills=state.rounds, carried_tokens=carried_tokens)
    work = plain_round(response, groups * samples, groups)
    if not further:
        return work
    # Further rounds are smaller, and each waits for its own longest response.
    share = (state.groups_started / groups - 1) / further
    more = plain_round(response, share * groups * samples, share * groups)
    more = more._replace(alive=more.alive * share, steps=more.steps * further)
    names = "alive", "steps", "age", "held", "claimed"
    stretches: dict[str, Values] = {name: np.concatenate([getattr(work, name), getattr(more, name)]) for name in names}
    return work._replace(**stretches, prefills=state.groups_started / groups)


@lru_cache(maxsize=64)
def plain_round(response: Length, sequences: float, groups: float) -> GenerationWork:
    """Return a round that starts all its responses, and decodes each to its end."""
    alive, steps, age = drain(response, sequences)
    held, mean = age + steps / 2, response.moment(1)
    claimed = np.clip(KV_GROWTH_ALLOWANCE * held, mean, response.max)
    return GenerationWork(sequences, groups, alive, steps, age, held, claimed, response.moment(2) / mean**2 - 1)


def segmented_round(response: Length, started: float, groups: float, segment_tokens: int) -> GenerationWork:
    """Return a round that starts so many responses, as all before it did, and gives each at most `segment_tokens`."""
    drawn = survival(response, segment_tokens)
    tokens = np.arange(drawn.size).reshape(drawn.shape)
    limits = np.minimum(tokens[:, -1:] + 1, response.max)
    claims = np.minimum(np.maximum(KV_GROWTH_ALLOWANCE * tokens, response.moment(1)), limits)
    running = drawn.sum(axis=0)
    sequences, alive = started * running[0], running / running[0]
    age, claimed, squared = (
        (drawn * each).sum(axis=0) / np.maximum(running, 1e-300) for each in (tokens, claims, claims**2)
    )
    # An engine step is taken only if some sequence needs it.
    taken = 1 - (1 - alive) ** sequences

    borders = _borders(alive, sequences)
    steps, gained, read = (np.add.reduceat(each, borders[:-1]) for each in (taken, alive, alive * age))
    last, carried = borders[1:] - 1, drawn[:, 0] * tokens[:, 0]

    def stretches(values: Values) -> Values:
        return values[steps > 0, None, None]

    return GenerationWork(
        sequences,
        groups,
        alive=stretches(gained) / stretches(steps),
        steps=stretches(steps),
        age=stretches(read) / stretches(gained),
        held=stretches(age[last] + 1),
        claimed=stretches(claimed[last]),
        variation=np.sum(alive * (2 * tokens[0] + 1)) / alive.sum() ** 2 - 1,
        carried_tokens=started * carried.sum(),
        carried_length=np.dot(carried, tokens[:, 0]) / max(carried.sum(), 1e-300),
        claim_deviation=stretches(np.sqrt(np.maximum(0, squared - alive * claimed**2))[last]),
    )


def _borders(alive: Values, sequences: float) -> Values:
    """Cut a round as `drain` does, with one more stretch for what lies beyond its longest expected segment."""
    last = max(rarest_share(sequences), alive[-1])
    quantiles = np.searchsorted(-alive, -np.linspace(1, last, STRETCHES), side="right")
    evenly = np.linspace(1, quantiles[-1], STRETCHES + 1)
    return np.unique(np.concatenate([quantiles, evenly, [len(alive)]]).astype(int).clip(1))
