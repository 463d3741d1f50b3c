"""Chooses and draws figures. It imports `figures/` inside its functions, so that only drawing loads matplotlib."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from realplan.planner.errors import InputError, suggest
from realplan.planner.program.instructions import Run
from realplan.planner.report.levers import levers_in_use
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.sweep_point import Point

if TYPE_CHECKING:
    from realplan.planner.report.figures.canvas import Canvas

KINDS = (
    *("timeline", "device_time", "generation", "memory", "dataflow", "transfers"),
    *("convergence", "baselines", "schedule"),
)


def draw_plan(view: PlanView, kind: str, call: str | None = None) -> "Canvas":
    """Draw one of a plan's figures. `call` says whose schedule to draw."""
    if kind not in KINDS:
        raise InputError(f"figure: there is no kind '{kind}'; {suggest(str(kind), KINDS)}")
    if kind != "schedule" and call is not None:
        raise InputError(f"figure: the {kind} covers all calls, and only a schedule takes one; remove call")
    if kind == "transfers" and not view.reallocations:
        raise InputError("figure: this plan has no reallocation that realplan's runtime would execute, so no transfers")
    if kind == "generation" and not view.job.dataflow.generator:
        raise InputError("figure: this job generates nothing")
    from realplan.planner.report.figures import dataflow, generation, schedule, searches, timeline, transfers, usage

    if kind == "schedule":
        return schedule.schedule(view, _run_to_draw(view, call))
    figures = {
        "timeline": timeline.timeline,
        "device_time": usage.device_time,
        "generation": generation.generation,
        "memory": usage.memory,
        "dataflow": dataflow.dataflow,
        "transfers": transfers.transfers,
        "convergence": searches.convergence,
        "baselines": searches.baselines,
    }
    return figures[kind](view)


def draw_comparison(views: Mapping[str, PlanView]) -> "Canvas":
    from realplan.planner.report.figures.timeline import timelines

    return timelines(views)


def draw_sweep(keys: Sequence[str], points: Sequence[Point], deadline_hours: float | None) -> "Canvas":
    from realplan.planner.report.figures.sweep import sweep

    return sweep(keys, points, deadline_hours)


def kinds_for(view: PlanView) -> list[str]:
    """Return the kinds of figure that have something to show for this plan."""
    shown = {
        "generation": bool(levers_in_use(view)),
        "transfers": bool(view.reallocations),
        "schedule": any(run.layout.pp > 1 for run in _scheduled_runs(view).values()),
        **dict.fromkeys(("convergence", "baselines"), view.search is not None and not view.job.framework),
    }
    return [kind for kind in KINDS if shown.get(kind, True)]


def _scheduled_runs(view: PlanView) -> dict[str, Run]:
    return {name: run for name, run in view.runs.items() if run.call.verb != "generate"}


def _run_to_draw(view: PlanView, call: str | None) -> Run:
    """Return the named call's run. Without a name, prefer a pipeline, then a trainer, then the deepest."""
    runs = _scheduled_runs(view)
    if not runs:
        raise InputError("figure: this job only generates, and generation follows no fixed schedule")
    if call is None:
        return max(runs.values(), key=lambda run: (run.layout.pp > 1, run.call.verb == "train", run.layout.pp))
    if call not in runs:
        raise InputError(f"figure: no call '{call}' infers or trains; {suggest(str(call), runs)}")
    return runs[call]
