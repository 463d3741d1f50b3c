"""Defines the arrays that the kernel reads. Sets of calls and of parts are bit masks."""

from typing import NamedTuple

import numpy as np

from realplan.planner.cost.values import Values

# Bits of a set of parts, in the order of spec.call_entry.PARTS.
WEIGHTS, GRADIENTS, OPTIMIZER, EVERYTHING = 0b001, 0b010, 0b100, 0b111


def record(indices: str = "", narrow: str = "", integers: str = "", floats: str = "") -> np.dtype[np.void]:
    """Return a record type with these fields.

    Indices are unsigned, which spares numba its test for a negative one at every use.
    """
    kinds = ((floats, np.float64), (integers, np.int64), (narrow, np.int32), (indices, np.uint32))
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


# `trainer` is the call that trains the same model, `first_device` a pinned start, and `pool` the baseline's pool; each
# is -1 when there is none. Bit m of `offloads` allows the set of parts m. `on_cycle` marks the calls of one cycle of
# dependencies that each step goes round. `ancestors` come earlier in every order, and `needs` are those of them that
# work on the same batch. A call that works ahead `feeds` its consumers, and any other has none there.
# A call that `reads_trained` weights needs its trainer's latest. One that `keeps_base` leaves its copy on the devices
# unless it offloads it, so that only adapters need filling.
CALL = record(
    integers="model trainer ancestors first_row end_row first_device offloads pool follows on_cycle needs feeds "
    "reads_trained keeps_base"
)

# A layout without its position. A call's rows are sorted by size, and within a size by `alone_s`, their best time on
# devices that hold nothing else. Rows `first_of_size` up to `end_of_size` have this row's size. Equal `stages` mean
# equal layers in each stage, and an equal `cut` that all else but `dp` is equal too. `replica_share` is 1 / dp.
# Of the `overhead`, calls with one mesh and equal `degrees` share `layout_groups`, and such trainers `trainer_groups`.
# The bound has floors in place of options, and `floor_s` in place of `alone_s`. Training changes `changing` of the
# `weights`.
ROW = record(
    indices="first_option first_floor draft_tokens",
    narrow="size span tp pp ep cp engine stages cut degrees first_of_size end_of_size end_option end_floor identity",
    floats="replica_share weights changing gradients optimizer overhead layout_groups trainer_groups alone_s floor_s",
)

# For an option of a trainer that could be fused: the least of each time among the row's choices that fit, and that need
# less memory than the option before it. Fusion may prefer a choice that is beaten when the trainer runs alone.
LEAST_TIMES = record(floats="passes_s busy_s optimizer_s")

# A row's options go from the fastest to the smallest, and none is beaten on both.
OPTION = record(floats="time_s working")

# `author` generates the consumer's tokens, and is the producer where nothing does.
EDGE = record(indices="producer consumer author", floats="size")

MACHINE = record(
    integers="devices devices_per_node domain_devices",
    floats="memory host_memory reserved allocator_factor intra_latency_s intra_s_per_byte "
    "inter_latency_s inter_s_per_byte host_latency_s host_s_per_byte local_latency_s local_s_per_byte",
)

# A plan has one of these for each call. `runs` at index i is the call that goes i-th.
CHOICE = record(indices="row runs", integers="first_device offload")

# Working space of one evaluation: an entry for each call, and for each stretch of a mesh's time. A copy `changes`
# if any of its calls reads trained weights.
SLOT = record(
    indices="copy last_user",
    integers="start stop domain_stop touches covers contains position away buffered first_move changes",
    floats="replica_share replica_devices resident free_s",
)
EVENT = record(indices="first second", integers="delays", floats="time_s")


class Tables(NamedTuple):
    """Holds all that the kernel reads. Sizes are in bytes, on one device of a mesh's fullest stage.

    `reaching[call, size]` is the call's first row of at least that size, or else of its largest.
    """

    calls: Values
    rows: Values
    reaching: Values
    options: Values
    edges: Values
    machine: Values


def new_scratch(tables: Tables) -> Values:
    """Return working space, as one record whose type fixes the lengths so that loops over calls are unrolled."""
    calls, edges = len(tables.calls), len(tables.edges)
    fields = [
        ("slots", SLOT, (calls,)),
        ("next_move", np.int64, (max(1, edges),)),
        ("events", EVENT, (5 * calls + edges,)),
        ("history", np.float64, (calls + 1, calls)),
    ]
    return np.zeros(1, np.dtype(fields, align=True))
