"""Advances the recurrent states of an engine step in their slots, reading and writing each once.

A program takes one span, one value head and some columns of its state, which are independent of the other columns. It
convolves the few channels that it needs itself, so accepted drafts are replayed from the same rows that the convolution
looks back on.
"""

import triton
import triton.language as tl
from torch import Tensor

from realplan.runtime.kernels.interface import DeltaWeights, StateBatch, StateSpan
from realplan.runtime.kernels.plain.gated_delta import UNIT_EPSILON

_STATE_COLUMNS, _STORED_COLUMNS = 32, 1024
_FIELDS = tl.constexpr(len(StateSpan._fields))


def delta_step(rows: Tensor, weights: DeltaWeights, states: Tensor, recent: Tensor, batch: StateBatch) -> Tensor:
    heads, key_dim, value_dim = states.shape[1:]
    output = rows.new_zeros(len(rows), heads, value_dim)
    _delta_step_kernel[len(batch.table), heads, triton.cdiv(value_dim, _STATE_COLUMNS)](
        rows,
        weights.conv,
        weights.log_rate,
        weights.decay_bias,
        states,
        recent,
        batch.table,
        output,
        MOST_TOKENS=batch.most_stepped,
        WIDTH=rows.shape[1],
        RECENT=recent.shape[1],
        TAPS=weights.conv.shape[1],
        KEY_HEADS=weights.key_width // key_dim,
        HEADS=heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        EPSILON=UNIT_EPSILON,
        KEYS=triton.next_power_of_2(key_dim),
        COLUMNS=_STATE_COLUMNS,
        num_stages=1,
    )
    return output


def store_recent(rows: Tensor, recent: Tensor, batch: StateBatch) -> None:
    length, width = recent.shape[1:]
    _store_recent_kernel[len(batch.table), triton.cdiv(width, _STORED_COLUMNS)](
        rows, recent, batch.table, WIDTH=width, RECENT=length, COLUMNS=_STORED_COLUMNS
    )


@triton.jit
def _span(table):
    own = table + tl.program_id(0) * _FIELDS
    row, slot = tl.load(own).to(tl.int64), tl.load(own + 3).to(tl.int64)
    return row, tl.load(own + 1), tl.load(own + 2), slot, tl.load(own + 4), tl.load(own + 5)


@triton.jit
def _read(rows, recent, start, offset, columns, is_column, WIDTH: tl.constexpr, RECENT: tl.constexpr):
    """Return columns of the row at an offset from the span's start, or zeros before the sequence's start."""
    position = start + offset
    row = tl.where(offset >= 0, rows + offset * WIDTH, recent + tl.maximum(position, 0) % RECENT * WIDTH)
    return tl.load(row + columns, is_column & (position >= 0), 0).to(tl.float32)


@triton.jit
def _convolved(
    rows, recent, conv, start, offset, columns, is_column, WIDTH: tl.constexpr, RECENT: tl.constexpr, TAPS: tl.constexpr
):  # fmt: skip
    total = tl.zeros(columns.shape, tl.float32)
    for back in tl.static_range(TAPS):
        tap = tl.load(conv + columns * TAPS + (TAPS - 1 - back), is_column, 0).to(tl.float32)
        total += _read(rows, recent, start, offset - back, columns, is_column, WIDTH, RECENT) * tap
    # The trainer's convolution rounds its result too.
    return (total * tl.sigmoid(total)).to(rows.dtype.element_ty).to(tl.float32)


@triton.jit
def _delta_step_kernel(
    rows, conv, log_rate, decay_bias, states, recent, table, output,
    MOST_TOKENS: tl.constexpr, WIDTH: tl.constexpr, RECENT: tl.constexpr, TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    EPSILON: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, tokens, start, slot, replayed, drafted = _span(table)
    if (tokens == 0) | (tokens > MOST_TOKENS):
        return
    head, keys, columns = tl.program_id(1), tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_column = keys < KEY_DIM, columns < VALUE_DIM
    own_rows, own_recent = rows + row * WIDTH, recent + slot * (RECENT * WIDTH)
    queries = head // (HEADS // KEY_HEADS) * KEY_DIM + keys
    values = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + columns
    rate, bias = tl.exp(tl.load(log_rate + head).to(tl.float32)), tl.load(decay_bias + head).to(tl.float32)

    stored = states + ((slot * HEADS + head) * KEY_DIM + keys[:, None]) * VALUE_DIM + columns[None, :]
    in_state = is_key[:, None] & is_column[None, :]
    state = tl.load(stored, in_state & (start > 0), 0)
    for offset in range(-replayed, tokens):
        query = _convolved(own_rows, own_recent, conv, start, offset, queries, is_key, WIDTH, RECENT, TAPS)
        key = _convolved(
            own_rows, own_recent, conv, start, offset, queries + KEY_HEADS * KEY_DIM, is_key, WIDTH, RECENT, TAPS
        )
        value = _convolved(own_rows, own_recent, conv, start, offset, values, is_column, WIDTH, RECENT, TAPS)
        query *= tl.rsqrt((tl.sum(query * query) + EPSILON) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key) + EPSILON)
        writing = _read(own_rows, own_recent, start, offset, WIDTH - 2 * HEADS + head, head < HEADS, WIDTH, RECENT)
        forgetting = bias + _read(
            own_rows, own_recent, start, offset, WIDTH - HEADS + head, head < HEADS, WIDTH, RECENT
        )
        softplus = tl.maximum(forgetting, 0) + tl.log(1 + tl.exp(-tl.abs(forgetting)))

        state *= tl.exp(-rate * softplus)
        state += key[:, None] * (tl.sigmoid(writing) * (value - tl.sum(key[:, None] * state, axis=0)))[None, :]
        result = tl.sum(query[:, None] * state, axis=0)
        tl.store(output + ((row + offset) * HEADS + head) * VALUE_DIM + columns, result, is_column & (offset >= 0))
        if offset == tokens - drafted - 1:
            tl.store(stored, state, in_state)


@triton.jit
def _store_recent_kernel(rows, recent, table, WIDTH: tl.constexpr, RECENT: tl.constexpr, COLUMNS: tl.constexpr):
    row, tokens, start, slot, _, _ = _span(table)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    for offset in range(tl.maximum(tokens - RECENT, 0), tokens):
        values = tl.load(rows + (row + offset) * WIDTH + columns, columns < WIDTH)
        tl.store(recent + (slot * RECENT + (start + offset) % RECENT) * WIDTH + columns, values, columns < WIDTH)
