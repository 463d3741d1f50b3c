"""Prices a plan that is held as integers, and walks from plan to plan by Metropolis-Hastings. It is compiled.

A plan has a row of the tables, a first device and a mask of offloaded parts for each call, and an order. Take call 0
generating on devices 0-3 in 20 s, and call 1 training the same model on 0-7 in 8 s. `_evaluate` goes through:

    _relate_meshes    both `touches` are 0b11; call 1 `contains` 0b11, and call 0 only itself, 0b01
    _share_copies     their layouts differ, so call 0 has a copy of its own, which is filled from call 1's
    _schedule_moves   the tokens move before position 1
    _walk_body        events (0-7, reallocate, 0.5 s), (0-3, generate, 20 s), (0-7, move and train, 8.1 s)
    _step_s           repeating those advances every mesh by 28.6 s

On the way it adds up each mesh's memory, and gives each call its fastest option that fits. The score is log(28.6).
`anneal` then changes a mesh, a layout, an offload or the order. At a temperature of 0.02 it accepts a plan that is 2%
slower about once in e times.

This repeats the rules of lowering, of the simulator and of `rules.py`, and a property test holds them together.
numba's cache misses edits to a function in another file, so all that is compiled is here.
"""

import math

import numpy as np

from realplan.planner.compiling import compiled, inlined
from realplan.planner.cost.values import Values
from realplan.planner.search.space.tables import EVERYTHING, GRADIENTS, WEIGHTS, Tables

# A plan that does not fit scores above this, by how many times too large it is.
DOES_NOT_FIT = 1000.0


