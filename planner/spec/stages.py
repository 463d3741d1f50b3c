"""Says which kinds of layer each pipeline stage has, and cuts a model into stages of equal work."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.shape import Shape

# How many layers there are of each of a model's kinds, in the order of `kinds_of`.
Counts = tuple[int, ...]


class Stages(NamedTuple):
    """Counts each stage's layers by their kind.

    The layers AAABAAAB, cut into 3, 2 and 3, have the counts (3, 0), (1, 1) and (2, 1). The second stage is no fuller
    than the third in any kind, so the most of any cost is on the first or the third.
    """

    layers: tuple[range, ...]
    counts: tuple[Counts, ...]
    total: Counts
    # The counts that no other stage reaches in every kind, and the stages that no earlier one does.
    fullest: tuple[Counts, ...]
    fullest_so_far: tuple[int, ...]


def summed(counts: Counts, of_each_kind: Iterable[Any]) -> Any:
    """Return a cost's sum over some layers."""
    first, *others = (count * cost for count, cost in zip(counts, of_each_kind, strict=True) if count)
    return sum(others, first)


@lru_cache(maxsize=256)
def kinds_of(shape: Shape) -> tuple[LayerKind, ...]:
    """Return a model's kinds of layer, the most common first."""
    return tuple(kind for kind, _ in shape.kinds_in(range(shape.layers)).most_common())


@lru_cache(maxsize=4096)
def stages_of(shape: Shape, stage_layers: tuple[int, ...]) -> Stages:
    kinds, every_layer = kinds_of(shape), shape.layer_kinds
    layers = tuple(range(*ends) for ends in pairwise(accumulate(stage_layers, initial=0)))
    counts = tuple(tuple(map(every_layer[each.start : each.stop].count, kinds)) for each in layers)
    distinct = list(dict.fromkeys(counts))

    def is_within(mine: Counts, others: Sequence[Counts]) -> bool:
        return any(other != mine and all(map(int.__le__, mine, other)) for other in others)

    return Stages(
        layers,
        counts,
        total=tuple(map(sum, zip(*counts, strict=True))),
        fullest=tuple(mine for mine in distinct if not is_within(mine, distinct)),
        fullest_so_far=tuple(
            counts.index(mine) for at, mine in enumerate(distinct) if not is_within(mine, distinct[:at])
        ),
    )


def balanced(shape: Shape, pp: int, context: float, head_share: float) -> tuple[int, ...]:
    """Return each stage's layers such that the slowest stage, counting the last one's head, does the least work.

    `context` is the length of a token's sequence, and `head_share` the share of tokens that pass the head.
    """
    head = 0.0 if shape.scalar_head else shape.vocab * head_share
    if len(kinds_of(shape)) == 1:
        block = shape.qkv_width + shape.heads * shape.head_dim + shape.mlp_matrices * shape.active_ffn
        return _balanced_alike(shape.layers, pp, head / block)
    starts, end, stages = _last_stage_starts(shape, context, head), shape.layers, []
    for count in range(pp, 0, -1):
        stages.append(end - (end := int(starts[count - 1, end])))
    return tuple(reversed(stages))


def _balanced_alike(layers: int, pp: int, head_in_layers: float) -> tuple[int, ...]:
    def slowest_then_deepest(last: int) -> tuple[float, int]:
        others = -(-(layers - last) // (pp - 1))
        return max(others, last + head_in_layers), max(others, last)

    last = min(range(1, layers - pp + 2), key=slowest_then_deepest)
    least, extra = divmod(layers - last, pp - 1)
    # Early stages hold the most activations, so the extra layers go late.
    return (least,) * (pp - 1 - extra) + (least + 1,) * extra + (last,)


@lru_cache(maxsize=64)
def _last_stage_starts(shape: Shape, context: float, head: float) -> Any:
    """Return where the last stage starts, in the best cut of the first `column` layers into `row + 1` stages.

    Of equally good cuts it takes the one with the deepest last stage.
    """
    # Whole numbers keep equal sums equal.
    works = {kind: round(layer_work(shape, kind, context)) for kind in kinds_of(shape)}
    ends = np.cumsum([0, *map(works.__getitem__, shape.layer_kinds)], dtype=float)
    ends[-1] += head
    stage = np.where(ends > ends[:, None], ends - ends[:, None], np.inf)
    slowest, starts = stage[0], np.zeros((shape.layers, len(ends)), int)
    for row in starts[1:]:
        with_one_more = np.maximum(slowest[:, None], stage)
        row[:], slowest = with_one_more.argmin(axis=0), with_one_more.min(axis=0)
    return starts


# A trainer's attention reaches about half the rate of its GEMMs, and a recurrent layer's scan far less.
_ATTENTION_SLOWDOWN, _SCAN_SLOWDOWN = 2, 20


def layer_work(shape: Shape, kind: LayerKind, context: float) -> float:
    """Return a layer's rough time for one token, as the columns of a GEMM on the hidden size that takes as long.

    It needs no device, so that a plan's stages do not change with its profile.
    """
    hidden, experts = shape.hidden, shape.experts
    multiply_adds: float = shape.mlp_matrices * shape.unrouted_ffn(kind) * hidden
    if experts and kind.has_experts:
        multiply_adds += shape.mlp_matrices * experts.top_k * experts.ffn * (experts.latent or hidden)
    if (recurrence := shape.recurrence) and kind.is_recurrent:
        multiply_adds += (recurrence.conv_width + 2 * recurrence.value_width) * hidden
        multiply_adds += _SCAN_SLOWDOWN * recurrence.value_width * recurrence.key_dim
    if attention := shape.attention(kind):
        width, latent = attention.heads * (attention.head_dim + attention.value_dim), attention.latent
        projections = (
            (latent.query_rank + latent.kv_rank) * (hidden + width / 2) if latent else attention.qkv_width * hidden
        )
        if latent and not latent.query_rank:
            projections += attention.heads * attention.head_dim * hidden
        scores = min(context / 2, attention.window or attention.top_k or context) * width
        if indexer := attention.indexer:
            scores += context / 2 * indexer.heads * indexer.head_dim
        multiply_adds += projections + attention.heads * attention.value_dim * hidden + _ATTENTION_SLOWDOWN * scores
    return max(1.0, multiply_adds / hidden)
