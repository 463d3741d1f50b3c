"""Holds a space of plans, which is the layouts that each call may take, as the kernel's tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.overhead import reserved_bytes, reserved_host_bytes
from realplan.planner.cost.step.transfers import keys_bytes
from realplan.planner.cost.values import Values
from realplan.planner.rules import ALLOCATOR_FACTOR
from realplan.planner.search.space.candidates import engine_of, offload_choices, pin_of, price_calls
from realplan.planner.search.space.floors import Floors
from realplan.planner.search.space.tables import CALL, EDGE, MACHINE, OPTION, Tables
from realplan.planner.spec.call_entry import PARTS, CallEntry, Part
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine

ENGINES: tuple[Engine, ...] = get_args(Engine)

Entries = dict[str, CallEntry]


def parts_mask(parts: tuple[Part, ...]) -> int:
    return sum(1 << PARTS.index(part) for part in parts)


def partitions(items: Sequence[int]) -> Iterator[list[list[int]]]:
    """Yield every way to group the items, starting with the one that keeps them all together."""
    if not items:
        yield []
        return
    for groups in partitions(items[1:]):
        for index, group in enumerate(groups):
            yield [*groups[:index], [items[0], *group], *groups[index + 1 :]]
        yield [[items[0]], *groups]


@dataclass(frozen=True)
class Space:
    """Holds the layouts that each call may take.

    Spaces that are narrowed from the same one share its options, and know each row by the same `identity`.
    """

    job: Job
    tables: Tables
    stages: list[tuple[int, ...]]
    least_times: Values
    floors: Floors
    # All of a device's memory. The tables' machine has it less the margin.
    memory_bytes: float

    @classmethod
    def with_fsdp(cls, costs: CostModel) -> "Space":
        """Return a job's whole space, which also holds the FSDP layouts that two of the baselines use."""
        job, dataflow = costs.job, costs.job.dataflow
        candidates = price_calls(costs)
        calls = np.zeros(len(dataflow.calls), CALL)
        for index, (record, call) in enumerate(zip(calls, dataflow.calls, strict=True)):
            trainer, pinned = dataflow.trainer(call.model), pin_of(job, call).devices
            record["model"] = dataflow.models.index(call.model)
            record["trainer"] = dataflow.calls.index(trainer) if trainer else -1
            record["reads_trained"] = bool(trainer) and not call.adapters_off
            record["keeps_base"] = dataflow.keeps_bases and call.model == "actor"
            record["ancestors"] = sum(1 << dataflow.names.index(name) for name in dataflow.ancestors[call.name])
            ahead = sum(1 << other for other, theirs in enumerate(dataflow.calls) if dataflow.ahead(theirs))
            fed = {dataflow.calls.index(edge.consumer) for edge in dataflow.edges if edge.producer == call}
            record["needs"] = record["ancestors"] & ~ahead
            record["feeds"] = sum(1 << consumer for consumer in fed) if dataflow.ahead(call) else 0
            record["first_device"] = pinned.start if pinned else -1
            record["offloads"] = sum(1 << parts_mask(parts) for parts in offload_choices(job, call))
            record["pool"], record["follows"] = -1, index
        edges = [
            (
                keys_bytes(job, keys, producer),
                *map(dataflow.calls.index, (producer, consumer, dataflow.author(consumer) or producer)),
            )
            for producer, consumer, keys in dataflow.edges
        ]
        calls["on_cycle"][slowest_cycle(calls, [rows["alone_s"].min() for rows in candidates.rows])] = 1
        tables = Tables(calls, None, None, candidates.options, np.array(edges, EDGE), _machine(costs))
        tables = _with_rows(tables, candidates.rows)
        return cls(job, tables, candidates.stages, candidates.least_times, candidates.floors, costs.memory_bytes)

    def executable(self) -> "Space":
        """Return the part that the native runtime can run, but for the calls that need another engine."""
        space = self.narrowed(lambda call, rows: rows["engine"] == ENGINES.index(engine_of(self.job, call)))
        assert space, "pricing refuses a call that has no such layout"
        return space

    def without_cp(self) -> "Space | None":
        """Return the part in which no call splits sequences unless its pin does, or None if a call must to fit."""
        return self.narrowed(lambda call, rows: rows["cp"] == (pin_of(self.job, call).cp or 1))

    def without_margin(self) -> "Space":
        """Return the same rows and options, on devices that may be filled."""
        rows, machine = self.tables.rows.copy(), self.tables.machine.copy()
        rows["alone_s"], machine["memory"] = rows["floor_s"], self.memory_bytes
        return replace(self, tables=self.tables._replace(rows=rows, machine=machine))

    def optimistic(self) -> "Space":
        """Return the same rows with floors for options, so that a bound holds for any plan that fits, margin or not."""
        tables = self.without_margin().tables._replace(options=self.floors.options)
        tables.rows["first_option"], tables.rows["end_option"] = tables.rows["first_floor"], tables.rows["end_floor"]
        return replace(self, tables=tables, least_times=self.floors.least_times)

    def rows_of(self, call: int) -> Values:
        record = self.tables.calls[call]
        return self.tables.rows[record["first_row"] : record["end_row"]]

    def narrowed(self, keep: Callable[[Call, Values], Values]) -> "Space | None":
        """Return the space with the rows that `keep` masks, or None if that leaves a call none."""
        all_rows = ((call, self.rows_of(index)) for index, call in enumerate(self.job.dataflow.calls))
        kept = [rows[keep(call, rows)] for call, rows in all_rows]
        return replace(self, tables=_with_rows(self.tables, kept)) if all(map(len, kept)) else None

    def pooled(self, pools: Sequence[int], follows: Sequence[int]) -> "Space":
        """Return the space in which calls of one pool share a mesh that no other touches.

        Each call has the layout of the one that it follows.
        """
        calls = self.tables.calls.copy()
        calls["pool"], calls["follows"] = pools, follows
        return replace(self, tables=self.tables._replace(calls=calls))

    def static(self) -> "Space":
        """Return the space without reallocation, where a model keeps its trainer's layout or its first call's.

        A call that another engine runs needs a copy of its own all the same. Generation takes no `cp`.
        """
        calls = self.tables.calls
        first_users = np.argmax(calls["model"][:, None] == calls["model"], axis=1)
        leaders = np.where(calls["trainer"] >= 0, calls["trainer"], first_users)
        engines = np.array([engine_of(self.job, call) for call in self.job.dataflow.calls])
        follows = np.where(engines == engines[leaders], leaders, np.arange(len(calls)))
        everyone = list(zip(self.job.dataflow.calls, follows, strict=True))
        generating = {leader for call, leader in everyone if call.verb == "generate"}
        unsplit = {call for call, leader in everyone if leader in generating}
        space = self.narrowed(lambda call, rows: (rows["cp"] == 1) | (call not in unsplit)) or self
        return space.pooled(space.tables.calls["pool"], follows.tolist())

    def adopt(self, other: "Space", choices: Values) -> Values | None:
        """Return another space's plan as one of this, if its layouts are here."""
        identities, wanted = self.tables.rows["identity"], other.tables.rows["identity"][choices["row"]]
        adopted = choices.copy()
        adopted["row"] = np.minimum(np.searchsorted(identities, wanted), len(identities) - 1)
        return adopted if np.array_equal(identities[adopted["row"]], wanted) else None

    def with_rows(self, rows: Mapping[int, Values]) -> "Space":
        """Return the space in which these calls have these rows, in the order of their identities."""
        everyones = [rows[call] if call in rows else self.rows_of(call) for call in range(len(self.tables.calls))]
        return replace(self, tables=_with_rows(self.tables, everyones))

    def settled(self, places: Mapping[int, tuple[int, int]]) -> "Space":
        """Return the space in which each of these calls has only the row of this identity, from this first device."""
        space = self.with_rows(
            {call: self.rows_of(call)[self.rows_of(call)["identity"] == row] for call, (row, _) in places.items()}
        )
        for call, (_, first_device) in places.items():
            space.tables.calls[call]["first_device"] = first_device
        return space

    def repriced(self, call: int, rows: Values, options: Values) -> "Space":
        """Return the space in which the call has these rows, which point into these options."""
        rows, known = rows.copy(), self.tables.options
        rows["alone_s"] = options["time_s"][rows["first_option"]]
        rows["first_option"] += len(known)
        rows["end_option"] += len(known)
        return replace(self, tables=self.tables._replace(options=np.concatenate([known, options]))).with_rows(
            {call: rows}
        )

    def weightless(self, call: int, fields: Sequence[str]) -> "Space":
        """Return the space in which a call takes no time and no working memory, and holds nothing in these fields."""
        rows = self.rows_of(call).copy()
        for name in (*fields, "first_option"):
            rows[name] = 0
        rows["changing"] = np.minimum(rows["changing"], rows["weights"])
        rows["end_option"] = 1
        return self.repriced(call, rows, np.zeros(1, OPTION))

    def decode(self, choices: Values) -> tuple[Entries, list[str]]:
        """Return a kernel's plan as entries and an order. Options stay open: completion repeats the kernel's choice."""
        entries = {}
        for call, choice in zip(self.job.dataflow.calls, choices, strict=True):
            offload = tuple(part for part in PARTS if choice["offload"] & parts_mask((part,)))
            entries[call.name] = self.entry_of(
                call, self.tables.rows[choice["row"]], int(choice["first_device"]), offload
            )
        return entries, [self.job.dataflow.names[index] for index in choices["runs"]]

    def entry_of(self, call: Call, row: Values, first_device: int, offload: tuple[Part, ...] | None) -> CallEntry:
        devices, drafts = range(first_device, first_device + int(row["size"])), int(row["draft_tokens"]) or None
        placed = {"devices": devices, "offload": offload, "draft_tokens": drafts}
        return pin_of(self.job, call).model_copy(update=self.degrees_of(row) | placed)

    def degrees_of(self, row: Values) -> dict[str, object]:
        """Return a row's layout as an entry's keys."""
        stage_layers, engine = self.stages[row["stages"]], ENGINES[row["engine"]]
        return {key: int(row[key]) for key in ("tp", "ep", "cp")} | {"engine": engine, "stage_layers": stage_layers}


