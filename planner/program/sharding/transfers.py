"""Lists a reallocation as boxes to send, which are the intersection of two shard maps."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.pieces import Box, Piece, shifted
from realplan.planner.program.sharding.shard_map import shard_map
from realplan.planner.spec.layout import Layout, overlap

# Devices that hold the same pieces go by the first of them.
Shard = int


@dataclass(frozen=True)
class Region:
    """Names a box of one of a rank's parameters."""

    parameter: str
    box: Box


@dataclass(frozen=True)
class Transfer:
    sender: int
    receiver: int
    source: Region
    target: Region


def transfers_of(
    shape: Shape, source: Layout, target: Layout, domain_devices: int, device: int, adapters_only: bool = False
) -> list[Transfer]:
    """Return what `device` sends, receives or copies in place.

    Both ends of a pair list their transfers in one order.
    """
    holdings = holdings_of(shape, source)

    @cache
    def needs(shard: Shard) -> dict[tuple[Shard, ...], list[tuple[Piece, dict[Shard, Piece]]]]:
        by_holders = defaultdict(list)
        for piece in shard_map(shape, target, shard):
            if adapters_only and not piece.is_adapter:
                continue
            for box, held in holdings[piece.weight].items():
                if all(map(overlap, box, piece.box)):
                    by_holders[tuple(held)].append((piece, held))
        return by_holders

    own_shard = shard_of(source, device) if device in source.mesh else None
    transfers = []
    receivers = target.mesh if device in source.mesh else overlap(target.mesh, range(device, device + 1))
    for receiver in receivers:
        for shards, pieces in needs(shard_of(target, receiver)).items():
            if receiver != device and own_shard not in shards:
                continue
            sender = choose_sender(source, shards, target, receiver, domain_devices)
            if device in (sender, receiver):
                shard = shard_of(source, sender)
                transfers += [_transfer(sender, held[shard], receiver, piece) for piece, held in pieces]
    return transfers


def shard_of(layout: Layout, device: int) -> Shard:
    stage, _, tp_rank = layout.position(device)
    return layout.first_holder(stage, layout.rank(device, "ep"), tp_rank)


def holdings_of(shape: Shape, layout: Layout) -> dict[str, dict[Box, dict[Shard, Piece]]]:
    """Return, for each weight, its disjoint boxes and the shards that hold each.

    Norms and tied embeddings have several.
    """
    holdings: dict[str, dict[Box, dict[Shard, Piece]]] = defaultdict(lambda: defaultdict(dict))
    for shard in sorted({shard_of(layout, device) for device in layout.mesh}):
        for piece in shard_map(shape, layout, shard):
            holdings[piece.weight][piece.box][shard] = piece
    return holdings


def choose_sender(source: Layout, shards: tuple[Shard, ...], target: Layout, receiver: int, domain_devices: int) -> int:
    """Choose the receiver itself, else a holder on its node or in its NVLink domain, else any.

    Those who need a shard take the nearest in turn.
    """
    holders = [holder for shard in shards for holder in source.group(shard, "expert_dp")]
    if receiver in holders:
        return receiver
    domain = receiver // domain_devices
    nearest = [holder for holder in holders if holder // domain_devices == domain] or holders
    (stage, _, tp_rank), twins = target.position(receiver), target.dp * target.cp // target.ep
    shard = target.rank(receiver, "ep") + target.ep * (tp_rank + target.tp * stage)
    turn = target.rank(receiver, "expert_dp") + twins * shard
    return nearest[turn % len(nearest)]


def _transfer(sender: int, held: Piece, receiver: int, needed: Piece) -> Transfer:
    common = tuple(map(overlap, held.box, needed.box))
    return Transfer(sender, receiver, _region(held, common), _region(needed, common))


def _region(piece: Piece, part: Box) -> Region:
    sides = zip(part, piece.box, piece.local_box, strict=True)
    return Region(piece.parameter, tuple(shifted(side, local.start - whole.start) for side, whole, local in sides))
