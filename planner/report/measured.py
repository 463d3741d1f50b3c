"""What a run's folder says that its calls and steps took, and that beside a prediction. It needs no torch."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import BaseModel, ValidationError

from realplan.planner.report.blocks import Block, Heading, Paragraph, Row, Table
from realplan.planner.report.subject import Subject
from realplan.planner.report.terminal import seconds
from realplan.planner.spec.errors import InputError
from realplan.planner.spec.files import parse_json_object, read_json_object, read_lines
from realplan.planner.spec.sections import describe_error

MAX_MIB = 2048


class _Event(BaseModel):
    name: str
    cat: str = ""
    ts: float = 0
    dur: float = 0
    args: dict[str, int | str] = {}


class _Trace(BaseModel):
    traceEvents: list[_Event]  # noqa: N815 (Chrome's name)


@dataclass(frozen=True)
class Measured:
    steps: int
    step_s: float
    calls_s: dict[str, float]

    def to_dict(self) -> dict[str, Any]:
        calls = {name: {"time_s": time_s} for name, time_s in self.calls_s.items()}
        return {"steps": self.steps, "step_s": self.step_s, "calls": calls}


def plan_of_run(folder: Path) -> Path:
    if not (folder / "plan.yaml").is_file():
        raise InputError(f"{folder}: is not a run's folder, which holds plan.yaml and trace.json")
    return folder / "plan.yaml"


def read_run(folder: Path) -> Measured:
    calls_s = call_times_s(folder)
    steps_s = metric_of(folder, "timing_s/step")
    if not (calls_s and steps_s):
        raise InputError(f"{folder}: has no finished step to compare with")
    return Measured(len(steps_s), _typical(steps_s), calls_s)


def call_times_s(folder: Path) -> dict[str, float]:
    """From when a call's last device starts to when its last ends."""
    path = folder / "trace.json"
    try:
        events = _Trace.model_validate(read_json_object(path, MAX_MIB)).traceEvents
    except ValidationError as error:
        raise InputError(f"{path}: is not a run's trace ({describe_error(error)})") from None
    steps: dict[str, dict[int | str, list[_Event]]] = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event.cat == "Run" and event.dur > 0:
            steps[event.name][event.args.get("step", 0)].append(event)
    return {
        name: _typical([(max(e.ts + e.dur for e in own) - max(e.ts for e in own)) / 1e6 for own in by_step.values()])
        for name, by_step in steps.items()
    }


def metric_of(folder: Path, name: str) -> list[float]:
    """Its value in each step that has one."""
    path = folder / "metrics.jsonl"
    steps = (parse_json_object(text, path, number) for number, text in read_lines(path, MAX_MIB))
    return [value for step in steps if isinstance(value := step.get(name), int | float)]


def _typical(times_s: list[float]) -> float:
    """The first step warms up."""
    return median(times_s[1:] or times_s)


def measured_blocks(subject: Subject, measured: Measured) -> list[Block]:
    def row(name: str, predicted_s: float, measured_s: float | None) -> Row:
        cells = [seconds(measured_s), f"{measured_s / predicted_s:.2f}x"] if measured_s else ["not run"]
        return Row([name, seconds(predicted_s), *cells], subject.colours.get(name, ""))

    prediction = subject.prediction
    rows = [row(name, call.time_s, measured.calls_s.get(name)) for name, call in prediction.calls.items()]
    rows.append(row("step", prediction.step_s, measured.step_s))
    basis = "Medians of the run's steps after the first, which warms up."
    if measured.steps <= 2:
        basis = "The run's second step." if measured.steps == 2 else "The run's only step, which includes warming up."
    return [
        Heading("Measured beside predicted"),
        Paragraph(basis),
        Table(("call", "predicted", "measured", "measured / predicted"), rows),
    ]
