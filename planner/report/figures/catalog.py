"""A plan's figures by name."""

from collections.abc import Callable

from realplan.planner.errors import InputError, suggest
from realplan.planner.program.instructions import Run
from realplan.planner.report.figures.canvas import Canvas
from realplan.planner.report.figures.dataflow import dataflow
from realplan.planner.report.figures.schedule import schedule
from realplan.planner.report.figures.searches import baselines, convergence
from realplan.planner.report.figures.timeline import timeline
from realplan.planner.report.figures.transfers import reallocations_of, transfers
from realplan.planner.report.figures.usage import device_time, memory
from realplan.planner.report.plan_view import PlanView

_FIGURES: dict[str, Callable[[PlanView], Canvas]] = {
    "timeline": timeline,
    "device_time": device_time,
    "memory": memory,
    "dataflow": dataflow,
    "transfers": transfers,
    "convergence": convergence,
    "baselines": baselines,
}
KINDS = (*_FIGURES, "schedule")


def draw(subject: PlanView, kind: str, call: str | None) -> Canvas:
    if kind not in KINDS:
        raise InputError(f"figure: there is no kind '{kind}'; {suggest(str(kind), KINDS)}")
    if kind == "schedule":
        return schedule(subject, _scheduled(subject, call))
    if call is not None:
        raise InputError(f"figure: the {kind} covers all calls, and only a schedule takes one; remove call")
    if kind == "transfers" and not reallocations_of(subject):
        raise InputError("figure: this plan has no reallocation that realplan's runtime would execute, so no transfers")
    return _FIGURES[kind](subject)


def kinds_for(subject: PlanView) -> list[str]:
    """Those that have something to show."""
    shown = {
        "transfers": bool(reallocations_of(subject)),
        "schedule": any(run.layout.pp > 1 for run in _passes(subject).values()),
        **dict.fromkeys(("convergence", "baselines"), subject.search is not None),
    }
    return [kind for kind in KINDS if shown.get(kind, True)]


def _passes(subject: PlanView) -> dict[str, Run]:
    return {name: run for name, run in subject.runs.items() if run.call.verb != "generate"}


def _scheduled(subject: PlanView, call: str | None) -> Run:
    """By default a pipeline, a trainer's if there is one, and of those the deepest."""
    runs = _passes(subject)
    if not runs:
        raise InputError("figure: this job only generates, and generation follows no fixed schedule")
    if call is None:
        return max(runs.values(), key=lambda run: (run.layout.pp > 1, run.call.verb == "train", run.layout.pp))
    if call not in runs:
        raise InputError(f"figure: no call '{call}' infers or trains; {suggest(str(call), runs)}")
    return runs[call]
