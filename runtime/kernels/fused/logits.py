"""Computes log-probabilities and entropy from logits, with one read forward, and one read and write backward.

Liger's cross entropy keeps the softmax or makes the gradient at once, and its vocabulary-parallel form has no entropy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_TOKENS = 4096


def softmax_statistics(logits: Tensor, columns: Tensor, temperature: float) -> Tensor:
    rows, width = logits.shape
    statistics = logits.new_empty(3, rows, dtype=torch.float32)
    _statistics_kernel[(rows,)](logits, columns, statistics, 1 / temperature, width, TOKENS=_BLOCK_TOKENS, num_warps=8)
    return statistics


def logit_gradients(
    logits: Tensor,
    columns: Tensor,
    temperature: float,
    statistics: Tensor,
    logprob_gradient: Tensor,
    entropy_gradient: Tensor | None,
) -> Tensor:
    rows, width = logits.shape
    _gradient_kernel[rows, triton.cdiv(width, _BLOCK_TOKENS)](
        logits,
        columns,
        statistics[0],
        statistics[1],
        logprob_gradient.contiguous(),
        None if entropy_gradient is None else entropy_gradient.contiguous(),
        1 / temperature,
        width,
        TOKENS=_BLOCK_TOKENS,
        num_warps=8,
    )
    return logits


@triton.jit
def _statistics_kernel(logits, columns, statistics, scale, width, TOKENS: tl.constexpr):
    """Sum up one row, and rescale the sums at each larger logit."""
    row, rows = tl.program_id(0), tl.num_programs(0)
    row_logits = logits + row.to(tl.int64) * width
    largest, total, weighted = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, width, TOKENS):
        places = start + tl.arange(0, TOKENS)
        block = tl.load(row_logits + places, places < width, 0).to(tl.float32) * scale
        present = tl.where(places < width, block, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(present))
        weights, fading = tl.exp(present - new_largest), tl.exp(largest - new_largest)
        total, weighted = total * fading + tl.sum(weights), weighted * fading + tl.sum(weights * block)
        largest = new_largest
    column = tl.load(columns + row)
    tl.store(statistics + row, largest + tl.log(total))
    tl.store(statistics + rows + row, tl.load(row_logits + column, column >= 0, 0).to(tl.float32) * scale)
    tl.store(statistics + 2 * rows + row, weighted / total)


@triton.jit
def _gradient_kernel(
    logits, columns, log_sums, expected, logprob_gradient, entropy_gradient, scale, width, TOKENS: tl.constexpr
):
    row, places = tl.program_id(0), tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    row_logits = logits + row.to(tl.int64) * width + places
    block = tl.load(row_logits, places < width, 0).to(tl.float32) * scale
    softmax = tl.exp(tl.where(places < width, block - tl.load(log_sums + row), 0))
    slope = ((places == tl.load(columns + row)).to(tl.float32) - softmax) * tl.load(logprob_gradient + row)
    if entropy_gradient is not None:
        slope += softmax * (tl.load(expected + row) - block) * tl.load(entropy_gradient + row)
    tl.store(row_logits, slope * scale, places < width)
