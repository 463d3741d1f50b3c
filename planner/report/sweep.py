"""Shows a sweep's results as tables, a few sentences and a figure."""

import io
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from realplan.planner.cost.step.rounding import rough, rough_seconds
from realplan.planner.errors import InputError
from realplan.planner.io.files import check_writable, write_bytes
from realplan.planner.report.blocks import Block, Paragraph, Picture, Row, Table, View
from realplan.planner.report.cheapest import Choice
from realplan.planner.report.drawing import draw_sweep
from realplan.planner.report.givens import assumed_hardware, assumed_shares, model_table, price_source
from realplan.planner.report.headline import explain_ranges, with_range
from realplan.planner.report.records import flattened
from realplan.planner.report.sweep_point import Point as Point
from realplan.planner.report.sweep_point import are_upper_bounds
from realplan.planner.report.sweep_rollouts import on_ages, rollouts_table
from realplan.planner.report.terminal import listed

if TYPE_CHECKING:
    from realplan.planner.report.figures.canvas import Canvas

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")
_LONGEST_TITLE = 14


@dataclass(frozen=True, repr=False)
class Sweep(View):
    """Holds the results of a sweep. Get one from `realplan.sweep`."""

    keys: tuple[str, ...]
    points: tuple[Point, ...]
    deadline_hours: float | None = None

    @property
    def cheapest(self) -> Point | None:
        """Return the point whose run costs the least, of those predicted to meet the deadline if there is one."""
        return self._choice.cheapest

    def to_dict(self) -> dict[str, Any]:
        choice = self._choice
        return {
            "keys": list(self.keys),
            "points": [self._point_dict(point) for point in self.points],
            "deadline_hours": self.deadline_hours,
            "cheapest": choice.cheapest and self._point_dict(choice.cheapest),
            "cheapest_safe": choice.cheapest_safe and self._point_dict(choice.cheapest_safe),
            "findings": self.findings(),
        }

    def to_records(self) -> list[dict[str, Any]]:
        """Return a record for each point, with a column for each key."""
        return [point.pop("setting") | flattened(point) for point in self.to_dict()["points"]]

    def findings(self) -> list[str]:
        fitting = [point for point in self.points if point.step_s]
        if not fitting:
            opening = "No point has a plan" if self._on_margin() else "Nothing fits at any point"
            return [opening + (", so none meets the deadline." if self.deadline_hours else "."), *self._on_margin()]
        findings = [*self._choice.findings(), *self._on_margin(), *on_ages(fitting)]
        if len({point.devices for point in self.points}) > 1:
            findings += _on_sizes(fitting)
        return findings + self._on_reallocation([point for point in fitting if point.is_native])

    def figure(self) -> "Canvas":
        return draw_sweep(self.keys, self.points, self.deadline_hours)

    @property
    def _choice(self) -> Choice:
        return Choice(self.points, self.deadline_hours)

    def _point_dict(self, point: Point) -> dict[str, Any]:
        verdicts = {
            "meets_deadline": self._choice.meets(point),
            "safely_meets_deadline": self._choice.safely_meets(point),
        }
        return point.to_dict() | (verdicts if self.deadline_hours else dict.fromkeys(verdicts))

    def _on_margin(self) -> list[str]:
        tight = "; ".join(point.label for point in self.points if point.lacks_margin)
        return [f"Left out, because a plan fits only with a lower cluster.memory_margin: {tight}."] if tight else []

    def _on_reallocation(self, points: list[Point]) -> list[str]:
        turns = [pair for pair in pairwise(points) if pair[0].reallocation_pays != pair[1].reallocation_pays]
        if points and not turns:
            return [f"Reallocation gains over 1% at {'every' if points[0].reallocation_pays else 'no'} point."]
        if len(self.keys) > 1:
            return []
        if len(turns) > 1:
            labels = listed([point.label for point in points if point.reallocation_pays])
            return [f"Reallocation gains over 1% only at {self.keys[0]}={labels}."]
        return [
            f"Reallocation gains over 1% at {self.keys[0]}={paying.label}, and no longer at {idle.label}."
            for idle, paying in (sorted(pair, key=lambda point: point.reallocation_pays) for pair in turns)
        ]

    def _blocks(self) -> list[Block]:
        views = [point.view for point in self.points if point.view]
        blocks: list[Block] = [self._steps_table(), *rollouts_table(self._keys_title, self.points)]
        blocks += [self._runs_table()] if self._choice.runs else []
        blocks += map(Paragraph, self.findings())
        if close := [point.label for point in self.points if point.view and point.prediction.near_memory_limit]:
            warning = f"Close to the memory limit, so that a real run may run out, at: {'; '.join(close)}."
            blocks.append(Paragraph(warning, "alarm"))
        if views:
            notes = [explain_ranges(view.prediction for view in views), *map(assumed_hardware, views)]
            notes += [price_source(view) for view in views if view.costs.profile]
            notes += assumptions if len(assumptions := [*{assumed_shares(view) for view in views} - {""}]) == 1 else []
            blocks += [*map(Paragraph, filter(None, dict.fromkeys(notes))), model_table(views)]
        return [*blocks, Picture("The sweep", self.figure)]

    @property
    def _keys_title(self) -> str:
        return ",\n".join(map(_broken, self.keys))

    def _steps_table(self) -> Table:
        step = "predicted step,\nan upper bound" if are_upper_bounds(self.points) else "predicted step"
        titles = [self._keys_title, "devices", step, "tokens/s\na device", "device-h\na step"]
        if any(point.is_native for point in self.points):
            titles += ["static\nplan", "gain\non it" if any(point.gain for point in self.points) else "gain"]
        return Table(titles, [Row(_step_cells(point)) for point in self.points])

    def _runs_table(self) -> Table:
        choice = self._choice
        columns = {
            self._keys_title: [point.label for point in choice.runs],
            "predicted run": [choice.hours(point) for point in choice.runs],
        }
        if any(point.run_cost for point in choice.runs):
            columns["cost"] = [_ranged(point, point.run_cost) for point in choice.runs]
        if self.deadline_hours:
            columns[f"within\n{self.deadline_hours:g} h"] = [choice.verdict(point) for point in choice.runs]
        return Table(list(columns), [Row(cells) for cells in zip(*columns.values(), strict=True)])

    def save_figure(self, path: Path) -> None:
        image = io.BytesIO()
        self.figure().savefig(image, format=path.suffix[1:].lower(), dpi=110)
        write_bytes(path, image.getvalue())


