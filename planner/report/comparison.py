"""Shows plans side by side."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from realplan.planner.report.blocks import Block, Picture, Row, Table, View
from realplan.planner.report.drawing import draw_comparison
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
    """Shows plans side by side. Get one from `realplan.compare`."""

    def __init__(self, views: Mapping[str, PlanView]) -> None:
        self._views = dict(views)
        self._first_s = next(iter(views.values())).prediction.step_s

    def to_records(self) -> list[Record]:
        """Return a record for each plan."""
        return [
            {
                "plan": name,
                "devices": view.job.cluster.devices,
                **{key: value for key, value in view.prediction.to_dict().items() if key != "calls"},
                **{f"{call}_s": each.time_s for call, each in view.prediction.calls.items()},
            }
            for name, view in self._views.items()
        ]

    def figure(self) -> "Canvas":
        """Draw the plans' timelines, on one axis of time."""
        return draw_comparison(self._views)

    def _blocks(self) -> list[Block]:
        names = list(self._views)
        tables = [self._table(names[first : first + _PLANS_A_TABLE]) for first in range(0, len(names), _PLANS_A_TABLE)]
        return [*tables, Picture("The plans' timelines", self.figure)]

    def _table(self, names: list[str]) -> Table:
        views = [self._views[name] for name in names]
        totals = [self._totals(view) for view in views]
        rows = [Row([title, *(each[title] for each in totals)]) for title in totals[0]]
        colours = {call: view.colours[call] for view in views for call in view.runs}
        rows += [Row([call, *(self._call(each, call) for each in views)], colour) for call, colour in colours.items()]
        return Table(["predicted", *names], rows)

    def _totals(self, view: PlanView) -> dict[str, str]:
        prediction = view.prediction
        return {
            "step": seconds(prediction.step_s),
            "over the first": f"{prediction.step_s / self._first_s:.2f}x",
            "fits": "yes" if prediction.fits else "NO",
            "peak GiB": f"{prediction.peak_memory_gib:,.1f} of {prediction.memory_limit_gib:,.1f}",
            "devices": f"{view.job.cluster.devices:,} x {view.job.cluster.device_name}",
            "reallocation": seconds(prediction.reallocation_s),
            "idle": f"{view.device_time['idle']:.0%}",
        }

    def _call(self, view: PlanView, name: str) -> str:
        """Describe one call, with those of its options that not all the plans have."""
        if name not in view.runs:
            return ""
        everyones = [options_of(each.placements[name]) for each in self._views.values() if name in each.runs]
        layout, time = view.runs[name].layout, seconds(view.prediction.calls[name].time_s)
        differing = [
            note for note in options_of(view.placements[name]) if not all(note in notes for notes in everyones)
        ]
        return "\n".join(
            [f"{time} on {describe_mesh(layout.mesh)}", f"dp{layout.dp} tp{layout.tp} pp{layout.pp}", *differing]
        )
