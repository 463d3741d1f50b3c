"""Finds places for the inference that can run beside a tail, and room for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise

import numpy as np

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.transfers import held_bytes
from realplan.planner.cost.values import Values
from realplan.planner.program.instructions import Copy
from realplan.planner.search.space.candidates import mesh_starts, pin_of
from realplan.planner.search.space.space import Entries, Space
from realplan.planner.spec.call_entry import PARTS, CallEntry
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.layout import contains
from realplan.planner.spec.placement import layout_of


@dataclass(frozen=True)
class Followers:
    """Holds the calls that can start on a generator's finished samples."""

    costs: CostModel
    space: Space
    calls: list[Call]

    @property
    def device_s(self) -> float:
        """Return the device-seconds that all of them take, each at its most efficient."""
        return sum(self._device_s)

    def placed_on(self, entries: Entries, freed: range) -> Iterator[Entries]:
        """Yield their entries in turn on all the freed devices, and then side by side on them."""
        if not (freed and self.calls):
            return
        for rooms in dict.fromkeys([(freed,) * len(self.calls), self._side_by_side(freed)]):
            if placed := dict(filter(None, map(partial(self._within, entries), self.calls, rooms))):
                yield placed

    def with_more_offload(self, entries: Entries) -> Iterator[Entries]:
        """Yield the entries with more and more offloaded.

        Inference now runs beside generation's weights, and those may be cut less finely, so more may have to
        leave. The cheapest goes first.
        """
        dataflow = self.space.job.dataflow
        frozen = [call for call in self.calls if not dataflow.trainer(call.model)]
        yield entries
        for calls, part in ((dataflow.trainers, "gradients"), (frozen, "weights"), (dataflow.trainers, "optimizer")):
            before = entries
            for call in (call for call in calls if pin_of(self.space.job, call).offload is None):
                parts = tuple(kind for kind in PARTS if kind == part or kind in (entries[call.name].offload or ()))
                entries = entries | {call.name: entries[call.name].model_copy(update={"offload": parts})}
            if entries != before:
                yield entries

    def _rows(self, call: Call) -> Values:
        return self.space.rows_of(self.space.job.dataflow.calls.index(call))

    @cached_property
    def _device_s(self) -> list[float]:
        return [float((rows["alone_s"] * rows["size"]).min()) for rows in map(self._rows, self.calls)]

    def _side_by_side(self, freed: range) -> tuple[range, ...]:
        node = self.space.job.cluster.devices_per_node
        unit = node if len(freed) >= node * len(self.calls) else 1
        shares = accumulate((own_s / self.device_s for own_s in self._device_s), initial=0.0)
        borders = [unit * round(share * len(freed) / unit) for share in shares]
        return tuple(freed[start:stop] or freed for start, stop in pairwise(borders))

    def _within(self, entries: Entries, call: Call, room: range) -> tuple[str, CallEntry] | None:
        """Place a call on the largest mesh that has room, in the fastest layout with no more weights than before."""
        job = self.space.job
        if pin_of(job, call).devices:
            return None
        all_rows = self._rows(call)
        for size in np.unique(all_rows["size"])[::-1].tolist():
            starts = (first for first in mesh_starts(job.cluster, size) if contains(room, range(first, first + size)))
            if size <= len(room) and (first := next(starts, None)) is not None:
                rows, entry = all_rows[all_rows["size"] == size], entries[call.name]
                held = held_bytes(self.costs, Copy(call.model, layout_of(job, call.name, entry)), "weights")
                row = rows[np.argmax(rows["weights"] <= max(held, rows["weights"].min()) * (1 + 1e-9))]
                return call.name, self.space.entry_of(call, row, first, entry.offload)
        return None
