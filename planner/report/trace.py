"""Writes a timeline in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterable, Iterator, Sequence

from realplan.planner.cost.step.events import Event, Timeline
from realplan.planner.program.instructions import Run
from realplan.planner.spec.layout import describe_mesh

# A trace is its entries between these two.
OPENING, SEPARATOR, CLOSING = '{"traceEvents": [\n', ",\n", "\n]}\n"


def chrome_trace(timeline: Timeline) -> str:
    tracks = track_entries(event.mesh for event in timeline)
    return OPENING + SEPARATOR.join([*tracks, *slice_entries(timeline)]) + CLOSING


def track_entries(meshes: Iterable[range]) -> Iterator[str]:
    """Yield the entries that name the tracks of these meshes."""
    for first, mesh in sorted({mesh.start: mesh for mesh in meshes}.items()):
        name = f"device{'s' if len(mesh) > 1 else ''} {describe_mesh(mesh)}"
        yield json.dumps({"name": "thread_name", "ph": "M", "pid": 0, "tid": first, "args": {"name": name}})


def slice_entries(events: Sequence[Event], category: str | None = None, origin_s: float = 0.0) -> Iterator[str]:
    """Yield an entry for each event. Unless a category is given, each has that of its kind of instruction."""
    # All devices' events of an instruction share the object, which is slow to hash and to put into words.
    heads: dict[int, str] = {}
    for event in events:
        item = event.instruction
        if id(item) not in heads:
            name = json.dumps(item.label if isinstance(item, Run) else str(item))
            heads[id(item)] = f'"name":{name},"cat":"{category or item.category}","ph":"X","pid":0'
        start_us, end_us = round((event.start_s - origin_s) * 1e6), round((event.end_s - origin_s) * 1e6)
        place = f'"tid":{event.mesh.start},"ts":{start_us},"dur":{end_us - start_us}'
        yield f'{{{heads[id(item)]},{place},"args":{{"step":{event.step}}}}}'
