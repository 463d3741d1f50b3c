"""Layers that keep for the backward pass no more than Transformer Engine's fused ones do."""

from typing import Any

import torch
import torch.nn.functional as functional
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from realplan.runtime.device import linear


class RmsNorm(torch.nn.RMSNorm):
    """Marked so that, under sequence parallelism, Megatron sums its gradient over the TP ranks."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, device=torch.cuda.current_device(), dtype=config.params_dtype)
        self.weight.sequence_parallel = True  # type: ignore[attr-defined]

    def forward(self, values: Tensor) -> Tensor:
        # A view of q or k would keep all of the projection's output alive.
        values = values.contiguous()
        if values.is_cuda:  # There, torch's own is fused.
            return super().forward(values)
        result: Tensor = _Normalise.apply(values, self.weight, self.eps)  # type: ignore[no-untyped-call]
        return result


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = values.float().square().mean(dim=-1, keepdim=True).add_(epsilon).rsqrt_()
        context.save_for_backward(values, weight, scale)
        return (values * scale).mul_(weight).to(values.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, scale = context.saved_tensors
        normalised = values * scale
        products = (normalised * gradient).flatten(0, -2)
        along = (products @ weight.float()).view_as(scale) / -len(weight)
        values_gradient = normalised.mul_(along).addcmul_(gradient, weight).mul_(scale)
        return values_gradient.to(values.dtype), products.sum(dim=0).to(weight.dtype), None


class _PlainWithoutGradients:
    """Decoding multiplies few rows by many weights, so Megatron's bookkeeping for a backward pass would show."""

    def _forward_impl(self, input: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Any:
        if torch.is_grad_enabled() or options["sequence_parallel"]:
            return super()._forward_impl(input, weight, bias, **options)  # type: ignore[misc]
        return linear(input, weight, bias)


class ColumnLinear(_PlainWithoutGradients, ColumnParallelLinear):  # type: ignore[misc]
    pass


class RowLinear(_PlainWithoutGradients, RowParallelLinear):  # type: ignore[misc]
    pass


class GatedMlp(MLP):  # type: ignore[misc]
    def forward(self, hidden: Tensor, **_: Any) -> Any:
        return self.linear_fc2(swiglu(self.linear_fc1(hidden)[0]))


def swiglu(gate_and_up: Tensor, scale: Tensor | None = None) -> Tensor:
    """silu(gate) x up, times a `scale` for each row."""
    result: Tensor = _SwiGlu.apply(gate_and_up, scale)  # type: ignore[no-untyped-call]
    return result


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate_and_up: Tensor, scale: Tensor | None) -> Tensor:
        context.save_for_backward(gate_and_up, scale)
        gate, up = gate_and_up.chunk(2, dim=-1)
        result = functional.silu(gate).mul_(up)
        return result if scale is None else result.mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gate_and_up, scale = context.saved_tensors
        gate, up = gate_and_up.chunk(2, dim=-1)
        result = torch.empty_like(gate_and_up)
        gate_gradient, up_gradient = result.chunk(2, dim=-1)
        torch.ops.aten.silu.out(gate, out=up_gradient).mul_(gradient)
        torch.ops.aten.silu_backward(torch.mul(gradient, up, out=gate_gradient), gate, grad_input=gate_gradient)
        if scale is None:
            return result, None
        scale_gradient = (up_gradient * up).sum(dim=-1, keepdim=True, dtype=scale.dtype)
        return result.mul_(scale), scale_gradient
