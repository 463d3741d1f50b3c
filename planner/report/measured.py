"""Reads from a run's folder what its calls and steps took, and shows that beside a prediction. It needs no torch."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from realplan.planner.cost.step.events import Event
from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.errors import InputError
from realplan.planner.io.section import describe_error
from realplan.planner.program.instructions import Run
from realplan.planner.report.blocks import Block, Heading, Paragraph, Row, Table
from realplan.planner.report.headline import with_range
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.run_files import CALL_TIMES_NAME, TRACE_NAME, lines_from, trace_events, values_of
from realplan.planner.report.terminal import seconds

# The category of the events that take a run from one plan to another.
SWITCH = "Switch"


class Stint(NamedTuple):
    """Describes one device's part in a run."""

    # As `Run.label` gives it.
    label: str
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
    ts: float = 0
    dur: float = 0
    args: _Arguments = Field(default_factory=_Arguments)


@dataclass(frozen=True)
class Measured:
    steps: int
    step_s: float
    calls_s: dict[str, float]
    first_step: int = 1

    def to_dict(self) -> dict[str, Any]:
        calls = {name: {"time_s": time_s} for name, time_s in self.calls_s.items()}
        return {"steps": self.steps, "step_s": self.step_s, "calls": calls}


def plan_of_run(folder: Path) -> Path:
    if not (folder / "plan.yaml").is_file():
        raise InputError(f"{folder}: is not a run's folder, which holds plan.yaml and trace.json")
    return folder / "plan.yaml"


def read_run(folder: Path) -> Measured:
    """Read the times of the steps under the plan that the folder holds as plan.yaml."""
    first_step, calls_s = read_trace(folder)
    metrics = folder / "metrics.jsonl"
    steps_s = values_of(metrics, first_step, "timing_s/step") if metrics.exists() else []
    if not (calls_s and steps_s):
        raise InputError(f"{folder}: has no finished step to compare with since it began, resumed or switched plans")
    return Measured(len(steps_s), _typical(steps_s), calls_s, first_step)


def read_trace(folder: Path) -> tuple[int, dict[str, float]]:
    """Return the first step since the run last resumed or switched plans, and each call's typical time since then."""
    brief = folder / CALL_TIMES_NAME
    steps = _steps_in_brief(brief) if brief.exists() else _steps_in_trace(folder / TRACE_NAME)
    times_s = defaultdict(list)
    for step in sorted(steps):
        for name, time_s in steps[step].items():
            times_s[name].append(time_s)
    return min(steps, default=1), {name: _typical(step_times_s) for name, step_times_s in times_s.items()}


def calls_s_in(events: Iterable[Event]) -> dict[str, float]:
    """Return each call's time in the events of one step."""
    runs = ((run, event) for event in events if isinstance(run := event.instruction, Run))
    return call_times_s(Stint(run.label, event.start_s, event.end_s) for run, event in runs)


def call_times_s(stints: Iterable[Stint]) -> dict[str, float]:
    """Return each call's time in one step. A run lasts from when its last device starts to when its last ends.

    As in a prediction, a call in two parts takes their sum, and each of two fused calls the time of the pair.
    """
    runs: dict[str, Stint] = {}
    for stint in stints:
        _keep_latest(runs, stint)
    times_s: dict[str, float] = defaultdict(float)
    for label, start_s, end_s in runs.values():
        for part in label.split(" + "):
            times_s[part.partition(" (")[0]] += end_s - start_s
    return dict(times_s)


def _keep_latest(runs: dict[str, Stint], stint: Stint) -> None:
    label, start_s, end_s = runs.get(stint.label, stint)
    runs[label] = Stint(label, max(start_s, stint.start_s), max(end_s, stint.end_s))


def _steps_in_brief(path: Path) -> dict[int, dict[str, float]]:
    try:
        return {line.step: line.calls_s for line in map(_StepTimes.model_validate, lines_from(path, 0))}
    except ValidationError as error:
        raise InputError(f"{path}: does not hold a run's times ({describe_error(error)})") from None


def _steps_in_trace(path: Path) -> dict[int, dict[str, float]]:
    """Work out each step's times from all its events, for a folder that has only those."""
    runs: dict[int, dict[str, Stint]] = defaultdict(dict)
    switched_s = -math.inf
    try:
        for event in map(_Event.model_validate, trace_events(path)):
            if event.cat == SWITCH:
                switched_s = max(switched_s, event.ts / 1e6)
            elif event.cat == Run.category and event.dur > 0:
                _keep_latest(runs[event.args.step], Stint(event.name, event.ts / 1e6, (event.ts + event.dur) / 1e6))
    except ValidationError as error:
        raise InputError(f"{path}: is not a run's trace ({describe_error(error)})") from None
    recent = {step: [stint for stint in runs[step].values() if stint.start_s >= switched_s] for step in runs}
    return {step: call_times_s(stints) for step, stints in recent.items() if stints}


def _typical(times_s: list[float]) -> float:
    """Return the typical time, leaving out a plan's first step, which warms up."""
    return median(times_s[1:] or times_s)


def measured_blocks(view: PlanView, measured: Measured) -> list[Block]:
    def row(name: str, predicted_s: float, measured_s: float | None) -> Row:
        cells = [seconds(measured_s), f"{measured_s / predicted_s:.2f}x"] if measured_s else ["not run"]
        ranged = with_range(predicted_s, prediction.uncertainty, "s")
        return Row([name, ranged if name == "step" else rough_seconds(predicted_s), *cells], view.colours.get(name, ""))

    prediction = view.prediction
    rows = [row(name, call.time_s, measured.calls_s.get(name)) for name, call in prediction.calls.items()]
    rows.append(row("step", prediction.step_s, measured.step_s))
    basis = "Medians of the run's steps after the first, which warms up."
    if measured.first_step > 1:
        last_step = measured.first_step + measured.steps - 1
        basis = f"From steps {measured.first_step} to {last_step}, since the run last resumed or switched plans."
    elif measured.steps <= 2:
        basis = "The run's second step." if measured.steps == 2 else "The run's only step, which includes warming up."
    return [
        Heading("Measured beside predicted"),
        Paragraph(basis),
        Table(("call", "predicted", "measured", "measured / predicted"), rows),
    ]
