"""Shows a sweep's results as a table, a few sentences and a figure."""

import io
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from realplan.planner.errors import InputError
from realplan.planner.io.files import check_writable, write_bytes
from realplan.planner.report.blocks import Block, Paragraph, Picture, Row, Table, View
from realplan.planner.report.drawing import draw_sweep
from realplan.planner.report.sweep_point import Point as Point
from realplan.planner.report.terminal import seconds

if TYPE_CHECKING:
    from realplan.planner.report.figures.canvas import Canvas

FIGURE_SUFFIXES = (".png", ".svg", ".pdf")


@dataclass(frozen=True, repr=False)
class Sweep(View):
    """Holds the results of a sweep. Get one from `realplan.sweep`."""

    keys: tuple[str, ...]
    points: tuple[Point, ...]

    def to_dict(self) -> dict[str, Any]:
        names = (
            *("setting", "devices", "step_s", "lower_bound_s", "tokens_per_device_s", "device_hours_per_step"),
            *("static_s", "reallocation_gain"),
        )
        points = [{"fits": bool(p.step_s)} | {name: getattr(p, name) for name in names} for p in self.points]
        return {"keys": list(self.keys), "points": points, "findings": self.findings()}

    def to_records(self) -> list[dict[str, Any]]:
        """Return a record for each point, with a column for each key."""
        return [point.pop("setting") | point for point in self.to_dict()["points"]]

    def findings(self) -> list[str]:
        fitting, keys = [point for point in self.points if point.step_s], ", ".join(self.keys)
        if not fitting:
            return ["Nothing fits at any point."]
        findings = []
        if len({point.devices for point in self.points}) > 1:
            cheapest = min(fitting, key=lambda point: point.device_hours_per_step or 0)
            fewest = min(point.devices for point in fitting)
            findings.append(
                f"The fewest devices that fit are {fewest:,}; {cheapest.devices:,} take the fewest device-hours."
            )
        turns = [pair for pair in pairwise(fitting) if pair[0].reallocation_pays != pair[1].reallocation_pays]
        if len(self.keys) == 1:
            for pair in turns:
                idle, paying = sorted(pair, key=lambda point: point.reallocation_pays)
                findings.append(f"Reallocation gains over 1% at {keys}={paying.label}, and no longer at {idle.label}.")
        if not turns:
            findings.append(f"Reallocation gains over 1% at {'every' if fitting[0].reallocation_pays else 'no'} point.")
        return findings

    def figure(self) -> "Canvas":
        return draw_sweep(self.keys, self.points)

    def _blocks(self) -> list[Block]:
        titles = ("devices", "predicted\nstep", "tokens/s\na device", "device-h\na step", "static\nplan", "gain")
        table = Table(
            (",\n".join(key.replace(".", ".\n") for key in self.keys), *titles),
            [Row(_cells(point)) for point in self.points],
        )
        return [table, *map(Paragraph, self.findings()), Picture("The sweep", self.figure)]

    def save_figure(self, path: Path) -> None:
        image = io.BytesIO()
        self.figure().savefig(image, format=path.suffix[1:].lower(), dpi=110)
        write_bytes(path, image.getvalue())


def _cells(point: Point) -> list[str]:
    cells = [point.label, f"{point.devices:,}"]
    if not point.step_s:
        return [*cells, "no fit"]
    cells += [seconds(point.step_s), f"{point.tokens_per_device_s:,.0f}", f"{point.device_hours_per_step:.3g}"]
    return cells + ([seconds(point.static_s), f"{point.reallocation_gain:.2f}x"] if point.static_s else ["no fit"])


def check_figure_destination(path: Path) -> None:
    if path.suffix.lower() not in FIGURE_SUFFIXES:
        raise InputError(f"{path}: a figure's name must end in one of {', '.join(FIGURE_SUFFIXES)}")
    check_writable(path)
