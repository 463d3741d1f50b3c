"""Proves by branch and bound that no solution of the relaxed problem (`relaxation.py`) reaches a step time.

Take 8 devices, on which generation and training need 10 s together. Two inferences lie between them, each with two
values: A takes 4 s on 4 devices or 3 s on 8, and B takes 5 s on 4 or 3 s on 8. Can a step take 15.5 s?

1. If their meshes overlap they run in turn, and 10 + 3 + 3 is too long. So they are disjoint (`_force_relations`).
2. Side by side each leaves the other 4 devices at most (`_limit_sizes`), so both lose the value on 8 (`_filter`).
3. Each call has one value left, and the longest cycle of waits takes 10 + 5 s. So 15.5 s is reached.

For 14.5 s, that cycle leaves B at most 4.5 s (`_limit_times`), so B loses its other value too, and 14.5 s is refuted.
Where dropping values decides nothing more, a node branches: on whether two meshes overlap, or on half of one call's
values.

Sets of calls are bit masks. A value's key packs (size, cut, offload) into one integer in that order, so a range of keys
is a range of sizes, and calls that share a copy can be held to one size and cut. numba's cache misses edits to a
function in another file, so all that is compiled is here.
"""

import math
from typing import NamedTuple

import numpy as np

from realplan.planner.compiling import compiled, inlined
from realplan.planner.cost.values import Values
from realplan.planner.search.bound.relaxation import CUT_SHIFT, LIMIT, SIZE_SHIFT, STATE, Relaxation

REFUTED, REACHED, UNFINISHED = 0, 1, 2


class ProofState(NamedTuple):
    """Holds a proof that is under way.

    `progress` holds the next case and the height of the stack of nodes, so that a proof can be taken up again.
    """

    progress: Values
    nodes: Values
    limits: Values
    waits: Values
    paths: Values
    sums: Values


def new_proof_state(problem: Relaxation) -> ProofState:
    """Make room for a proof. Each branching leaves one node behind, and decides a pair or rules out a value."""
    calls = len(problem.root)
    nodes = np.zeros((calls * calls + len(problem.values) + 2, calls), STATE)
    waits, paths = np.zeros((2, calls, calls))
    return ProofState(np.zeros(2, np.int64), nodes, np.zeros(calls, LIMIT), waits, paths, np.zeros(1 << calls))


@inlined
def _steps_s(roles: Values, first: int, second: int, step_s: float) -> float:
    """Return the step time if a wait goes against the order, and so reaches into the next step, and otherwise 0."""
    return step_s if roles[first].position >= roles[second].position else 0.0


@inlined
def _may_hide(roles: Values, node: Values, call: int) -> bool:
    """Say whether the call's reallocation may yet go on beside the call before it, and so take none of its own time."""
    if roles[call].beside < 0:
        return False
    before, source = node[roles[call].beside], roles[call].source
    large_enough = before.most_size >= max(node[call].least_size, node[source].least_size)
    apart = (before.disjoint >> call | before.disjoint >> source) & 1
    return bool(before.least_pp == 1 and before.least_span == 1 and large_enough and not apart)


