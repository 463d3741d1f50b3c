"""Prices device memory: what a copy of a model holds, and what a call needs while it runs.

Every device of a mesh is charged as much as the mesh's fullest stage.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from realplan.planner.cost.calls.drafts import most_rows
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.values import Values
from realplan.planner.program.limits import (
    ATTENTION_SPLITS,
    DECODE_BATCH_SEQUENCES,
    GATHERED_KV_TOKENS,
    HEAD_GRADIENT_ROWS,
    graph_sequences,
    most_verified_tokens,
    sampling_chunk_tokens,
)
from realplan.planner.spec.call_entry import Part, Recompute
from realplan.planner.spec.dataflow import Verb

# Unfused: the logits in fp32, the noise's two 8-byte words, and the sum. Truncating also sorts the whole vocabulary.
_SAMPLING_BYTES_PER_LOGIT = 32
_TRUNCATION_BYTES_PER_LOGIT = 32
# Five orders of 8-byte indices, and three versions of the router's weight.
_ROUTING_BYTES_PER_VISIT = 52


def part_bytes(layouts: LayoutBatch, part: Part) -> Values:
    """Return what a copy's weights, gradients or optimizer state take on a device."""
    job, (parameter_bytes, sharded) = layouts.costs.job, layouts.engine.memory_of(part)
    if part == "weights" and not job.dataflow.trainer(layouts.model):
        parameter_bytes = job.value_bytes
    parameters = layouts.optimized_parameters if sharded else np.full(layouts.dp.shape, sum(layouts.fullest_stage))
    return parameters * float(parameter_bytes)


def kv_bytes_per_token(layouts: LayoutBatch) -> int:
    return layouts.costs.job.kv_bytes_per_token(layouts.model, layouts.tp, layouts.stage_layers)


def _block_bytes(layouts: LayoutBatch, tokens: Values, sequence_parallel: bool) -> Values:
    shape, roofline, value_bytes = layouts.shape, layouts.layers.roofline, layouts.costs.job.value_bytes
    block, more = roofline.block, 0.0
    if sequence_parallel:
        whole = block.expert_layer_share * shape.hidden if layouts.engine.experts_keep_whole_input else 0.0
        more -= (block.unsharded_kept - whole) * (1 - 1 / layouts.tp)
    if layouts.cp > 1:
        # Attention's output exists before and after it is traded back.
        more += block.heads * shape.value_dim
    if shape.experts:
        routed = block.routed_kept
        if sequence_parallel and not layouts.engine.experts_keep_whole_input:
            # Only the TP ranks that cut one expert share their tokens' inputs to it, and its outputs.
            routed -= 2 * block.visits * shape.hidden * (1 - layouts.expert_tp / layouts.tp)
        more += routed * roofline.kernels.busiest_rank_load(shape.experts.count, layouts.ep) - block.routed_kept
    return (
        layouts.layers("block_activation_bytes", tokens, layouts.costs.job.lengths.longest)
        + tokens * more * value_bytes
    )


def _experts_differences(layouts: LayoutBatch, tokens: Values) -> tuple[Values, Values]:
    """Return what our layer of experts keeps beyond `_block_bytes`, and what its backward pass adds for a moment.

    It keeps the routing, but no expert's result, since the router's weight is applied before the last GEMM. Its
    gradients are as large as its activations.
    """
    experts, roofline = layouts.shape.experts, layouts.layers.roofline
    if not (experts and layouts.shape.runnable and layouts.engine.experts_keep_routing):
        return 0.0, 0.0
    loaded = tokens * roofline.kernels.busiest_rank_load(experts.count, layouts.ep)
    visits = loaded * roofline.block.visits
    routing = 4 * tokens * experts.count + _ROUTING_BYTES_PER_VISIT * visits
    return routing - layouts.hidden_bytes(visits), loaded * _routed_bytes_per_token(layouts) / 2


