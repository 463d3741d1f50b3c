"""A reallocation as a list of boxes: the intersection of two shard maps."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

from realplan.planner.program.shards import Box, Piece, shifted, stage_pieces
from realplan.planner.spec.layout import Layout, overlap
from realplan.planner.spec.shape import Shape

Shard = tuple[int, int]  # (stage, TP rank)


@dataclass(frozen=True)
class Region:
    """A box of one of a rank's parameters."""

    parameter: str
    box: Box


@dataclass(frozen=True)
class Transfer:
    sender: int
    receiver: int
    source: Region
    target: Region


def transfers_of(shape: Shape, source: Layout, target: Layout, devices_per_node: int, device: int) -> list[Transfer]:
    """What `device` sends, receives or copies in place. Both ends of a pair list their transfers in one order."""
    holdings = _holdings(shape, source)

    @cache
    def needs(stage: int, tp_rank: int) -> dict[tuple[Shard, ...], list[tuple[Piece, dict[Shard, Piece]]]]:
        by_holders = defaultdict(list)
        for piece in stage_pieces(shape, target.layers(stage), target.tp, tp_rank):
            for box, held in holdings[piece.weight].items():
                if all(map(overlap, box, piece.box)):
                    by_holders[tuple(held)].append((piece, held))
        return by_holders

    own_shard = _shard_of(source, device)
    transfers = []
    for receiver in target.mesh if own_shard else [device] if device in target.mesh else []:
        stage, _, tp_rank = target.position(receiver)
        for shards, pieces in needs(stage, tp_rank).items():
            if receiver != device and own_shard not in shards:
                continue
            sender, shard = _choose_sender(source, shards, target, receiver, devices_per_node)
            if device in (sender, receiver):
                transfers += [_transfer(sender, held[shard], receiver, piece) for piece, held in pieces]
    return transfers


def _shard_of(layout: Layout, device: int) -> Shard | None:
    if device not in layout.mesh:
        return None
    stage, _, tp_rank = layout.position(device)
    return stage, tp_rank


def _holdings(shape: Shape, layout: Layout) -> dict[str, dict[Box, dict[Shard, Piece]]]:
    """For each weight, its disjoint boxes and the shards that hold each. Norms and tied embeddings have several."""
    holdings: dict[str, dict[Box, dict[Shard, Piece]]] = defaultdict(lambda: defaultdict(dict))
    for stage in range(layout.pp):
        for tp_rank in range(layout.tp):
            for piece in stage_pieces(shape, layout.layers(stage), layout.tp, tp_rank):
                holdings[piece.weight][piece.box][stage, tp_rank] = piece
    return holdings


def _choose_sender(
    source: Layout, shards: tuple[Shard, ...], target: Layout, receiver: int, devices_per_node: int
) -> tuple[int, Shard]:
    """The receiver itself, else a holder on its node, else any. Receivers take the equally near ones in turn."""
    holders = {
        source.device(stage, replica, tp_rank): (stage, tp_rank)
        for stage, tp_rank in shards
        for replica in range(source.dp)
    }
    if receiver in holders:
        return receiver, holders[receiver]
    node = receiver // devices_per_node
    nearest = [holder for holder in holders if holder // devices_per_node == node] or list(holders)
    stage, replica, tp_rank = target.position(receiver)
    sender = nearest[(replica + target.dp * (tp_rank + target.tp * stage)) % len(nearest)]
    return sender, holders[sender]


def _transfer(sender: int, held: Piece, receiver: int, needed: Piece) -> Transfer:
    common = tuple(map(overlap, held.box, needed.box))
    return Transfer(sender, receiver, _region(held, common), _region(needed, common))


def _region(piece: Piece, part: Box) -> Region:
    sides = zip(part, piece.box, piece.local_box, strict=True)
    return Region(piece.parameter, tuple(shifted(side, local.start - whole.start) for side, whole, local in sides))