@inlined
def _limit_times(problem: Relaxation, roles: Values, node: Values, work: ProofState, step_s: float) -> bool:
    """Limit each call's time, and say whether the step time is still possible.

    No cycle of waits may last longer than the steps that it spans, and all the work must fit in a step.
    """
    waits, paths, calls, spare_s = work.waits, work.paths, len(node), problem.tables.machine[0].devices * step_s
    for a in range(calls):
        spare_s -= node[a].area_s
        for b in range(calls):
            wait_s, source, about_a, about_b = (
                -math.inf,
                roles[b].source,
                problem.tables.calls[a],
                problem.tables.calls[b],
            )
            if source >= 0 and a != b and node[source].overlaps >> a & 1:
                wait_s = 0.0 if _may_hide(roles, node, b) else node[roles[b].lender].copy_s
            elif (node[b].overlaps | about_b.needs) >> a & 1:
                wait_s = 0.0
            wait_s -= _steps_s(roles, a, b, step_s)
            # A step starts by moving what was generated ahead, which holds up both ends.
            if node[a].overlaps & about_b.feeds or node[b].overlaps & about_a.feeds:
                wait_s = max(wait_s, -step_s)
            paths[a, b] = waits[a, b] = wait_s + node[a].time_s
            if roles[a].source >= 0 and node[roles[a].source].overlaps >> b & 1 and not _may_hide(roles, node, a):
                paths[a, b] = max(paths[a, b], node[a].filling_s - _steps_s(roles, a, b, step_s))
    for via in range(calls):
        for a in range(calls):
            for b in range(calls):
                paths[a, b] = max(paths[a, b], paths[a, via] + paths[via, b])
    for a in range(calls):
        cycle_s = waits[a, a]
        for b in range(calls):
            cycle_s = max(cycle_s, waits[a, b] + paths[b, a])
        work.limits[a].time_s, work.limits[a].area_s = node[a].time_s - cycle_s, node[a].area_s + spare_s
        if paths[a, a] > 0:
            return False
    return bool(spare_s >= 0)


@inlined
def _limit_sizes(problem: Relaxation, node: Values, work: ProofState) -> None:
    """Limit each call's devices.

    `sums` has the devices of each set of mutually disjoint calls, and -1 for other sets.
    """
    sums, devices = work.sums, problem.tables.machine[0].devices
    sums[0] = 0
    for call in range(len(node)):
        work.limits[call].size = devices
        for rest in range(1 << call):
            members = rest | 1 << call
            sums[members] = -1
            if sums[rest] >= 0 and node[call].disjoint & rest == rest:
                sums[members] = sums[rest] + node[call].least_size
                for member in range(call + 1):
                    if members >> member & 1:
                        room = devices - int(sums[members]) + node[member].least_size
                        work.limits[member].size = min(work.limits[member].size, room)


@inlined
def _kept(roles: Values, node: Values, keeper: int, running: int) -> float:
    return float(node[keeper].kept_all if roles[keeper].holds >> running & 1 else node[keeper].kept_state)


@inlined
def _limit_memory(problem: Relaxation, roles: Values, node: Values, work: ProofState) -> None:
    """Limit what each call may keep.

    `sums` marks the sets of mutually overlapping calls. Each member runs beside what the others keep.
    """
    sums, limits, machine, calls = work.sums, work.limits, problem.tables.machine[0], len(node)
    sums[0] = 0
    for call in range(calls):
        limits[call].crowding, limits[call].kept_state, limits[call].kept_all = machine.reserved, math.inf, math.inf
        for rest in range(1 << call):
            sums[rest | 1 << call] = 0 if sums[rest] >= 0 and node[call].overlaps & rest == rest else -1
    for members in range(1, 1 << calls):
        widest = sums[members] >= 0
        for call in range(calls):
            widest = widest and (members >> call & 1 == 1 or sums[members | 1 << call] < 0)
        for call in range(calls if widest else 0):
            others, crowding = members & ~(1 << call) if members >> call & 1 else 0, machine.reserved
            for other in range(calls):
                crowding += _kept(roles, node, other, call) * (others >> other & 1)
            limits[call].crowding = max(limits[call].crowding, crowding)
            for other in range(calls):
                if others >> other & 1:
                    room = machine.memory - node[call].needed - crowding + _kept(roles, node, other, call) + 1
                    if roles[other].holds >> call & 1:
                        limits[other].kept_all = min(limits[other].kept_all, room)
                    else:
                        limits[other].kept_state = min(limits[other].kept_state, room)


@inlined
def _relate(roles: Values, node: Values, a: int, b: int, overlap: bool) -> None:
    """Decide whether two calls overlap. Calls that share a copy share their mesh."""
    for call in range(len(node)):
        others = roles[b].group * (roles[a].group >> call & 1) | roles[a].group * (roles[b].group >> call & 1)
        if overlap:
            node[call].overlaps |= others
        else:
            node[call].disjoint |= others


