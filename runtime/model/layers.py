"""Computes Megatron's norms, linear layers and MLP with our kernels."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as functional
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig, TransformerLayer
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from realplan.runtime.kernels.interface import Kernels
from realplan.runtime.kernels.plain import PLAIN
from realplan.runtime.model.adapters import Adapter


@dataclass
class LayerConfig(TransformerConfig):  # type: ignore[misc]
    """Extends the config that Megatron gives to every layer with what our layers need."""

    kernels: Kernels = PLAIN
    place: torch.device | None = None
    # As transformers names it.
    activation: str = "silu"
    # Whether the pass under way must suit a CUDA graph, in which no shape may depend on a value.
    has_fixed_shapes: bool = False
    # Whether the call under way reads only the frozen base, as the reference's does.
    adapters_off: bool = False


class RmsNorm(torch.nn.RMSNorm):
    """Normalises, with a weight whose gradient Megatron sums over the TP ranks under sequence parallelism."""

    eps: float

    def __init__(self, config: LayerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, device=config.place, dtype=config.params_dtype)
        self.weight.sequence_parallel = True  # type: ignore[attr-defined]
        self.is_zero_centred: bool = config.layernorm_zero_centered_gamma
        self._kernel = config.kernels.zero_centred_rms_norm if self.is_zero_centred else config.kernels.rms_norm

    def forward(self, values: Tensor) -> Tensor:
        # A view of q or k would keep all of the projection's output alive.
        return self._kernel(values.contiguous(), self.weight, self.eps)


class _Linear:
    """Adds its adapter's result, if it has one.

    Without gradients it skips Megatron's bookkeeping for a backward pass, which would show in decoding's small GEMMs.
    """

    config: LayerConfig

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.adapter: Adapter | None = None

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Any:
        if self.adapter and not self.config.adapters_off:
            # Megatron would sum only the base's part of the input's gradient.
            if options["allreduce_dgrad"]:
                input = tensor_parallel.copy_to_tensor_model_parallel_region(input, options["tp_group"])
            rows = everyones = input.squeeze(1)
            if options["sequence_parallel"]:
                everyones = tensor_parallel.gather_from_sequence_parallel_region(rows, group=options["tp_group"])
            linear = functional.linear if torch.is_grad_enabled() else self.config.kernels.linear
            return self.adapter.add_to(linear(everyones, weight, bias), rows, options["sequence_parallel"])[:, None]
        if torch.is_grad_enabled() or options["sequence_parallel"]:
            return super()._forward_impl(input, weight, bias, **options)  # type: ignore[misc]
        return self.config.kernels.linear(input, weight, bias)


class ColumnLinear(_Linear, ColumnParallelLinear):  # type: ignore[misc]
    pass


class RowLinear(_Linear, RowParallelLinear):  # type: ignore[misc]
    pass


class GatedMlp(MLP):  # type: ignore[misc]
    def forward(self, hidden: Tensor, **_: Any) -> Any:
        kernels, gate_and_up = self.config.kernels, self.linear_fc1(hidden)[0]
        inner = kernels.swiglu(gate_and_up, None) if self.config.activation == "silu" else kernels.geglu(gate_and_up)
        del gate_and_up
        return self.linear_fc2(inner)


class SandwichLayer(TransformerLayer):  # type: ignore[misc]
    """Normalises the results of the mixer and of the MLP too, before it adds them to the residual stream."""

    def __init__(self, config: LayerConfig, **options: Any) -> None:
        super().__init__(config=config, **options)
        self.post_attention_layernorm = RmsNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.post_mlp_layernorm = RmsNorm(config, config.hidden_size, config.layernorm_epsilon)

    def forward(self, hidden_states: Tensor, packed_seq_params: Any, **_: Any) -> tuple[Tensor, None]:
        hidden = hidden_states
        hidden = hidden + self.post_attention_layernorm(
            self.self_attention(self.input_layernorm(hidden), packed_seq_params)[0]
        )
        return hidden + self.post_mlp_layernorm(self.mlp(self.pre_mlp_layernorm(hidden))[0]), None
