"""Device memory: what a copy of a model holds, what a call needs while it runs, and what is not a tensor.

Every device of a mesh is charged as much as the mesh's fullest stage.
"""

from functools import reduce

import numpy as np

from realplan.planner.cost.grid import Grid
from realplan.planner.cost.roofline import Values
from realplan.planner.program.limits import BUCKET_BYTES, LOGITS_CHUNK_TOKENS, SAMPLING_CHUNK_TOKENS
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.entry import Part, Recompute
from realplan.planner.spec.job import Job
from realplan.planner.spec.units import GIB

# Round assumptions: blocks that the caching allocator cannot reuse, the CUDA context, and one NCCL communicator.
ALLOCATOR_FACTOR = 1.08
CONTEXT_BYTES = 1.0 * GIB
COMMUNICATOR_BYTES = 0.25 * GIB

# The logits in fp32, the noise's two 8-byte words, and the sum. Truncating also sorts the whole vocabulary.
_SAMPLING_BYTES_PER_LOGIT = 32
_TRUNCATION_BYTES_PER_LOGIT = 32


def part_bytes(grid: Grid, part: Part) -> Values:
    """Gradients are fp32. Adam's two moments, and a master weight unless weights are fp32, are cut over replicas."""
    value_bytes = grid.costs.job.value_bytes
    if part == "optimizer":
        return grid.parameters * (8 if value_bytes == 4 else 12) / grid.dp
    return np.full(grid.dp.shape, float(grid.parameters * (value_bytes if part == "weights" else 4)))


def reserved_bytes(job: Job) -> float:
    """On every device, whatever the plan: two transfer buckets, and on a GPU its context and the transfer group."""
    return 2 * BUCKET_BYTES + (0.0 if job.cluster.is_cpu else CONTEXT_BYTES + COMMUNICATOR_BYTES)


def communicator_bytes(grid: Grid, call: Call) -> Values:
    """One for each degree above 1. A trainer has one more over its mesh, and one for tied embeddings."""
    count = np.full(grid.dp.shape, int(grid.tp > 1) + int(grid.pp > 1))
    if call.verb == "train":
        count = count + 2 + (grid.pp > 1 and grid.shape.tied_embeddings)
    return count * (0.0 if grid.costs.job.cluster.is_cpu else COMMUNICATOR_BYTES)


def _block_bytes(grid: Grid, tokens: Values, sequence_parallel: bool) -> Values:
    whole = grid.layers("block_activation_bytes", tokens, grid.costs.job.lengths.longest)
    if grid.tp > grid.shape.kv_heads:
        # v is a view of the gathered q, k and v, and keeps all of it alive.
        whole = whole + tokens * grid.shape.qkv_width * grid.costs.job.value_bytes
    if sequence_parallel:
        return whole - grid.layers.roofline.unsharded_activation_bytes(tokens) * (1 - 1 / grid.tp)
    return whole


def _logits_bytes(grid: Grid, tokens: Values) -> Values:
    """A chunk's logits in the model's precision and in fp32, and one fp32 temporary."""
    if grid.shape.scalar_head:
        return 0.0
    per_logit = 8 + (2 if grid.costs.job.value_bytes == 2 else 0)
    return np.minimum(tokens, LOGITS_CHUNK_TOKENS) * grid.shape.local_vocab(grid.tp) * per_logit


def inference_bytes(grid: Grid, tokens: Values) -> Values:
    """One block's tensors, beside the stage's input and a result waiting to be sent; or the head's."""
    return 2 * grid.hidden_bytes(tokens) + np.maximum(_block_bytes(grid, tokens, False), _logits_bytes(grid, tokens))


def generation_bytes(grid: Grid, call: Call, prefill_tokens: Values, slots: Values) -> Values:
    job = grid.costs.job
    per_sampled = grid.shape.local_vocab(grid.tp) * _SAMPLING_BYTES_PER_LOGIT
    if job.sampling.top_k or job.sampling.top_p < 1:
        per_sampled += grid.shape.vocab * _TRUNCATION_BYTES_PER_LOGIT
    tokens = prefill_tokens + slots
    passing = np.maximum(_block_bytes(grid, tokens, False), np.minimum(slots, SAMPLING_CHUNK_TOKENS) * per_sampled)
    mask = slots * job.lengths.longest * job.value_bytes
    cache = slots * job.kv_bytes_per_sequence(call, grid.tp, grid.stage_layers)
    return cache + mask + 2 * grid.hidden_bytes(tokens) + passing


def training_bytes(
    grid: Grid, tokens: Values, all_tokens: Values, recompute: Recompute, sequence_parallel: bool
) -> Values:
    """`tokens` is the most in a micro-batch, and `all_tokens` the most in a replica's share of a minibatch."""
    shape, value_bytes = grid.shape, grid.costs.job.value_bytes
    block = _block_bytes(grid, tokens, sequence_parallel)
    boundary = grid.hidden_bytes(tokens) / (grid.tp if sequence_parallel else 1)
    selective = block - grid.layers.roofline.attention_activation_bytes(tokens)
    kept = {"none": block, "selective": selective, "full": boundary}[recompute]

    # A block's backward pass: what it recomputes, gradients of about half its activations, and its largest weight's.
    table = shape.local_vocab(grid.tp) * shape.hidden
    weight_gradient = 2 * shape.active_ffn / grid.tp * shape.hidden * value_bytes
    backward = (block - kept) + block / 2 + weight_gradient + 2 * grid.hidden_bytes(tokens)
    # The head sums its weight's gradient in fp32. A tied head's waits for the embedding's.
    head = 4 * grid.hidden_bytes(tokens) + _logits_bytes(grid, tokens)
    head = head + (0 if shape.scalar_head else table * (4 + value_bytes))
    waiting = table * value_bytes if shape.tied_embeddings and grid.pp == 1 else 0

    def on_stage(stage: int) -> Values:
        in_flight = np.minimum(grid.pp - stage, all_tokens / tokens)
        passing = np.maximum(backward, table * value_bytes) if stage == 0 else backward
        passing = np.maximum(passing + waiting, head) if stage == grid.pp - 1 else passing
        return in_flight * (grid.stage_layers[stage] * kept + boundary) + passing

    # Of stages that are equally deep, the earliest has the most in flight.
    stages = {grid.pp - 1, *(grid.stage_layers.index(depth) for depth in set(grid.stage_layers))}
    return reduce(np.maximum, map(on_stage, stages))
