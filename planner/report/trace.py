"""A timeline in Chrome's trace format, which Perfetto opens."""

import json

from realplan.planner.cost.timeline import Timeline
from realplan.planner.program.instructions import Run


def chrome_trace(timeline: Timeline) -> str:
    events = [
        {
            "name": event.instruction.call.name if isinstance(event.instruction, Run) else str(event.instruction),
            "cat": type(event.instruction).__name__,
            "ph": "X",
            "pid": 0,
            "tid": device,
            "ts": round(event.start_s * 1e6),
            "dur": round((event.end_s - event.start_s) * 1e6),
            "args": {"step": event.step},
        }
        for event in timeline
        for device in event.mesh
    ]
    names = [
        {"name": "thread_name", "ph": "M", "pid": 0, "tid": device, "args": {"name": f"device {device}"}}
        for device in sorted({device for event in timeline for device in event.mesh})
    ]
    return json.dumps({"traceEvents": names + events})
