"""Cuts a bound instruction down to what each of its devices needs."""

from collections import defaultdict
from dataclasses import replace

from realplan.planner.program.instructions import Move, Run, Score
from realplan.runtime.protocol import BoundInstruction
from realplan.runtime.samples.routes import Route, Routes
from realplan.runtime.samples.supply import Supply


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
    if isinstance(item, Supply):
        leaders = [item.layout.leader(replica) for replica in range(item.layout.dp)]
        versions = [([leader], _share_of(bound, item.label, replica)) for replica, leader in enumerate(leaders)]
        others = sorted(item.devices.difference(leaders))
        return versions + ([(others, replace(bound, assignments={}, responses={}))] if others else [])
    if isinstance(item, Score) or (isinstance(item, Run) and item.call.verb != "train"):
        layout = item.layout
        return [(layout.replica_devices(at), _share_of(bound, item.label, at)) for at in range(layout.dp)]
    return [(sorted(item.devices), bound)]


def _share_of(bound: BoundInstruction, label: str, replica: int) -> BoundInstruction:
    share, responses = bound.assignments[label].share_of(replica), bound.responses
    if responses:
        responses = {sample.id: responses[sample.id] for sample in share.samples(replica) if sample.id in responses}
    return replace(bound, assignments={label: share}, responses=responses)
