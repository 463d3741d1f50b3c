"""Prices device memory: what a copy of a model holds, and what a call needs while it runs.

Every device of a mesh is charged as much as the mesh's fullest stage.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from realplan.planner.cost.calls.cache import kv_bytes_per_token, tokens_for
from realplan.planner.cost.calls.communication import gathered_qkv_bytes
from realplan.planner.cost.calls.context_split import traded_kept, trading_values
from realplan.planner.cost.calls.drafts import most_rows
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.layers.calibrated import LayerCosts
from realplan.planner.cost.values import Values
from realplan.planner.models.quantization import BLOCK
from realplan.planner.program.limits import (
    ATTENTION_SPLITS,
    DECODE_BATCH_SEQUENCES,
    GATHERED_KV_TOKENS,
    GATHERED_STATES,
    HEAD_GRADIENT_ROWS,
    graph_sequences,
    most_verified_tokens,
    sampling_chunk_tokens,
)
from realplan.planner.spec.call_entry import Part, Recompute
from realplan.planner.spec.dataflow import Verb
from realplan.planner.spec.stages import Stages, kinds_of, summed

# Unfused: the logits in fp32, the noise's two 8-byte words, and the sum. Truncating also sorts the whole vocabulary.
_SAMPLING_BYTES_PER_LOGIT = 32
_TRUNCATION_BYTES_PER_LOGIT = 32
# A byte, and a share of its block's fp32 scale.
_FP8_BYTES = 1 + 4 / BLOCK**2


def part_bytes(layouts: LayoutBatch, part: Part) -> Values:
    """Return what a copy's weights, gradients or optimizer state take on a device."""
    if part == "weights" and layouts.costs.fp8_weights(layouts.model, layouts.engine_key):
        return np.full(layouts.dp.shape, _fp8_weights_bytes(layouts))
    if part != "weights":
        return _trained_bytes(layouts, part)
    whole = np.full(layouts.dp.shape, sum(layouts.fullest_stage) + _surplus_parameters(layouts))
    return (layouts.sharded_parameters if layouts.engine.weights.sharded else whole) * _weight_bytes(layouts)


