"""Plans side by side."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from realplan.planner.report.blocks import Block, Picture, Row, Table, View
from realplan.planner.report.overview import options_of
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.records import Record
from realplan.planner.report.terminal import seconds
from realplan.planner.spec.layout import describe_mesh

if TYPE_CHECKING:
    from realplan.planner.report.figures.canvas import Canvas

# As many as 80 columns hold.
_PLANS_A_TABLE = 3


class Comparison(View):
    """Get one from `realplan.compare`."""

    def __init__(self, subjects: Mapping[str, PlanView]) -> None:
        self._subjects = dict(subjects)
        self._first_s = next(iter(subjects.values())).prediction.step_s

    def to_records(self) -> list[Record]:
        """One for each plan."""
        return [
            {
                "plan": name,
                "devices": subject.job.cluster.devices,
                **{key: value for key, value in subject.prediction.to_dict().items() if key != "calls"},
                **{f"{call}_s": each.time_s for call, each in subject.prediction.calls.items()},
            }
            for name, subject in self._subjects.items()
        ]

    def figure(self) -> "Canvas":
        """The plans' timelines, on one axis of time."""
        from realplan.planner.report.figures.timeline import timelines

        return timelines(self._subjects)

    def _blocks(self) -> list[Block]:
        names = list(self._subjects)
        tables = [self._table(names[first : first + _PLANS_A_TABLE]) for first in range(0, len(names), _PLANS_A_TABLE)]
        return [*tables, Picture("The plans' timelines", self.figure)]

    def _table(self, names: list[str]) -> Table:
        subjects = [self._subjects[name] for name in names]
        totals = [self._totals(subject) for subject in subjects]
        rows = [Row([title, *(each[title] for each in totals)]) for title in totals[0]]
        colours = {call: subject.colours[call] for subject in subjects for call in subject.runs}
        rows += [
            Row([call, *(self._call(each, call) for each in subjects)], colour) for call, colour in colours.items()
        ]
        return Table(["predicted", *names], rows)

    def _totals(self, subject: PlanView) -> dict[str, str]:
        prediction = subject.prediction
        return {
            "step": seconds(prediction.step_s),
            "over the first": f"{prediction.step_s / self._first_s:.2f}x",
            "fits": "yes" if prediction.fits else "NO",
            "peak GiB": f"{prediction.peak_memory_gib:,.1f} of {prediction.memory_limit_gib:,.1f}",
            "devices": f"{subject.job.cluster.devices:,} x {subject.job.cluster.device_name}",
            "reallocation": seconds(prediction.reallocation_s),
            "idle": f"{subject.device_time['idle']:.0%}",
        }

    def _call(self, subject: PlanView, name: str) -> str:
        """With those of its options that not all the plans have."""
        if name not in subject.runs:
            return ""
        everyones = [options_of(each.placements[name]) for each in self._subjects.values() if name in each.runs]
        layout, time = subject.runs[name].layout, seconds(subject.prediction.calls[name].time_s)
        own = [note for note in options_of(subject.placements[name]) if not all(note in notes for notes in everyones)]
        return "\n".join(
            [f"{time} on {describe_mesh(layout.mesh)}", f"dp{layout.dp} tp{layout.tp} pp{layout.pp}", *own]
        )
