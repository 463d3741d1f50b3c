"""Samples in one kernel, which reads each logit once and makes its noise in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from realplan.runtime.kernels.plain.sampling import INCREMENT, ROUNDS, TO_UNIFORM

_PART_TOKENS = 2048

_INCREMENT, _TO_UNIFORM = tl.constexpr(INCREMENT % 2**64), tl.constexpr(TO_UNIFORM)
_FIRST_SHIFT, _FIRST_FACTOR, _SECOND_SHIFT, _SECOND_FACTOR = (
    tl.constexpr(number % 2**64) for mixing in ROUNDS for number in mixing
)


def sampling_candidates(
    logits: Tensor, first_token: int, temperature: float, keys: Tensor | None, least: Tensor | None
) -> Tensor:
    rows, width = logits.shape
    candidates = logits.new_empty(triton.cdiv(width, _PART_TOKENS), 4, rows, dtype=torch.float32)
    _sampling_kernel[rows, len(candidates)](
        logits, keys, least, candidates, first_token, float(temperature), width, TOKENS=_PART_TOKENS
    )
    return candidates


@triton.jit
def _sampling_kernel(logits, keys, least, candidates, first_token, temperature, width, TOKENS: tl.constexpr):
    row, rows, part = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    columns = part * TOKENS + tl.arange(0, TOKENS)
    scaled = tl.load(logits + row.to(tl.int64) * width + columns, columns < width, -float("inf"))
    scaled = tl.div_rn(scaled.to(tl.float32), temperature)
    scores = scaled
    if keys is not None:
        scores = scaled + _gumbel_noise(tl.load(keys + row), first_token + columns)
        if least is not None:
            scores = tl.where(scaled < tl.load(least + row), -float("inf"), scores)
    best, place = tl.max(scores, axis=0, return_indices=True)
    column, largest = part * TOKENS + place, tl.max(scaled)
    result = candidates + part * 4 * rows + row
    tl.store(result, best)
    tl.store(result + rows, (first_token + column).to(tl.float32))
    tl.store(result + 2 * rows, tl.sum(tl.where(columns == column, scaled, 0)))
    tl.store(result + 3 * rows, largest + tl.log(tl.sum(tl.exp(scaled - largest))))


@triton.jit
def _gumbel_noise(key, tokens):
    state = key.to(tl.uint64, bitcast=True) + (tokens + 1).to(tl.uint64) * _INCREMENT
    state = (state ^ (state >> _FIRST_SHIFT)) * _FIRST_FACTOR
    state = (state ^ (state >> _SECOND_SHIFT)) * _SECOND_FACTOR
    uniform = (state >> 1).to(tl.float32) * _TO_UNIFORM
    # This is -log1p(-uniform): the last factor undoes the rounding of `rest`. The interpreter has no log1p.
    rest = 1 - uniform
    exponential = tl.where(rest == 1, uniform, -tl.log(rest) * (uniform / tl.maximum(1 - rest, 1e-30)))
    return -tl.log(exponential)