def _surplus_parameters(layouts: LayoutBatch) -> int:
    """Return what a rank holds beyond an even cut of the weights: repeated KV heads, and the vocabulary's padding."""
    shape, engine, tp = layouts.shape, layouts.engine, layouts.tp
    padded_rows = -(-shape.vocab // engine.vocab_multiple) * engine.vocab_multiple
    matrices = 1 if shape.tied_embeddings or layouts.pp > 1 else 2
    padding = matrices * (-(-padded_rows // tp) - shape.local_vocab(tp)) * shape.hidden
    if not engine.repeats_kv_heads:
        return padding
    attentions = (shape.attention(kind) for kind in kinds_of(shape))
    rows = [attention.repeated_kv_rows(tp) if attention else 0 for attention in attentions]
    repeated: int = max(summed(counts, rows) for counts in layouts.stages.fullest)
    return padding + repeated * (shape.hidden + shape.qkv_bias)


def _weight_bytes(layouts: LayoutBatch) -> float:
    job, engine = layouts.costs.job, layouts.engine
    if not job.dataflow.trainer(layouts.model):
        return float(job.value_bytes)
    return float((layouts.shape.lora and engine.base_bytes) or engine.weights.parameter_bytes)


def summoned_bytes(layouts: LayoutBatch) -> Values:
    """Return what a trainer gathers beside its shard while it sends its adapters."""
    is_gathered = layouts.engine.summons_whole_model & (layouts.sharers > 1)
    return is_gathered * sum(layouts.fullest_stage) * _weight_bytes(layouts)


def changing_bytes(layouts: LayoutBatch, part: Part = "weights") -> Values:
    """Return how much of `part_bytes` a step of training changes, which is all but the base under adapters."""
    return _trained_bytes(layouts, part) if layouts.shape.lora else part_bytes(layouts, part)


def _trained_bytes(layouts: LayoutBatch, part: Part) -> Values:
    parameter_bytes, sharded = layouts.engine.memory_of(part)
    if layouts.shape.lora and not layouts.engine.shards_adapter_state:
        sharded = False
    whole = np.full(layouts.dp.shape, sum(layouts.fullest_trained_stage))
    return (layouts.optimized_parameters if sharded else whole) * float(parameter_bytes)


def _fp8_weights_bytes(layouts: LayoutBatch) -> float:
    """Return the weights of the fullest stage, where the blocks' matrices are FP8 and all else has 16 bits."""
    in_fp8 = [layer.roofline.fp8_parameters for layer in layouts.blocks]
    stages = set(zip(layouts.stage_parameters, layouts.stages.counts, strict=True))
    return float(max(2 * sum(held) - (2 - _FP8_BYTES) * summed(counts, in_fp8) for held, counts in stages))


def _block_bytes(layouts: LayoutBatch, layer: LayerCosts, tokens: Values, sequence_parallel: bool) -> Values:
    roofline, engine, more = layer.roofline, layouts.engine, 0.0
    block = roofline.block
    if sequence_parallel:
        whole = layouts.shape.hidden if block.experts and engine.experts_keep_whole_input else 0.0
        more -= (block.unsharded_kept - whole) * (1 - 1 / layouts.tp)
    more += traded_kept(layouts, block)
    if block.experts:
        routed = block.routed_kept
        if sequence_parallel and not engine.experts_keep_whole_input:
            # Only the TP ranks that cut one expert share their tokens' inputs to it, and its outputs.
            routed -= 2 * block.visits * block.routed_values * (1 - layouts.expert_tp / layouts.tp)
        more += routed * roofline.kernels.busiest_rank_load(block.experts.count, layouts.ep) - block.routed_kept
    kept = layer("block_activation_bytes", tokens, layouts.costs.job.lengths.longest)
    return kept + tokens * more * roofline.value_bytes


def _mixing_bytes(layouts: LayoutBatch, layer: LayerCosts, tokens: Values, is_backward: bool) -> Values:
    """Return what a mixer holds for a moment: a recurrence's tile, twice all TP ranks' q, k and v, or `cp`'s copies."""
    gathering = (2 + 1 / layouts.tp) * gathered_qkv_bytes(layouts, layer.roofline.block)
    trading = trading_values(layouts, layer.roofline.block, is_backward) * layer.roofline.value_bytes
    # Under `cp` a recurrence has all ranks' tokens, and a share of the heads.
    tiled = layer.roofline.tiled_bytes(tokens * layouts.cp, is_backward) / layouts.cp
    return tiled + tokens * (gathering + trading)


def _largest_block_bytes(layouts: LayoutBatch, tokens: Values) -> Values:
    return reduce(np.maximum, (_block_bytes(layouts, layer, tokens, False) for layer in layouts.blocks))


def _forward_bytes(layouts: LayoutBatch, tokens: Values) -> Values:
    """Return the most that a pass over whole sequences holds in any block, without gradients."""
    mixing = reduce(np.maximum, (_mixing_bytes(layouts, layer, tokens, is_backward=False) for layer in layouts.blocks))
    # The block's input and its norm lie beside the mixer's tensors.
    return np.maximum(_largest_block_bytes(layouts, tokens), mixing + 2 * layouts.hidden_bytes(tokens))


def _routed_gradient_bytes(layouts: LayoutBatch, layer: LayerCosts, tokens: Values) -> Values:
    """Return what the backward pass of our layer of experts adds, whose gradients are as large as its activations."""
    roofline = layer.roofline
    if not (roofline.keeps_routing and (experts := roofline.block.experts)):
        return 0.0
    return tokens * roofline.kernels.busiest_rank_load(experts.count, layouts.ep) * _routed_bytes_per_token(layouts) / 2


def _logits_bytes(layouts: LayoutBatch, tokens: Values, verb: Verb) -> Values:
    if layouts.shape.scalar_head:
        return 0.0
    logits = layouts.engine.logits
    logit_bytes = logits.train_bytes if verb == "train" else logits.infer_bytes
    if layouts.adapters_off or not layouts.costs.job.dataflow.trainer(layouts.model):
        logit_bytes -= logits.entropy_bytes
    return np.minimum(tokens, logits.chunk_tokens) * layouts.shape.local_vocab(layouts.tp) * logit_bytes


def _gathered_bytes(layouts: LayoutBatch) -> float:
    """Return what FSDP holds whole: the embedding and the head, with the block in use and the next."""
    if not layouts.engine.gathers_weights:
        return 0.0
    block = layouts.largest_block_parameters
    return (
        max(layouts.ends_parameters + min(2, layouts.shape.layers) * block, 2 * block) * layouts.costs.job.value_bytes
    )


def inference_bytes(layouts: LayoutBatch, tokens: Values) -> Values:
    """Return the working memory of inference: a block's tensors or the head's, beside the stage's input and result."""
    tokens = tokens / layouts.cp
    passing = np.maximum(_forward_bytes(layouts, tokens), _logits_bytes(layouts, tokens, "infer"))
    return 2 * layouts.hidden_bytes(tokens) + passing + _gathered_bytes(layouts)


def generation_bytes(
    layouts: LayoutBatch, prefill_tokens: Values, sequences: Values, cache_tokens: Values, draft_tokens: Values = 0
) -> Values:
    job, rows = layouts.costs.job, most_rows(layouts, sequences, draft_tokens)
    # An engine step that prefills has no drafts.
    tokens = np.maximum(prefill_tokens + sequences, rows)
    decoding = decoding_bytes(layouts, sequences, draft_tokens)
    passing = reduce(np.maximum, (_forward_bytes(layouts, tokens), decoding, _sampling_bytes(layouts, rows)))
    longest = layouts.engine.in_pages(job.lengths.longest)
    cache_tokens = np.maximum(cache_tokens, tokens_for(layouts, 1, draft_tokens))
    if job.cluster.is_cpu:
        # No kernel reads these pages in place, so one layer's are gathered through indices, and so are its states.
        gathered = np.minimum(cache_tokens, max(GATHERED_KV_TOKENS, job.lengths.longest))
        values = max(layer.roofline.block.mixer.cached_values for layer in layouts.blocks)
        if layouts.cache.token_bytes:
            passing = passing + gathered * values * job.value_bytes + 16 * cache_tokens
        if recurrence := layouts.shape.recurrence:
            passing = passing + GATHERED_STATES * recurrence.state_bytes(layouts.tp, job.value_bytes)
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
    mixers = (layer.roofline.block.mixer for layer in layouts.blocks if layer.roofline.kind.has_attention)
    parts = verified * ATTENTION_SPLITS * max((mixer.output_values for mixer in mixers), default=0) * 4
    return _largest_block_bytes(layouts, rows) + (layouts.ep - 1) * rows * _routed_bytes_per_token(layouts) + parts


def _routed_bytes_per_token(layouts: LayoutBatch) -> float:
    return max(layer.roofline.block.routed_kept for layer in layouts.blocks) * layouts.costs.job.value_bytes


def _sampling_bytes(layouts: LayoutBatch, sequences: Values) -> Values:
    job, gathered_bytes = layouts.costs.job, layouts.engine.gathered_logit_bytes * layouts.shape.vocab
    vocab = layouts.shape.local_vocab(1 if gathered_bytes else layouts.tp)
    if layouts.engine.fused_kernels and not job.sampling.truncates:
        each = vocab * (job.value_bytes + 1 / 16)  # With the best token of each block of the vocabulary.
    else:
        sorted_logits = job.sampling.truncates * layouts.shape.vocab
        each = vocab * _SAMPLING_BYTES_PER_LOGIT + sorted_logits * _TRUNCATION_BYTES_PER_LOGIT
    chunk = np.minimum(sequences, sampling_chunk_tokens(not layouts.engine.fused_kernels, job.sampling.truncates))
    return chunk * each + np.minimum(sequences, layouts.engine.most_running_sequences) * gathered_bytes


@dataclass(frozen=True)
class TrainingMemory:
    """Holds one micro-batch's memory: what each kind of layer keeps, what stages pass on, and what a task adds."""

    stages: Stages
    layers_bytes: Sequence[Values]
    boundary_bytes: Values
    passing_bytes: Values
    last_passing_bytes: Values

    def kept_bytes(self, stage: int) -> Values:
        return summed(self.stages.counts[stage], self.layers_bytes) + self.boundary_bytes

    def peak_bytes(self, micro_batches: Values) -> Values:
        """Return the peak of activations in 1F1B, with at most so many micro-batches."""
        last = self.kept_bytes(-1) * np.minimum(1, micro_batches) + self.last_passing_bytes
        return np.maximum(self.in_flight_bytes(micro_batches) + self.passing_bytes, last)

    def in_flight_bytes(self, micro_batches: Values) -> Values:
        """Return the most that a stage keeps for its micro-batches in flight.

        Of stages that are equally full, the earliest has the most in flight.
        """
        pp, stages = len(self.stages.counts), self.stages.fullest_so_far
        return reduce(np.maximum, (np.minimum(pp - stage, micro_batches) * self.kept_bytes(stage) for stage in stages))


def training_memory(
    layouts: LayoutBatch, tokens: Values, recompute: Recompute, sequence_parallel: bool
) -> TrainingMemory:
    """Return the memory of training on micro-batches of at most `tokens`.

    Fused attention keeps no scores, so `selective` saves nothing.
    """
    shape, tokens = layouts.shape, tokens / layouts.cp
    boundary = layouts.hidden_bytes(tokens) / (layouts.tp if sequence_parallel else 1)
    all_kept, backward = [], 0.0
    for layer in layouts.blocks:
        block = _block_bytes(layouts, layer, tokens, sequence_parallel)
        roofline = layer.roofline
        adapters = tokens * roofline.adapters.more_kept(sequence_parallel) * roofline.value_bytes
        all_kept.append(boundary if recompute == "full" else block + roofline.routing_kept_bytes(tokens) + adapters)
        # Its backward pass has what it recomputes, gradients of about half its activations, and its largest weight's.
        gradients = block / 2 + _routed_gradient_bytes(layouts, layer, tokens) + _weight_gradient_bytes(layouts, layer)
        gradients = np.maximum(gradients, _mixing_bytes(layouts, layer, tokens, is_backward=True))
        backward = np.maximum(backward, block - all_kept[-1] + gradients + 2 * layouts.hidden_bytes(tokens))
    gradient_rows = (
        0
        if shape.scalar_head or shape.lora or layouts.engine.fused_kernels
        else min(HEAD_GRADIENT_ROWS, shape.local_vocab(layouts.tp))
    )
    head = layouts.hidden_bytes(4 * tokens + gradient_rows) + _logits_bytes(layouts, tokens, "train")
    if not (layouts.engine.has_gradients_beside_logits or shape.lora):
        # While the logits exist, only the head has a gradient yet.
        head = head - _gathered_bytes(layouts) / 2
    # FSDP has a whole gradient for each weight that it has gathered, unless that is frozen.
    gathered = (1 if shape.lora else 2) * _gathered_bytes(layouts)
    return TrainingMemory(
        layouts.stages, all_kept, boundary, backward + gathered, np.maximum(backward, head) + gathered
    )


def _weight_gradient_bytes(layouts: LayoutBatch, layer: LayerCosts) -> float:
    """Return the size of the gradient of a block's adapters, or else of its first MLP weight, or its mixer's."""
    shape, block = layouts.shape, layer.roofline.block
    if shape.lora:
        return layer.roofline.adapters.parameters * layer.roofline.value_bytes
    width = block.active_width
    if block.experts and layouts.engine.stacks_experts:
        width = max(width, block.experts.count / layouts.ep * block.experts.ffn / layouts.expert_tp)
    return ((shape.mlp_matrices - 1) * width or block.mixer.input_values) * shape.hidden * layer.roofline.value_bytes