def _logits_bytes(layouts: LayoutBatch, tokens: Values, verb: Verb) -> Values:
    if layouts.shape.scalar_head:
        return 0.0
    logits = (layouts.cp > 1 and layouts.engine.cp_logits) or layouts.engine.logits
    logit_bytes = logits.train_bytes if verb == "train" else logits.infer_bytes
    if not layouts.costs.job.dataflow.trainer(layouts.model):
        logit_bytes -= logits.entropy_bytes
    return np.minimum(tokens, logits.chunk_tokens) * layouts.shape.local_vocab(layouts.tp) * logit_bytes


def _gathered_bytes(layouts: LayoutBatch) -> float:
    """Return what FSDP holds whole: the embedding and the head, with the block in use and the next."""
    if not layouts.engine.gathers_weights:
        return 0.0
    others = max(0, layouts.shape.layers - 2) * layouts.layers.roofline.block_parameters
    return (
        max(sum(layouts.fullest_stage) - others, 2 * layouts.layers.roofline.block_parameters)
        * layouts.costs.job.value_bytes
    )


def inference_bytes(layouts: LayoutBatch, tokens: Values) -> Values:
    """Return the working memory of inference: a block's tensors or the head's, beside the stage's input and result."""
    tokens = tokens / layouts.cp
    passing = np.maximum(_block_bytes(layouts, tokens, False), _logits_bytes(layouts, tokens, "infer"))
    return 2 * layouts.hidden_bytes(tokens) + passing + _gathered_bytes(layouts)


def generation_bytes(
    layouts: LayoutBatch, prefill_tokens: Values, sequences: Values, cache_tokens: Values, draft_tokens: Values = 0
) -> Values:
    job, rows = layouts.costs.job, most_rows(layouts, sequences, draft_tokens)
    # An engine step that prefills has no drafts.
    tokens = np.maximum(prefill_tokens + sequences, rows)
    decoding = decoding_bytes(layouts, sequences, draft_tokens)
    passing = reduce(np.maximum, (_block_bytes(layouts, tokens, False), decoding, _sampling_bytes(layouts, rows)))
    longest = layouts.engine.in_pages(job.lengths.longest)
    cache_tokens = np.maximum(cache_tokens, longest)
    if job.cluster.is_cpu:
        # No kernel reads these pages in place, so one layer's are gathered through indices.
        gathered = np.minimum(cache_tokens, max(GATHERED_KV_TOKENS, job.lengths.longest))
        passing = passing + gathered * kv_bytes_per_token(layouts) / max(layouts.stage_layers) + 16 * cache_tokens
    elif layouts.engine.fused_kernels:
        # The graphs' input and result, and their list of pages.
        pages = np.minimum(sequences, DECODE_BATCH_SEQUENCES) * longest / layouts.engine.page_tokens
        passing = passing + layouts.hidden_bytes(DECODE_BATCH_SEQUENCES) + 2 * 4 * pages
    return cache_tokens * kv_bytes_per_token(layouts) + 2 * layouts.hidden_bytes(tokens) + passing


def decoding_bytes(layouts: LayoutBatch, sequences: Values, draft_tokens: Values = 0) -> Values:
    """Return the scratch memory of a decoding graph, in which holders of experts pool their tokens."""
    if not layouts.engine.fused_kernels:
        return 0.0
    rows = graph_sequences(np.minimum(most_rows(layouts, sequences, draft_tokens), DECODE_BATCH_SEQUENCES))
    # Attention splits keys by the number of sequences, so only with drafts do many rows have many parts.
    verified = (draft_tokens > 0) * np.minimum(rows, most_verified_tokens(is_cpu=False))
    parts = verified * ATTENTION_SPLITS * layouts.shape.heads / layouts.tp * layouts.shape.value_dim * 4
    return _block_bytes(layouts, rows, False) + (layouts.ep - 1) * rows * _routed_bytes_per_token(layouts) + parts


def _routed_bytes_per_token(layouts: LayoutBatch) -> float:
    return layouts.layers.roofline.block.routed_kept * layouts.costs.job.value_bytes


