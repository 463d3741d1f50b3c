"""Computes causal attention over packed sequences, one sequence or one tile of its queries at a time.

Tensors are [tokens, heads, head_dim]. A token sees the last `window` tokens, itself included, or all without one.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor

# A window or a cached prefix needs a mask. It is built for this many queries at a time.
TILE_TOKENS = 256


class TiledAttention:
    """Computes attention within each of a pass's sequences."""

    def __init__(self, lengths: Sequence[int], place: torch.device) -> None:
        self._sequences = [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        tiles = [tile for tokens in self._sequences for tile in _tiles(tokens, tokens, window)]
        result: Tensor = _Tiled.apply(query, key, value, tiles, window)  # type: ignore[no-untyped-call]
        return result


def attend_to_prefix(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    """Attend within one sequence, whose last tokens are the queries."""
    tiles = _tiles(range(len(query)), range(len(key)), window)
    return torch.cat([_attend(query[queries], key[keys], value[keys], window) for queries, keys in tiles])


def _is_plain(queries: int, keys: int, window: int | None) -> bool:
    return queries == keys and (window is None or window >= keys)


def _tiles(queries: range, keys: range, window: int | None) -> Iterator[tuple[slice, slice]]:
    """Yield runs of one sequence's queries, each with all the keys that it sees."""
    size = len(queries) if _is_plain(len(queries), len(keys), window) else TILE_TOKENS
    offset = keys.stop - queries.stop
    for start in queries[::size]:
        stop = min(start + size, queries.stop)
        first_key = max(keys.start, start + offset - window + 1) if window else keys.start
        yield slice(start, stop), slice(first_key, stop + offset)


def _attend(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    mask = None
    if not _is_plain(len(query), len(key), window):
        offset = len(key) - len(query)
        mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril_(offset)
        mask = mask.triu_(offset - window + 1) if window else mask
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    if query.is_cuda:
        # CUDA's only fused fp32 kernel needs as many heads of keys as of queries.
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    output = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
    return output[0].transpose(0, 1)


class _Tiled(torch.autograd.Function):
    """Attends tile by tile.

    The backward pass computes each tile again, since keeping the tiles would keep the output twice.
    """

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[tuple[slice, slice]], window: int | None
    ) -> Tensor:
        context.save_for_backward(query, key, value)
        context.tiles, context.window = tiles, window
        output = torch.empty_like(query, memory_format=torch.contiguous_format)
        for queries, keys in tiles:
            output[queries] = _attend(query[queries], key[keys], value[keys], window)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = context.saved_tensors
        totals = [torch.zeros_like(tensor) for tensor in inputs]
        for queries, keys in context.tiles:
            rows = queries, keys, keys
            query, key, value = (
                whole[part].detach().requires_grad_() for whole, part in zip(inputs, rows, strict=True)
            )
            with torch.enable_grad():
                output = _attend(query, key, value, context.window)
            shares = torch.autograd.grad(output, (query, key, value), gradient[queries])
            for total, part, share in zip(totals, rows, shares, strict=True):
                total[part] += share
        return *totals, None, None
