"""Works out how pausing generation divides a step's samples, and the costs of either part alone."""

from dataclasses import replace
from functools import lru_cache

from realplan.planner.cost.model import CostModel
from realplan.planner.program.instructions import Samples
from realplan.planner.spec.call_entry import Tail
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.lengths import Length


def pause_tokens(response: Length, call: Call, tail_samples: int) -> float:
    """Return how long the responses are when only this many are unfinished."""
    return response.quantile(1 - tail_samples / call.sequences)


def expected_tail(response: Length, call: Call, tail_samples: int) -> int:
    """Return how many samples are expected in the tail.

    Where more than the tail's share reach the cap, they all end together, and leave no tail.
    """
    return tail_samples if pause_tokens(response, call, tail_samples) < response.max else 0


def narrowed(costs: CostModel, call: Call, samples: Samples, tail: Tail | None) -> tuple[CostModel, Call]:
    """Return the cost model and the call as if these samples were all that the call had."""
    if not tail:
        return costs, call
    response = costs.job.lengths.response
    late = expected_tail(response, call, tail.samples)
    border = 1 - late / call.sequences
    fractions, sequences = ((0.0, border), call.sequences - late) if samples == "finished" else ((border, 1.0), late)
    return costs.with_response(_between(response, *fractions) if late else response), replace(call, sequences=sequences)


@lru_cache(maxsize=64)
def _between(response: Length, low: float, high: float) -> Length:
    return response.between(low, high)
