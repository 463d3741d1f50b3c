"""States the relaxed problem behind the lower bound. Every plan of a space maps to a solution that is no slower.

A solution gives each call a layout and an offload, and says of each pair of calls only whether their meshes overlap.
Meshes are intervals, so mutually disjoint ones must fit side by side, and mutually overlapping ones share a device,
whose memory they must fit in together. Moving data is free, and host memory has no limit. The order of calls, and which
calls share a copy of the weights, are fixed in each of a list of cases.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

import networkx as nx
import numpy as np

from realplan.planner.cost.values import Values
from realplan.planner.search.space.candidates import pin_of
from realplan.planner.search.space.space import Space, partitions
from realplan.planner.search.space.tables import GRADIENTS, OPTIMIZER, WEIGHTS, Tables, record
from realplan.planner.spec.layout import overlap

MAX_CALLS, MAX_CASES = 9, 2000

# A layout with an offload. `key` orders them by size, then cut, then offload. `state_s` moves the optimizer out and
# back. If the weights leave, `write_s` moves out those that training changes, and `copy_s` brings all back. `kept_*`
# are the bytes that stay on the device between calls. A `twin` differs from another only in that its weights leave.
VALUE = record(indices="row twin", integers="key", floats="state_s write_s copy_s kept_state kept_weights")
SIZE_SHIFT, CUT_SHIFT = 24, 3

# One call in one case. `group` are the calls that share its copy, and of those `previous` used it last, and `reused`
# says whether any does after it. Its weights, unless offloaded, take room during the calls in `holds`. A call that
# fills a copy does so from `source`, whose weights `lender` was the last to use. Absent calls are -1.
# `beside` is the call before it, if its reallocation might go on during that one. The copy `changes` in each step if
# any of the group reads trained weights. One that is filled needs only adapters if its last user, the `keeper`, does
# not offload it.
ROLE = record(integers="position group previous reused holds source lender beside changes keeper")

# One call in one node of the search: its decisions, and what follows from the values that it has left.
# `only_row` is -1 while those are of several layouts.
STATE = record(
    integers="overlaps disjoint lowest_key highest_key count least_size most_size least_pp most_pp least_span only_row",
    floats="mean_key time_s area_s filling_s copy_s kept_state kept_all needed",
)

# What a call's values may not exceed in a node, and the bytes that other calls keep on its fullest device.
LIMIT = record(integers="size", floats="time_s area_s kept_state kept_all crowding")


class Relaxation(NamedTuple):
    """Holds the relaxed problem as arrays.

    Each call's values start at `first_value`, and those that a node has left come first.
    """

    tables: Tables
    values: Values
    first_value: Values
    cases: Values
    root: Values


def relax(space: Space, together: Sequence[int] = ()) -> Relaxation | None:
    """Return the relaxed problem, or None for a dataflow with too many calls, orders or ways to share weights."""
    calls = range(len(space.tables.calls))
    cases = list(islice(_cases(space), MAX_CASES + 1)) if len(calls) <= MAX_CALLS else []
    if not 0 < len(cases) <= MAX_CASES:
        return None
    values = [_values(space, call) for call in calls]
    counts = np.array([*map(len, values)])
    root = np.zeros(len(calls), STATE)
    root["count"], root["highest_key"], root["least_size"], root["least_pp"] = counts, 2**62, 1, 1
    root["least_span"] = 1
    root["most_size"] = root["most_pp"] = space.job.cluster.devices
    root["overlaps"], root["only_row"] = 1 << np.array(calls), -1
    root["overlaps"][list(together)] = sum(1 << call for call in together)
    pinned = {index: pin_of(space.job, call).devices for index, call in enumerate(space.job.dataflow.calls)}
    for (a, first), (b, second) in product(pinned.items(), repeat=2):
        if first and second:
            root["overlaps" if overlap(first, second) else "disjoint"][a] |= 1 << b
    with_spare = np.concatenate([*values, np.zeros(1, VALUE)])
    return Relaxation(space.tables, with_spare, np.cumsum(counts) - counts, np.stack(cases), root)


def _values(space: Space, call: int) -> Values:
    rows, machine, about = space.rows_of(call), space.tables.machine[0], space.tables.calls[call]
    allowed = [parts for parts in range(8) if about["offloads"] >> parts & 1]
    blocks = []
    # Dropping gradients takes no time here, so keeping them gains nothing.
    for parts in (parts for parts in allowed if parts & GRADIENTS or parts | GRADIENTS not in allowed):
        block = np.zeros(len(rows), VALUE)
        block["row"] = about["first_row"] + np.arange(len(rows))
        block["twin"] = bool(parts & WEIGHTS) and parts & ~WEIGHTS in allowed
        block["key"] = rows["size"].astype(np.int64) << SIZE_SHIFT | rows["cut"] << CUT_SHIFT | parts
        block["state_s"] = 2 * rows["optimizer"] * machine["host_s_per_byte"] * bool(parts & OPTIMIZER)
        block["write_s"] = rows["changing"] * machine["host_s_per_byte"] * (parts & WEIGHTS)
        block["copy_s"] = rows["weights"] * machine["host_s_per_byte"] * (parts & WEIGHTS)
        state = rows["gradients"] * (not parts & GRADIENTS) + rows["optimizer"] * (not parts & OPTIMIZER)
        # Another call on the device may have paid for the groups.
        unshared = rows["overhead"] - rows["layout_groups"] - rows["trainer_groups"]
        block["kept_state"] = unshared + state * machine["allocator_factor"]
        block["kept_weights"] = rows["weights"] * machine["allocator_factor"] * (not parts & WEIGHTS)
        blocks.append(block)
    return np.concatenate(blocks)


def _cases(space: Space) -> Iterator[Values]:
    calls, dataflow = space.tables.calls, space.job.dataflow
    graph = nx.empty_graph(len(calls), nx.DiGraph)
    graph.add_edges_from((a, b) for a, b in product(graph, repeat=2) if calls["ancestors"][b] >> a & 1)
    users = [np.flatnonzero(calls["model"] == model).tolist() for model in range(len(dataflow.models))]
    for sharing in product(*map(partitions, users)):
        groups = [group for of_model in sharing for group in of_model]
        if all(calls["follows"][call] in group for group in groups for call in group):
            yield from (_roles(calls, groups, order) for order in nx.all_topological_sorts(graph))


def _roles(calls: Values, groups: list[list[int]], order: Sequence[int]) -> Values:
    def latest(group: list[int], before: int) -> int:
        """Return the member that runs last before a call, which may be in the previous step."""
        return max(group, key=lambda member: (order.index(member) - order.index(before)) % len(order))

    roles = np.zeros(len(calls), ROLE)
    for group in groups:
        trainer, members = int(calls["trainer"][group[0]]), sorted(group, key=order.index)
        changes = calls["reads_trained"][group].any()
        is_filled = changes and trainer not in group
        keeper = members[-1] if is_filled and calls["keeps_base"][trainer] else -1
        for call in group:
            role, fills = roles[call], is_filled and call == members[0]
            role["position"], role["group"] = order.index(call), sum(1 << member for member in group)
            role["previous"] = -1 if fills else latest(group, call)
            role["reused"] = not (is_filled and call == members[-1])
            role["changes"], role["keeper"] = changes, keeper
            after = (other for other in order if other not in group and latest(group, other) == call)
            role["holds"] = sum(1 << other for other in after) if role["reused"] or call == keeper else 0
            role["source"] = trainer if fills else -1
            role["lender"] = latest(next(each for each in groups if trainer in each), call) if fills else -1
            before = order[role["position"] - 1] if fills and role["position"] else -1
            role["beside"] = before if calls["trainer"][before] != before else -1
    return roles
