"""Prices the moves of weights between layouts, of data between calls, and of state to and from the host."""

from typing import Literal

from realplan.planner import rules
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import changing_bytes, part_bytes
from realplan.planner.cost.calls.rollouts import steady_state_of
from realplan.planner.cost.calls.tail import narrowed
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.program.instructions import Copy, Move, StartReallocation
from realplan.planner.program.sharding.shard_map import stage_adapter_parameters, stage_parameters
from realplan.planner.rules import Link
from realplan.planner.spec.call_entry import Part
from realplan.planner.spec.dataflow import Call, Key
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import contains, overlap

# Token ids are int32, and everything else that calls exchange is fp32.
DATA_VALUE_BYTES = 4


def held_bytes(costs: CostModel, copy: Copy, part: Part) -> float:
    """Return what one part of a copy takes on a device of its fullest stage."""
    return float(part_bytes(LayoutBatch.of(costs, copy.model, copy.layout), part).item())


def filled_bytes(costs: CostModel, reallocation: StartReallocation) -> float:
    """Return what a reallocation writes on a device of the target's fullest stage."""
    layouts = LayoutBatch.of(costs, reallocation.target.model, reallocation.target.layout)
    adapters_only = reallocation.adapters_only or layouts.engine.keeps_base_on
    return float((changing_bytes if adapters_only else part_bytes)(layouts, "weights").item())


def _span(costs: CostModel, copy: Copy) -> int:
    return int(LayoutBatch.of(costs, copy.model, copy.layout).span.item())


def _link_between(costs: CostModel, first: range, second: range) -> Link:
    network = costs.network
    return network.intra_node if network.within_one_domain(first, second) else network.inter_node


def local_share(costs: CostModel, source: Copy, target: Copy) -> float:
    """Return the share of its new shard that the worst-placed device holds. It never overstates the shard maps."""
    old, new = source.layout, target.layout
    same_stages = (old.mesh, old.stage_layers, old.reversed) == (new.mesh, new.stage_layers, new.reversed)
    has_layers = contains(old.mesh, new.mesh) and (old.pp == 1 or same_stages)
    old_span, new_span = _span(costs, source), _span(costs, target)
    is_aligned = (new.mesh.start - old.mesh.start) % old_span == 0
    is_cut_alike = is_aligned and (old_span, old.tp, old.ep) == (new_span, new.tp, new.ep)
    return rules.local_share(has_layers, is_cut_alike, old_span, new_span)


def reallocation_s(costs: CostModel, reallocation: StartReallocation, cache_bytes: float = 0.0) -> float:
    """Return the time until the target has new weights. A rollout engine that slept also gets its KV cache back."""
    source, target = reallocation.copies
    network, old, new = costs.network, source.layout, target.layout
    spans_domains = network.crosses_domains(old.mesh.start, len(old.mesh), _span(costs, source))
    each_domain_has_a_replica = old.pp == 1 and contains(old.mesh, new.mesh) and not spans_domains
    link = network.intra_node if each_domain_has_a_replica else _link_between(costs, old.mesh, new.mesh)
    shard_bytes, kept = filled_bytes(costs, reallocation), local_share(costs, source, target)
    time_s = float(rules.reallocation_s(link, network.local, shard_bytes, kept, len(new.mesh) / len(old.mesh)))
    time_s += _sync_s(costs, target) + _wake_s(costs, source, target, cache_bytes)
    return time_s * (costs.logged.weight_sync if costs.logged else 1.0)


def _sync_s(costs: CostModel, target: Copy) -> float:
    """Return what a framework's weight sync takes beyond moving each device's own shard."""
    engine, shape = costs.engines[target.layout.engine], costs.job.shapes[target.model]
    parameters = (stage_adapter_parameters if engine.keeps_base_on else stage_parameters)(shape, range(shape.layers), 1)
    return engine.driver.sync_s + parameters * costs.job.value_bytes / engine.driver.sync_byte_s


def sleeping_base(costs: CostModel, source: Copy, target: Copy) -> Literal["host", "device"] | None:
    """Say where a rollout engine has its frozen base while the trainer has its devices, if it keeps one."""
    return costs.engines[target.layout.engine].keeps_base_on if _sleeps(costs, source, target) else None


def _sleeps(costs: CostModel, source: Copy, target: Copy) -> bool:
    return costs.engines[target.layout.engine].sleeps and bool(overlap(source.layout.mesh, target.layout.mesh))


def _wake_s(costs: CostModel, source: Copy, target: Copy, cache_bytes: float) -> float:
    """Return the time to wake a rollout engine that slept while the trainer had its devices."""
    if not _sleeps(costs, source, target):
        return 0.0
    place = sleeping_base(costs, source, target)
    weights_bytes = 0.0 if place == "device" else held_bytes(costs, target, "weights")
    time_s = (weights_bytes + cache_bytes) / costs.engines[target.layout.engine].driver.wake_byte_s
    # A base that sleeps on the host goes there and back.
    return time_s + (2 * float(rules.host_copy_s(costs.network.host, weights_bytes, 1)) if place == "host" else 0.0)


def keys_bytes(job: Job, keys: tuple[Key, ...], producer: Call) -> float:
    """Return the expected size of these keys over all the producer's samples."""
    values = {"sequence": job.lengths.mean, "response": job.lengths.response.moment(1), "sample": 1}
    return producer.sequences * DATA_VALUE_BYTES * sum(values[key.extent] for key in keys)


def move_s(costs: CostModel, move: Move) -> float:
    source, target = move.source, move.target
    moved_costs, producer = narrowed(costs, move.producer, move.samples, move.tail)
    size_bytes = keys_bytes(moved_costs.job, move.keys, producer)
    link = _link_between(costs, source.mesh, target.mesh)
    time_s = rules.move_s(link, costs.network.host, size_bytes, source.dp, target.dp, len(target.mesh))
    # What a log shows between calls is the driver's work on the rollouts, which the actor's update waits for.
    is_drivers = (move.producer.name, move.consumer.name) == ("actor_generate", "actor_train")
    return time_s + (costs.logged.between_calls_s if costs.logged and is_drivers else 0.0)


def host_copy_s(costs: CostModel, copy: Copy, parts: tuple[Part, ...], is_writing: bool = False) -> float:
    """Return the time to reload parts, or to write them to the host, where our runtime has a frozen base already.

    Gradients are cleared before each use, so they are never copied.
    """
    layouts = LayoutBatch.of(costs, copy.model, copy.layout)
    if layouts.streams_weights:
        return 0.0
    size_of = changing_bytes if is_writing and costs.job.dataflow.keeps_bases else part_bytes
    copied_bytes = sum(size_of(layouts, part).item() for part in parts if part != "gradients")
    pinned_s = float(rules.host_copy_s(costs.network.host, copied_bytes, len(parts)))
    return pinned_s / layouts.engine.overheads.host_copy_share


def scoring_s(job: Job, call: Call, dp: Values) -> Values:
    """Return the time of the reward functions, which each replica's leader calls on its own samples.

    Groups that dynamic sampling then drops are scored too.
    """
    sample_s = sum(function.time_per_sample_s for function in job.reward_functions)
    if not (call.scored and sample_s):
        return 0.0
    return -(-call.sequences * steady_state_of(job).groups_started / job.batch.prompts // dp) * sample_s
