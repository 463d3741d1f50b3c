"""Computes attention that reads the KV cache's pages in place, for decoding, short spans and prefill alike.

A program takes one KV head and a tile of one span's tokens. The rows of its GEMMs are those tokens times the query
heads of the group, so each key is read once for all of them. Where that makes too few programs to fill a GPU, each
sequence's keys are split among several, and a second kernel merges their results, as in Flash-Decoding.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from realplan.planner.program.limits import ATTENTION_SPLITS
from realplan.planner.spec.call_entry import MAX_DRAFT_TOKENS
from realplan.runtime.kernels.interface import PagedBatch

# Several times the programs that a GPU runs at once, so that long and short sequences even out.
_ENOUGH_PROGRAMS = 2048
LEAST_SPLIT_KEYS = 256
# Tensor cores multiply no thinner tile than the first.
_LEAST_SIDE, _MOST_ROWS = 16, 64
# The keys of one turn of the loop. With the values and the turns loaded ahead, they fit any GPU's shared memory.
_KEY_BLOCK_BYTES, _MOST_KEYS = 16 * 1024, 64
_NO_WINDOW = 2**30


class PagedAttention:
    def __init__(self, batch: PagedBatch) -> None:
        self._batch = batch
        self._longest_span, self._longest_sequence = map(max, zip(*batch.sizes, strict=True))

    def __call__(self, query: Tensor, cache: Tensor, window: int | None) -> Tensor:
        batch, (tokens, heads, head_dim), kv_heads = self._batch, query.shape, cache.shape[2]
        group, columns = heads // kv_heads, _tile_side(head_dim)
        rows = _tile_side(max(group, min(group * self._longest_span, _MOST_ROWS)))
        is_prefill = self._longest_span > max(rows // group, 1 + MAX_DRAFT_TOKENS)
        splits = 1 if is_prefill else self._splits(kv_heads, window)
        parts = output = torch.empty_like(query)
        log_sums = None
        if splits > 1:
            parts = query.new_empty(tokens, heads, splits, head_dim, dtype=torch.float32)
            log_sums = query.new_empty(tokens, heads, splits, dtype=torch.float32)
        _attention_kernel[tokens * kv_heads, splits](
            query,
            cache[0],
            cache[1],
            parts,
            log_sums,
            batch.positions,
            batch.offsets,
            batch.remaining,
            batch.first_pages,
            batch.pages,
            head_dim**-0.5 * math.log2(math.e),
            window or _NO_WINDOW,
            KV_HEADS=kv_heads,
            GROUP=group,
            HEAD_DIM=head_dim,
            PAGE_TOKENS=batch.page_tokens,
            LEAST_KEYS=LEAST_SPLIT_KEYS,
            ROWS=rows,
            KEYS=max(_LEAST_SIDE, min(_KEY_BLOCK_BYTES // (columns * query.itemsize), _MOST_KEYS)),
            COLUMNS=columns,
            num_stages=3 if query.itemsize == 2 and columns <= 128 else 1,
        )
        if splits > 1:
            _merge_kernel[(tokens * heads,)](
                parts, log_sums, output, splits, HEAD_DIM=head_dim, SPLITS=ATTENTION_SPLITS, COLUMNS=columns
            )
        return output

    def _splits(self, kv_heads: int, window: int | None) -> int:
        keys = min(self._longest_sequence, window or _NO_WINDOW)
        wanted = _ENOUGH_PROGRAMS // (len(self._batch.sizes) * kv_heads)
        return max(1, min(wanted, ATTENTION_SPLITS, -(-keys // LEAST_SPLIT_KEYS)))


def _tile_side(size: int) -> int:
    return max(_LEAST_SIDE, 1 << (size - 1).bit_length())


@triton.jit(do_not_specialize=["window"])
def _attention_kernel(
    query, keys, values, output, log_sums,
    positions, offsets, remaining, first_pages, pages,
    scale, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_TOKENS: tl.constexpr,
    LEAST_KEYS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Attend for one tile of tokens, in the programs of its first token. Logarithms are to base 2."""
    token, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    if tl.load(offsets + token) % (ROWS // GROUP) != 0:
        return
    tile_tokens = tl.minimum(tl.load(remaining + token), ROWS // GROUP)
    first_position, own_pages = tl.load(positions + token), pages + tl.load(first_pages + token)

    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    is_row, in_head = rows // GROUP < tile_tokens, columns[None, :] < HEAD_DIM
    row_positions = first_position + rows // GROUP
    row_heads = ((token + rows // GROUP).to(tl.int64) * KV_HEADS + head) * GROUP + rows % GROUP
    queries = tl.load(query + row_heads[:, None] * HEAD_DIM + columns[None, :], is_row[:, None] & in_head, 0)

    begin, end = tl.maximum(0, first_position - window + 1), first_position + tile_tokens
    split_keys = tl.maximum(tl.cdiv(end - begin, splits * KEYS) * KEYS, LEAST_KEYS)
    begin += split * split_keys
    end = tl.minimum(end, begin + split_keys)

    # A finite start keeps a row that has seen no key yet from subtracting infinities.
    largest, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(begin, end, KEYS):
        key_positions = start + tl.arange(0, KEYS)
        is_key = key_positions < end
        page = tl.load(own_pages + key_positions // PAGE_TOKENS, is_key, 0).to(tl.int64)
        slots = page * PAGE_TOKENS + key_positions % PAGE_TOKENS
        places, is_read = (slots[:, None] * KV_HEADS + head) * HEAD_DIM + columns[None, :], is_key[:, None] & in_head
        key_block, value_block = tl.load(keys + places, is_read, 0), tl.load(values + places, is_read, 0)

        behind = row_positions[:, None] - key_positions[None, :]
        scores = tl.dot(queries, tl.trans(key_block), input_precision="ieee") * scale
        scores = tl.where(is_key[None, :] & (behind >= 0) & (behind < window), scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, axis=1))
        weights, fading = tl.exp2(scores - new_largest[:, None]), tl.exp2(largest - new_largest)
        result = tl.dot(weights.to(value_block.dtype), value_block, result * fading[:, None], input_precision="ieee")
        largest, total = new_largest, total * fading + tl.sum(weights, axis=1)

    total = tl.maximum(total, 1e-30)
    parts = row_heads * splits + split
    tl.store(output + parts[:, None] * HEAD_DIM + columns[None, :], result / total[:, None], is_row[:, None] & in_head)
    if log_sums is not None:
        tl.store(log_sums + parts, largest + tl.log2(total), is_row)


@triton.jit(do_not_specialize=["splits"])
def _merge_kernel(parts, log_sums, output, splits, HEAD_DIM: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr):
    """Weigh the splits of one token's head by their softmax denominators."""
    head, rows, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    own_sums = tl.load(log_sums + head * splits + rows, rows < splits, -float("inf"))
    weights = tl.exp2(own_sums - tl.max(own_sums))
    is_read = (rows < splits)[:, None] & (columns < HEAD_DIM)[None, :]
    own_parts = tl.load(parts + (head * splits + rows[:, None]) * HEAD_DIM + columns[None, :], is_read, 0)
    merged = tl.sum(own_parts * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(output + head * HEAD_DIM + columns, merged, columns < HEAD_DIM)