def _broken(key: str) -> str:
    """Break a long key after its dots, and a part that is still too long after its underscores."""
    parts = key.replace(".", ".\n").split("\n") if len(key) > _LONGEST_TITLE else [key]
    return "\n".join(part.replace("_", "_\n") if len(part) > _LONGEST_TITLE else part for part in parts)


def _on_sizes(fitting: list[Point]) -> Iterator[str]:
    """Name the smallest and the thriftiest size. Devices of different types do not compare, so each has its own."""
    by_device: dict[str, list[Point]] = defaultdict(list)
    for point in fitting:
        by_device[point.view.job.cluster.device_name if point.view else ""].append(point)
    for device, points in by_device.items():
        thriftiest = min(points, key=lambda point: point.device_hours_per_step or 0).devices
        fewest = min(point.devices for point in points)
        opening = f"Of those swept on {device}" if len(by_device) > 1 else "Of those swept"
        yield f"{opening}, the fewest devices that fit are {fewest:,}; {thriftiest:,} take the fewest device-hours."


def _step_cells(point: Point) -> list[str]:
    cells = [point.label, f"{point.devices:,}"]
    if not point.step_s:
        return [*cells, "too tight" if point.lacks_margin else "no fit"]
    cells += [_ranged(point, point.step_s, "s"), rough(point.tokens_per_device_s or 0)]
    cells.append(rough(point.device_hours_per_step or 0))
    if point.static_s:
        return [*cells, rough_seconds(point.static_s), f"{point.reallocation_gain:.2f}x"]
    return [*cells, "no fit"] if point.is_native else cells


def _ranged(point: Point, value: float | None, unit: str = "") -> str:
    return with_range(value, point.prediction.uncertainty, unit) if value else ""


def check_figure_destination(path: Path) -> None:
    if path.suffix.lower() not in FIGURE_SUFFIXES:
        raise InputError(f"{path}: a figure's name must end in one of {', '.join(FIGURE_SUFFIXES)}")
    check_writable(path)
