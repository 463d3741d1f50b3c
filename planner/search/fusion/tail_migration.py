"""Finds where and when a plan's generation could move its tail, and with which TP."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.option_costs import generation_prices
from realplan.planner.cost.calls.pause import Pause
from realplan.planner.cost.calls.tail import narrowed, split_of
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.overhead import reserved_bytes
from realplan.planner.cost.step.transfers import held_bytes
from realplan.planner.cost.values import Values
from realplan.planner.program.instructions import Copy
from realplan.planner.rules import tensor_room_bytes
from realplan.planner.search.fusion.tail_floors import with_any_tail_tp
from realplan.planner.search.fusion.tail_followers import Followers
from realplan.planner.search.space.candidates import engine_of, pin_of
from realplan.planner.search.space.space import Entries, Space
from realplan.planner.spec.call_entry import CallEntry, Tail
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.fusion_rules import followers_of, tail_obstacle
from realplan.planner.spec.layout import Layout, overlap
from realplan.planner.spec.placement import layout_of
from realplan.planner.spec.vllm_rules import is_ruled_out

# The thresholds that are tried, as shares of a step's samples.
_TAIL_SHARES = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 5, 1 / 3, 1 / 2)
_STAYING_SHARES = np.array([0, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4])
_LAYOUTS, _TAILS = 2, 2


class _Estimate(NamedTuple):
    """Holds generation's entry, with the time of generation and inference together."""

    time_s: float
    entry: CallEntry


def _best(estimates: Iterable[_Estimate]) -> list[_Estimate]:
    return sorted(estimates, key=lambda estimate: estimate.time_s)[:_TAILS]


