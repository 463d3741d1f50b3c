"""The time of moving things: weights between layouts, data between calls, state to and from the host."""

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import part_bytes
from realplan.planner.cost.calls.tail import narrowed
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.values import Values
from realplan.planner.program.instructions import Copy, Move
from realplan.planner.spec.call_entry import Part
from realplan.planner.spec.dataflow import Call, Key
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import contains

# Token ids are int32, and everything else that calls exchange is fp32.
DATA_VALUE_BYTES = 4


def held_bytes(costs: CostModel, copy: Copy, part: Part) -> float:
    return float(part_bytes(LayoutBatch.of(costs, copy.model, copy.layout), part).item())


def _span(costs: CostModel, copy: Copy) -> int:
    return int(LayoutBatch.of(costs, copy.model, copy.layout).span.item())


def kept_share(costs: CostModel, source: Copy, target: Copy) -> float:
    """The share of its new shard that the worst-placed device holds already. It never overstates the shard maps."""
    old, new = source.layout, target.layout
    same_stages = (old.mesh, old.stage_layers, old.reversed) == (new.mesh, new.stage_layers, new.reversed)
    if not contains(old.mesh, new.mesh) or not (old.pp == 1 or same_stages):
        return 0.0
    span, new_span = _span(costs, source), _span(costs, target)
    aligned = (new.mesh.start - old.mesh.start) % span == 0
    if span == 1 or (aligned and (span, old.tp, old.ep) == (new_span, new.tp, new.ep)):
        return 1.0
    return 1 / span if new_span == 1 else 0.0


def reallocation_s(costs: CostModel, source: Copy, target: Copy) -> float:
    """The busier of a receiver and a sender, with every byte also copied into place."""
    network, old, new = costs.network, source.layout, target.layout
    needed = held_bytes(costs, target, "weights")
    remote = needed * (1 - kept_share(costs, source, target))
    time_s = network.local.time_s(needed)
    if remote > 0:
        spans_nodes = network.crosses_nodes(old.mesh.start, len(old.mesh), _span(costs, source))
        each_node_has_a_replica = old.pp == 1 and contains(old.mesh, new.mesh) and not spans_nodes
        if each_node_has_a_replica:
            time_s += network.intra_node.time_s(remote)
        else:
            link = network.intra_node if network.within_one_node(old.mesh, new.mesh) else network.inter_node
            time_s += link.time_s(remote * max(1, len(new.mesh) / len(old.mesh)))
    return float(time_s)


def keys_bytes(job: Job, keys: tuple[Key, ...], producer: Call) -> float:
    values = {"sequence": job.lengths.mean, "response": job.lengths.response.moment(1), "sample": 1}
    return producer.sequences * DATA_VALUE_BYTES * sum(values[key.extent] for key in keys)


def move_s(costs: CostModel, move: Move) -> float:
    """A leader sends its samples to every device of the replicas that need them. Data waits in host memory."""
    network, source, target = costs.network, move.source, move.target
    own_costs, producer = narrowed(costs, move.producer, move.samples, move.tail)
    total = keys_bytes(own_costs.job, move.keys, producer)
    busiest = total * max(len(target.mesh) / target.dp / source.dp, 1 / target.dp)
    link = network.intra_node if network.within_one_node(source.mesh, target.mesh) else network.inter_node
    return float(link.time_s(busiest) + 2 * network.host.time_s(busiest))


def host_copy_s(costs: CostModel, copy: Copy, parts: tuple[Part, ...]) -> float:
    """Gradients are cleared before each use, so they are dropped and never copied."""
    copied = sum(held_bytes(costs, copy, part) for part in parts if part != "gradients")
    return copied / costs.network.host.byte_s + costs.network.host.latency_s * len(parts)


def scoring_s(job: Job, call: Call, dp: Values) -> Values:
    """Each replica's leader scores its own samples."""
    function = job.reward_function
    return -(-call.sequences // dp) * function.time_per_sample_s if function and call.scored else 0.0