def _sampling_bytes(layouts: LayoutBatch, sequences: Values) -> Values:
    job, vocab = layouts.costs.job, layouts.shape.local_vocab(layouts.tp)
    if layouts.engine.fused_kernels and not job.sampling.truncates:
        each = vocab * (job.value_bytes + 1 / 16)  # With the best token of each block of the vocabulary.
    else:
        sorted_logits = job.sampling.truncates * layouts.shape.vocab
        each = vocab * _SAMPLING_BYTES_PER_LOGIT + sorted_logits * _TRUNCATION_BYTES_PER_LOGIT
    return np.minimum(sequences, sampling_chunk_tokens(not layouts.engine.fused_kernels, job.sampling.truncates)) * each


@dataclass(frozen=True)
class TrainingMemory:
    """Holds one micro-batch's memory: what a layer keeps, what passes between stages, and what a task adds."""

    stage_layers: tuple[int, ...]
    layer_bytes: Values
    boundary_bytes: Values
    passing_bytes: Values
    last_passing_bytes: Values

    def kept_bytes(self, stage: int) -> Values:
        return self.stage_layers[stage] * self.layer_bytes + self.boundary_bytes

    def peak_bytes(self, micro_batches: Values) -> Values:
        """Return the peak of activations in 1F1B, with at most so many micro-batches."""
        last = self.kept_bytes(-1) * np.minimum(1, micro_batches) + self.last_passing_bytes
        return np.maximum(self.in_flight_bytes(micro_batches) + self.passing_bytes, last)

    def in_flight_bytes(self, micro_batches: Values) -> Values:
        """Return the most that a stage keeps for its micro-batches in flight.

        Of stages that are equally deep, the earliest has the most in flight.
        """
        pp, stages = len(self.stage_layers), map(self.stage_layers.index, set(self.stage_layers))
        return reduce(np.maximum, (np.minimum(pp - stage, micro_batches) * self.kept_bytes(stage) for stage in stages))


def training_memory(
    layouts: LayoutBatch, tokens: Values, recompute: Recompute, sequence_parallel: bool
) -> TrainingMemory:
    """Return the memory of training on micro-batches of at most `tokens`.

    Fused attention keeps no scores, so `selective` saves nothing.
    """
    shape, value_bytes, tokens = layouts.shape, layouts.costs.job.value_bytes, tokens / layouts.cp
    block = _block_bytes(layouts, tokens, sequence_parallel)
    boundary = layouts.hidden_bytes(tokens) / (layouts.tp if sequence_parallel else 1)
    more_kept, more_passing = _experts_differences(layouts, tokens)
    kept = boundary if recompute == "full" else block + more_kept

    # A block's backward pass: what it recomputes, gradients of about half its activations, and its largest weight's.
    width = shape.active_ffn / layouts.tp
    if shape.experts and layouts.engine.stacks_experts:
        width = max(width, shape.experts.count / layouts.ep * shape.experts.ffn / layouts.expert_tp)
    weight_gradient = (shape.mlp_matrices - 1) * width * shape.hidden * value_bytes
    backward = (block - kept) + block / 2 + more_passing + weight_gradient + 2 * layouts.hidden_bytes(tokens)
    gradient_rows = (
        0
        if shape.scalar_head or layouts.engine.fused_kernels
        else min(HEAD_GRADIENT_ROWS, shape.local_vocab(layouts.tp))
    )
    head = layouts.hidden_bytes(4 * tokens + gradient_rows) + _logits_bytes(layouts, tokens, "train")
    if not layouts.engine.has_gradients_beside_logits:
        # While the logits exist, only the head has a gradient yet.
        head = head - _gathered_bytes(layouts) / 2
    # FSDP has a whole gradient for each weight that it has gathered.
    gathered = 2 * _gathered_bytes(layouts)
    return TrainingMemory(
        layouts.stage_layers, kept, boundary, backward + gathered, np.maximum(backward, head) + gathered
    )
