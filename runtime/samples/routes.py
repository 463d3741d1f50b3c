"""Works out which samples each device sends and receives in a move, so that none needs to know of the others."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from realplan.planner.program.instructions import Move
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.columns import NO_TABLE, CompressedTable, Integers, compress_table, expand_table


class Item(NamedTuple):
    """Names a sample in a parcel, by the id under which this device keeps it."""

    id: int
    slot: int
    # For a sample that arrives, how many numbers it has under each of the move's keys.
    sizes: tuple[int, ...] = ()


class Route(NamedTuple):
    """Holds one device's part in a move, as compressed tables. Both ends list a parcel's samples in the same order."""

    outgoing: CompressedTable
    incoming: CompressedTable

    def sends(self) -> dict[int, list[Item]]:
        """Return the samples for each of the consumer's replicas."""
        return _parcels(expand_table(self.outgoing))

    def receives(self) -> dict[int, list[Item]]:
        """Return the samples from each device."""
        return _parcels(expand_table(self.incoming))


class Routes:
    """Joins the producer's assignment with the consumer's. A sample that only one of them has does not move."""

    def __init__(self, move: Move, made: Assignment, needed: Assignment) -> None:
        self._move, held, wanted = move, made.table, needed.table
        # What is made once for a prompt is held under its group's number.
        sources = wanted.group if move.fan_out > 1 else wanted.id
        moves = np.isin(sources, held.id)
        leaders = np.array([move.source.leader(replica) for replica in range(move.source.dp)])
        holders = leaders[held.replica[np.searchsorted(held.id, sources[moves])]]
        replicas, ids, slots, sources = wanted.replica[moves], wanted.id[moves], wanted.slot[moves], sources[moves]
        sizes = [wanted.values_of(key)[moves] for key in move.keys]
        self._outgoing = _tables_by(holders, [replicas, sources, sources - slots])
        self._incoming = _tables_by(replicas, [holders, ids, ids - slots, *sizes])

    def of(self, device: int) -> Route:
        target = self._move.target
        replica = target.rank(device, "dp") if device in target.mesh else -1
        return Route(self._outgoing.get(device, NO_TABLE), self._incoming.get(replica, NO_TABLE))


def _tables_by(owners: Integers, columns: list[Integers]) -> dict[int, CompressedTable]:
    """Divide rows among their owners. Each gets them by its peer, which is the first column, and else as they were."""
    order = np.lexsort((columns[0], owners))
    names, starts = np.unique(owners[order], return_index=True)
    tables = np.split(np.stack(columns)[:, order], starts, axis=1)[1:]
    return dict(zip(names.tolist(), map(compress_table, tables), strict=True))


def _parcels(columns: list[list[int]]) -> dict[int, list[Item]]:
    # A slot travels as its distance from the id, which is mostly the same for all.
    parcels = defaultdict(list)
    for peer, id_, distance, *sizes in zip(*columns, strict=True):
        parcels[peer].append(Item(id_, id_ - distance, tuple(sizes)))
    return parcels
