"""How much each device sends to each other in a reallocation, counted by shard so that it is quick on any cluster."""

from collections import Counter
from functools import cache

from realplan.planner.program.shards import box_size, shard_map
from realplan.planner.program.transfers import Shard, _choose_sender, _holdings, _shard_of
from realplan.planner.spec.layout import Layout, overlap
from realplan.planner.spec.shape import Shape


def traffic_of(shape: Shape, source: Layout, target: Layout, devices_per_node: int) -> Counter[tuple[int, int]]:
    """Parameters for each sender and receiver. What a device has already, it sends to itself."""
    holdings = _holdings(shape, source)

    @cache
    def needs(shard: Shard) -> Counter[tuple[Shard, ...]]:
        by_holders: Counter[tuple[Shard, ...]] = Counter()
        for piece in shard_map(shape, target, shard):
            for box, held in holdings[piece.weight].items():
                if size := box_size(tuple(map(overlap, box, piece.box))):
                    by_holders[tuple(held)] += size
        return by_holders

    traffic: Counter[tuple[int, int]] = Counter()
    for receiver in target.mesh:
        for shards, size in needs(_shard_of(target, receiver)).items():
            traffic[_choose_sender(source, shards, target, receiver, devices_per_node), receiver] += size
    return traffic
