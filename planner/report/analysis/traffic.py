"""Counts how much each device sends to each other in a reallocation, by shard so that it is quick on any cluster."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise

from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.shard_map import box_size, shard_map
from realplan.planner.program.sharding.transfers import Shard, choose_sender, holdings_of, shard_of
from realplan.planner.spec.layout import Layout, overlap


def traffic_of(
    shape: Shape, source: Layout, target: Layout, domain_devices: int, adapters_only: bool = False
) -> Counter[tuple[int, int]]:
    """Return the parameters for each sender and receiver. What a device has already, it sends to itself."""
    shape, source, target, repeats = _without_repeats(shape, source, target)
    holdings = holdings_of(shape, source)

    @cache
    def needs(shard: Shard) -> Counter[tuple[Shard, ...]]:
        by_holders: Counter[tuple[Shard, ...]] = Counter()
        for piece in shard_map(shape, target, shard):
            if adapters_only and not piece.is_adapter:
                continue
            count = repeats.get(tuple(piece.weight.split(".")[1:3]), 1)
            for box, held in holdings[piece.weight].items():
                if size := box_size(tuple(map(overlap, box, piece.box))):
                    by_holders[tuple(held)] += count * size
        return by_holders

    traffic: Counter[tuple[int, int]] = Counter()
    for receiver in target.mesh:
        for shards, size in needs(shard_of(target, receiver)).items():
            traffic[choose_sender(source, shards, target, receiver, domain_devices), receiver] += size
    return traffic


def _without_repeats(
    shape: Shape, source: Layout, target: Layout
) -> tuple[Shape, Layout, Layout, dict[tuple[str, ...], int]]:
    """Keep one of each run of layers that are alike and on the same stages. Counts go by its weights' prefix."""
    old, new = (list(accumulate(layout.stage_layers, initial=0)) for layout in (source, target))
    dense = min(shape.experts.dense_layers, shape.layers) if shape.experts else 0
    borders = sorted({*old, *new, dense})

    def shortened(layout: Layout, ends: list[int]) -> Layout:
        return replace(layout, stage_layers=tuple(end - first for first, end in pairwise(map(borders.index, ends))))

    experts = shape.experts and shape.experts.model_copy(update={"dense_layers": borders.index(dense)})
    short = shape.model_copy(update={"layers": len(borders) - 1, "experts": experts})
    repeats: dict[tuple[str, ...], int] = {
        ("layers", str(index)): end - first for index, (first, end) in enumerate(pairwise(borders))
    }
    return short, shortened(source, old), shortened(target, new), repeats
