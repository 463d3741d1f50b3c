"""Works out how pausing generation divides a step's decoding and its samples, and the costs of either part alone."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.generation_work import work_of
from realplan.planner.cost.calls.rollouts import steady_state_of
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.program.admission import Admission
from realplan.planner.program.instructions import Samples
from realplan.planner.spec.call_entry import Tail
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.lengths import Length


class Split(NamedTuple):
    """Says where a pause cuts a step's decoding."""

    # For each stretch, the tokens that a sequence gains before the pause.
    steps_before: Values
    # How long the unfinished responses are then.
    response_tokens: float
    # The mean number of a step's rounds that leave a tail.
    tails: float


def split_of(costs: CostModel, call: Call, tail_samples: int) -> Split:
    """Return the pause with this many samples unfinished.

    Where more than that reach the cap, or the end of a partial rollout, they all end together and leave no tail.
    """
    work, response = work_of(costs, call), costs.job.lengths.response
    if Admission.of(costs.job):
        # A round mixes responses of several ages, and a step may have several rounds, so whole stretches move.
        is_late = work.alive * work.sequences <= tail_samples
        if not is_late.any():
            return Split(work.steps, response.moment(1), 0.0)
        return Split(work.steps * ~is_late, float(work.age.flat[is_late.argmax()]), steady_state_of(costs.job).rounds)
    tokens = response.quantile(1 - tail_samples / call.sequences)
    steps_before = np.clip(tokens - 1 - (work.steps.cumsum(axis=0) - work.steps), 0, work.steps)
    return Split(steps_before, tokens, float(tokens < response.max))


def narrowed(costs: CostModel, call: Call, samples: Samples, tail: Tail | None) -> tuple[CostModel, Call]:
    """Return the cost model and the call as if these samples were all that the call had."""
    if not tail:
        return costs, call
    late, is_tail = tail.samples if split_of(costs, call, tail.samples).tails else 0, samples == "tail"
    if late and not Admission.of(costs.job):
        border = 1 - late / call.sequences
        costs = costs.with_response(
            _between(costs.job.lengths.response, *((border, 1.0) if is_tail else (0.0, border)))
        )
    elif late and call.verb != "generate":
        late = round(call.sequences * (1 - _certain_share(costs, call, late)))
    return costs, replace(call, sequences=late if is_tail else call.sequences - late)


def _certain_share(costs: CostModel, call: Call, tail_samples: int) -> float:
    """Return the share of a buffer's next batch that is known at the pause.

    Those are whole groups that have ended and are kept, and that stay in the batch if every older group is kept too.
    """
    job, sampling = costs.job, costs.job.algorithm.dynamic_sampling
    ended = max(0.0, 1 - tail_samples / work_of(costs, call).sequences) ** job.batch.samples_per_prompt
    kept = ended * (sampling.kept_share if sampling else 1.0)
    return float(kept / (kept + 1 - ended))


@lru_cache(maxsize=64)
def _between(response: Length, low: float, high: float) -> Length:
    return response.between(low, high)