def slowest_cycle(calls: Values, times_s: Sequence[float]) -> list[int]:
    """Return the slowest chain from a call to its model's trainer, whose weights that call needs in the next step."""

    def chain_s(chain: list[int]) -> float:
        return sum(times_s[call] for call in chain)

    cycles = [[call] for call in range(len(calls))]
    for first, trainer in enumerate(np.where(calls["reads_trained"], calls["trainer"], -1)):
        chains = {first: [first]}
        # Calls are listed in an order that works.
        for call in range(first + 1, trainer + 1):
            if before := [chain for last, chain in chains.items() if calls[call]["needs"] >> last & 1]:
                chains[call] = [*max(before, key=chain_s), call]
        cycles.append(chains.get(trainer, []))
    return max(cycles, key=chain_s)


def _with_rows(tables: Tables, rows_of_calls: list[Values]) -> Tables:
    calls, counts = tables.calls.copy(), np.array([len(rows) for rows in rows_of_calls])
    calls["first_row"], calls["end_row"] = np.cumsum(counts) - counts, np.cumsum(counts)
    rows = np.concatenate(rows_of_calls)
    call_and_size = np.repeat(np.arange(len(calls)), counts) * 2**32 + rows["size"]
    rows["first_of_size"] = np.searchsorted(call_and_size, call_and_size, side="left")
    rows["end_of_size"] = np.searchsorted(call_and_size, call_and_size, side="right")
    wanted = np.minimum(np.arange(tables.machine[0]["devices"] + 1), rows["size"][calls["end_row"] - 1, None])
    reaching = np.searchsorted(call_and_size, np.arange(len(calls))[:, None] * 2**32 + wanted)
    return tables._replace(calls=calls, rows=rows, reaching=reaching.astype(np.uint32))


def _machine(costs: CostModel) -> Values:
    cluster, network = costs.job.cluster, costs.network
    # Where that leaves nothing, whatever offloads is too large, and the simulator refuses the rest.
    host_bytes = max(1.0, costs.host_memory_bytes - reserved_host_bytes(costs))
    limits = (costs.fillable_bytes, host_bytes, reserved_bytes(costs), ALLOCATOR_FACTOR)
    links = (network.intra_node, network.inter_node, network.host, network.local)
    rates = (value for link in links for value in (link.latency_s, 1 / link.byte_s))
    return np.array([(*limits, *rates, cluster.devices, cluster.devices_per_node, cluster.domain_devices)], MACHINE)
