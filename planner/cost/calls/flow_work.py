"""States a framework's flow of groups as a generate call's work, and says how much of it a replica holds at once."""

import copy
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from realplan.planner.cost.calls.cache import kv_bytes_per_token
from realplan.planner.cost.calls.flow import Groups, Periods, periods_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import part_bytes
from realplan.planner.cost.engine_model import Flow
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.errors import InputError
from realplan.planner.spec.job import Job

# Below this a step starts so many groups, one after another, that following them would take seconds.
_LEAST_KEPT_SHARE = 0.01


def flow_of(costs: CostModel) -> Flow | None:
    """Return the job's flow, which all of its engines have alike."""
    return costs.engines["vllm"].flow


def with_flow(costs: CostModel, flow: Flow | None) -> CostModel:
    """Return the cost model of the same job under another flow. With none, a step decodes one batch to its end."""
    changed = copy.copy(costs)
    changed.engines = {name: replace(engine, flow=flow) for name, engine in costs.engines.items()}
    return changed


def periods_for(job: Job, flow: Flow) -> Periods:
    return periods_of(flow._replace(period=0), _groups(job))


def flow_work(job: Job, flow: Flow) -> dict[str, Any]:
    """Return the fields of a `GenerationWork`."""
    return _work(flow, _groups(job), job.lengths.prompt.moment(1))


def queued_waves(layouts: LayoutBatch) -> Values:
    """Return, for each stretch, how many times more groups wait or run than the framework lets be in flight."""
    if not (flow := layouts.engine.flow):
        return 1.0
    return _beyond_the_cap(layouts, flow, periods_for(layouts.costs.job, flow).load.groups[flow.period, :, None, None])


def resident_tokens(layouts: LayoutBatch, carried_tokens: Values) -> Values:
    """Return how many of a replica's carried tokens exist. What queues for a place has not begun, and has none."""
    if not (flow := layouts.engine.flow):
        return carried_tokens
    job = layouts.costs.job
    carried = periods_for(job, flow).carried
    sequences = carried.alive[flow.period].item() * job.batch.samples / layouts.dp
    waves = _beyond_the_cap(layouts, flow, carried.groups[flow.period].item())
    room = np.maximum(0, layouts.costs.memory_bytes - part_bytes(layouts, "weights")) / kv_bytes_per_token(layouts)
    return np.minimum(carried_tokens / np.maximum(waves, sequences / layouts.engine.most_running_sequences), room)


def _beyond_the_cap(layouts: LayoutBatch, flow: Flow, batches: Values) -> Values:
    most = np.minimum(flow.most_groups, flow.most_replica_groups * layouts.dp)
    return np.maximum(1, batches * layouts.costs.job.batch.prompts / most)


def _groups(job: Job) -> Groups:
    kept_share = sampling.kept_share if (sampling := job.algorithm.dynamic_sampling) else 1.0
    if kept_share < _LEAST_KEPT_SHARE:
        raise InputError(
            f"{job.origin.label}: algorithm.dynamic_sampling.kept_share: {kept_share:g} is too few groups to price; "
            f"give at least {_LEAST_KEPT_SHARE}"
        )
    return Groups(job.lengths.response, job.batch.prompts, job.batch.samples_per_prompt, kept_share)


@lru_cache(maxsize=256)
def _work(flow: Flow, groups: Groups, prompt_tokens: float) -> dict[str, Any]:
    periods, response = periods_of(flow._replace(period=0), groups), groups.response
    _, in_flight, alive, tokens = (curve[flow.period, :, None, None] for curve in periods.load)
    _, resumed, carried, carried_tokens = (curve[flow.period].item() for curve in periods.carried)
    samples, age = groups.prompts * groups.samples_per_prompt, tokens / alive
    return {
        "sequences": samples * float(alive.max()),
        "groups": groups.prompts * float(in_flight.max()),
        "alive": alive / alive.max(),
        "steps": periods.steps[flow.period, :, None, None],
        **dict.fromkeys(("age", "held", "claimed"), age),
        "variation": response.moment(2) / response.moment(1) ** 2 - 1,
        "prefills": periods.started / float(in_flight.max()),
        "carried_tokens": samples * carried_tokens + groups.prompts * resumed * prompt_tokens,
        "carried_length": carried and carried_tokens / carried,
    }
