"""The space of plans: every layout of every call, priced once for each mesh size."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from realplan.planner.cost.grid import Grid
from realplan.planner.cost.memory import ALLOCATOR_FACTOR, communicator_bytes, part_bytes, reserved_bytes
from realplan.planner.cost.menu import menu_of
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.movement import keys_bytes, scoring_s
from realplan.planner.cost.roofline import Values
from realplan.planner.search.tables import CALL, EDGE, MACHINE, OPTION, ROW, Tables
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.entry import PARTS, CallEntry, Part
from realplan.planner.spec.errors import InputError
from realplan.planner.spec.job import Job
from realplan.planner.spec.placement import balanced_stages

_TRAINER_OFFLOADS: tuple[tuple[Part, ...], ...] = ((), ("gradients",), ("gradients", "optimizer"), PARTS)
_OTHER_OFFLOADS: tuple[tuple[Part, ...], ...] = ((), ("weights",))


def mesh_sizes(cluster: Cluster) -> Values:
    """Blocks that tile a node, and any number of whole nodes."""
    node = cluster.devices_per_node
    return np.array([size for size in range(1, node) if node % size == 0] + [*range(node, cluster.devices + 1, node)])


def offload_choices(job: Job, call: Call) -> tuple[tuple[Part, ...], ...]:
    pin = _pin(job, call)
    if pin.offload is not None:
        return (pin.offloaded(call),)
    return _TRAINER_OFFLOADS if call.verb == "train" else _OTHER_OFFLOADS


def parts_mask(parts: tuple[Part, ...]) -> int:
    return sum(1 << PARTS.index(part) for part in parts)


@dataclass(frozen=True)
class Space:
    job: Job
    tables: Tables
    stages: list[tuple[int, ...]]

    @classmethod
    def of(cls, costs: CostModel) -> "Space":
        job, dataflow = costs.job, costs.job.dataflow
        stages: dict[tuple[int, ...], int] = {}
        calls = np.zeros(len(dataflow.calls), CALL)
        all_rows: list[Values] = []
        all_options: list[Values] = []
        for record, call in zip(calls, dataflow.calls, strict=True):
            first_row = sum(map(len, all_rows))
            rows, options = _price_call(costs, call, stages, first_row, sum(map(len, all_options)))
            all_rows.append(rows)
            all_options.append(options)
            trainer, pinned = dataflow.trainer(call.model), _pin(job, call).devices
            record["model"] = dataflow.models.index(call.model)
            record["trainer"] = dataflow.calls.index(trainer) if trainer else -1
            record["ancestors"] = sum(1 << dataflow.names.index(name) for name in dataflow.ancestors[call.name])
            record["first_row"], record["end_row"] = first_row, first_row + len(rows)
            record["first_device"] = pinned.start if pinned else -1
            record["offloads"] = sum(1 << parts_mask(parts) for parts in offload_choices(job, call))
        edges = [
            (keys_bytes(job, e.keys, e.producer), dataflow.calls.index(e.producer), dataflow.calls.index(e.consumer))
            for e in dataflow.edges
        ]
        tables = Tables(
            calls, np.concatenate(all_rows), np.concatenate(all_options), np.array(edges, EDGE), _machine(costs)
        )
        return cls(job, tables, list(stages))

    def decode(self, choices: Values) -> tuple[dict[str, CallEntry], list[str]]:
        """A kernel's plan as entries and an order. Options stay open: completion repeats the kernel's choice."""
        entries = {}
        for call, choice in zip(self.job.dataflow.calls, choices, strict=True):
            row, first = self.tables.rows[choice["row"]], int(choice["first_device"])
            chosen = {
                "devices": range(first, first + int(row["size"])),
                "tp": int(row["tp"]),
                "stage_layers": self.stages[row["stages"]],
                "offload": tuple(part for part in PARTS if choice["offload"] & parts_mask((part,))),
            }
            entries[call.name] = _pin(self.job, call).model_copy(update=chosen)
        return entries, [self.job.dataflow.names[index] for index in choices["runs"]]


def _pin(job: Job, call: Call) -> CallEntry:
    return job.pin.get(call.name) or CallEntry()


def _grids(costs: CostModel, call: Call) -> Iterator[Grid]:
    """TP stays inside a node, unless it is pinned."""
    job, pin = costs.job, _pin(costs.job, call)
    shape, node = job.shapes[call.model], job.cluster.devices_per_node
    sizes = np.array([len(pin.devices)]) if pin.devices else mesh_sizes(job.cluster)
    tps = shape.tp_degrees(node)
    for pp in [pin.stages] if pin.stages else range(1, min(shape.layers, sizes.max()) + 1):
        for tp in [pin.tp] if pin.tp else tps:
            dp = sizes[sizes % (tp * pp) == 0] // (tp * pp)
            dp = dp[dp == pin.dp] if pin.dp else dp
            if not len(dp):
                continue
            stages = pin.stage_layers or balanced_stages(job, call.model, pp)
            if not pin.kv_cache_gib or job.kv_cache_sequences(call, tp, stages, pin.kv_cache_gib):
                yield Grid(costs, call.model, tp, stages, dp[:, None], pin.devices.start if pin.devices else 0)


def _price_call(
    costs: CostModel, call: Call, stages: dict[tuple[int, ...], int], first_row: int, first_option: int
) -> tuple[Values, Values]:
    priced = [
        _price_grid(grid, call, stages.setdefault(grid.stage_layers, len(stages))) for grid in _grids(costs, call)
    ]
    if not priced:
        raise InputError(
            f"{costs.job.origin.label}: pin.{call.name}: no layout on {costs.job.cluster} has these keys; "
            "pin fewer of them, or pin its devices too"
        )
    rows, options = (np.concatenate(arrays) for arrays in zip(*priced, strict=True))
    counts = rows["end_option"].copy()
    starts = np.cumsum(counts) - counts
    rows["first_option"], rows["end_option"] = first_option + starts, first_option + starts + counts
    rows = rows[np.lexsort((options["time_s"][starts], rows["size"]))]
    rows["first_of_size"] = first_row + np.searchsorted(rows["size"], rows["size"], side="left")
    rows["end_of_size"] = first_row + np.searchsorted(rows["size"], rows["size"], side="right")
    return rows, options


def _price_grid(grid: Grid, call: Call, stages: int) -> tuple[Values, Values]:
    """Rows whose `end_option` counts their options, and those options in turn."""
    menu = menu_of(grid, call, _pin(grid.costs.job, call))
    fastest_first = menu.ranking
    time_s = np.take_along_axis(menu.time_s, fastest_first, axis=1) + scoring_s(grid.costs.job, call, grid.dp)
    working = np.take_along_axis(menu.working_bytes, fastest_first, axis=1)
    unbeaten = np.ones(working.shape, dtype=bool)
    unbeaten[:, 1:] = working[:, 1:] < np.minimum.accumulate(working, axis=1)[:, :-1]
    options = np.zeros(unbeaten.sum(), OPTION)
    options["time_s"], options["working"] = time_s[unbeaten], working[unbeaten]

    rows = np.zeros(len(grid.dp), ROW)
    rows["tp"], rows["pp"], rows["stages"] = grid.tp, grid.pp, stages
    rows["size"], rows["replica_share"] = grid.dp[:, 0] * grid.tp * grid.pp, 1 / grid.dp[:, 0]
    rows["end_option"] = unbeaten.sum(axis=1)
    rows["communicators"] = communicator_bytes(grid, call)[:, 0]
    for part in PARTS if call.verb == "train" else PARTS[:1]:
        rows[part] = part_bytes(grid, part)[:, 0]
    return rows, options


def _machine(costs: CostModel) -> Values:
    cluster, network = costs.job.cluster, costs.network
    limits = (costs.memory_bytes, costs.host_memory_bytes, reserved_bytes(costs.job), ALLOCATOR_FACTOR)
    links = (network.intra_node, network.inter_node, network.host, network.local)
    rates = (value for link in links for value in (link.latency_s, 1 / link.byte_s))
    return np.array([(*limits, *rates, cluster.devices, cluster.devices_per_node)], MACHINE)
