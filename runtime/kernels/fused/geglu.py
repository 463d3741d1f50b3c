"""Computes a gated GELU from the projection's output as it lies. Liger's kernel needs a copy of each half."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024


def geglu(gate_and_up: Tensor) -> Tensor:
    result: Tensor = _GeGlu.apply(gate_and_up.contiguous())  # type: ignore[no-untyped-call]
    return result


class _GeGlu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate_and_up: Tensor) -> Tensor:
        context.save_for_backward(gate_and_up)
        return _launch(gate_and_up, None, gate_and_up.new_empty(*gate_and_up.shape[:-1], gate_and_up.shape[-1] // 2))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (gate_and_up,) = context.saved_tensors
        # No other operation keeps the projection's output, so its gradient takes its place.
        return _launch(gate_and_up, gradient.contiguous(), gate_and_up)


def _launch(gate_and_up: Tensor, gradient: Tensor | None, result: Tensor) -> Tensor:
    rows, width = gate_and_up.shape[:-1].numel(), gate_and_up.shape[-1] // 2
    _geglu_kernel[rows, triton.cdiv(width, _COLUMNS)](gate_and_up, gradient, result, WIDTH=width, COLUMNS=_COLUMNS)
    return result


@triton.jit
def _geglu_kernel(gate_and_up, gradient, result, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    """Compute some columns of one row or, given their gradient, that of the gate and of up."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    in_row, inputs = columns < WIDTH, row * 2 * WIDTH + columns
    gate = tl.load(gate_and_up + inputs, in_row, 0).to(tl.float32)
    up = tl.load(gate_and_up + inputs + WIDTH, in_row, 0).to(tl.float32)
    # GELU's (1 + tanh(x)) / 2 is sigmoid(2x), and 1.5957... is 2 sqrt(2 / pi).
    share = tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
    if gradient is None:
        tl.store(result + row * WIDTH + columns, gate * share * up, in_row)
    else:
        incoming = tl.load(gradient + row * WIDTH + columns, in_row, 0).to(tl.float32)
        slope = share + gate * share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * gate * gate)
        tl.store(result + inputs, incoming * up * slope, in_row)
        tl.store(result + inputs + WIDTH, incoming * gate * share, in_row)