@inlined
def _force_relations(problem: Relaxation, roles: Values, node: Values, paths: Values, step_s: float) -> bool:
    """Decide the pairs that can only go one way, and say whether there were any."""
    changed = False
    for a in range(len(node)):
        for b in range(len(node)):
            if roles[a].position < roles[b].position and not (node[a].overlaps | node[a].disjoint) >> b & 1:
                there_s, back_s = max(paths[a, b], node[a].time_s), max(paths[b, a], node[b].time_s - step_s)
                too_large = node[a].least_size + node[b].least_size > problem.tables.machine[0].devices
                if too_large or there_s + back_s > 0:
                    _relate(roles, node, a, b, too_large)
                    changed = True
    return changed


@inlined
def _filling_s(tables: Values, new: Values, source: Values, disjoint: bool, size: float) -> float:
    """Return the least that the kernel charges for filling `size` bytes from any of the source's values."""
    machine, old, remote = tables.machine[0], tables.rows[max(0, source.only_row)], size
    time_s: float = machine.local_latency_s + size * machine.local_s_per_byte
    same_stages = source.least_size <= new.size and source.least_pp <= new.pp <= source.most_pp
    if not disjoint and new.size <= source.most_size and (source.least_pp == 1 or same_stages):
        if source.only_row < 0 or old.span == 1 or old.span == new.span:
            return time_s
        remote *= 1 - 1 / old.span if new.span == 1 else 1.0
        if old.pp == 1:
            return time_s + float(remote * machine.intra_s_per_byte)
    together = new.size + source.least_size if disjoint else max(new.size, source.least_size)
    s_per_byte = machine.intra_s_per_byte if together <= machine.domain_devices else machine.inter_s_per_byte
    return time_s + float(remote * max(1.0, new.size / source.most_size) * s_per_byte)


@inlined
def _filter(problem: Relaxation, roles: Values, node: Values, limit: Values, call: int) -> bool:
    """Move the values that remain possible to the front, and sum them up. Says whether that tightened anything."""
    tables, values, state, role = problem.tables, problem.values, node[call], roles[call]
    machine, first = tables.machine[0], problem.first_value[call]
    lowest, highest, count, before_s, before_bytes = state.lowest_key, state.highest_key, 0, state.time_s, state.needed
    for other in range(len(node)):
        if role.group >> other & 1:
            lowest = max(lowest, node[other].lowest_key >> CUT_SHIFT << CUT_SHIFT)
            highest = min(highest, node[other].highest_key | (1 << CUT_SHIFT) - 1)
    # Weights that leave are written out if they are trained, and the next call to use them waits for their return.
    writes, returns = role.reused * role.changes, role.reused * int(role.previous == call)
    may_stay = role.reused or role.keeper == call
    is_freed = role.keeper < 0 or (role.keeper != call and node[role.keeper].copy_s > 0)
    returning_s = node[role.previous].copy_s if role.previous >= 0 and role.previous != call else 0.0
    fills = role.source >= 0 and not _may_hide(roles, node, call)
    state.lowest_key = state.least_pp = state.least_span = 2**62
    state.highest_key, state.most_pp, state.mean_key = 0, 0, 0.0
    state.time_s = state.area_s = state.filling_s = state.copy_s = math.inf
    state.kept_state = state.kept_all = state.needed = math.inf

    for index in range(first, first + state.count):
        value = values[index]
        kept_all, row = value.kept_state + value.kept_weights, tables.rows[value.row]
        if not lowest <= value.key <= highest or row.size > limit.size or (value.twin and not may_stay):
            continue
        if value.kept_state > limit.kept_state or kept_all > limit.kept_all:
            continue
        filling_s = 0.0
        if fills:
            size = row.weights if is_freed or (role.keeper == call and value.copy_s > 0) else row.changing
            filling_s = _filling_s(tables, row, node[role.source], state.disjoint >> role.source & 1 == 1, size)
        around_s = filling_s + returning_s + value.state_s + writes * value.write_s + returns * value.copy_s
        longest_s, time_s = min(limit.time_s, limit.area_s / row.size) * (1 + 1e-12), math.inf
        for option in range(row.first_option, row.end_option):
            tensors = row.weights + row.gradients + row.optimizer + tables.options[option].working
            needed, option_s = row.overhead + tensors * machine.allocator_factor, tables.options[option].time_s
            if around_s + option_s > longest_s:
                break  # The later options are slower still.
            if needed + limit.crowding <= machine.memory + 1:
                time_s, state.needed = min(time_s, around_s + option_s), min(state.needed, needed)
        if time_s == math.inf:
            continue
        state.lowest_key, state.highest_key = min(state.lowest_key, value.key), max(state.highest_key, value.key)
        state.least_pp, state.most_pp = min(state.least_pp, row.pp), max(state.most_pp, row.pp)
        state.least_span = min(state.least_span, row.span)
        state.time_s, state.area_s = min(state.time_s, time_s), min(state.area_s, time_s * row.size)
        state.filling_s, state.copy_s = min(state.filling_s, filling_s), min(state.copy_s, value.copy_s)
        state.kept_state, state.kept_all = min(state.kept_state, value.kept_state), min(state.kept_all, kept_all)
        state.only_row = value.row if count == 0 or state.only_row == value.row else -1
        state.mean_key += value.key
        values[-1] = values[index]  # The last value is a spare, for swapping.
        values[index] = values[first + count]
        values[first + count] = values[-1]
        count += 1

    state.least_size, state.most_size = state.lowest_key >> SIZE_SHIFT, state.highest_key >> SIZE_SHIFT
    changed = count < state.count or state.time_s > before_s or state.needed > before_bytes
    state.count, state.mean_key = count, state.mean_key / count
    return bool(changed)


