"""A plan's tables as lists of flat dictionaries, which `pandas.DataFrame` takes."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from realplan.planner.errors import InputError, suggest
from realplan.planner.program.instructions import Run
from realplan.planner.report.overview import fusion_of
from realplan.planner.report.plan_view import PlanView, activity_of
from realplan.planner.report.search_summary import SearchSummary
from realplan.planner.spec.layout import describe_mesh
from realplan.planner.units import GIB

Record = dict[str, Any]


def records_of(subject: PlanView, table: str) -> list[Record]:
    if table not in _TABLES:
        raise InputError(f"to_records: there is no table '{table}'; {suggest(str(table), _TABLES)}")
    return list(_TABLES[table](subject))


def searched(subject: PlanView) -> SearchSummary:
    if subject.search is None:
        raise InputError("this plan was loaded or changed; only one from realplan.search has baselines and a history")
    return subject.search


def _calls(subject: PlanView) -> Iterator[Record]:
    on_path = (span.instruction for span in subject.critical_path.spans)
    critical = {run.call.name for item in on_path if isinstance(item, Run) for run in item.members}
    for name, call in subject.prediction.calls.items():
        run, layout = subject.runs[name], subject.runs[name].layout
        yield {
            "call": name,
            "model": run.call.model,
            "devices": describe_mesh(layout.mesh),
            **{key: getattr(layout, key) for key in ("dp", "tp", "pp", "ep", "cp", "engine")},
            **asdict(run.options),
            "offload": ", ".join(subject.placements[name].offload),
            "fusion": ", ".join(fusion_of(subject.placements[name])),
            **asdict(call),
            **{f"{cause}_s": share * call.time_s for cause, share in subject.breakdowns[name].shares.items()},
            "critical": name in critical,
        }


def _timeline(subject: PlanView) -> Iterator[Record]:
    for span in subject.spans:
        name = span.instruction.label if isinstance(span.instruction, Run) else str(span.instruction)
        for lane in span.lanes:
            where = {"first_device": lane.start, "last_device": lane[-1]}
            yield {"activity": activity_of(span), "name": name, **where, "start_s": span.start_s, "end_s": span.end_s}


def _memory(subject: PlanView) -> Iterator[Record]:
    for start_s, end_s, sizes in subject.holdings:
        for holder, size in sizes.items():
            when = {"device": subject.prediction.peak.device, "start_s": start_s, "end_s": end_s}
            yield {**when, "holder": holder, "memory_gib": size / GIB}


def _device_time(subject: PlanView) -> Iterator[Record]:
    whole_s = subject.prediction.step_s * subject.job.cluster.devices
    return ({"use": use, "share": share, "device_s": share * whole_s} for use, share in subject.device_time.items())


def _baselines(subject: PlanView) -> Iterator[Record]:
    return ({"baseline": name, "step_s": step_s} for name, step_s in searched(subject).baselines.items())


def _convergence(subject: PlanView) -> Iterator[Record]:
    return (progress._asdict() for progress in searched(subject).history)


_TABLES: dict[str, Callable[[PlanView], Iterator[Record]]] = {
    "calls": _calls,
    "timeline": _timeline,
    "memory": _memory,
    "device_time": _device_time,
    "baselines": _baselines,
    "convergence": _convergence,
}
