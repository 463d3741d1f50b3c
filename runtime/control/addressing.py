"""Cuts a bound instruction down to what each of its devices needs."""

from collections import defaultdict
from dataclasses import replace

from realplan.planner.program.instructions import Move, Run, Score
from realplan.runtime.protocol import BoundInstruction
from realplan.runtime.samples.routes import Route, Routes


def addressed(bound: BoundInstruction) -> list[tuple[list[int], BoundInstruction]]:
    """Return the versions of an instruction, each behind the devices that get it.

    A trainer gets all samples, because its loss sees the whole step.
    """
    item = bound.instruction
    if isinstance(item, Move):
        routes = Routes(item, *(bound.assignments[label] for label in item.labels))
        alike: dict[Route, list[int]] = defaultdict(list)
        for device in sorted(item.devices):
            alike[routes.of(device)].append(device)
        return [(devices, replace(bound, assignments={}, route=route)) for route, devices in alike.items()]
    if isinstance(item, Score) or (isinstance(item, Run) and item.call.verb != "train"):
        whole, layout = bound.assignments[item.label], item.layout
        return [
            (layout.replica_devices(replica), replace(bound, assignments={item.label: whole.share_of(replica)}))
            for replica in range(layout.dp)
        ]
    return [(sorted(item.devices), bound)]
