"""A layer's time and memory from a datasheet: the slowest of arithmetic, memory traffic and launching kernels.

Every function takes numpy arrays as well as numbers. The efficiencies are round assumptions, not fits.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from realplan.planner.cost.profile import LayerQuantity
from realplan.planner.program.shards import block_parameters
from realplan.planner.spec.devices import Datasheet
from realplan.planner.spec.shape import Shape
from realplan.planner.spec.units import GBYTE

# A number, or an array with one value for each candidate. numpy's stubs cannot follow broadcasting.
Values: TypeAlias = Any

MATMUL_EFFICIENCY = 0.72
ATTENTION_EFFICIENCY = 0.45
MEMORY_EFFICIENCY = 0.8
# GPUs multiply fp32 without tensor cores.
FP32_SHARE_OF_PEAK = 1 / 16
# Python issues a block's kernels one by one.
BLOCK_LAUNCH_S = 250e-6
# Adam reads and writes three fp32 values a parameter, and the gradient is read for its norm, clipped, and applied.
OPTIMIZER_TRAFFIC_BYTES = 44
# Hashing the noise and taking the maximum pass over a logit about twenty times, in 8-byte integers.
SAMPLING_TRAFFIC_BYTES = 160


@dataclass(frozen=True)
class Roofline:
    """One TP rank of one model on one kind of device."""

    shape: Shape
    tp: int
    value_bytes: int
    flop_s: float
    byte_s: float

    @classmethod
    def of(cls, shape: Shape, tp: int, value_bytes: int, datasheet: Datasheet, is_cpu: bool) -> "Roofline":
        share = FP32_SHARE_OF_PEAK if value_bytes == 4 and not is_cpu else 1.0
        byte_s = datasheet.memory_gbyte_s * GBYTE * MEMORY_EFFICIENCY
        return cls(shape, tp, value_bytes, datasheet.tflops * 1e12 * share, byte_s)

    def value(self, quantity: LayerQuantity, size: Values, context: Values) -> Values:
        formula = getattr(self, quantity)
        return formula(size, context) if quantity.startswith("block") else formula(size)

    def embedding_forward_s(self, tokens: Values) -> Values:
        return BLOCK_LAUNCH_S + 4 * tokens * self.shape.hidden * self.value_bytes / self.byte_s

    def embedding_backward_s(self, tokens: Values) -> Values:
        return self.embedding_forward_s(tokens) + self._accumulate_s(self._table_parameters)

    def block_forward_s(self, tokens: Values, context: Values) -> Values:
        return np.maximum(BLOCK_LAUNCH_S, self._dense_s(tokens) + self.attention_s(tokens, context))

    def block_backward_s(self, tokens: Values, context: Values) -> Values:
        """Two products for each forward one. Fused attention also repeats its forward scores."""
        work_s = 2 * self._dense_s(tokens) + 2.5 * self.attention_s(tokens, context)
        return np.maximum(2 * BLOCK_LAUNCH_S, work_s + self._accumulate_s(self.block_parameters))

    def block_prefill_s(self, tokens: Values, context: Values) -> Values:
        return self.block_forward_s(tokens, context) + self._cache_s(tokens)

    def block_decode_s(self, batch: Values, context: Values) -> Values:
        return np.maximum(BLOCK_LAUNCH_S, self._dense_s(batch) + self._cache_s(batch * context))

    def block_activation_bytes(self, tokens: Values, context: Values) -> Values:
        """Kept for backward: q, k and v before and after rotation, attention's output twice, five of the MLP's."""
        shape = self.shape
        query, key = shape.heads * shape.head_dim / self.tp, shape.local_kv_heads(self.tp) * shape.head_dim
        sharded = 4 * query + 3 * key + 5 * shape.active_ffn / self.tp
        return self.unsharded_activation_bytes(tokens) + tokens * sharded * self.value_bytes

    def unsharded_activation_bytes(self, tokens: Values) -> Values:
        """Each norm's input and output, which only sequence parallelism divides."""
        return tokens * 2 * self.shape.norms_per_layer * self.shape.hidden * self.value_bytes

    def attention_activation_bytes(self, tokens: Values) -> Values:
        """What selective recomputation saves: rotated q and k, and attention's own copy of its output."""
        heads = 2 * self.shape.heads / self.tp + self.shape.local_kv_heads(self.tp)
        return tokens * heads * self.shape.head_dim * self.value_bytes

    def attention_s(self, tokens: Values, context: Values) -> Values:
        """Two products of two operations each, over the causal half."""
        shape = self.shape
        flops = tokens * context * shape.heads / self.tp * (shape.head_dim + shape.value_dim)
        return flops / (self.flop_s * ATTENTION_EFFICIENCY)

    def head_forward_s(self, tokens: Values) -> Values:
        softmax_s = tokens * self.shape.local_vocab(self.tp) * 6 * 4 / self.byte_s
        return self._head_s(tokens) + softmax_s

    def head_backward_s(self, tokens: Values) -> Values:
        """The logits are computed again, a chunk at a time."""
        return self.head_forward_s(tokens) + 2 * self._head_s(tokens) + 2 * self._accumulate_s(self._table_parameters)

    def head_sample_s(self, batch: Values) -> Values:
        return self._head_s(batch) + batch * self.shape.local_vocab(self.tp) * SAMPLING_TRAFFIC_BYTES / self.byte_s

    def optimizer_step_s(self, parameters: Values) -> Values:
        return BLOCK_LAUNCH_S + parameters * OPTIMIZER_TRAFFIC_BYTES / self.byte_s

    @property
    def _table_parameters(self) -> int:
        return self.shape.local_vocab(self.tp) * self.shape.hidden

    @property
    def block_parameters(self) -> int:
        return block_parameters(self.shape, self.tp, with_experts=True)

    def _matmul_s(self, tokens: Values, parameters_used: Values, parameters_read: Values) -> Values:
        arithmetic_s = 2 * tokens * parameters_used / (self.flop_s * MATMUL_EFFICIENCY)
        return np.maximum(arithmetic_s, parameters_read * self.value_bytes / self.byte_s)

    def _head_s(self, tokens: Values) -> Values:
        return np.maximum(BLOCK_LAUNCH_S, self._matmul_s(tokens, self._table_parameters, self._table_parameters))

    def _dense_s(self, tokens: Values) -> Values:
        """A block without attention proper: its products, and each activation written once and read once."""
        used = read = float(self.block_parameters)
        if experts := self.shape.experts:
            routed = 3 * experts.count * experts.ffn * self.shape.hidden / self.tp
            unchosen = 1 - experts.top_k / experts.count
            used, read = used - routed * unchosen, read - routed * unchosen**tokens
        return self._matmul_s(tokens, used, read) + 2 * self.block_activation_bytes(tokens, 1) / self.byte_s

    def _cache_s(self, tokens: Values) -> Values:
        return tokens * self.shape.kv_values_per_token(self.tp) * self.value_bytes / self.byte_s

    def _accumulate_s(self, parameters: int) -> float:
        """Read a micro-batch's gradient, and add it to the fp32 sum."""
        return parameters * (self.value_bytes + 8) / self.byte_s