@inlined
def _narrow(problem: Relaxation, roles: Values, node: Values, work: ProofState, step_s: float) -> bool:
    """Drop values until no more go, and say whether a solution can be left."""
    changed = True
    while changed:
        if not _limit_times(problem, roles, node, work, step_s):
            return False
        _limit_sizes(problem, node, work)
        _limit_memory(problem, roles, node, work)
        changed = _force_relations(problem, roles, node, work.paths, step_s)
        for call in range(len(node)):
            changed |= _filter(problem, roles, node, work.limits[call], call)
            if not node[call].count or node[call].overlaps & node[call].disjoint:
                return False
    return True


@inlined
def _branch(roles: Values, node: Values, sibling: Values) -> bool:
    """Split a node in two, the heaviest open pair first and then the call with the fewest values. False at a leaf."""
    first, second, heaviest_s, call = -1, -1, -1.0, -1
    for a in range(len(node)):
        sibling[a] = node[a]
        if node[a].count > 1 and (call < 0 or node[a].count < node[call].count):
            call = a
        for b in range(a):
            if not (node[a].overlaps | node[a].disjoint) >> b & 1 and node[a].area_s * node[b].area_s > heaviest_s:
                first, second, heaviest_s = a, b, node[a].area_s * node[b].area_s
    if first >= 0:
        _relate(roles, node, first, second, False)
        _relate(roles, sibling, first, second, True)
    elif call >= 0:
        middle = min(max(int(node[call].mean_key), node[call].lowest_key), node[call].highest_key - 1)
        node[call].highest_key, sibling[call].lowest_key = middle, middle + 1
    return first >= 0 or call >= 0


@compiled
def refute(problem: Relaxation, work: ProofState, step_s: float, budget: int) -> tuple[int, int]:
    """Go on through the cases, depth first, for at most `budget` nodes. Returns the outcome and the nodes spent."""
    progress, nodes = work.progress, work.nodes
    for spent in range(1, budget + 1):
        if not progress[1]:
            if progress[0] == len(problem.cases):
                return REFUTED, spent
            for call in range(len(problem.root)):
                nodes[0, call] = problem.root[call]
                nodes[0, call].overlaps |= problem.cases[progress[0], call].group
            progress[0], progress[1] = progress[0] + 1, 1
        roles, top = problem.cases[progress[0] - 1], progress[1] - 1
        if not _narrow(problem, roles, nodes[top], work, step_s):
            progress[1] -= 1
        elif _branch(roles, nodes[top], nodes[top + 1]):
            progress[1] += 1
        else:
            return REACHED, spent
    return UNFINISHED, budget
