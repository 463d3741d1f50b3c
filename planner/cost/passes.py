"""The time of inference and training: packed micro-batches through a pipeline."""

from dataclasses import dataclass

import numpy as np

from realplan.planner.cost.grid import Grid
from realplan.planner.cost.profile import LayerQuantity
from realplan.planner.cost.roofline import Values
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.entry import Recompute


@dataclass(frozen=True)
class StageTimes:
    """One micro-batch's time in each kind of layer, and in passing from one stage to the next."""

    embedding_s: Values
    block_s: Values
    head_s: Values
    send_s: Values

    def latency_s(self, stage_layers: tuple[int, ...]) -> Values:
        """Through all the stages."""
        return self.embedding_s + sum(stage_layers) * self.block_s + self.head_s + (len(stage_layers) - 1) * self.send_s

    def pipeline_s(self, stage_layers: tuple[int, ...], micro_batches: Values) -> Values:
        """One micro-batch passes every stage, and the others follow at the pace of the slowest."""
        if len(stage_layers) == 1:
            return micro_batches * self.latency_s(stage_layers)
        first_s, last_s = (
            stage_layers[0] * self.block_s + self.embedding_s,
            stage_layers[-1] * self.block_s + self.head_s,
        )
        slowest_s = np.maximum(np.maximum(first_s, last_s), max(stage_layers) * self.block_s) + self.send_s
        return self.latency_s(stage_layers) + (micro_batches - 1) * slowest_s


def minibatches_of(grid: Grid, call: Call) -> int:
    return grid.costs.job.batch.minibatches if call.verb == "train" else 1


def replica_sequences(grid: Grid, call: Call) -> Values:
    """What the busiest replica has to do between two optimizer steps, or in the whole of another call."""
    return np.ceil(call.sequences / minibatches_of(grid, call) / grid.dp)


def combine_s(grid: Grid, tokens: Values, sequence_parallel: bool) -> Values:
    """Summing the TP ranks' partial results once."""
    size = grid.hidden_bytes(tokens)
    if sequence_parallel:
        return grid.tp_collective_s("reduce_scatter", size) + grid.tp_collective_s("all_gather", size)
    return grid.tp_collective_s("all_reduce", size)


def block_communication_s(grid: Grid, tokens: Values, sequence_parallel: bool = False) -> Values:
    """One direction: after attention and after the MLP. With fewer KV heads than ranks, q, k and v are gathered too."""
    time_s = 2 * combine_s(grid, tokens, sequence_parallel)
    if grid.tp > grid.shape.kv_heads:
        return time_s + grid.tp_collective_s("all_gather", tokens * grid.shape.qkv_width * grid.costs.job.value_bytes)
    return time_s


def pass_time_s(
    grid: Grid, call: Call, per_micro_batch: Values, recompute: Recompute, sequence_parallel: bool
) -> Values:
    """`per_micro_batch` is how many sequences of mean length fit in a micro-batch."""
    job = grid.costs.job
    sequences = replica_sequences(grid, call)
    micro_batches = np.ceil(sequences / per_micro_batch)
    tokens = sequences * job.lengths.mean / micro_batches
    times = _forward(grid, tokens, sequence_parallel)
    if call.verb != "train":
        return times.pipeline_s(grid.stage_layers, micro_batches)
    times = _with_backward(grid, times, tokens, recompute, sequence_parallel)
    updates = job.batch.minibatches * job.algorithm.update_epochs
    return updates * (times.pipeline_s(grid.stage_layers, micro_batches) + _update_s(grid))


def _context(grid: Grid) -> float:
    """The length of the sequence that a random token is in, which is what attention's cost follows."""
    return grid.costs.job.lengths.mean_square / grid.costs.job.lengths.mean


def _head_s(grid: Grid, quantity: LayerQuantity, tokens: Values) -> Values:
    """Only response tokens get logits. A scalar head costs as little as an embedding lookup."""
    if grid.shape.scalar_head:
        return grid.layers("embedding_forward_s", tokens)
    lengths = grid.costs.job.lengths
    return grid.layers(quantity, tokens * lengths.response.moment(1) / lengths.mean)


def _forward(grid: Grid, tokens: Values, sequence_parallel: bool) -> StageTimes:
    block_s = grid.layers("block_forward_s", tokens, _context(grid))
    return StageTimes(
        embedding_s=grid.layers("embedding_forward_s", tokens) + combine_s(grid, tokens, sequence_parallel),
        block_s=block_s + block_communication_s(grid, tokens, sequence_parallel),
        head_s=_head_s(grid, "head_forward_s", tokens),
        send_s=grid.stage_send_s(grid.hidden_bytes(tokens) / (grid.tp if sequence_parallel else 1)),
    )


def _with_backward(
    grid: Grid, forward: StageTimes, tokens: Values, recompute: Recompute, sequence_parallel: bool
) -> StageTimes:
    context = _context(grid)
    block_s = grid.layers("block_backward_s", tokens, context) + block_communication_s(grid, tokens, sequence_parallel)
    if recompute == "full":
        block_s = block_s + forward.block_s
    elif recompute == "selective":
        roofline = grid.layers.roofline
        share = roofline.attention_s(tokens, context) / roofline.block_forward_s(tokens, context)
        block_s = block_s + share * grid.layers("block_forward_s", tokens, context)
    return StageTimes(
        embedding_s=forward.embedding_s + grid.layers("embedding_backward_s", tokens),
        block_s=forward.block_s + block_s,
        head_s=forward.head_s + _head_s(grid, "head_backward_s", tokens) + combine_s(grid, tokens, sequence_parallel),
        send_s=2 * forward.send_s,
    )


def _update_s(grid: Grid) -> Values:
    """Clear and reduce the fp32 gradients, step this replica's share of the weights, and gather them."""
    parameters, shape = grid.parameters, grid.shape
    time_s = grid.costs.network.local.time_s(4 * parameters) / 2 + grid.layers("optimizer_step_s", parameters / grid.dp)
    time_s = time_s + grid.dp_collective_s("reduce_scatter", 4 * parameters)
    time_s = time_s + grid.dp_collective_s("all_gather", grid.costs.job.value_bytes * parameters)
    if shape.tied_embeddings:
        return time_s + grid.stage_send_s(4 * shape.local_vocab(grid.tp) * shape.hidden)
    return time_s
