"""Says where a call's time goes.

Each share is what the cost model saves when one cause is taken away, in a fixed order.
"""

from dataclasses import dataclass, replace
from typing import Any

from realplan.planner.cost.calls.decoding import decoding_limits
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.option_costs import prices_of_run
from realplan.planner.cost.calls.run_cost import cost_of
from realplan.planner.cost.calls.workload import minibatch_sequences, replica_tokens
from realplan.planner.cost.hardware.network import Collective
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.program.instructions import Run
from realplan.planner.spec.lengths import Length

CAUSES = ("compute", "communication", "bubbles", "tail")

# A further cause, which only a job has whose environment takes time.
WAITING = "environment"

_AMPLE_CACHE_GIB = 1e9


@dataclass(frozen=True)
class Breakdown:
    """Divides a call's time by cause.

    `shares` has each of `CAUSES` and perhaps `WAITING`, and they add up to 1. `for_memory` is what
    ample memory would save.
    """

    shares: dict[str, float]
    for_memory: float


class _FreeLinks(LayoutBatch):
    def collective_s(self, operation: Collective, size_bytes: Values, devices: Values, stride: int) -> Values:
        return 0.0

    def stage_send_s(self, size_bytes: Values) -> Values:
        return 0.0


def breakdown_of(costs: CostModel, run: Run) -> Breakdown:
    """Return the breakdown of a call on all its samples, or of a fused pair."""
    if not run.partner:
        return _alone(costs, run)
    whole_s = cost_of(costs, run).time_s
    alone = [(_alone(costs, member), cost_of(costs, member).time_s / whole_s) for member in run.members]
    shares = {cause: sum(part.shares[cause] * weight for part, weight in alone) for cause in alone[0][0].shares}
    return _with_rest(shares, "bubbles", sum(part.for_memory * weight for part, weight in alone))


def limits_of_decoding(costs: CostModel, run: Run) -> dict[str, float]:
    """Return the share of a generating call's decoding that each limit sets, with communication left aside."""
    free = _FreeLinks.of(costs, run.call.model, run.layout)
    return decoding_limits(free, run.call, prices_of_run(free, run).cache_tokens, run.options.draft_tokens)


def on_fewer_devices(breakdown: Breakdown, share: float) -> Breakdown:
    """Return the breakdown of generation that moves its tail, and so holds only this share of its device time."""
    return _with_rest({cause: part / share for cause, part in breakdown.shares.items()}, "tail", breakdown.for_memory)


def _with_rest(shares: dict[str, float], cause: str, for_memory: float) -> Breakdown:
    """Give one cause all the time that is left. Fusion changes one cause, which takes what the others leave."""
    others = sum(shares.values()) - shares[cause]
    scaled = {name: share / max(1.0, others) for name, share in shares.items()}
    return Breakdown(scaled | {cause: max(0.0, 1 - others)}, for_memory)


def _alone(costs: CostModel, run: Run) -> Breakdown:
    def time_s(layouts: LayoutBatch, **changes: Any) -> float:
        return float(prices_of_run(layouts, run, **changes).time_s.item())

    generates, layout = run.call.verb == "generate", run.layout
    layouts = LayoutBatch.of(costs, run.call.model, layout)
    waits = costs.job.environment and costs.job.environment.time_per_turn_s
    costs = costs.without_waits() if waits else costs
    even_costs = costs.with_response(Length(max=round(costs.job.lengths.response.moment(1)))) if generates else costs
    free = _FreeLinks.of(even_costs, run.call.model, layout)
    # A decoding pipeline cuts its batch as more replicas would. Any other shares out one stage's work.
    flat = replace(free, stage_layers=(sum(layout.stage_layers),), dp=free.dp * (layout.pp if generates else 1))
    balance = 1.0 if generates else _balance(layouts, run)

    whole_s = time_s(layouts)
    busy_s = min(whole_s, time_s(replace(layouts, costs=costs))) if waits else whole_s
    even_s = min(busy_s, balance * time_s(replace(layouts, costs=even_costs)))
    free_s = min(even_s, balance * time_s(free))
    flat_s = min(free_s, balance * time_s(flat) / (1 if generates else layout.pp))
    parts_s = (flat_s, even_s - free_s, free_s - flat_s, busy_s - even_s)
    ample_s = time_s(layouts, kv_cache_gib=_AMPLE_CACHE_GIB) if generates else time_s(layouts, recompute="none")
    shares = {cause: part_s / whole_s for cause, part_s in zip(CAUSES, parts_s, strict=True)}
    if waits:
        shares[WAITING] = 1 - busy_s / whole_s
    return Breakdown(shares, max(0.0, 1 - ample_s / whole_s))


def _balance(layouts: LayoutBatch, run: Run) -> float:
    """Return a replica's mean tokens over the busiest one's, for which all wait."""
    mean_tokens = minibatch_sequences(layouts, run.call) * layouts.costs.job.lengths.mean / run.layout.dp
    return float(mean_tokens / replica_tokens(layouts, run.call)[0].item())
