"""Writes a timeline in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Mapping

from realplan.planner.cost.step.events import Timeline
from realplan.planner.program.instructions import Run
from realplan.planner.spec.layout import describe_mesh


def chrome_trace(timeline: Timeline, others: Mapping[str, Timeline] | None = None) -> str:
    """Return a timeline as a trace.

    An event's category is its kind of instruction. `others` are events that belong to no step, by category.
    """
    labelled = [(event.instruction.category, event) for event in timeline]
    labelled += [(category, event) for category, other_events in (others or {}).items() for event in other_events]
    events = [
        {
            "name": event.instruction.label if isinstance(event.instruction, Run) else str(event.instruction),
            "cat": category,
            "ph": "X",
            "pid": 0,
            "tid": event.mesh.start,
            "ts": round(event.start_s * 1e6),
            "dur": round((event.end_s - event.start_s) * 1e6),
            "args": {"step": event.step},
        }
        for category, event in labelled
    ]
    meshes = {event.mesh.start: event.mesh for _, event in labelled}
    names = [
        {"name": "thread_name", "ph": "M", "pid": 0, "tid": first, "args": {"name": _track_name(meshes[first])}}
        for first in sorted(meshes)
    ]
    return json.dumps({"traceEvents": names + events})


def _track_name(mesh: range) -> str:
    return f"device{'s' if len(mesh) > 1 else ''} {describe_mesh(mesh)}"
