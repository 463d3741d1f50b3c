"""Prices what the ranks of a layout exchange in a block, and at an optimizer step."""

import numpy as np

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.hardware.network import Collective
from realplan.planner.cost.values import Values


def combine_s(layouts: LayoutBatch, tokens: Values, sequence_parallel: bool) -> Values:
    """Return the time to sum the TP ranks' partial results once."""
    size = layouts.hidden_bytes(tokens)
    if sequence_parallel:
        return layouts.tp_collective_s("reduce_scatter", size) + layouts.tp_collective_s("all_gather", size)
    return layouts.tp_collective_s("all_reduce", size)


def block_communication_s(
    layouts: LayoutBatch, tokens: Values, sequence_parallel: bool = False, pools: bool = False
) -> Values:
    """Return a block's communication time in one direction, for `tokens` on each rank.

    TP combines after attention and after the MLP.

    With `pools`, all holders of experts get all tokens, as in our CUDA graphs.
    """
    shape, value_bytes, roofline = layouts.shape, layouts.costs.job.value_bytes, layouts.layers.roofline
    time_s = 2 * combine_s(layouts, tokens, sequence_parallel)
    if layouts.tp > shape.kv_heads and layouts.engine.gathers_qkv:
        # Megatron cuts q, k and v through their heads, and gathers them.
        time_s = time_s + layouts.tp_collective_s("all_gather", tokens * shape.qkv_width * value_bytes)
    if layouts.cp > 1:
        # Ranks trade their share of the tokens for a share of the heads before attention, and trade back after it.
        values = roofline.block.qkv_values + roofline.block.heads * shape.value_dim
        time_s = time_s + layouts.collective_s("all_to_all", tokens * values * value_bytes, layouts.cp, layouts.tp)
    if shape.experts and layouts.ep > 1 and pools:
        pooling = layouts.hidden_bytes(tokens * layouts.ep), layouts.ep, layouts.expert_tp
        time_s = (
            time_s + layouts.collective_s("all_gather", *pooling) + layouts.collective_s("reduce_scatter", *pooling)
        )
    elif shape.experts and layouts.ep > 1:
        # TP ranks that cut the same experts each send all of their replica's rows.
        rows = tokens * shape.experts.top_k * layouts.expert_tp / layouts.tp
        visits = rows * roofline.kernels.busiest_rank_load(shape.experts.count, layouts.ep)
        there_s = layouts.collective_s("all_to_all", layouts.hidden_bytes(visits), layouts.ep, layouts.expert_tp)
        time_s = time_s + 2 * roofline.block.expert_layer_share * there_s
    return time_s


def backward_difference_s(layouts: LayoutBatch, tokens: Values, sequence_parallel: bool) -> Values:
    """Return how much longer a block communicates backward than forward.

    Backward combines beside the GEMMs for the weights' gradients, and gathers sequence-parallel inputs again.
    """
    hidden_share = 0.0 if layouts.costs.job.cluster.is_cpu else 1 - layouts.engine.overheads.exposed_share
    again_s = layouts.tp_collective_s("all_gather", layouts.hidden_bytes(tokens)) if sequence_parallel else 0.0
    return 2 * (again_s - hidden_share * combine_s(layouts, tokens, sequence_parallel))


def block_collectives(layouts: LayoutBatch, sequence_parallel: bool) -> int:
    """Return how many collectives a block issues in one direction."""
    return (layouts.tp > 1) * (4 if sequence_parallel else 2) + 2 * (layouts.cp > 1) + 3 * (layouts.ep > 1)


def fsdp_gather_s(layouts: LayoutBatch, parameters: float) -> Values:
    """Return the time to make these parameters whole on each device."""
    return layouts.collective_s("all_gather", parameters * layouts.costs.job.value_bytes, layouts.sharers, stride=1)


def streaming_s(layouts: LayoutBatch, parameters: float) -> Values:
    """Return the time to copy a device's shard of these parameters from the host, if that is where they stay."""
    if not layouts.streams_weights:
        return 0.0
    shard_bytes = parameters / layouts.sharers * layouts.engine.streamed_bytes
    return layouts.costs.network.host.time_s(shard_bytes) / layouts.engine.driver.stream_share


def _over_replicas_s(
    layouts: LayoutBatch, operation: Collective, size_bytes: Values, devices: Values, stride: int
) -> Values:
    """Return the time of an update's collective, which all groups start at once."""
    network = layouts.costs.network
    nodes = np.clip(np.ceil(devices * stride / network.devices_per_node), 1, devices)
    return layouts.collective_s(operation, size_bytes, devices, stride) * network.congestion(nodes)


def zero_reduction_s(layouts: LayoutBatch) -> Values:
    """Return what a ZeRO update adds to the gathers of its passes. It is 0 where all replicas shard every part."""
    size = sum(layouts.fullest_stage) * layouts.costs.job.value_bytes
    if not layouts.engine.gathers_weights:
        return _over_replicas_s(layouts, "all_reduce", size, layouts.replicas, stride=1)
    if not layouts.engine.shard_devices:
        return 0.0
    copies = layouts.replicas // layouts.sharers
    return _over_replicas_s(layouts, "all_reduce", 2 * size / layouts.sharers, copies, layouts.engine.shard_devices)


def reduction_s(layouts: LayoutBatch) -> Values:
    """Return the time to sum the fp32 gradients before the optimizer's step, and to gather the weights after it."""
    (dense, routed), value_bytes = layouts.fullest_stage, layouts.costs.job.value_bytes
    groups = [(dense, layouts.replicas, layouts.tp), (routed, layouts.expert_replicas, layouts.ep * layouts.expert_tp)]
    time_s = sum(
        _over_replicas_s(layouts, "reduce_scatter", 4 * parameters, devices, stride)
        + _over_replicas_s(layouts, "all_gather", value_bytes * parameters, devices, stride)
        for parameters, devices, stride in groups
        if parameters
    )
    if layouts.shape.tied_embeddings:
        return time_s + layouts.stage_send_s(4 * layouts.shape.local_vocab(layouts.tp) * layouts.shape.hidden)
    return time_s
