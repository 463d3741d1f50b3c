"""Reads from a run's folder what its calls and steps took, and shows that beside a prediction. It needs no torch."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.errors import InputError
from realplan.planner.io.files import parse_json_object, read_json_object, read_lines
from realplan.planner.io.section import describe_error
from realplan.planner.program.instructions import Run
from realplan.planner.report.blocks import Block, Heading, Paragraph, Row, Table
from realplan.planner.report.headline import with_range
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.terminal import seconds

MAX_MIB = 2048
# The category of the events that take a run from one plan to another.
SWITCH = "Switch"


class Stint(NamedTuple):
    """Describes one device's part in a run."""

    # As `Run.label` gives it.
    label: str
    start_s: float
    end_s: float


class _Arguments(BaseModel):
    step: int = 0


class _Event(BaseModel):
    name: str
    cat: str = ""
    ts: float = 0
    dur: float = 0
    args: _Arguments = _Arguments()


class _Trace(BaseModel):
    traceEvents: list[_Event]  # noqa: N815 (Chrome's name)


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
    steps_s = values_of(folder / "metrics.jsonl", first_step, "timing_s/step")
    if not (calls_s and steps_s):
        raise InputError(f"{folder}: has no finished step to compare with")
    return Measured(len(steps_s), _typical(steps_s), calls_s, first_step)


def read_trace(folder: Path) -> tuple[int, dict[str, float]]:
    """Return the first step since the run last resumed or switched plans, and each call's typical time since then."""
    path = folder / "trace.json"
    try:
        events = _Trace.model_validate(read_json_object(path, MAX_MIB)).traceEvents
    except ValidationError as error:
        raise InputError(f"{path}: is not a run's trace ({describe_error(error)})") from None
    switched_us = max((event.ts for event in events if event.cat == SWITCH), default=-math.inf)
    steps: dict[int, list[Stint]] = defaultdict(list)
    for event in events:
        if event.cat == Run.category and event.dur > 0 and event.ts >= switched_us:
            steps[event.args.step].append(Stint(event.name, event.ts / 1e6, (event.ts + event.dur) / 1e6))
    times_s = defaultdict(list)
    for step in sorted(steps):
        for name, time_s in call_times_s(steps[step]).items():
            times_s[name].append(time_s)
    return min(steps, default=1), {name: _typical(step_times_s) for name, step_times_s in times_s.items()}


def call_times_s(stints: Iterable[Stint]) -> dict[str, float]:
    """Return each call's time in one step. A run lasts from when its last device starts to when its last ends.

    As in a prediction, a call in two parts takes their sum, and each of two fused calls the time of the pair.
    """
    runs = defaultdict(list)
    for stint in stints:
        runs[stint.label].append(stint)
    times_s: dict[str, float] = defaultdict(float)
    for label, label_stints in runs.items():
        for part in label.split(" + "):
            times_s[part.partition(" (")[0]] += max(stint.end_s for stint in label_stints) - max(
                stint.start_s for stint in label_stints
            )
    return dict(times_s)


def values_of(path: Path, first_step: int, name: str) -> list[float]:
    """Return a value from each line of a run's JSONL file that has one, from that step on."""
    lines = (parse_json_object(text, path, number) for number, text in read_lines(path, MAX_MIB))
    recent = (line for line in lines if not isinstance(step := line.get("step"), int) or step >= first_step)
    return [value for line in recent if isinstance(value := line.get(name), int | float)]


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
