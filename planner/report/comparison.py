"""Shows plans side by side."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.report.blocks import Block, Paragraph, Picture, Row, Table, View
from realplan.planner.report.drawing import draw_comparison
from realplan.planner.report.givens import assumed_hardware, model_table
from realplan.planner.report.headline import describe_step, explain_ranges, fullness, memory_warnings, with_range
from realplan.planner.report.overview import options_of
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.records import Record, flattened
from realplan.planner.report.rollout_cells import rollout_cells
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
                **flattened(view.prediction.to_dict()),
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
        warnings = [
            Paragraph(f"{name}: {warning}", "alarm")
            for name, view in self._views.items()
            for warning in memory_warnings(view.prediction)
        ]
        views = list(self._views.values())
        notes = [explain_ranges(view.prediction for view in views), *dict.fromkeys(map(assumed_hardware, views))]
        timelines = Picture("The plans' timelines", self.figure)
        return [*tables, *warnings, *map(Paragraph, filter(None, notes)), model_table(views), timelines]

    def _table(self, names: list[str]) -> Table:
        views = [self._views[name] for name in names]
        totals = [self._totals(view) for view in views]
        filled = [title for title in totals[0] if any(each[title] for each in totals)]
        rows = [Row([title, *(each[title] for each in totals)]) for title in filled]
        colours = {call: view.colours[call] for view in views for call in view.runs}
        rows += [Row([call, *(self._call(each, call) for each in views)], colour) for call, colour in colours.items()]
        return Table(["predicted", *names], rows)

    def _totals(self, view: PlanView) -> dict[str, str]:
        prediction = view.prediction

        def ranged(value: float | None, unit: str = "") -> str:
            return with_range(value, prediction.uncertainty, unit, separator="\n") if value else ""

        return {
            "step": describe_step(prediction, separator="\n"),
            "over the first": f"{prediction.step_s / self._first_s:.2f}x",
            "run": ranged(prediction.run_hours, "h"),
            "cost of the run": ranged(prediction.run_cost),
            "fits": "barely" if prediction.near_memory_limit else "yes" if prediction.fits else "NO",
            "peak": fullness(prediction),
            "devices": f"{view.job.cluster.devices:,} x {view.job.cluster.device_name}",
            "reallocation": rough_seconds(prediction.reallocation_s),
            "idle": f"{view.device_time['idle']:.0%}",
            **rollout_cells(prediction.rollouts._asdict()),
        }

    def _call(self, view: PlanView, name: str) -> str:
        """Describe one call, with those of its options that not all the plans have."""
        if name not in view.runs:
            return ""
        everyones = [options_of(each.placements[name]) for each in self._views.values() if name in each.runs]
        layout, time = view.runs[name].layout, rough_seconds(view.prediction.calls[name].time_s)
        differing = [
            note for note in options_of(view.placements[name]) if not all(note in notes for notes in everyones)
        ]
        return "\n".join(
            [f"{time} on {describe_mesh(layout.mesh)}", f"dp{layout.dp} tp{layout.tp} pp{layout.pp}", *differing]
        )