@dataclass(frozen=True)
class Migration:
    costs: CostModel
    space: Space
    generator: Call

    @cached_property
    def followers(self) -> Followers:
        return Followers(self.costs, self.space, followers_of(self.space.job.dataflow, self.generator))

    @cached_property
    def pinned(self) -> Tail | None:
        return ((pin := self.space.job.pin.get(self.generator.name)) and pin.tail) or None

    @cached_property
    def tail_tps(self) -> list[int]:
        """Return the degrees that a tail could have as its own."""
        job = self.space.job
        if self.pinned:
            return [self.pinned.tp] if self.pinned.tp else []
        degrees = job.shapes[self.generator.model].tp_degrees(job.cluster.widest_tp)
        runs_here = engine_of(job, self.generator) == "megatron"
        return degrees if runs_here and len({*degrees, pin_of(job, self.generator).tp or 1}) > 1 else []

    @property
    def exists(self) -> bool:
        """Say whether a tail can move. None can where all responses end together, or nothing could gain by it."""
        job, call = self.space.job, self.generator
        if self.pinned:
            return True
        is_forbidden = call.name in job.pin and job.pin[call.name].tail is False
        if (
            is_forbidden
            # A class would have to replay the tail's turns, with whatever they do beside answering.
            or (job.environment and job.environment.class_)
            or is_ruled_out(job, call, pin_of(job, call), tail=True)
            or job.dataflow.staleness
            or not (self.followers.calls or self.tail_tps)
            or min(job.cluster.devices, call.sequences) == 1
        ):
            return False
        return bool(split_of(self.costs, call, call.sequences - 1).tails)

    @cached_property
    def thresholds(self) -> list[int]:
        """Return the sizes of tail to try."""
        call = self.generator
        if self.pinned:
            return [self.pinned.samples]
        counts = sorted({int(call.sequences * share) for share in _TAIL_SHARES} - {0})
        return [count for count in counts if split_of(self.costs, call, count).tails]

    def optimistic(self, space: Space) -> Space:
        """Return a space whose bound holds for plans that move the tail.

        Only a TP of the tail's own makes generation faster, and at best all the inference beside the tail is free.
        """
        if self.tail_tps:
            space = with_any_tail_tp(self.costs, space, self.generator, self.tail_tps)
        for call in self.followers.calls:
            space = space.weightless(space.job.dataflow.calls.index(call), ("weights", "overhead", "layout_groups"))
        return space

    def variants(self, entries: Entries) -> Iterator[Entries]:
        """Yield variants of a plan's entries that move the tail. Generation keeps its devices."""
        for _, entry in self._promising(entries[self.generator.name]):
            assert entry.devices
            assert entry.tail
            mesh, staying, moved = entry.devices, entry.tail.devices, entries | {self.generator.name: entry}
            meshes = (entries[call.name].devices or mesh for call in self.followers.calls)
            if self.pinned or entry.tail.tp or not all(overlap(own, staying) for own in meshes):
                yield moved
            freed = max(range(mesh.start, staying.start), range(staying.stop, mesh.stop), key=len)
            yield from (moved | placed for placed in self.followers.placed_on(entries, freed))

    def _promising(self, current: CallEntry) -> list[_Estimate]:
        """Return the best few tails that keep the call's TP, and those with a wider one that promise more."""
        assert current.devices
        rows, first = self.space.rows_of(self.space.job.dataflow.calls.index(self.generator)), current.devices.start
        rows = rows[(rows["size"] == len(current.devices)) & (rows["pp"] == 1)]

        def entries_of(chosen: Values) -> list[CallEntry]:
            others = (self.space.entry_of(self.generator, row, first, current.offload) for row in chosen)
            return list(dict.fromkeys([current, *others]))

        if self.pinned:
            return _best(option for entry in entries_of(rows) for option in self._estimates(entry, self.pinned.tp))
        replicated = entries_of(rows[rows["tp"] * rows["ep"] < rows["size"]][:_LAYOUTS]) if self.followers.calls else []
        in_place = _best(option for entry in replicated for option in self._estimates(entry, None))
        # Each of these comes with its best tail alone, since the estimate does not know which of them will fit.
        fastest_of_each_tp = entries_of(rows[np.unique(rows["tp"], return_index=True)[1]])
        wider = _best(option for entry in fastest_of_each_tp for option in self._best_wider(entry))
        return in_place + [option for option in wider if not in_place or option.time_s < in_place[0].time_s]

    def _best_wider(self, entry: CallEntry) -> list[_Estimate]:
        """Return the best tail with a wider TP, if there is any. A few sequences gain nothing from a narrower one."""
        wider = (tp for tp in self.tail_tps if tp > (entry.tp or 1))
        return _best(option for tp in wider for option in self._estimates(entry, tp))[:1]

    def _estimates(self, entry: CallEntry, tp: int | None) -> Iterator[_Estimate]:
        """Yield the time of generation and inference together, for each threshold at its best replicas."""
        job, call = self.space.job, self.generator
        layout = layout_of(job, call.name, entry)
        tails = (Tail(samples=1, devices=mesh, tp=tp) for mesh in self._staying(layout, tp))
        allowed = [tail for tail in tails if not tail_obstacle(layout, tail)]
        if tp and entry.kv_cache_gib and not job.kv_cache_sequences(call, tp, layout.stage_layers, entry.kv_cache_gib):
            return
        # The layouts of one batch differ only in their number of replicas.
        for ep in dict.fromkeys(tail.layout_after(layout).ep for tail in allowed):
            yield from self._alike(entry, layout, [tail for tail in allowed if tail.layout_after(layout).ep == ep])

    def _alike(self, entry: CallEntry, layout: Layout, tails: list[Tail]) -> Iterator[_Estimate]:
        sizes = np.array([[len(tail.devices)] for tail in tails])
        layouts = replace(LayoutBatch.of(self.costs, self.generator.model, layout), dp=np.full(sizes.shape, layout.dp))
        staying = Pause.of(layouts, tails[0]).staying
        staying = replace(staying, dp=sizes // staying.tp, first_device=layout.mesh.start)
        free_bytes, freed = self._free_bytes(layout), len(layout.mesh) - sizes[:, 0]
        for samples in self.thresholds:
            prices = generation_prices(layouts, self.generator, entry, Pause(samples, staying))
            chosen = np.arange(len(sizes)), [prices.fastest_that_fits(row, free_bytes) for row in range(len(sizes))]
            tail_s, late = prices.tail_s[chosen], self._late_share(samples)
            # A tail that frees no device is followed by all the inference.
            inference_s = self.followers.device_s / np.where(freed, freed, len(layout.mesh))
            hidden_s = np.minimum(inference_s * (1 - late), tail_s) * (freed > 0)
            times_s = prices.time_s[chosen] + inference_s - hidden_s
            tail = tails[times_s.argmin()].model_copy(update={"samples": samples})
            yield _Estimate(float(times_s.min()), entry.model_copy(update={"tail": tail}))

    def _free_bytes(self, layout: Layout) -> float:
        """Return a guess at the room for a KV cache: half a device, or what the weights leave of it."""
        weights_bytes = held_bytes(self.costs, Copy(self.generator.model, layout), "weights")
        room_bytes = tensor_room_bytes(self.costs.fillable_bytes, reserved_bytes(self.costs)) - weights_bytes
        return float(min(self.costs.fillable_bytes / 2, room_bytes))

    def _staying(self, layout: Layout, tp: int | None) -> list[range]:
        """Return the meshes that the tail could take: the last few replicas, and with its own TP all."""
        if self.pinned:
            return [self.pinned.devices]
        block, shares = layout.tp * layout.ep, _STAYING_SHARES
        if tp:
            block, shares = max(block, tp), np.append(shares if self.followers.calls else [], 1)
        most = len(layout.mesh) // block
        counts = np.unique(np.clip(np.round(shares * len(layout.mesh) / block), 1, most)).astype(int)
        return [layout.mesh[-count * block :] for count in counts.tolist() if count]

    def _late_share(self, samples: int) -> float:
        """Return the share of the followers' tokens that waits for the tail."""
        reader = self.followers.calls[0] if self.followers.calls else self.generator
        costs, call = narrowed(self.costs, reader, "tail", Tail(samples=samples, devices=range(1)))
        return call.sequences * costs.job.lengths.mean / (reader.sequences * self.costs.job.lengths.mean)
