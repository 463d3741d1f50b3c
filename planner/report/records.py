"""Gives a plan's tables as lists of flat dictionaries, which `pandas.DataFrame` takes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from realplan.planner.cost.step.rollout_figures import RolloutFigures
from realplan.planner.errors import InputError, suggest
from realplan.planner.program.instructions import Run
from realplan.planner.report.overview import fusion_of
from realplan.planner.report.plan_view import PlanView, activity_of
from realplan.planner.spec.layout import describe_mesh
from realplan.planner.units import GIB

Record = dict[str, Any]


def records_of(view: PlanView, table: str) -> list[Record]:
    if table not in _TABLES:
        raise InputError(f"to_records: there is no table '{table}'; {suggest(str(table), _TABLES)}")
    return list(_TABLES[table](view))


def flattened(figures: Mapping[str, Any]) -> Record:
    """Return the keys of a prediction that hold single values, with the step's range and the rollouts among them."""
    low_s, high_s = figures["step_range_s"] or (None, None)
    nested = ("step_range_s", "doubts", "models", "calls", "rollouts")
    single = {key: value for key, value in figures.items() if key not in nested}
    return single | {"step_low_s": low_s, "step_high_s": high_s} | (figures["rollouts"] or RolloutFigures()._asdict())


def _calls(view: PlanView) -> Iterator[Record]:
    on_path = (span.instruction for span in view.critical_path.spans)
    critical = {run.call.name for item in on_path if isinstance(item, Run) for run in item.members}
    for name, call in view.prediction.calls.items():
        run, layout = view.runs[name], view.runs[name].layout
        yield {
            "call": name,
            "model": run.call.model,
            "devices": describe_mesh(layout.mesh),
            **{key: getattr(layout, key) for key in ("dp", "tp", "pp", "ep", "cp", "engine")},
            **asdict(run.options),
            "offload": ", ".join(view.placements[name].offload),
            "fusion": ", ".join(fusion_of(view.placements[name])),
            **asdict(call),
            **{f"{cause}_s": share * call.time_s for cause, share in view.breakdowns[name].shares.items()},
            "critical": name in critical,
        }


def _timeline(view: PlanView) -> Iterator[Record]:
    for span in view.spans:
        name = span.instruction.label if isinstance(span.instruction, Run) else str(span.instruction)
        for lane in span.lanes:
            where = {"first_device": lane.start, "last_device": lane[-1]}
            yield {"activity": activity_of(span), "name": name, **where, "start_s": span.start_s, "end_s": span.end_s}


def _memory(view: PlanView) -> Iterator[Record]:
    for start_s, end_s, sizes in view.holdings:
        for holder, size in sizes.items():
            when = {"device": view.prediction.peak.device, "start_s": start_s, "end_s": end_s}
            yield {**when, "holder": holder, "memory_gib": size / GIB}


def _device_time(view: PlanView) -> Iterator[Record]:
    whole_s = view.prediction.step_s * view.job.cluster.devices
    return ({"use": use, "share": share, "device_s": share * whole_s} for use, share in view.device_time.items())


def _baselines(view: PlanView) -> Iterator[Record]:
    return ({"baseline": name, "step_s": step_s} for name, step_s in view.required_search().baselines.items())


def _convergence(view: PlanView) -> Iterator[Record]:
    return (progress._asdict() for progress in view.required_search().history)


_TABLES: dict[str, Callable[[PlanView], Iterator[Record]]] = {
    "calls": _calls,
    "timeline": _timeline,
    "memory": _memory,
    "device_time": _device_time,
    "baselines": _baselines,
    "convergence": _convergence,
}
