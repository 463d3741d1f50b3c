"""Prices single kernels on one device."""

from dataclasses import dataclass

import numpy as np

from realplan.planner.cost.hardware.constants import Common, Fp8Kernels, Preset
from realplan.planner.cost.values import Values


def _slower(first_s: Values, second_s: Values) -> Values:
    """Return the time of arithmetic and memory traffic, which overlap, though not fully where they are about equal."""
    return np.cbrt(first_s * first_s * first_s + second_s * second_s * second_s)


@dataclass(frozen=True)
class KernelTimes:
    """Prices kernels on one device. `flop_s` and `byte_s` are the datasheet's."""

    preset: Preset
    common: Common
    flop_s: float
    byte_s: float
    value_bytes: int

    def matmul_s(self, rows: Values, columns: Values, depth: Values, fp8: Fp8Kernels | None = None) -> Values:
        """Return the time of a GEMM. With `fp8`, its weights take one byte each."""
        preset = self.preset
        flops = 2 * (rows * columns + preset.wave_outputs) * (depth + preset.epilogue_depth)
        if fp8:
            arithmetic_s = self._arithmetic_s(flops, preset.matmul_share * fp8.matmul_speedup)
            reading_s = self._read_s(rows * (depth + columns)) + self.stream_s(columns * depth)
            return preset.kernel_s + fp8.quantize_s + _slower(arithmetic_s, reading_s)
        values = (rows + columns) * depth + rows * columns
        return preset.kernel_s + _slower(self._arithmetic_s(flops, preset.matmul_share), self._read_s(values))

    def attention_s(self, tokens: Values, keys: Values, width: Values) -> Values:
        """Return the time of fused attention over whole sequences.

        Each token sees `keys` keys. `width` sums, over the query heads, the sizes of a key and a value.
        """
        preset = self.preset
        flops = 2 * tokens * (keys + preset.attention_ramp_tokens / 2) * width
        return preset.attention_kernel_s + self._arithmetic_s(flops, preset.attention_share)

    def decode_attention_s(self, keys: Values, cached_width: Values, width: Values) -> Values:
        """Return the time of attention over the KV cache.

        `keys` counts those of all sequences, and `cached_width` the numbers that are read for each.
        """
        preset = self.preset
        reading_s = cached_width * self.value_bytes / (self.byte_s * preset.decode_memory_share)
        return preset.decode_kernel_s + keys * _slower(
            reading_s, 2 * width / (self.flop_s * preset.decode_matmul_share)
        )

    def experts_s(
        self, visits: Values, experts_used: Values, parameters: Values, fp8: Fp8Kernels | None = None
    ) -> Values:
        """Return the time of one kernel for all of a rank's experts.

        `visits` counts pairs of a token and an expert on this rank, and `parameters` are one expert's here.
        """
        preset = self.preset
        flops = 2 * (visits + experts_used * preset.expert_padding_tokens) * parameters
        speedup, weight_bytes = (fp8.experts_speedup, 1) if fp8 else (1, self.value_bytes)
        arithmetic_s = self._arithmetic_s(flops, preset.experts_share * speedup)
        return preset.experts_kernel_s + _slower(arithmetic_s, self.stream_s(experts_used * parameters * weight_bytes))

    def stream_s(self, size_bytes: Values) -> Values:
        """Return the time of reading and writing that goes with hardly any arithmetic."""
        return size_bytes / (self.byte_s * self.preset.memory_share)

    def busiest_rank_load(self, experts: Values, ep: Values) -> Values:
        """Return the busiest rank's load of experts, over the mean.

        A rank sums its experts' uneven loads, and the largest of `ep` such sums sets the pace.
        """
        return np.minimum(ep, 1 + self.common.routing_skew * np.sqrt(2 * np.log(ep) * ep / experts))

    def _arithmetic_s(self, flops: Values, share: float) -> Values:
        return flops / (self.flop_s * share * self.preset.sustained_share)

    def _read_s(self, values: Values) -> Values:
        return self.stream_s(values * self.value_bytes)


def experts_in_use(tokens: Values, experts: Values, top_k: Values) -> Values:
    """Return how many experts are chosen by at least one of the tokens."""
    return experts * (1 - (1 - top_k / experts) ** tokens)
