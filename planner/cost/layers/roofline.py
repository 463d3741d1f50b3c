"""Gives the time and memory of one rank's layers, summed from their kernels. Communication is not in them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from realplan.planner.cost.engine_model import EngineModel
from realplan.planner.cost.hardware import kernel_counts
from realplan.planner.cost.hardware.constants import Fp8Kernels
from realplan.planner.cost.hardware.kernels import KernelTimes, experts_in_use
from realplan.planner.cost.layers.adapters import AdapterCosts
from realplan.planner.cost.layers.block import BlockSizes, expert_parameters
from realplan.planner.cost.layers.mixers import Gemm, mixer_of
from realplan.planner.cost.profile.file import LayerQuantity
from realplan.planner.cost.values import Values
from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.shape import Shape
from realplan.planner.program.limits import graph_sequences
from realplan.planner.program.sharding.shard_map import block_parameters

# Operations that Python issues for the forward pass of a mixer or an MLP, and those that are neither GEMM nor mixing.
PART_OPERATIONS, SMALL_KERNELS = 7, 3
# Adam reads and writes three fp32 values a parameter, and the gradient is read for its norm, clipped, and applied.
OPTIMIZER_TRAFFIC_BYTES = 44
# Five orders of 8-byte indices, and three versions of the router's weight.
_ROUTING_BYTES_PER_VISIT = 52

# The GEMMs are summed once at these token counts, and interpolated between them. That keeps pricing quick.
_TOKENS = np.concatenate([2 ** np.arange(0, 17, 0.25), [2.0**20, 2.0**45]])


@dataclass(frozen=True)
class Roofline:
    """Prices one TP rank of one model, on one kind of device under one engine. Its block is of one kind."""

    shape: Shape
    kind: LayerKind
    tp: int
    kernels: KernelTimes
    engine: EngineModel
    ep: int = 1
    # Experts are cut by TP too, unless `ep` takes up TP ranks.
    expert_tp: int | None = None
    # The kernels of the routed experts, and of a block's other matrices, where those are FP8.
    experts_fp8: Fp8Kernels | None = None
    dense_fp8: Fp8Kernels | None = None

    def value(self, quantity: LayerQuantity, size: Values, context: Values) -> Values:
        formula = getattr(self, quantity)
        return formula(size, context) if quantity.startswith("block") else formula(size)

    @cached_property
    def block(self) -> BlockSizes:
        tile_tokens = self.engine.recurrent_tile_tokens if self.kind.is_runnable else 0
        return BlockSizes(self.shape, self.kind, self.tp, mixer_of(self.shape, self.kind, self.tp, tile_tokens))

    @cached_property
    def adapters(self) -> AdapterCosts:
        return AdapterCosts(self.block, self.kernels, self.engine)

    @property
    def operations(self) -> int:
        """Return how many operations Python issues for a block's forward pass."""
        return PART_OPERATIONS * self.block.parts + self.adapters.operations

    @property
    def value_bytes(self) -> int:
        return self.kernels.value_bytes

    @cached_property
    def block_parameters(self) -> int:
        """Return the parameters of a block with all its experts."""
        return block_parameters(self.shape, self.tp, self.kind)

    @cached_property
    def fp8_parameters(self) -> float:
        """Return how many of the parameters that a rank holds of a block are FP8."""
        dense = sum(math.prod(gemm) for gemm in self.block.gemms if self._fp8_of(gemm))
        return dense + (self._held_experts * self._expert_parameters if self.experts_fp8 else 0)

    def launch_s(self, operations: float) -> float:
        return operations * self.kernels.common.launch_s if self.engine.has_launch_floor else 0.0

    def embedding_forward_s(self, tokens: Values) -> Values:
        return self.launch_s(2) + self._traffic_s(tokens * 4 * self.shape.hidden)

    def embedding_backward_s(self, tokens: Values) -> Values:
        return (0 if self.shape.lora else 2) * self.embedding_forward_s(tokens)

    def block_forward_s(self, tokens: Values, context: Values) -> Values:
        return np.maximum(self.launch_s(self.operations), self._dense_s(tokens) + self.mixing_s(tokens, context))

    def block_backward_s(self, tokens: Values, context: Values) -> Values:
        """Return a block's backward time, with two GEMMs for each forward one, or one where its weight is frozen."""
        mixing_s = self.block.mixer.backward_s(self.kernels, tokens, context, self._attention_share)
        trained = self.adapters.parameters if self.shape.lora else self._held_parameters
        work_s = np.interp(tokens, _TOKENS, self._backward_curve) + mixing_s + self._accumulate_s(trained)
        return np.maximum(self.launch_s(2 * self.operations), work_s)

    def block_prefill_s(self, tokens: Values, context: Values) -> Values:
        storing_s = self.kernels.stream_s(tokens * (2 * self.block.mixer.cached_values * self.value_bytes))
        return self.block_forward_s(tokens, context) + storing_s

    def block_decode_s(self, tokens: Values, context: Values, span: Values = 1) -> Values:
        """Return a block's time in decoding, which replays a graph and so has no floor of launch time.

        Each sequence has a `span` of the tokens.
        """
        mixing_s = self.block.mixer.decode_s(self.kernels, tokens, context, span)
        if self.engine.fused_kernels:
            return np.interp(graph_sequences(tokens), _TOKENS, self._graph_curve) + mixing_s
        return self._dense_s(tokens) + mixing_s

    def computing_beyond_reading_s(self, tokens: Values, context: Values, span: Values = 1) -> Values:
        """Return how much longer a decoding block's arithmetic takes than reading its weights and its KV cache."""
        reading = replace(self, kernels=replace(self.kernels, flop_s=np.inf))
        computing = replace(self, kernels=replace(self.kernels, byte_s=np.inf))
        return computing.block_decode_s(tokens, context, span) - reading.block_decode_s(tokens, context, span)

    def block_activation_bytes(self, tokens: Values, context: Values) -> Values:
        return tokens * ((self.block.unsharded_kept + self.block.sharded_kept) * self.value_bytes)

    def tiled_bytes(self, tokens: Values, is_backward: bool) -> Values:
        return self.block.mixer.tiled_bytes(tokens, self.value_bytes, is_backward, self.engine.fused_kernels)

    @cached_property
    def keeps_routing(self) -> bool:
        """Say whether this is a layer of experts as our runtime computes it."""
        return bool(self.block.experts) and self.shape.runnable and self.engine.experts_keep_routing

    def routing_kept_bytes(self, tokens: Values) -> Values:
        """Return what our layer of experts keeps beyond `block_activation_bytes`, which is mostly negative.

        It keeps the routing, but no expert's result, since the router's weight is applied before the last GEMM.
        """
        if not (self.keeps_routing and (experts := self.block.experts)):
            return 0.0
        visits = tokens * self.kernels.busiest_rank_load(experts.count, self.ep) * experts.top_k
        return 4 * tokens * experts.count + visits * (_ROUTING_BYTES_PER_VISIT - self.shape.hidden * self.value_bytes)

    def mixing_s(self, tokens: Values, context: Values) -> Values:
        """Return the forward time of attention or the recurrence, without their projections."""
        return self.block.mixer.forward_s(self.kernels, tokens, context, self._attention_share)

    def unsharded_s(self, tokens: Values) -> Values:
        """Return the part of a block's forward pass that sequence parallelism divides."""
        return self._traffic_s(tokens * self.block.unsharded_traffic)

    def head_forward_s(self, tokens: Values) -> Values:
        return (
            self.launch_s(4)
            + self._logits_s(tokens)
            + self._over_logits_s(tokens, kernel_counts.LOGPROBS_FORWARD_PASSES)
        )

    def head_backward_s(self, tokens: Values) -> Values:
        """Return the time of two GEMMs, and of a third where the logits were not kept and are computed again.

        A frozen head spares the one for its weight's gradient.
        """
        is_trained = not self.shape.lora
        gemms_s = (1 + is_trained + self.engine.recomputes_logits) * self._logits_s(tokens)
        traffic_s = self._over_logits_s(tokens, kernel_counts.LOGPROBS_BACKWARD_PASSES)
        return self.launch_s(4) + gemms_s + traffic_s + self._accumulate_s(is_trained * self._table_parameters)

    def head_sample_s(self, batch: Values) -> Values:
        noise_bytes = self.engine.noise_traffic_bytes
        return self._logits_s(batch) + self._over_logits_s(batch, kernel_counts.SAMPLING_PASSES, noise_bytes)

    def optimizer_step_s(self, parameters: Values) -> Values:
        return self.launch_s(2 * PART_OPERATIONS) + self.kernels.stream_s(parameters * OPTIMIZER_TRAFFIC_BYTES)

    @property
    def _attention_share(self) -> float:
        return self.kernels.preset.training_attention_share if self.engine.has_training_attention else 1.0

    def _dense_s(self, tokens: Values) -> Values:
        """Return the time of a block without its mixing."""
        return np.interp(tokens, _TOKENS, self._dense_curve)

    def _logits_s(self, tokens: Values) -> Values:
        return np.interp(tokens, _TOKENS, self._logits_curve)

    @cached_property
    def _dense_curve(self) -> Values:
        return self._curve(SMALL_KERNELS * self.block.parts, self._routed_s(_TOKENS, self.engine.fuses_experts))

    @cached_property
    def _backward_curve(self) -> Values:
        if not self.shape.lora:
            return 2 * self._dense_curve
        base_s = self._dense_curve - self.adapters.forward_s(_TOKENS)
        weight_gradients_s = self._gemms_curve + self._routed_s(_TOKENS, self.engine.fuses_experts)
        return 2 * base_s - weight_gradients_s + self.adapters.backward_s(_TOKENS)

    @cached_property
    def _graph_curve(self) -> Values:
        """Return a block's times as CUDA graphs decode it.

        The small kernels are those left after the mixing and the GEMMs.
        """
        block = self.block
        large = len(block.gemms) + (self.kind.mixer != "none") + 2 * self.kind.has_experts
        return self._curve(block.decoding_kernels - large, self._routed_s(_TOKENS, in_one_kernel=True))

    def _curve(self, small_kernels: int, routed_s: Values) -> Values:
        block, kernels = self.block, self.kernels
        gemms_s = self._gemms_curve + self.adapters.forward_s(_TOKENS)
        traffic_s = self._traffic_s(_TOKENS * (block.unsharded_traffic + block.sharded_traffic))
        return gemms_s + routed_s + traffic_s + small_kernels * kernels.preset.kernel_s

    @cached_property
    def _gemms_curve(self) -> Values:
        return sum(self.kernels.matmul_s(_TOKENS, *gemm, fp8=self._fp8_of(gemm)) for gemm in self.block.gemms)

    def _fp8_of(self, gemm: Gemm) -> Fp8Kernels | None:
        """Return a GEMM's FP8 kernels, if it has any. The router, like the head, is never quantized."""
        return None if gemm is self.block.router else self.dense_fp8

    @cached_property
    def _logits_curve(self) -> Values:
        return self.kernels.matmul_s(_TOKENS, self.shape.local_vocab(self.tp), self.shape.hidden)

    def _routed_s(self, tokens: Values, in_one_kernel: bool) -> Values:
        """Return the routed experts' time on the busiest of the ranks that pool their tokens."""
        if not (experts := self.block.experts):
            return 0.0
        pooled = tokens * self.ep * (self.expert_tp or self.tp) / self.tp
        visits = pooled * experts.top_k / self.ep * self.kernels.busiest_rank_load(experts.count, self.ep)
        used = experts_in_use(pooled, experts.count, experts.top_k) / self.ep
        if in_one_kernel:
            return self.kernels.experts_s(visits, used, self._expert_parameters, self.experts_fp8)
        each, width, hidden = visits / used, experts.ffn / (self.expert_tp or self.tp), self.block.routed_values
        first_s = self.kernels.matmul_s(each, (self.shape.mlp_matrices - 1) * width, hidden)
        return used * (first_s + self.kernels.matmul_s(each, hidden, width))

    @property
    def _expert_parameters(self) -> float:
        return expert_parameters(self.shape) / (self.expert_tp or self.tp)

    @property
    def _held_experts(self) -> float:
        return self.block.experts.count / self.ep if self.block.experts else 0

    @cached_property
    def _held_parameters(self) -> float:
        dense = sum(columns * depth for columns, depth in self.block.gemms)
        return dense + self._held_experts * self._expert_parameters

    @property
    def _table_parameters(self) -> int:
        return self.shape.local_vocab(self.tp) * self.shape.hidden

    def _traffic_s(self, values: Values) -> Values:
        return self.kernels.stream_s(values * (self.value_bytes * self.engine.overheads.unfused_traffic))

    def _over_logits_s(self, tokens: Values, fused_passes: int, unfused_bytes: int = 0) -> Values:
        """Return the time to read and write the logits. `unfused_bytes` come on top of the engine's fitted traffic."""
        fitted_bytes = self.engine.overheads.logit_traffic_bytes + unfused_bytes
        traffic_bytes = fused_passes * self.value_bytes if self.engine.fused_kernels else fitted_bytes
        return self.kernels.stream_s(tokens * (self.shape.local_vocab(self.tp) * traffic_bytes))

    def _accumulate_s(self, parameters: float) -> Values:
        """Add a micro-batch's gradient to the fp32 sum. FSDP adds only its own shard."""
        return self.kernels.stream_s(8 * parameters) if self.engine.accumulates_gradients else 0.0
