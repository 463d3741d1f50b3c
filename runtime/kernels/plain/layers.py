"""Computes a block's operations other than attention. They keep for the backward pass no more than fused ones do."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor

from realplan.runtime.kernels.interface import HeadNorms, Heads, Rotation, Routing

_THIN_ROWS, _LARGE_WEIGHT_VALUES = 32, 2**16
_GROUPED_KERNEL_ALIGNMENT_BYTES = 16


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply for inference. On a CPU, BLAS repacks the weight each time, which for a few rows is most of the work.

    oneDNN does not when the operands swap roles: on an AMD EPYC, 4 to 16 rows then take about a quarter less.
    """
    is_thin = 1 < rows.shape[:-1].numel() <= _THIN_ROWS and weight.numel() >= _LARGE_WEIGHT_VALUES
    if not (is_thin and rows.is_cpu and rows.dtype == torch.float32 and torch.backends.mkldnn.is_available()):
        return functional.linear(rows, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(weight, rows.flatten(0, -2), None, "none", [], "")
    product = product.T.contiguous().view(*rows.shape[:-1], -1)
    return product if bias is None else product.add_(bias)


def rms_norm(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Scale each vector of the last axis to a root mean square of 1, and then by `weight`."""
    result: Tensor = _Normalise.apply(values, weight, epsilon, False)  # type: ignore[no-untyped-call]
    return result


def zero_centred_rms_norm(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalise, and scale by 1 + `weight`. In bf16 that sum would round a small weight away."""
    result: Tensor = _Normalise.apply(values, weight, epsilon, True)  # type: ignore[no-untyped-call]
    return result


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, weight: Tensor, epsilon: float, adds_one: bool) -> Tensor:
        scale = values.float().square().mean(dim=-1, keepdim=True).add_(epsilon).rsqrt_()
        context.save_for_backward(values, weight, scale)
        context.adds_one = adds_one
        return (values * scale).mul_(weight.float() + 1 if adds_one else weight).to(values.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, weight, scale = context.saved_tensors
        normalised, factors = values * scale, weight.float() + 1 if context.adds_one else weight
        products = (normalised * gradient).flatten(0, -2)
        along = (products @ factors.float()).view_as(scale) / -len(weight)
        values_gradient = normalised.mul_(along).addcmul_(gradient, factors).mul_(scale)
        return values_gradient.to(values.dtype), products.sum(dim=0).to(weight.dtype), None, None


def swiglu(gate_and_up: Tensor, scale: Tensor | None) -> Tensor:
    """Return silu(gate) x up, times a `scale` for each row."""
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


def geglu(gate_and_up: Tensor) -> Tensor:
    """Return gelu(gate) x up, with GELU in its tanh approximation."""
    result: Tensor = _GeGlu.apply(gate_and_up)  # type: ignore[no-untyped-call]
    return result


class _GeGlu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate_and_up: Tensor) -> Tensor:
        context.save_for_backward(gate_and_up)
        gate, up = gate_and_up.chunk(2, dim=-1)
        return functional.gelu(gate, approximate="tanh").mul_(up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (gate_and_up,) = context.saved_tensors
        gate, up = gate_and_up.chunk(2, dim=-1)
        result = torch.empty_like(gate_and_up)
        gate_gradient, up_gradient = result.chunk(2, dim=-1)
        torch.ops.aten.gelu.out(gate, approximate="tanh", out=up_gradient).mul_(gradient)
        torch.mul(gradient, up, out=gate_gradient)
        torch.ops.aten.gelu_backward(gate_gradient, gate, approximate="tanh", grad_input=gate_gradient)
        return result


def rotate(heads: Heads, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rotated queries and keys, and the values, each contiguous and [tokens, heads, head_dim]."""
    # As a view, the values would keep q and k alive a second time.
    return _rotated(heads.query.flatten(1, 2), rotation), _rotated(heads.key, rotation), heads.value.contiguous()


def _rotated(vectors: Tensor, rotation: Rotation) -> Tensor:
    if (channels := rotation.cos.shape[-1]) < vectors.shape[-1]:
        return torch.cat([_rotated(vectors[..., :channels], rotation), vectors[..., channels:]], dim=-1)
    return torch.addcmul(vectors * rotation.cos, vectors.roll(channels // 2, dims=-1), rotation.signed_sin)


def rotate_into_cache(
    heads: Heads, rotation: Rotation, norms: HeadNorms | None, cache: Tensor, slots: Tensor
) -> Tensor:
    """Normalise and rotate the heads, store the keys and values in a layer's cache, and return the queries."""
    if norms:
        norm = zero_centred_rms_norm if norms.is_zero_centred else rms_norm
        heads = heads._replace(
            query=norm(heads.query.contiguous(), norms.query_weight, norms.epsilon),
            key=norm(heads.key.contiguous(), norms.key_weight, norms.epsilon),
        )
    query, cache[0, slots], cache[1, slots] = rotate(heads, rotation)
    return query


def grouped_linear(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Multiply each run of rows by its own weight. `weights` is [runs, outputs, inputs], and `counts` has the runs."""
    is_aligned = all(side * weights.itemsize % _GROUPED_KERNEL_ALIGNMENT_BYTES == 0 for side in weights.shape[1:])
    if is_aligned and not (rows.is_cuda and rows.dtype == torch.float32):
        return functional.grouped_mm(rows, weights.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return torch.cat(list(map(functional.linear, rows.split(counts.tolist()), weights)))


def routed_linear(rows: Tensor, weights: Tensor, routing: Routing, scales: Tensor | None) -> Tensor:
    """Return for each visit its row times its expert's weight and its scale, or zeros if the expert is elsewhere.

    There is a row for each visit, or one for each token, whose visits are consecutive.
    """
    result, visits_per_row = rows.new_zeros(len(routing.order), weights.shape[1]), len(routing.order) // len(rows)
    for weight, (start, stop) in zip(weights, pairwise(routing.borders.tolist()), strict=True):
        visits = routing.order[start:stop]
        result[visits] = rows[visits // visits_per_row] @ weight.T
    return result if scales is None else result.mul_(scales[:, None])
