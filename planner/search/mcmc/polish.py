"""Walks from a plan to its neighbours for a last time: to a faster one, or at equal speed to a simpler one."""

from collections.abc import Iterator

import numpy as np

from realplan.planner.cost.values import Values
from realplan.planner.search.mcmc.chains import scorer
from realplan.planner.search.space.candidates import is_aligned_to_domains
from realplan.planner.search.space.tables import Tables

# Scores this close differ only by rounding.
EQUAL = 1e-9
_FASTEST_ROWS = 8


def polish(tables: Tables, plan: Values) -> Values:
    score = scorer(tables)
    best, changed = score(plan)[0], True
    while changed:
        changed = False
        for call in range(len(plan)):
            for theirs, neighbour in map(score, list(_neighbours(tables, plan, call))):
                if theirs < best - EQUAL or (
                    theirs < best + EQUAL and complexity(tables, neighbour) < complexity(tables, plan)
                ):
                    best, plan, changed = min(best, theirs), neighbour, True
    return plan


def complexity(tables: Tables, plan: Values) -> tuple[int, ...]:
    """Count what a reader has to keep in mind, in order: meshes, layouts, offloads, and ranks in cp, pp and tp."""
    rows = tables.rows[plan["row"]]
    layouts = set(zip(plan["first_device"].tolist(), rows["size"].tolist(), rows["cut"].tolist(), strict=True))
    offloads = sum(parts.bit_count() for parts in plan["offload"].tolist())
    degrees = (int(rows[degree].sum()) for degree in ("cp", "pp", "tp"))
    return len({layout[:2] for layout in layouts}), len(layouts), offloads, *degrees


def _neighbours(tables: Tables, plan: Values, call: int) -> Iterator[Values]:
    """Yield the plan with another offload, or on any call's mesh with that call's degrees or with fast ones."""
    about, rows = tables.calls[call], tables.rows[plan["row"]]
    call_rows = tables.rows[about["first_row"] : about["end_row"]]
    changes = [
        (plan[call]["row"], plan[call]["first_device"], parts) for parts in range(8) if about["offloads"] >> parts & 1
    ]
    for first, size in sorted(set(zip(plan["first_device"].tolist(), rows["size"].tolist(), strict=True))):
        of_size = (
            np.flatnonzero(call_rows["size"] == size) if about["first_device"] in (-1, first) else np.array([], int)
        )
        wanted = (np.arange(len(of_size)) < _FASTEST_ROWS) | np.isin(call_rows["cut"][of_size], rows["cut"])
        if about["first_device"] == first or _is_aligned(tables, first, size):
            changes += [(about["first_row"] + row, first, plan[call]["offload"]) for row in of_size[wanted]]
    for row, first, parts in changes:
        neighbour = plan.copy()
        neighbour[call]["row"], neighbour[call]["first_device"], neighbour[call]["offload"] = row, first, parts
        yield neighbour


def _is_aligned(tables: Tables, first: int, size: int) -> bool:
    """Say whether a mesh is aligned. A pinned mesh need not be, and the others were priced as if they were."""
    node, domain = (int(tables.machine[0][name]) for name in ("devices_per_node", "domain_devices"))
    is_in_nodes = first % node % size == 0 and (size >= node or first % node + size <= node)
    return is_in_nodes and is_aligned_to_domains(first, size, domain)
