"""Wraps the operations for which torch or Liger has a fused kernel."""

import inspect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as functional
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.swiglu import swiglu_fused_gate_up_backward, swiglu_fused_gate_up_forward
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from realplan.runtime.kernels.plain import layers

# torch 2.11 has no such argument, and takes grouped heads as they come.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


class FlashAttention:
    """Computes attention within each of a pass's sequences, in one kernel.

    Its paged form is not used: in torch 2.13, it writes every sequence of a small batch over the first.
    """

    def __init__(self, lengths: Sequence[int], place: torch.device) -> None:
        self._longest = max(lengths)
        self._borders = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32, device=place)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        sizes = self._borders, self._borders, self._longest, self._longest
        result = varlen_attn(query, key, value, *sizes, window_size=(window - 1 if window else -1, 0), **_GROUPED_HEADS)
        assert isinstance(result, Tensor)
        return result


def rms_norm(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(values, weight.shape, weight, epsilon)


def zero_centred_rms_norm(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Call Liger's kernel, since torch's takes no fp32 weight beside bf16 values."""
    offset, computes_in_fp32, overwrites_gradient = 1.0, "gemma", False
    result: Tensor = LigerRMSNormFunction.apply(values, weight, epsilon, offset, computes_in_fp32, overwrites_gradient)
    return result


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Call torch's grouped GEMM, and keep from it the two cases that it cannot be trusted with on a GPU."""
    if not len(rows):
        # The result still depends on the rows, so that this rank takes part in the exchange of their gradients.
        return rows @ weights[0].T
    if weights.requires_grad and torch.is_grad_enabled():
        # On Blackwell it leaves the gradient of an expert without rows uninitialised.
        weights = weights.view_as(weights)
        weights.register_hook(lambda gradient: gradient.masked_fill_((counts == 0)[:, None, None], 0))
    return layers.grouped_linear(rows, weights, counts)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def swiglu(gate_and_up: Tensor, scale: Tensor | None) -> Tensor:
    result: Tensor = _SwiGlu.apply(gate_and_up.contiguous(), scale)  # type: ignore[no-untyped-call]
    return result


class _SwiGlu(torch.autograd.Function):
    """Wraps Liger's kernels with a scale, whose gradient needs the unscaled result.

    That is computed again, and not kept.
    """

    @staticmethod
    def forward(context: Any, gate_and_up: Tensor, scale: Tensor | None) -> Tensor:
        context.save_for_backward(gate_and_up, scale)
        result: Tensor = swiglu_fused_gate_up_forward(gate_and_up)[1]
        return result if scale is None else result.mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (gate_and_up, scale), scale_gradient = context.saved_tensors, None
        if scale is not None:
            unscaled = swiglu_fused_gate_up_forward(gate_and_up)[1]
            scale_gradient = unscaled.mul_(gradient).sum(dim=-1, keepdim=True, dtype=scale.dtype)
            gradient = torch.mul(gradient, scale, out=unscaled)
        return swiglu_fused_gate_up_backward(gate_and_up, gradient.contiguous()).view_as(gate_and_up), scale_gradient
