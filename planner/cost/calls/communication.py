"""Prices what the ranks of a layout exchange in a block, and at an optimizer step."""

import numpy as np

from realplan.planner.cost.calls.context_split import trades, trading_s
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.hardware.network import Collective
from realplan.planner.cost.layers.block import BlockSizes
from realplan.planner.cost.values import Values


def combine_s(layouts: LayoutBatch, tokens: Values, sequence_parallel: bool) -> Values:
    """Return the time to sum the TP ranks' partial results once."""
    size = layouts.hidden_bytes(tokens)
    if sequence_parallel:
        return layouts.tp_collective_s("reduce_scatter", size) + layouts.tp_collective_s("all_gather", size)
    return layouts.tp_collective_s("all_reduce", size)


def blocks_communication_s(
    layouts: LayoutBatch, tokens: Values, sequence_parallel: bool = False, pools: bool = False
) -> list[Values]:
    """Return each kind of block's communication time in one direction, for `tokens` on each rank.

    TP combines after the mixer and after the MLP.

    With `pools`, all holders of experts get all tokens, as in our CUDA graphs.
    """
    part_s, routing_s = combine_s(layouts, tokens, sequence_parallel), _routing_s(layouts, tokens, pools)
    return [
        block.parts * part_s + _around_mixing_s(layouts, block, tokens) + (routing_s if block.experts else 0.0)
        for block in (each.roofline.block for each in layouts.blocks)
    ]


def gathered_qkv_bytes(layouts: LayoutBatch, block: BlockSizes) -> int:
    """Return the size of one token's q, k and v where Megatron cuts them through their heads, and so gathers them."""
    attention = layouts.shape.attention(block.kind)
    if attention and layouts.tp > attention.kv_heads and layouts.engine.gathers_qkv:
        return attention.qkv_width * layouts.costs.job.value_bytes
    return 0


def _around_mixing_s(layouts: LayoutBatch, block: BlockSizes, tokens: Values) -> Values:
    time_s = trading_s(layouts, block, tokens)
    if gathered_bytes := gathered_qkv_bytes(layouts, block):
        time_s = time_s + layouts.tp_collective_s("all_gather", tokens * gathered_bytes)
    return time_s


def _routing_s(layouts: LayoutBatch, tokens: Values, pools: bool) -> Values:
    """Return the time in which tokens go to the holders of their experts, and come back."""
    experts, roofline = layouts.shape.experts, layouts.layers.roofline
    if not experts or layouts.ep == 1:
        return 0.0
    size_bytes = tokens * (roofline.block.routed_values * roofline.value_bytes)
    if pools:
        pooling = size_bytes * layouts.ep, layouts.ep, layouts.expert_tp
        return layouts.collective_s("all_gather", *pooling) + layouts.collective_s("reduce_scatter", *pooling)
    # TP ranks that cut the same experts each send all of their replica's rows.
    visits = (
        experts.top_k * layouts.expert_tp / layouts.tp * roofline.kernels.busiest_rank_load(experts.count, layouts.ep)
    )
    return 2 * layouts.collective_s("all_to_all", size_bytes * visits, layouts.ep, layouts.expert_tp)


def backward_difference_s(layouts: LayoutBatch, tokens: Values, sequence_parallel: bool) -> Values:
    """Return how much longer a mixer or an MLP communicates backward than forward.

    Backward combines beside the GEMMs for the weights' gradients, and gathers sequence-parallel inputs again. A frozen
    weight has no such GEMM.
    """
    hidden_share = (
        0.0 if layouts.costs.job.cluster.is_cpu or layouts.shape.lora else 1 - layouts.engine.overheads.exposed_share
    )
    again_bytes = layouts.hidden_bytes(tokens)
    if (lora := layouts.shape.lora) and layouts.engine.fuses_adapters:
        again_bytes = again_bytes * 3 * lora.rank / layouts.shape.hidden  # Only the results of up to three As travel.
    again_s = layouts.tp_collective_s("all_gather", again_bytes) if sequence_parallel else 0.0
    return again_s - hidden_share * combine_s(layouts, tokens, sequence_parallel)


def block_collectives(layouts: LayoutBatch, block: BlockSizes, sequence_parallel: bool) -> int:
    """Return how many collectives a block issues in one direction."""
    combining = (layouts.tp > 1) * block.parts * (2 if sequence_parallel else 1)
    return combining + len(trades(layouts, block)) + 3 * (layouts.ep > 1 and bool(block.experts))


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
    domains = np.clip(np.ceil(devices * stride / network.domain_devices), 1, devices)
    return layouts.collective_s(operation, size_bytes, devices, stride) * network.congestion(domains)


def zero_reduction_s(layouts: LayoutBatch) -> Values:
    """Return what a ZeRO update adds to the gathers of its passes. It is 0 where all replicas shard every part."""
    size = sum(layouts.fullest_trained_stage) * layouts.costs.job.value_bytes
    if not layouts.engine.gathers_weights:
        return _over_replicas_s(layouts, "all_reduce", size, layouts.replicas, stride=1)
    if not layouts.engine.shard_devices:
        return 0.0
    copies = layouts.replicas // layouts.sharers
    return _over_replicas_s(layouts, "all_reduce", 2 * size / layouts.sharers, copies, layouts.engine.shard_devices)


def reduction_s(layouts: LayoutBatch) -> Values:
    """Return the time to sum the fp32 gradients before the optimizer's step, and to gather the weights after it."""
    (dense, routed), value_bytes = layouts.fullest_trained_stage, layouts.costs.job.value_bytes
    groups = [(dense, layouts.replicas, layouts.tp), (routed, layouts.expert_replicas, layouts.ep * layouts.expert_tp)]
    time_s = sum(
        _over_replicas_s(layouts, "reduce_scatter", 4 * parameters, devices, stride)
        + _over_replicas_s(layouts, "all_gather", value_bytes * parameters, devices, stride)
        for parameters, devices, stride in groups
        if parameters
    )
    if layouts.shape.lora:
        # Every TP rank has one of an adapter's two matrices whole.
        return time_s + layouts.tp_collective_s("all_reduce", 4 * dense * layouts.tp / (layouts.tp + 1))
    if layouts.shape.tied_embeddings:
        return time_s + layouts.stage_send_s(4 * layouts.shape.local_vocab(layouts.tp) * layouts.shape.hidden)
    return time_s
