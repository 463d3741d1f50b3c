"""Lists the runs of a step, and the data that passes between them.

Only fusion makes that more than one run for each call.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from realplan.planner.program.instructions import Run
from realplan.planner.spec.call_entry import Tail
from realplan.planner.spec.dataflow import Dataflow, Key
from realplan.planner.spec.fusion_rules import followers_of
from realplan.planner.spec.layout import overlap
from realplan.planner.spec.placement import Placement

# Runs that are to go on at the same time: one alone, two fused trainers, or the tail and the inference beside it.
ConcurrentRuns = tuple[Run, ...]


class Delivery(NamedTuple):
    keys: tuple[Key, ...]
    producer: Run
    consumer: Run


def concurrent_runs(
    dataflow: Dataflow, placements: Mapping[str, Placement], order: Sequence[str]
) -> list[ConcurrentRuns]:
    """Return the runs at each position of a step, in order."""
    runs = {
        call.name: Run(call, placements[call.name].layout, dataflow.ahead(call), placements[call.name].options)
        for call in dataflow.calls
    }
    positions: list[ConcurrentRuns] = []
    for name in order:
        run, tail, previous = runs[name], placements[name].tail, positions[-1][0].call.name if positions else name
        if tail:
            followers = {call.name for call in followers_of(dataflow, run.call)}
            early = [
                follower
                for follower in order
                if follower in followers and not overlap(runs[follower].layout.mesh, tail.devices)
            ]
            resumed = _resumed(run, tail)
            positions.append((replace(run, samples="finished", tail=tail),))
            positions.append((*(replace(runs[follower], samples="finished", tail=tail) for follower in early), resumed))
            runs |= {follower: replace(runs[follower], samples="tail", tail=tail) for follower in early}
        elif previous == placements[name].fuse_with or name == placements[previous].fuse_with:
            positions[-1] += (run,)
        else:
            positions.append((run,))
    return positions


def _resumed(run: Run, tail: Tail) -> Run:
    resumed = replace(run, layout=tail.layout_after(run.layout), samples="tail", tail=tail)
    if resumed.layout.tp == run.layout.tp:
        return replace(resumed, within=run.layout)
    return replace(resumed, paused_in=run.layout)


def instructions_of(runs: ConcurrentRuns) -> tuple[Run, ...]:
    """Return the instructions for these runs. Two fused trainers make one."""
    return (replace(runs[0], partner=runs[1]),) if len(runs) > 1 and runs[0].call.verb == "train" else runs


def deliveries_of(dataflow: Dataflow, runs: Sequence[Run]) -> list[Delivery]:
    of_call = {name: [run for run in runs if run.call.name == name] for name in dataflow.names}
    migrations = [Delivery(run.call.drawn, *of_call[run.call.name]) for run in runs if run.pauses]
    return migrations + [
        Delivery(edge.keys, producer, consumer)
        for edge in dataflow.edges
        for producer, consumer in product(of_call[edge.producer.name], of_call[edge.consumer.name])
        if consumer.samples in (producer.samples, "all")
    ]
