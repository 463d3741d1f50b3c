"""Computes a short causal convolution over packed sequences and its SiLU, in one kernel forward and two backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = 32, 128


def causal_conv(rows: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    result: Tensor = _Convolve.apply(rows, weight, positions)  # type: ignore[no-untyped-call]
    return result


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
        context.save_for_backward(rows, weight, positions)
        result = rows.new_empty(len(positions), len(weight))
        _launch(_conv_kernel, len(positions), rows, weight, positions, result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, positions = saved = context.saved_tensors
        # The gradient before the SiLU, and each block of rows' share of the weight's.
        inner = gradient.new_empty(gradient.shape, dtype=torch.float32)
        shares = inner.new_empty(triton.cdiv(len(positions), _ROWS), *weight.shape)
        _launch(_conv_weight_gradient_kernel, len(positions), *saved, gradient.contiguous(), inner, shares)
        rows_gradient = rows.new_empty(rows.shape)
        _launch(_conv_rows_gradient_kernel, len(rows), *saved, inner, rows_gradient)
        return rows_gradient, shares.sum(dim=0).to(weight.dtype), None


def _launch(kernel: Any, count: int, rows: Tensor, weight: Tensor, positions: Tensor, *others: Tensor) -> None:
    channels, taps = weight.shape
    kernel[triton.cdiv(count, _ROWS), triton.cdiv(channels, _COLUMNS)](
        rows,
        weight,
        positions,
        *others,
        len(positions),
        len(rows) - len(positions),
        STRIDE=rows.stride(0),
        CHANNELS=channels,
        TAPS=taps,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
    )


@triton.jit
def _block(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows[:, None], (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]


@triton.jit
def _convolved(own, weights, positions, is_channel, STRIDE: tl.constexpr, TAPS: tl.constexpr):
    """Convolve the block that `own` points at. Rows beyond the end have a negative position."""
    total = tl.zeros(own.shape, tl.float32)
    for back in tl.static_range(TAPS):
        values = tl.load(own - back * STRIDE, (positions >= back) & is_channel, 0).to(tl.float32)
        total += values * tl.load(weights + (TAPS - 1 - back), is_channel, 0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["tokens", "earlier"], do_not_specialize_on_alignment=["positions"])
def _conv_kernel(
    rows, weight, positions, result, tokens, earlier,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, channel = _block(ROWS, COLUMNS)
    own, position = rows + (earlier + token) * STRIDE + channel, tl.load(positions + token, token < tokens, -1)
    total = _convolved(own, weight + channel * TAPS, position, channel < CHANNELS, STRIDE, TAPS)
    tl.store(result + token * CHANNELS + channel, total * tl.sigmoid(total), (token < tokens) & (channel < CHANNELS))


@triton.jit(do_not_specialize=["tokens", "earlier"], do_not_specialize_on_alignment=["positions"])
def _conv_weight_gradient_kernel(
    rows, weight, positions, gradient, inner, shares, tokens, earlier,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token, channel = _block(ROWS, COLUMNS)
    own, position = rows + (earlier + token) * STRIDE + channel, tl.load(positions + token, token < tokens, -1)
    is_channel, place = channel < CHANNELS, token * CHANNELS + channel
    total = _convolved(own, weight + channel * TAPS, position, is_channel, STRIDE, TAPS)
    gate, outer = tl.sigmoid(total), tl.load(gradient + place, (token < tokens) & is_channel, 0).to(tl.float32)
    slope = outer * gate * (1 + total * (1 - gate))
    tl.store(inner + place, slope, (token < tokens) & is_channel)
    own_shares = shares + (tl.program_id(0).to(tl.int64) * CHANNELS + channel) * TAPS
    for back in tl.static_range(TAPS):
        values = tl.load(own - back * STRIDE, (position >= back) & is_channel, 0).to(tl.float32)
        tl.store(own_shares + (TAPS - 1 - back), tl.sum(values * slope, axis=0)[None, :], is_channel)


@triton.jit(do_not_specialize=["tokens", "earlier"], do_not_specialize_on_alignment=["positions"])
def _conv_rows_gradient_kernel(
    rows, weight, positions, inner, result, tokens, earlier,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, channel = _block(ROWS, COLUMNS)
    is_channel, total = channel < CHANNELS, tl.zeros([ROWS, COLUMNS], tl.float32)
    for back in tl.static_range(TAPS):
        reader = row - earlier + back
        reads = tl.load(positions + reader, (reader >= 0) & (reader < tokens), -1) >= back
        tap = tl.load(weight + channel * TAPS + (TAPS - 1 - back), is_channel, 0).to(tl.float32)
        total += tl.load(inner + reader * CHANNELS + channel, reads & is_channel, 0) * tap
    tl.store(result + row * CHANNELS + channel, total, (row < earlier + tokens) & is_channel)
