"""Finds where and when a plan's generation could move its tail, and where inference would then go."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise

import numpy as np

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.option_costs import generation_prices
from realplan.planner.cost.calls.pause import Pause
from realplan.planner.cost.calls.tail import expected_tail, narrowed
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.transfers import held_bytes
from realplan.planner.cost.values import Values
from realplan.planner.program.instructions import Copy
from realplan.planner.search.space.candidates import mesh_starts, pin_of
from realplan.planner.search.space.space import Entries, Space
from realplan.planner.spec.call_entry import PARTS, CallEntry, Tail
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.fusion_rules import followers_of, tail_obstacle
from realplan.planner.spec.layout import Layout, contains, overlap
from realplan.planner.spec.placement import layout_of

# The thresholds that are tried, as shares of a step's samples.
_TAIL_SHARES = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 5, 1 / 3, 1 / 2)
_STAYING_SHARES = np.array([0, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4])
_LAYOUTS, _TAILS = 2, 2


@dataclass(frozen=True)
class Migration:
    costs: CostModel
    space: Space
    generator: Call

    @cached_property
    def followers(self) -> list[Call]:
        return followers_of(self.space.job.dataflow, self.generator)

    @cached_property
    def pinned(self) -> Tail | None:
        return ((pin := self.space.job.pin.get(self.generator.name)) and pin.tail) or None

    @property
    def exists(self) -> bool:
        """Say whether a tail can move. None can where all responses end together, or nothing could use the devices."""
        job, call = self.space.job, self.generator
        if self.pinned:
            return True
        is_forbidden = call.name in job.pin and job.pin[call.name].tail is False
        if (
            is_forbidden
            or job.dataflow.staleness
            or not self.followers
            or min(job.cluster.devices, call.sequences) == 1
        ):
            return False
        return bool(expected_tail(job.lengths.response, call, call.sequences - 1))

    @cached_property
    def thresholds(self) -> list[int]:
        """Return the sizes of tail to try."""
        job, call = self.space.job, self.generator
        if self.pinned:
            return [self.pinned.samples]
        counts = sorted({int(call.sequences * share) for share in _TAIL_SHARES} - {0})
        return [count for count in counts if expected_tail(job.lengths.response, call, count)]

    def optimistic(self, space: Space) -> Space:
        """Return a space whose bound holds for plans that move the tail.

        Generation is no faster for moving its tail, and at best all the inference beside it is free.
        """
        for call in self.followers:
            space = space.weightless(space.job.dataflow.calls.index(call), ("weights", "overhead", "layout_groups"))
        return space

    def variants(self, entries: Entries) -> Iterator[Entries]:
        """Yield variants of a plan's entries that move the tail. Generation keeps its devices."""
        options = [option for entry in self._generating(entries) for option in self._estimates(entry)]
        for _, entry in sorted(options, key=lambda option: option[0])[:_TAILS]:
            for placed in self._inferring(entries, entry):
                yield entries | placed | {self.generator.name: entry}

    def with_more_offload(self, entries: Entries) -> Iterator[Entries]:
        """Yield the entries with more and more offloaded.

        Inference now runs beside generation's weights, so more may have to leave. The cheapest goes first.
        """
        dataflow = self.space.job.dataflow
        frozen = [call for call in self.followers if not dataflow.trainer(call.model)]
        yield entries
        for calls, part in ((dataflow.trainers, "gradients"), (frozen, "weights"), (dataflow.trainers, "optimizer")):
            before = entries
            for call in (call for call in calls if pin_of(self.space.job, call).offload is None):
                parts = tuple(kind for kind in PARTS if kind == part or kind in (entries[call.name].offload or ()))
                entries = entries | {call.name: entries[call.name].model_copy(update={"offload": parts})}
            if entries != before:
                yield entries

    def _all_rows(self, call: Call) -> Values:
        return self.space.rows_of(self.space.job.dataflow.calls.index(call))

    def _rows(self, call: Call, size: int) -> Values:
        rows = self._all_rows(call)
        return rows[rows["size"] == size]

    def _generating(self, entries: Entries) -> list[CallEntry]:
        """Return the call's own layout, and the fastest others that have several unpipelined replicas."""
        current = entries[self.generator.name]
        assert current.devices
        rows = self._rows(self.generator, len(current.devices))
        rows = rows[(rows["pp"] == 1) & (rows["tp"] * rows["ep"] < rows["size"])][: None if self.pinned else _LAYOUTS]
        others = (self.space.entry_of(self.generator, row, current.devices.start, current.offload) for row in rows)
        return list(dict.fromkeys([current, *others]))

    def _estimates(self, entry: CallEntry) -> Iterator[tuple[float, CallEntry]]:
        """Yield the time of generation and inference together, for each threshold at its best replicas."""
        layout = layout_of(self.space.job, self.generator.name, entry)
        staying = [mesh for mesh in self._staying(layout) if not tail_obstacle(layout, Tail(samples=1, devices=mesh))]
        if not staying:
            return
        sizes = np.array([[len(mesh)] for mesh in staying])
        layouts = replace(LayoutBatch.of(self.costs, self.generator.model, layout), dp=np.full(sizes.shape, layout.dp))
        free_bytes, freed = self.costs.fillable_bytes / 2, len(layout.mesh) - sizes[:, 0]
        for samples in self.thresholds:
            prices = generation_prices(
                layouts, self.generator, entry, Pause(samples, replace(layouts, dp=sizes // layout.tp))
            )
            chosen = np.arange(len(sizes)), [prices.fastest_that_fits(row, free_bytes) for row in range(len(sizes))]
            tail_s, late = prices.tail_s[chosen], self._late_share(samples)
            early_s, late_s = ((self._inference_device_s * share) / freed for share in (1 - late, late))
            times_s = prices.time_s[chosen] + np.maximum(0, early_s - tail_s) + late_s
            tail = Tail(samples=samples, devices=staying[times_s.argmin()])
            yield float(times_s.min()), entry.model_copy(update={"tail": tail})

    def _staying(self, layout: Layout) -> list[range]:
        """Return the meshes that the tail could stay on, which are the last few replicas."""
        if self.pinned:
            return [self.pinned.devices]
        block = layout.tp * layout.ep
        counts = np.unique(np.maximum(1, np.round(_STAYING_SHARES * len(layout.mesh) / block))).astype(int)
        return [layout.mesh[-count * block :] for count in counts.tolist()]

    def _late_share(self, samples: int) -> float:
        """Return the tail's share of all tokens."""
        costs, call = narrowed(self.costs, self.generator, "tail", Tail(samples=samples, devices=range(1)))
        return call.sequences * costs.job.lengths.mean / (self.generator.sequences * self.costs.job.lengths.mean)

    @cached_property
    def _device_s(self) -> list[float]:
        """Return the device-seconds that each follower takes at its most efficient."""
        return [float((rows["alone_s"] * rows["size"]).min()) for rows in map(self._all_rows, self.followers)]

    @property
    def _inference_device_s(self) -> float:
        return sum(self._device_s)

    def _inferring(self, entries: Entries, generating: CallEntry) -> Iterator[Entries]:
        """Yield the followers where they are, then in turn on all freed devices, then side by side on them."""
        assert generating.devices
        assert generating.tail
        mesh, staying = generating.devices, generating.tail.devices
        freed = max(range(mesh.start, staying.start), range(staying.stop, mesh.stop), key=len)
        meshes = (entries[call.name].devices or mesh for call in self.followers)
        if self.pinned or not all(overlap(follower_mesh, staying) for follower_mesh in meshes):
            yield {}
        for rooms in dict.fromkeys([(freed,) * len(self.followers), self._side_by_side(freed)]):
            if placed := dict(filter(None, map(partial(self._within, entries), self.followers, rooms))):
                yield placed

    def _side_by_side(self, freed: range) -> tuple[range, ...]:
        node = self.space.job.cluster.devices_per_node
        unit = node if len(freed) >= node * len(self.followers) else 1
        shares = accumulate((device_s / self._inference_device_s for device_s in self._device_s), initial=0.0)
        borders = [unit * round(share * len(freed) / unit) for share in shares]
        return tuple(freed[start:stop] or freed for start, stop in pairwise(borders))

    def _within(self, entries: Entries, call: Call, room: range) -> tuple[str, CallEntry] | None:
        """Place a call on the largest mesh that has room, in the fastest layout with no more weights than before."""
        job = self.space.job
        if pin_of(job, call).devices:
            return None
        for size in np.unique(self._all_rows(call)["size"])[::-1].tolist():
            starts = (first for first in mesh_starts(job.cluster, size) if contains(room, range(first, first + size)))
            if size <= len(room) and (first := next(starts, None)) is not None:
                rows, entry = self._rows(call, size), entries[call.name]
                held = held_bytes(self.costs, Copy(call.model, layout_of(job, call.name, entry)), "weights")
                row = rows[np.argmax(rows["weights"] <= max(held, rows["weights"].min()) * (1 + 1e-9))]
                return call.name, self.space.entry_of(call, row, first, entry.offload)
        return None
