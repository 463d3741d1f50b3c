"""Takes whole or cached sequences through what a gated delta layer has between its projections, a tile at a time.

Only one tile's intermediate results exist at once, whichever kernels run and however long the sequences are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as functional
from torch import Tensor

from realplan.planner.program.limits import DELTA_CHUNK_TOKENS
from realplan.runtime.kernels.interface import DeltaWeights, Kernels, StateBatch, StateSpan, Tile
from realplan.runtime.kernels.plain.gated_delta import delta_inputs
from realplan.runtime.model.context_split import ContextSplit
from realplan.runtime.model.state_cache import StateCache


class DeltaCore(NamedTuple):
    """Computes one layer's inner part."""

    kernels: Kernels
    weights: DeltaWeights
    epsilon: float

    def through_tile(self, rows: Tensor, tile: Tile, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the results for a tile and the state after it. `rows` begin with those that it looks back on."""
        weights, own = self.weights, rows[-len(tile.positions) :]
        convolved = self.kernels.causal_conv(rows[:, : len(weights.conv)], weights.conv, tile.positions)
        output, state = self.kernels.delta_rule(delta_inputs(convolved, own, weights), tile, state)
        return self.gated(output, own), state

    def gated(self, output: Tensor, rows: Tensor) -> Tensor:
        gate = rows.narrow(1, len(self.weights.conv), self.weights.value_width)
        normalised = self.kernels.rms_norm(output.contiguous(), self.weights.norm, self.epsilon)
        return normalised.flatten(1) * functional.silu(gate)


class _PlacedTile(NamedTuple):
    rows: slice
    # The position of its first token.
    start: int
    tile: Tile

    def with_earlier(self, weights: DeltaWeights) -> slice:
        """Return its rows, with those before that the convolution looks back on."""
        return slice(self.rows.start - min(self.start, weights.conv.shape[1] - 1), self.rows.stop)


class WholeRecurrence:
    """Describes a pass of training or inference, in which each sequence starts from an empty state."""

    def __init__(self, lengths: Sequence[int], positions: Tensor, tile_tokens: int) -> None:
        self._tiles = list(_tiles(lengths, positions, tile_tokens))

    def __call__(self, core: DeltaCore, layer: int, rows: Tensor) -> Tensor:
        result: Tensor = _Tiled.apply(core, self._tiles, rows, *core.weights.tensors)  # type: ignore[no-untyped-call]
        return result


class SplitRecurrence(NamedTuple):
    """Describes such a pass under context parallelism, in which each rank takes some heads through all the tokens."""

    whole: WholeRecurrence
    split: ContextSplit

    def __call__(self, core: DeltaCore, layer: int, rows: Tensor) -> Tensor:
        split, weights = self.split, core.weights
        channels, heads = [weights.key_width, weights.key_width, weights.value_width], len(weights.log_rate)
        rows = split.sections_to_heads(rows, [*channels, weights.value_width, heads, heads])
        own = weights._replace(
            conv=torch.cat([*map(split.own, torch.split(weights.conv, channels))]),
            log_rate=split.own(weights.log_rate),
            decay_bias=split.own(weights.decay_bias),
        )
        return split.to_tokens(self.whole(core._replace(weights=own), layer, rows))


def _tiles(lengths: Sequence[int], positions: Tensor, tile_tokens: int) -> Iterator[_PlacedTile]:
    """Cut a pass into tiles. A sequence counts in whole chunks, since a kernel may pad it and give it a state."""
    first, start, borders, room = 0, 0, [0], tile_tokens
    for index, length in enumerate(lengths):
        done = 0
        while done < length:
            taken = min(length - done, room)
            borders.append(borders[-1] + taken)
            done, room = done + taken, room - taken - (-taken % DELTA_CHUNK_TOKENS)
            if room <= 0 or (index, done) == (len(lengths) - 1, length):
                rows = slice(first, first + borders[-1])
                yield _PlacedTile(rows, start, Tile(positions[rows], tuple(borders)))
                first, start, borders, room = rows.stop, done % length, [0], tile_tokens


class _Tiled(torch.autograd.Function):
    """Keeps only the projected rows and the state between tiles. The backward pass computes each tile again."""

    @staticmethod
    def forward(context: Any, core: DeltaCore, tiles: list[_PlacedTile], rows: Tensor, *weights: Tensor) -> Tensor:
        output, state = rows.new_empty(len(rows), core.weights.value_width), None
        before: list[Tensor | None] = []
        for placed in tiles:
            before.append(state if placed.start else None)
            seen = rows[placed.with_earlier(core.weights)]
            output[placed.rows], state = core.through_tile(seen, placed.tile, before[-1])
        context.save_for_backward(rows, *before)
        context.core, context.tiles = core, tiles
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, *before = context.saved_tensors
        weights = [weight.detach().requires_grad_() for weight in context.core.weights.tensors]
        core = context.core._replace(weights=DeltaWeights(context.core.weights.key_dim, *weights))
        rows_total, totals = torch.zeros_like(rows), [torch.zeros_like(w, dtype=torch.float32) for w in weights]
        of_state: list[Tensor] = []
        for placed, state in zip(context.tiles[::-1], before[::-1], strict=True):
            seen = placed.with_earlier(core.weights)
            inputs = [values.detach().requires_grad_() for values in (rows[seen], state) if values is not None]
            with torch.enable_grad():
                results = core.through_tile(inputs[0], placed.tile, None if state is None else inputs[1])
            slopes = [gradient[placed.rows], *of_state]
            shares = torch.autograd.grad(results[: len(slopes)], [*weights, *inputs], slopes)
            for total, share in zip([*totals, rows_total[seen]], shares, strict=False):
                total += share
            of_state = list(shares[len(weights) + 1 :])
            del results, shares
        return None, None, rows_total, *(total.to(weight.dtype) for total, weight in zip(totals, weights, strict=True))


@dataclass(frozen=True)
class CachedRecurrence:
    """Describes an engine step, in which each span continues the state in its slot."""

    cache: StateCache
    batch: StateBatch
    positions: Tensor
    tile_tokens: int

    def __call__(self, core: DeltaCore, layer: int, rows: Tensor) -> Tensor:
        states, recent = self.cache.states[layer], self.cache.recent[layer]
        output = core.gated(core.kernels.delta_step(rows, core.weights, states, recent, self.batch), rows)
        for span in self.batch.spans:
            if span.tokens > self.batch.most_stepped:
                self._prefill(core, rows, span, states[span.slot], recent[span.slot], output)
        core.kernels.store_recent(rows, recent, self.batch)
        return output

    def _prefill(
        self, core: DeltaCore, rows: Tensor, span: StateSpan, stored: Tensor, recent: Tensor, output: Tensor
    ) -> None:
        earlier = core.weights.conv.shape[1] - 1
        past = recent.roll(-span.start, dims=0)[len(recent) - earlier :]
        state = stored
        for first in range(span.row, span.row + span.tokens, self.tile_tokens):
            own = slice(first, min(first + self.tile_tokens, span.row + span.tokens))
            seen, tile = torch.cat([past, rows[own]]), Tile(self.positions[own], (0, own.stop - first))
            output[own], state = core.through_tile(seen, tile, state if span.start or first > span.row else None)
            past = seen[len(seen) - earlier :].clone()
        stored[:] = state
