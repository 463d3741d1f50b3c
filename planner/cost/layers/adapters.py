"""Counts and times one TP rank's LoRA adapters in one kind of layer. Counts are for one token.

An adapter is never merged, so each pass multiplies by its A and its B, and adds the result to the frozen layer's.
"""

from dataclasses import dataclass
from functools import cached_property

from realplan.planner.cost.engine_model import EngineModel
from realplan.planner.cost.hardware.kernels import KernelTimes
from realplan.planner.cost.layers.block import BlockSizes
from realplan.planner.cost.values import Values
from realplan.planner.models.adapters import expert_adapters
from realplan.planner.program.sharding.shard_map import AdaptedGemm, block_adapters

# How often each value is read or written beyond the GEMMs: where B adds in place, in scaling, and in an addition.
# Forward that adds B's result to the layer's, and backward the gradient through A to the input's.
_FUSED_PASSES, _SCALING_PASSES, _ADDING_PASSES = 1, 2, 3


@dataclass(frozen=True)
class AdapterCosts:
    block: BlockSizes
    kernels: KernelTimes
    engine: EngineModel

    @cached_property
    def parameters(self) -> int:
        return sum(self._rank * (each.inputs * len(each.outputs) + sum(each.outputs)) for each in self._adapted)

    @property
    def operations(self) -> int:
        """Return how many kernels a forward pass launches."""
        if self.engine.fused_kernels:
            return sum(1 + adapters for _, adapters, _ in self._pairs)  # Each B has a GEMM of its own.
        return len(self._pairs) * (2 if self.engine.fuses_adapters else 4)

    def forward_s(self, tokens: Values) -> Values:
        passes = _FUSED_PASSES if self.engine.fuses_adapters else _SCALING_PASSES + _ADDING_PASSES
        return self._gemms_s(tokens) + self._elementwise_s(tokens * passes * self._outputs)

    def backward_s(self, tokens: Values) -> Values:
        inputs = sum(inputs for inputs, _, _ in self._pairs) + self._routed[0]
        values = _SCALING_PASSES * self._outputs + _ADDING_PASSES * inputs
        if self.engine.fuses_adapters:
            values = _ADDING_PASSES * inputs
        return 2 * self._gemms_s(tokens) + self._elementwise_s(tokens * values)

    def more_kept(self, sequence_parallel: bool) -> float:
        """Return how many more values the backward pass needs than where every weight is trained.

        Each adapter keeps the result of its A, and a frozen GEMM without one keeps no input. What experts keep, and
        attention's output, are taken to stay.
        """
        block = self.block
        if not block.shape.lora:
            return 0.0
        normed = block.shape.hidden / (block.tp if sequence_parallel else 1)
        inputs = {"linear_qkv": normed} if block.kind.has_attention and not block.shape.latent else {}
        if block.kind.mlp != "none" and not block.experts:
            inputs |= {"linear_fc1": normed, "linear_fc2": block.active_width}
        spared = sum(inputs[name] for name in inputs.keys() - {each.name for each in self._adapted})
        return sum(self._rank * len(each.outputs) for each in self._adapted) - spared

    @property
    def _rank(self) -> int:
        return self.block.shape.lora.rank if self.block.shape.lora else 0

    @cached_property
    def _adapted(self) -> tuple[AdaptedGemm, ...]:
        return block_adapters(self.block.shape, self.block.tp, self.block.kind)

    @cached_property
    def _pairs(self) -> list[tuple[int, int, int]]:
        """Return the inputs, the adapters and the outputs of each pair of GEMMs."""
        if self.engine.fuses_adapters:
            return [(each.inputs, len(each.outputs), sum(each.outputs)) for each in self._adapted]
        return [(each.inputs, 1, outputs) for each in self._adapted for outputs in each.outputs]

    @property
    def _outputs(self) -> float:
        return sum(outputs for _, _, outputs in self._pairs) + self._routed[1]

    @cached_property
    def _routed(self) -> list[float]:
        """Return the inputs and outputs of the adapters of a token's experts, whose GEMMs count with the experts'."""
        adapters = expert_adapters(self.block.shape)
        return [self.block.visits * sum(each[side] for each in adapters) / self.block.tp for side in (0, 1)]

    def _gemms_s(self, tokens: Values) -> Values:
        matmul_s, rank = self.kernels.matmul_s, self._rank
        return sum(
            matmul_s(tokens, count * rank, inputs) + matmul_s(tokens, outputs, rank)
            for inputs, count, outputs in self._pairs
        )

    def _elementwise_s(self, values: Values) -> Values:
        launches_s = (self.operations - 2 * len(self._pairs)) * self.kernels.preset.kernel_s
        return launches_s + self.kernels.stream_s(
            values * self.kernels.value_bytes * self.engine.overheads.unfused_traffic
        )
