"""What the ranks of a layout exchange in a block, and at an optimizer step."""

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.values import Values


def combine_s(grid: LayoutBatch, tokens: Values, sequence_parallel: bool) -> Values:
    """Summing the TP ranks' partial results once."""
    size = grid.hidden_bytes(tokens)
    if sequence_parallel:
        return grid.tp_collective_s("reduce_scatter", size) + grid.tp_collective_s("all_gather", size)
    return grid.tp_collective_s("all_reduce", size)


def block_communication_s(
    grid: LayoutBatch, tokens: Values, sequence_parallel: bool = False, pools: bool = False
) -> Values:
    """Of one direction, for `tokens` on each rank. TP combines after attention and after the MLP.

    With `pools`, all holders of experts get all tokens, as in our CUDA graphs.
    """
    shape, value_bytes, roofline = grid.shape, grid.costs.job.value_bytes, grid.layers.roofline
    time_s = 2 * combine_s(grid, tokens, sequence_parallel)
    if grid.tp > shape.kv_heads and grid.engine.gathers_qkv:
        # Megatron cuts q, k and v through their heads, and gathers them.
        time_s = time_s + grid.tp_collective_s("all_gather", tokens * shape.qkv_width * value_bytes)
    if grid.cp > 1:
        # Ranks trade their share of the tokens for a share of the heads before attention, and trade back after it.
        values = roofline.block.qkv_values + roofline.block.heads * shape.value_dim
        time_s = time_s + grid.collective_s("all_to_all", tokens * values * value_bytes, grid.cp, grid.tp)
    if shape.experts and grid.ep > 1 and pools:
        pooling = grid.hidden_bytes(tokens * grid.ep), grid.ep, grid.expert_tp
        time_s = time_s + grid.collective_s("all_gather", *pooling) + grid.collective_s("reduce_scatter", *pooling)
    elif shape.experts and grid.ep > 1:
        # TP ranks that cut the same experts each send all of their replica's rows.
        rows = tokens * shape.experts.top_k * grid.expert_tp / grid.tp
        visits = rows * roofline.kernels.busiest_rank_load(shape.experts.count, grid.ep)
        there_s = grid.collective_s("all_to_all", grid.hidden_bytes(visits), grid.ep, grid.expert_tp)
        time_s = time_s + 2 * roofline.block.expert_layer_share * there_s
    return time_s


def backward_difference_s(grid: LayoutBatch, tokens: Values, sequence_parallel: bool) -> Values:
    """Backward combines beside the products for the weights' gradients, and gathers sequence-parallel inputs again."""
    hidden_share = 0.0 if grid.costs.job.cluster.is_cpu else 1 - grid.engine.overheads.exposed_share
    again_s = grid.tp_collective_s("all_gather", grid.hidden_bytes(tokens)) if sequence_parallel else 0.0
    return 2 * (again_s - hidden_share * combine_s(grid, tokens, sequence_parallel))


def block_collectives(grid: LayoutBatch, sequence_parallel: bool) -> int:
    """How many one direction issues."""
    return (grid.tp > 1) * (4 if sequence_parallel else 2) + 2 * (grid.cp > 1) + 3 * (grid.ep > 1)


def fsdp_gather_s(grid: LayoutBatch, parameters: float) -> Values:
    return grid.collective_s("all_gather", parameters * grid.costs.job.value_bytes, grid.sharers, stride=1)


def zero_reduction_s(grid: LayoutBatch) -> Values:
    """What an update adds to the gathers of its passes: nothing, where every part is shared out over all replicas."""
    size = sum(grid.fullest_stage) * grid.costs.job.value_bytes
    if not grid.engine.gathers_weights:
        return grid.collective_s("all_reduce", size, grid.replicas, stride=1)
    if not grid.engine.shard_devices:
        return 0.0
    copies = grid.replicas // grid.sharers
    return grid.collective_s("all_reduce", 2 * size / grid.sharers, copies, grid.engine.shard_devices)


def reduction_s(grid: LayoutBatch) -> Values:
    """Megatron sums the fp32 gradients after the last micro-batch, and gathers the weights after the step."""
    (dense, routed), value_bytes = grid.fullest_stage, grid.costs.job.value_bytes
    groups = [(dense, grid.replicas, grid.tp), (routed, grid.expert_replicas, grid.ep * grid.expert_tp)]
    time_s = sum(
        grid.collective_s("reduce_scatter", 4 * parameters, devices, stride)
        + grid.collective_s("all_gather", value_bytes * parameters, devices, stride)
        for parameters, devices, stride in groups
        if parameters
    )
    if grid.shape.tied_embeddings:
        return time_s + grid.stage_send_s(4 * grid.shape.local_vocab(grid.tp) * grid.shape.hidden)
    return time_s