@inlined
def _relate_meshes(tables: Tables, plan: Values, slots: Values) -> None:
    """Note which meshes touch, cover and contain which.

    Memory peaks at the start of some mesh, so each call's first device stands for the devices after it.
    """
    domain = tables.machine[0].domain_devices
    for call in range(len(slots)):
        slot, row, start = slots[call], tables.rows[plan[call].row], plan[call].first_device
        slot.start, slot.stop, slot.domain_stop = start, start + row.size, (start // domain + 1) * domain
        slot.replica_share, slot.replica_devices = row.replica_share, row.size * row.replica_share
        slots[plan[call].runs].position = call
    for slot in slots:
        start, stop, touches, covers, contains, bit = slot.start, slot.stop, 0, 0, 0, 1
        for other in slots:
            starts_before_end, starts_inside = other.start < stop, other.start >= start
            touches |= bit * (starts_before_end & (start < other.stop))
            covers |= bit * (starts_before_end & starts_inside)
            contains |= bit * (starts_inside & (other.stop <= stop))
            bit *= 2
        slot.touches, slot.covers, slot.contains = touches, covers, contains


@inlined
def _share_copies(tables: Tables, plan: Values, slots: Values) -> None:
    """Note which calls share a copy. A copy goes by the name of its trainer, or else of its first user."""
    for slot in slots:
        slot.changes = 0
    for position in range(len(slots)):
        call = copy = plan[position].runs
        row, trainer = tables.rows[plan[call].row], tables.calls[call].trainer
        for other in range(len(slots)):
            if tables.calls[other].model == tables.calls[call].model and slots[other].start == slots[call].start:
                theirs = tables.rows[plan[other].row]
                same = theirs.size == row.size and theirs.cut == row.cut
                if same and copy != trainer and (other == trainer or slots[other].position < slots[copy].position):
                    copy = other
        slots[call].copy = copy
        slots[copy].last_user = call
        slots[copy].changes |= tables.calls[call].reads_trained


@inlined
def _schedule_moves(tables: Tables, plan: Values, slots: Values, next_move: Values) -> None:
    """Chain the edges that move before each position, as lowering's `is_due` decides."""
    for position in range(len(slots)):
        slots[position].first_move = -1
    for edge in range(len(tables.edges) - 1, -1, -1):
        producer, consumer = tables.edges[edge].producer, tables.edges[edge].consumer
        due = max(slots[producer].position, slots[tables.edges[edge].author].position) + 1
        if tables.calls[producer].feeds:
            due = 0
        elif not slots[producer].contains >> consumer & 1:
            unawaited = slots[producer].touches & ~slots[consumer].touches & ~tables.calls[consumer].ancestors
            while not (unawaited | 1 << consumer) >> plan[due].runs & 1:
                due += 1
        next_move[edge] = slots[due].first_move
        slots[due].first_move = edge


@inlined
def _bytes_of(row: Values, parts: int) -> float:
    size: float = row.weights * (parts & 1) + row.gradients * (parts >> 1 & 1) + row.optimizer * (parts >> 2 & 1)
    return size


@inlined
def _occupy(slots: Values, call: int, size: float) -> None:
    covers = slots[call].covers
    for point in slots:
        point.resident += size if covers & 1 else 0.0
        covers >>= 1


@inlined
def _fullest(slots: Values, call: int) -> float:
    covers, most = slots[call].covers, 0.0
    for point in slots:
        most = max(most, point.resident if covers & 1 else 0.0)
        covers >>= 1
    return most


@inlined
def _host_copy_s(machine: Values, row: Values, parts: int, is_writing: bool) -> float:
    count = (parts & 1) + (parts >> 1 & 1) + (parts >> 2 & 1)
    frozen = (row.weights - row.changing) * (parts & WEIGHTS) * is_writing
    time_s: float = (
        _bytes_of(row, parts & ~GRADIENTS) - frozen
    ) * machine.host_s_per_byte + machine.host_latency_s * count
    return time_s


@inlined
def _send_s(machine: Values, first: Values, second: Values, size: float) -> float:
    if max(first.stop, second.stop) <= min(first.domain_stop, second.domain_stop):
        return float(machine.intra_latency_s + size * machine.intra_s_per_byte)
    return float(machine.inter_latency_s + size * machine.inter_s_per_byte)


@inlined
def _move_s(machine: Values, source: Values, target: Values, size: float) -> float:
    busiest = size * max(target.replica_devices * source.replica_share, target.replica_share)
    staging_s: float = 2 * (machine.host_latency_s + busiest * machine.host_s_per_byte)
    return _send_s(machine, source, target, busiest) + staging_s


@inlined
def _is_reallocated(tables: Tables, slots: Values, copy: int) -> bool:
    return bool(slots[copy].changes and tables.calls[copy].trainer != copy)


@inlined
def _is_temporary(tables: Tables, plan: Values, slots: Values, copy: int) -> bool:
    """Say whether a copy is filled whole and freed in each step."""
    stays = tables.calls[copy].keeps_base and not plan[slots[copy].last_user].offload
    return _is_reallocated(tables, slots, copy) and not stays


@inlined
def _reallocation_s(tables: Tables, plan: Values, slots: Values, source: int, target: int, size: float) -> float:
    machine, old, new = tables.machine[0], tables.rows[plan[source].row], tables.rows[plan[target].row]
    time_s: float = machine.local_latency_s + size * machine.local_s_per_byte
    inside, kept = slots[source].contains >> target & 1, 0.0
    if inside and (old.pp == 1 or (old.size == new.size and old.stages == new.stages)):
        alike = old.span == new.span and old.tp == new.tp and old.ep == new.ep
        if old.span == 1 or (alike and (slots[target].start - slots[source].start) % old.span == 0):
            return time_s
        kept = 1 / old.span if new.span == 1 else 0.0
    remote, domain = size * (1 - kept), machine.domain_devices
    to_border = slots[source].domain_stop - slots[source].start
    cut = old.size > to_border and (to_border % old.span or (old.size > to_border + domain and domain % old.span))
    if inside and old.pp == 1 and not cut:
        return time_s + float(machine.intra_latency_s + remote * machine.intra_s_per_byte)
    return time_s + _send_s(machine, slots[source], slots[target], remote * max(1.0, new.size / old.size))


@inlined
def _emit(scratch: Values, count: int, first: int, second: int, time_s: float) -> int:
    """Occupy two calls' meshes. Back-to-back work on the same devices becomes one event, which halves their number."""
    slots, events = scratch.slots, scratch.events
    second = first if slots[first].contains >> second & 1 else second
    first = second if slots[second].contains >> first & 1 else first
    if count and events[count - 1].first == first and events[count - 1].second == second:
        events[count - 1].time_s += time_s
        return count
    events[count].first, events[count].second, events[count].time_s = first, second, time_s
    events[count].delays = slots[first].touches | slots[second].touches
    return count + 1


@inlined
def _filled_beside(tables: Tables, plan: Values, slots: Values, position: int) -> int:
    """Return the next call, if `can_fill_beside` in lowering fills its copy during this position's call, or else -1."""
    call, following = plan[position].runs, plan[min(position + 1, len(slots) - 1)].runs
    row, source = tables.rows[plan[call].row], tables.calls[following].trainer
    if following == call or slots[following].copy != following or not _is_reallocated(tables, slots, following):
        return -1
    solitary = tables.calls[call].trainer != call and row.size * row.replica_share < 1.5 and row.span == 1
    within = slots[call].contains >> following & slots[call].contains >> source & 1
    return int(following) if solitary and row.engine == 0 and within and not slots[source].away & WEIGHTS else -1


@inlined
def _shared_overhead(tables: Tables, plan: Values, call: int) -> float:
    """Return the bytes of a call's communicators that an earlier call has paid for."""
    row, shared = tables.rows[plan[call].row], 0.0
    for other in range(call):
        theirs = tables.rows[plan[other].row]
        if (
            plan[other].first_device == plan[call].first_device
            and theirs.size == row.size
            and theirs.degrees == row.degrees
        ):
            shared = max(shared, row.layout_groups + min(row.trainer_groups, theirs.trainer_groups))
    return shared


@inlined
def _settle(tables: Tables, plan: Values, slots: Values) -> None:
    """Set each mesh's memory between two steps."""
    machine = tables.machine[0]
    for call in range(len(slots)):
        slots[call].resident, slots[call].buffered, slots[call].away = machine.reserved, 0, 0
    for call in range(len(slots)):
        row, held = tables.rows[plan[call].row], 0.0
        if slots[call].copy == call and not _is_temporary(tables, plan, slots, call):
            slots[call].away = plan[slots[call].last_user].offload
            held = _bytes_of(row, ~slots[call].away) * machine.allocator_factor
        _occupy(slots, call, row.overhead - _shared_overhead(tables, plan, call) + held)


@inlined
def _walk_body(tables: Tables, plan: Values, scratch: Values) -> tuple[int, float]:
    """List the body's events, giving each call its fastest option that fits. Returns their count and the peak."""
    machine, slots, count, peak = tables.machine[0], scratch.slots, 0, 0.0
    factor, filled = machine.allocator_factor, -1
    for position in range(len(slots)):
        move = slots[position].first_move
        while move >= 0:
            edge = tables.edges[move]
            move_s = _move_s(machine, slots[edge.producer], slots[edge.consumer], edge.size)
            count = _emit(scratch, count, edge.producer, edge.consumer, move_s)
            move = scratch.next_move[move]

        call = plan[position].runs
        copy, trainer, time_s = slots[call].copy, tables.calls[call].trainer, 0.0
        row, temporary = tables.rows[plan[call].row], _is_temporary(tables, plan, slots, copy)
        needed = slots[copy].away & (EVERYTHING if call == trainer else WEIGHTS)
        if call == copy and call != filled and _is_reallocated(tables, slots, copy):
            source = tables.rows[plan[trainer].row]
            borrowed = source.weights * factor * (slots[trainer].away & WEIGHTS)
            if borrowed:
                count = _emit(scratch, count, trainer, trainer, _host_copy_s(machine, source, WEIGHTS, False))
                _occupy(slots, trainer, borrowed)
            _occupy(slots, call, row.weights * factor * temporary)
            size = row.weights if temporary else row.changing
            count = _emit(scratch, count, trainer, call, _reallocation_s(tables, plan, slots, trainer, call, size))
            if borrowed:
                peak = max(peak, _fullest(slots, trainer), _fullest(slots, call))
                _occupy(slots, trainer, -borrowed)
        elif needed:
            slots[copy].away &= ~needed
            time_s += _host_copy_s(machine, row, needed, False)
            _occupy(slots, call, _bytes_of(row, needed) * factor)

        filled, left_s = _filled_beside(tables, plan, slots, position), 0.0
        if filled >= 0:
            target, whole = tables.rows[plan[filled].row], _is_temporary(tables, plan, slots, filled)
            size, lender = target.weights if whole else target.changing, tables.calls[filled].trainer
            copying_s = machine.local_latency_s + size * machine.local_s_per_byte
            left_s = _reallocation_s(tables, plan, slots, lender, filled, size) - copying_s
            count = _emit(
                scratch, _emit(scratch, count, call, call, time_s) if time_s else count, lender, filled, copying_s
            )
            time_s = 0.0
            _occupy(slots, filled, size * factor * whole)

        resident, option = _fullest(slots, call), row.first_option
        while option < row.end_option - 1 and resident + tables.options[option].working * factor > machine.memory:
            option += 1
        peak = max(peak, resident + tables.options[option].working * factor)
        time_s += tables.options[option].time_s
        if filled >= 0:
            count = _emit(scratch, count, call, call, time_s)
            count = _emit(scratch, count, tables.calls[filled].trainer, filled, max(0.0, left_s - time_s))
            time_s = 0.0

        if temporary and call == slots[copy].last_user:
            _occupy(slots, call, -row.weights * factor)
        elif plan[call].offload:
            parts = plan[call].offload
            slots[copy].away |= parts
            slots[copy].buffered |= parts & ~GRADIENTS
            if slots[copy].changes:
                time_s += _host_copy_s(machine, row, parts, True)
            _occupy(slots, call, -_bytes_of(row, parts) * factor)
        if time_s:
            count = _emit(scratch, count, call, call, time_s)
    return count, peak


@inlined
def _peak_host(tables: Tables, plan: Values, slots: Values) -> float:
    """Return the host memory of the fullest node.

    The fullest node holds the start of a mesh, or follows one that does.
    """
    node, peak = tables.machine[0].devices_per_node, 0.0
    for call in range(len(slots)):
        if slots[call].buffered:
            first = slots[call].start // node * node
            for start in (first, first + node):
                held = 0.0
                for other in range(len(slots)):
                    devices = min(slots[other].stop, start + node) - max(slots[other].start, start)
                    held += max(0, devices) * _bytes_of(tables.rows[plan[other].row], slots[other].buffered)
                peak = max(peak, held)
    return peak


@inlined
def _step_s(scratch: Values, count: int) -> float:
    """Repeat the body until every mesh advances equally. If they never do, Karp's formula gives the mean."""
    slots, history, calls = scratch.slots, scratch.history, len(scratch.slots)
    for call in range(calls):
        slots[call].free_s = history[0, call] = 0.0
    for step in range(1, calls + 1):
        for index in range(count):
            event = scratch.events[index]
            end_s, delays = max(slots[event.first].free_s, slots[event.second].free_s) + event.time_s, event.delays
            for slot in slots:
                slot.free_s = max(slot.free_s, end_s if delays & 1 else 0.0)
                delays >>= 1
        least, most = math.inf, 0.0
        for call in range(calls):
            history[step, call] = slots[call].free_s
            advance = history[step, call] - history[step - 1, call]
            least, most = min(least, advance), max(most, advance)
        if most - least <= 1e-9 * most:
            return most
    most = 0.0
    for call in range(calls):
        least = math.inf
        for step in range(calls):
            least = min(least, (history[calls, call] - history[step, call]) / (calls - step))
        most = max(most, least)
    return most


@inlined
def _evaluate(tables: Tables, plan: Values, scratch: Values) -> tuple[float, float, float]:
    """Return the step seconds, and peak bytes on a device and on a host."""
    _relate_meshes(tables, plan, scratch.slots)
    _share_copies(tables, plan, scratch.slots)
    _schedule_moves(tables, plan, scratch.slots, scratch.next_move)
    _settle(tables, plan, scratch.slots)
    count, peak = _walk_body(tables, plan, scratch)
    return _step_s(scratch, count), peak, _peak_host(tables, plan, scratch.slots)


@inlined
def _least_step_s(tables: Tables, plan: Values) -> float:
    """Bound the step by the calls' best times, along the longest cycle of waits and on the busiest device."""
    cycle_s = busiest_s = 0.0
    for call in range(len(plan)):
        cycle_s += tables.rows[plan[call].row].alone_s if tables.calls[call].on_cycle else 0.0
        busy_s = 0.0
        for other in range(len(plan)):
            row, beyond = tables.rows[plan[other].row], plan[call].first_device - plan[other].first_device
            busy_s += row.alone_s if (beyond >= 0) & (beyond < row.size) else 0.0
        busiest_s = max(busiest_s, busy_s)
    return max(cycle_s, busiest_s)


@inlined
def _below(rng: np.random.Generator, count: int) -> int:
    return int(rng.random() * count)


@inlined
def _first_row_reaching(tables: Tables, call: int, size: int) -> int:
    return int(tables.reaching[call, max(0, min(size, tables.machine[0].devices))])


@inlined
def _place(tables: Tables, plan: Values, call: int, row: int, first_device: int) -> None:
    """Take the nearest position at which the mesh is aligned and inside the cluster."""
    machine, size = tables.machine[0], tables.rows[row].size
    start, node = max(0, min(first_device, machine.devices - size)), machine.devices_per_node
    within = start % node
    block = min(within, node - size) // size * size if size < node else 0
    start, domain = start - within + block, machine.domain_devices
    if start % domain + size > domain:
        start -= min(start % domain, (start + size) % domain)
    pinned = tables.calls[call].first_device
    plan[call].row = row
    plan[call].first_device = pinned if pinned >= 0 else start


@inlined
def _move_to(tables: Tables, plan: Values, rng: np.random.Generator, call: int, first_device: int, size: int) -> None:
    """Put a call on a mesh with degrees drawn afresh, the faster ones more often."""
    first = _first_row_reaching(tables, call, size)
    _place(tables, plan, call, first + int(rng.random() ** 2 * (tables.rows[first].end_of_size - first)), first_device)


@inlined
def _copy_layout(tables: Tables, plan: Values, call: int, other: int) -> None:
    wanted = tables.rows[plan[other].row]
    first = _first_row_reaching(tables, call, wanted.size)
    for row in range(first, tables.rows[first].end_of_size):
        if tables.rows[row].cut == wanted.cut:
            _place(tables, plan, call, row, plan[other].first_device)


@inlined
def _random_size(tables: Tables, rng: np.random.Generator, call: int) -> int:
    first, end = tables.calls[call].first_row, tables.calls[call].end_row
    return int(tables.rows[first + _below(rng, end - first)].size)


@inlined
def _shift_border(tables: Tables, plan: Values, rng: np.random.Generator, call: int) -> None:
    """Move the end of a call's mesh, with every mesh that starts or ends there."""
    size = tables.rows[plan[call].row].size
    border, unit = plan[call].first_device + size, min(size, tables.machine[0].devices_per_node)
    moved = border + unit * (1 + int(rng.random() ** 3 * size / unit)) * (1 if rng.random() < 0.5 else -1)
    for other in range(len(plan)):
        start = plan[other].first_device
        stop = start + tables.rows[plan[other].row].size
        if stop == border and start < moved:
            _move_to(tables, plan, rng, other, start, moved - start)
        elif start == border and moved < stop:
            _move_to(tables, plan, rng, other, moved, stop - moved)


@inlined
def _swap_in_order(tables: Tables, plan: Values, position: int) -> None:
    if position > 0 and not tables.calls[plan[position].runs].ancestors >> plan[position - 1].runs & 1:
        plan[position].runs, plan[position - 1].runs = plan[position - 1].runs, plan[position].runs


@inlined
def _change_offload(tables: Tables, plan: Values, rng: np.random.Generator, call: int) -> None:
    parts = _below(rng, 8)
    while not tables.calls[call].offloads >> parts & 1:
        parts = _below(rng, 8)
    plan[call].offload = parts


@inlined
def _propose(tables: Tables, plan: Values, rng: np.random.Generator) -> None:
    """Change the plan in place, into another valid one."""
    call, other, kind = _below(rng, len(plan)), _below(rng, len(plan)), rng.random()
    start, size = plan[other].first_device, tables.rows[plan[other].row].size
    if kind < 0.2:
        _move_to(tables, plan, rng, call, plan[call].first_device, tables.rows[plan[call].row].size)
    elif kind < 0.35:
        _move_to(tables, plan, rng, call, _below(rng, tables.machine[0].devices), _random_size(tables, rng, call))
    elif kind < 0.45:
        _move_to(tables, plan, rng, call, start, size)
    elif kind < 0.55:
        share = 1 + _below(rng, size)
        _move_to(tables, plan, rng, call, start, share)
        share = tables.rows[plan[call].row].size
        _move_to(tables, plan, rng, other, start + share, size - share)
    elif kind < 0.6:
        own_start, own_size = plan[call].first_device, tables.rows[plan[call].row].size
        _move_to(tables, plan, rng, call, start, size)
        _move_to(tables, plan, rng, other, own_start, own_size)
    elif kind < 0.68:
        _shift_border(tables, plan, rng, call)
    elif kind < 0.78:
        if rng.random() < 0.5:
            _move_to(tables, plan, rng, other, start, size)
        for sibling in range(len(plan)):
            if tables.calls[sibling].model == tables.calls[other].model:
                _copy_layout(tables, plan, sibling, other)
    elif kind < 0.9:
        _change_offload(tables, plan, rng, call)
    else:
        _swap_in_order(tables, plan, call)


@inlined
def _pool_size(tables: Tables, plan: Values, pool: int) -> int:
    for call in range(len(plan)):
        if tables.calls[call].pool == pool:
            return int(tables.rows[plan[call].row].size)
    return 0


@inlined
def _resize_pool(tables: Tables, plan: Values, rng: np.random.Generator, call: int, size: int) -> None:
    for other in range(len(plan)):
        if tables.calls[other].pool == tables.calls[call].pool:
            _move_to(tables, plan, rng, other, 0, size)


@inlined
def _propose_in_pools(tables: Tables, plan: Values, rng: np.random.Generator) -> None:
    """Change the degrees of a call, or trade devices between two pools."""
    call, other, kind = _below(rng, len(plan)), _below(rng, len(plan)), rng.random()
    size, node = int(tables.rows[plan[call].row].size), tables.machine[0].devices_per_node
    if kind < 0.4:
        _move_to(tables, plan, rng, call, 0, size)
    elif kind < 0.7:
        wanted = _random_size(tables, rng, call) if kind < 0.55 else size + node * (_below(rng, 5) - 2)
        _resize_pool(tables, plan, rng, call, wanted)
        left = tables.machine[0].devices
        for pool in range(len(plan)):
            left -= _pool_size(tables, plan, pool) * (pool != tables.calls[other].pool)
        _resize_pool(tables, plan, rng, other, left - left % node if left >= node else 1 + _below(rng, left))
    elif kind < 0.9:
        _change_offload(tables, plan, rng, call)
    else:
        _swap_in_order(tables, plan, call)


@inlined
def _lay_out_pools(tables: Tables, plan: Values) -> bool:
    """Place the pools side by side, the largest first, and say whether they fit."""
    for call in range(len(plan)):
        size, its_pool, start = tables.rows[plan[call].row].size, tables.calls[call].pool, 0
        for pool in range(len(plan)):
            theirs = _pool_size(tables, plan, pool)
            start += theirs * (theirs > size or (theirs == size and pool < its_pool))
        _place(tables, plan, call, plan[call].row, start)
        if plan[call].first_device != start or size != _pool_size(tables, plan, its_pool):
            return False
    return True


@inlined
def _follow_leaders(tables: Tables, plan: Values) -> bool:
    """Give each call the layout of the one that it follows. Says whether each can have it."""
    for call in range(len(plan)):
        leader = tables.calls[call].follows
        if leader != call:
            _copy_layout(tables, plan, call, leader)
            mine, theirs = tables.rows[plan[call].row], tables.rows[plan[leader].row]
            if (
                mine.cut != theirs.cut
                or mine.size != theirs.size
                or plan[call].first_device != plan[leader].first_device
            ):
                return False
    return True


@inlined
def _assign(target: Values, source: Values) -> None:
    for call in range(len(source)):
        target[call] = source[call]


@compiled
def anneal(
    tables: Tables, scratch: Values, plans: Values, rng: np.random.Generator, proposals: int, hot: float, cold: float
) -> float:
    """Run one chain from `plans[0]`, leave its best plan there, and return that plan's score.

    The score is the logarithm of the step time, so a temperature is a share of the step time. The chain may pass
    through plans that do not fit, at a price. `plans` has two more rows, for the chain's own use.
    """
    machine, best, current, proposal = tables.machine[0], plans[0], plans[1], plans[2]
    best_score = current_energy = math.inf
    pooled = tables.calls[0].pool >= 0
    temperature, cooling = hot, (cold / hot) ** (1 / proposals)
    _assign(proposal, best)
    _assign(current, best)
    for _ in range(proposals):
        score = energy = math.inf
        # Drawn first, so that a plan whose bound already fails it is rejected without the rest of its price.
        acceptable = current_energy + temperature * rng.standard_exponential()
        valid = _follow_leaders(tables, proposal) and (not pooled or _lay_out_pools(tables, proposal))
        if valid and not max(acceptable, best_score) < math.log(_least_step_s(tables, proposal)) < math.inf:
            step_s, peak, host = _evaluate(tables, proposal, scratch[0])
            excess = max(peak / machine.memory, host / machine.host_memory)
            score = energy = math.log(step_s)
            if excess > 1:
                # Until the chain has met a plan that fits, no gain in speed may outweigh memory.
                price = 4 if best_score < DOES_NOT_FIT else 100
                score, energy = DOES_NOT_FIT + excess, energy + 0.05 + price * math.log(excess)
        if score < best_score:
            best_score = score
            _assign(best, proposal)
        if energy <= acceptable:
            current_energy = energy
            _assign(current, proposal)
        temperature *= cooling
        _assign(proposal, current)
        for _ in range(1 + int(rng.random() ** 4 * 3.5)):
            if pooled:
                _propose_in_pools(tables, proposal, rng)
            else:
                _propose(tables, proposal, rng)
    return best_score
