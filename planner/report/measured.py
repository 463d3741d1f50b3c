"""Reads from a run's folder what its calls and steps took. It needs no torch."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from realplan.planner.cost.step.events import Event
from realplan.planner.errors import InputError
from realplan.planner.io.section import describe_error
from realplan.planner.program.instructions import Run
from realplan.planner.report.measured_rollouts import MeasuredRollouts
from realplan.planner.report.run_files import CALL_TIMES_NAME, TRACE_NAME, lines_from, trace_events

# The category of the events that take a run from one plan to another.
SWITCH = "Switch"


class _DeviceSpan(NamedTuple):
    """Describes one device's part in a `Run` instruction."""

    # As `Run.label` gives it.
    label: str
    device: int
    start_s: float
    end_s: float


class _StepTimes(BaseModel):
    step: int
    calls_s: dict[str, FiniteFloat]


class _Arguments(BaseModel):
    step: int = 0


class _Event(BaseModel):
    name: str
    cat: str = ""
    tid: int = 0
    ts: float = 0
    dur: float = 0
    args: _Arguments = Field(default_factory=_Arguments)


@dataclass(frozen=True)
class Measured:
    """Holds the typical times of a run's step and calls, over its `steps` steps from `first_step` on."""

    steps: int
    step_s: float
    calls_s: dict[str, float]
    first_step: int = 1
    rollouts: MeasuredRollouts = field(default_factory=MeasuredRollouts)

    def to_dict(self) -> dict[str, Any]:
        calls = {name: {"time_s": time_s} for name, time_s in self.calls_s.items()}
        return {"steps": self.steps, "step_s": self.step_s, "calls": calls, "rollouts": self.rollouts.figures}


def plan_of_run(folder: Path) -> Path:
    if not (folder / "plan.yaml").is_file():
        raise InputError(f"{folder}: is not a run's folder, which holds plan.yaml and trace.json")
    return folder / "plan.yaml"


def read_run(folder: Path) -> Measured:
    """Read the times of the steps under the plan that the folder holds as plan.yaml."""
    first_step, calls_s, rollouts = read_trace(folder)
    steps_s = {
        line["step"]: time_s
        for line in _metrics(folder, first_step)
        if isinstance(line.get("step"), int) and isinstance(time_s := line.get("timing_s/step"), int | float)
    }
    if not (calls_s and steps_s):
        raise InputError(f"{folder}: has no finished step to compare with since it began, resumed or switched plans")
    return Measured(len(steps_s), rollouts.typical_s(steps_s), calls_s, first_step, rollouts)


def read_trace(folder: Path) -> tuple[int, dict[str, float], MeasuredRollouts]:
    """Return the first step since the run last resumed or switched plans, and its calls' times and rollouts since."""
    brief = folder / CALL_TIMES_NAME
    steps = _steps_in_brief(brief) if brief.exists() else _steps_in_trace(folder / TRACE_NAME)
    first_step, times_s = min(steps, default=1), defaultdict[str, dict[int, float]](dict)
    for step, calls_s in steps.items():
        for name, time_s in calls_s.items():
            times_s[name][step] = time_s
    rollouts = MeasuredRollouts.of(_metrics(folder, first_step), first_step)
    return first_step, {name: rollouts.typical_s(by_step) for name, by_step in times_s.items()}, rollouts


def calls_s_in(events: Iterable[Event]) -> dict[str, float]:
    """Return each call's time in the events of one step."""
    runs = _Runs()
    for event in events:
        if isinstance(run := event.instruction, Run):
            runs.add(0, _DeviceSpan(run.label, event.mesh.start, event.start_s, event.end_s))
    return runs.calls_s(0)


class _Runs:
    """Gathers the devices' spans into runs, each of which lasts from when its last device starts to when its last ends.

    A device that comes back to a call within a step is in that call's next round.
    """

    def __init__(self) -> None:
        self.spans_s: dict[int, dict[tuple[str, int], tuple[float, float]]] = defaultdict(dict)
        self._latest: dict[tuple[str, int], tuple[int, int, float]] = {}

    def add(self, step: int, span: _DeviceSpan) -> None:
        label, device, start_s, end_s = span
        last_step, last_round, left_s = self._latest.get((label, device), (None, 0, 0.0))
        round_number = last_round + (start_s >= left_s) if step == last_step else 0
        self._latest[label, device] = step, round_number, end_s
        known_s = self.spans_s[step].get((label, round_number), (start_s, end_s))
        self.spans_s[step][label, round_number] = max(known_s[0], start_s), max(known_s[1], end_s)

    def calls_s(self, step: int, since_s: float = -math.inf) -> dict[str, float]:
        """Return each call's time, as a prediction has it: the sum of its parts and rounds, or its fused pair's."""
        times_s: dict[str, float] = defaultdict(float)
        for (label, _), (start_s, end_s) in self.spans_s[step].items():
            if start_s >= since_s:
                for part in label.split(" + "):
                    times_s[part.partition(" (")[0]] += end_s - start_s
        return dict(times_s)


def _metrics(folder: Path, first_step: int) -> Iterable[dict[str, Any]]:
    path = folder / "metrics.jsonl"
    return lines_from(path, first_step) if path.exists() else ()


def _steps_in_brief(path: Path) -> dict[int, dict[str, float]]:
    try:
        return {line.step: line.calls_s for line in map(_StepTimes.model_validate, lines_from(path, 0))}
    except ValidationError as error:
        raise InputError(f"{path}: does not hold a run's times ({describe_error(error)})") from None


def _steps_in_trace(path: Path) -> dict[int, dict[str, float]]:
    """Work out each step's times from all its events, for a folder that has only those."""
    runs, switched_s = _Runs(), -math.inf
    try:
        for event in map(_Event.model_validate, trace_events(path)):
            if event.cat == SWITCH:
                switched_s = max(switched_s, event.ts / 1e6)
            elif event.cat == Run.category and event.dur > 0:
                runs.add(
                    event.args.step, _DeviceSpan(event.name, event.tid, event.ts / 1e6, (event.ts + event.dur) / 1e6)
                )
    except ValidationError as error:
        raise InputError(f"{path}: is not a run's trace ({describe_error(error)})") from None
    return {step: calls_s for step in runs.spans_s if (calls_s := runs.calls_s(step, switched_s))}
