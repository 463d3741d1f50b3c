"""Prices the waits between a trainer and a rollout that runs on beside it, from one batch into the next.

Such a trainer begins when its first part of the batch is complete, and the weights change when it is through with
the last. The rollout gains tokens all that while, and the more it gains, the sooner the next batch is complete. A step
is as long as makes the two agree.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from realplan.planner.cost.calls.cache import kv_bytes_per_token
from realplan.planner.cost.calls.flow_work import flow_of, periods_for, with_flow
from realplan.planner.cost.calls.generation import whole_batch_s
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.option_costs import PREFILL_TOKENS
from realplan.planner.cost.engine_model import Flow
from realplan.planner.cost.model import CostModel
from realplan.planner.program.instructions import Instruction, Run
from realplan.planner.spec.layout import overlap
from realplan.planner.units import GIB


def with_rollout_waits(
    costs: CostModel, body: Sequence[Instruction], durations: list[float], step_s: Callable[[list[float]], float]
) -> list[float]:
    """Return the instructions' times, with generation drawn out over those waits. `step_s` plays some times."""
    if not ((flow := flow_of(costs)) and flow.streamed_parts):
        return durations
    runs = {item.call.name: (index, item) for index, item in enumerate(body) if isinstance(item, Run)}
    (index, run), (_, trainer) = runs["actor_generate"], runs["actor_train"]
    if overlap(run.layout.mesh, trainer.layout.mesh):
        return durations
    before, after = durations[:index], durations[index + 1 :]
    others = zip([*body[:index], *body[index + 1 :]], [*before, *after], strict=True)
    sync_s = sum(time_s for item, time_s in others if any(overlap(mesh, run.layout.mesh) for mesh in item.meshes))
    training_s = max(0.0, step_s([*before, 0.0, *after]) - sync_s)
    between_syncs_s = _between_syncs_s(costs, flow, run, durations[index], training_s)
    return [*before, between_syncs_s, *after] if between_syncs_s > 1.001 * training_s else durations


def _between_syncs_s(costs: CostModel, flow: Flow, run: Run, shortest_s: float, training_s: float) -> float:
    periods = periods_for(costs.job, flow)
    left_s = training_s * np.linspace(1, 0, flow.streamed_parts + 1)[:-1]
    elapsed_s = cache(lambda period: _elapsed_s(costs, flow._replace(period=period), run))
    # The call's own price is that of the shortest period, and has any correction from a log.
    scale = shortest_s / elapsed_s(0)[-1]

    def ends_s(period: int) -> tuple[float, float]:
        """Return when the rollout has gained this period's tokens, and when the trainer is through."""
        tokens, times_s = np.cumsum([0, *periods.steps[period]]), scale * elapsed_s(period)
        ready_s = np.interp(periods.ready[period], tokens, times_s) * (periods.ready[period] > 0)
        return times_s[-1], float(np.max(ready_s + left_s))

    count = len(periods.steps)
    first = bisect_left(range(count), 0, key=lambda period: np.subtract(*ends_s(period)))
    if first in (0, count):
        return float(max(ends_s(min(first, count - 1))))
    rollout_s, trainer_s = np.transpose([ends_s(first - 1), ends_s(first)])
    return float(np.interp(0, rollout_s - trainer_s, trainer_s))


def _elapsed_s(costs: CostModel, flow: Flow, run: Run) -> np.ndarray:
    """Return the time from a sync until decoding starts, and until each stretch ends."""
    costs = with_flow(costs, flow)
    layouts, options = LayoutBatch.of(costs, run.call.model, run.layout), run.options
    cache_tokens = np.full((1, 1), (options.kv_cache_gib or 0) * GIB / kv_bytes_per_token(layouts))
    budget = options.micro_batch_tokens or PREFILL_TOKENS
    prefill_s, token_s = whole_batch_s(layouts, run.call, budget, cache_tokens, options.draft_tokens or 0)
    return np.cumsum([prefill_s.item(), *periods_for(costs.job, flow).steps[flow.period] * token_s.ravel()])
