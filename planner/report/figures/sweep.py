"""Draws a sweep: its first key along each panel, and a line for each value of the others."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, product
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from realplan.planner.report.cheapest import Choice
from realplan.planner.report.figures.canvas import Canvas, Style, label, literal, new_canvas, shortened, write
from realplan.planner.report.sweep_point import Point, are_upper_bounds, label_of

# Black, and then Okabe and Ito's palette.
_COLOURS = ("#222222", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "o^Dv"
_STATIC: Style = {"marker": "s", "linestyle": "--", "color": "#999999"}
_DEADLINE: Style = {"linestyle": ":", "color": "#777777"}
_CHEAPEST: Style = {"marker": "o", "markersize": 14, "fillstyle": "none", "linestyle": "", "color": "#222222"}
_MOST_TICKS = 8


class _Panel(NamedTuple):
    title: str
    # An attribute of a point.
    quantity: str
    has_range: bool = False


_STEP = _Panel("Predicted step (s), with its range", "step_s", has_range=True)
_GAIN = _Panel("Gain from reallocation (static step / step)", "reallocation_gain")
_LEVER_GAIN = _Panel("Predicted gain (plain step / step)", "gain")
_HOURS = _Panel("Predicted run (h), with its range", "run_hours", has_range=True)
_COST = _Panel("Predicted cost, with its range", "run_cost", has_range=True)
_TOKENS = _Panel("Tokens a second a device", "tokens_per_device_s")
_DEVICE_HOURS = _Panel("Device-hours a step", "device_hours_per_step")


def sweep(keys: Sequence[str], points: Sequence[Point], deadline_hours: float | None) -> Canvas:
    places = list(dict.fromkeys(repr(point.setting[keys[0]]) for point in points))
    lines: dict[str, list[Point]] = defaultdict(list)
    for point in points:
        lines[_line_of(keys, point)].append(point)
    styles: list[Style] = [{"marker": m, "color": c} for (m, c), _ in zip(cycle(product(_MARKERS, _COLOURS)), lines)]
    key = [
        Line2D([], [], label=_name(keys, line[0]), **style) for line, style in zip(lines.values(), styles, strict=True)
    ]

    def column(point: Point) -> int:
        return places.index(repr(point.setting[keys[0]]))

    def place(point: Point) -> float:
        """Set the lines a little apart, so that their ranges do not hide each other."""
        from_middle = list(lines).index(_line_of(keys, point)) - (len(lines) - 1) / 2
        return column(point) + from_middle * min(0.08, 0.5 / len(lines))

    empty = [panel for panel in (_GAIN, _HOURS, _COST) if not any(getattr(point, panel.quantity) for point in points)]
    panels = [panel for panel in (_STEP, _GAIN, _TOKENS, _DEVICE_HOURS, _HOURS, _COST) if panel not in empty]
    aged = any(point.gain and point.rollouts.mean_age for point in points)
    if any(point.gain for point in points):
        panels = [_STEP, _LEVER_GAIN, *(panel for panel in panels if panel not in (_STEP, _GAIN))]
    rows = math.ceil((len(panels) + 2 * aged) / 2)
    figure = new_canvas(2.7 * rows)
    grid = figure.add_gridspec(rows, 2)
    axes_of = {panel: figure.add_subplot(grid[number]) for number, panel in enumerate(panels, start=2 * aged)}
    if aged:
        _gain_against_age(figure.add_subplot(grid[0, :]), keys[0], list(lines.values()), styles)
    for panel, axes in axes_of.items():
        for line, style in zip(lines.values(), styles, strict=True):
            _draw(axes, panel, [place(point) for point in line], line, style)
    if len(lines) == 1 and any(point.static_s for point in points):
        static_s = [point.static_s or math.nan for point in points]
        key += axes_of[_STEP].plot([place(point) for point in points], static_s, label="best static plan", **_STATIC)
    if deadline_hours and _HOURS in axes_of:
        key.append(axes_of[_HOURS].axhline(deadline_hours, label=f"the deadline, {deadline_hours:g} h", **_DEADLINE))
    panel = _COST if _COST in axes_of else _HOURS
    if (cheapest := Choice(points, deadline_hours).cheapest) and (value := getattr(cheapest, panel.quantity)):
        name = "the cheapest within the deadline" if deadline_hours else "the cheapest"
        key += axes_of[panel].plot([place(cheapest)], [value], label=name, **_CHEAPEST)

    columns = [[point for point in points if column(point) == index] for index in range(len(places))]
    for panel, axes in axes_of.items():
        _frame(axes, panel, keys[0], columns)
    figure.add_handles(key)
    return figure


def _gain_against_age(axes: Axes, key: str, lines: Sequence[Sequence[Point]], styles: Sequence[Style]) -> None:
    """Draw each line's points in the order of their age, and name those that have room by their first key."""
    for line, style in zip(lines, styles, strict=True):
        aged = sorted((point.rollouts.mean_age or 0, point.gain) for point in line if point.gain)
        axes.plot(*zip(*aged, strict=True), zorder=3, **style)
    axes.axhline(1, color=_STATIC["color"], linestyle="--")
    axes.margins(0.06, 0.2)
    named: list[tuple[float, float]] = []
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    for point in (point for line in lines for point in line if point.gain):
        x, y = ((point.rollouts.mean_age or 0) - left) / (right - left), ((point.gain or 0) - bottom) / (top - bottom)
        if all(abs(x - other_x) > 0.06 or abs(y - other_y) > 0.09 for other_x, other_y in named):
            named.append((x, y))
            text = literal(shortened(label_of(point.setting[key]), 7))
            write(axes, x, y + 0.08, text, transform=axes.transAxes)
    axes.grid(alpha=0.3)
    label(axes, f"Predicted gain against age, at each {key}", "mean age of a trained token, in versions of the weights")


def _line_of(keys: Sequence[str], point: Point) -> str:
    return repr([point.setting[key] for key in keys[1:]])


def _name(keys: Sequence[str], point: Point) -> str:
    settings = ", ".join(f"{key}={shortened(label_of(point.setting[key]), 32)}" for key in keys[1:])
    return literal(shortened(settings, 100)) or "searched plan"


def _draw(axes: Axes, panel: _Panel, places: list[float], line: Sequence[Point], style: Style) -> None:
    values = [getattr(point, panel.quantity) or math.nan for point in line]
    axes.plot(places, values, zorder=3, **style)
    if panel.has_range:
        for place, value, point in zip(places, values, line, strict=True):
            if point.view:
                low, high, _ = point.prediction.uncertainty
                axes.vlines(place, low * value, high * value, color=style["color"], linewidth=5, alpha=0.25)


def _frame(axes: Axes, panel: _Panel, key: str, columns: Sequence[Sequence[Point]]) -> None:
    """Scale and label a panel. `columns` has the points at each value of the first key."""
    labels = [literal(shortened(label_of(column[0].setting[key]), 24)) for column in columns]
    ticks = range(0, len(labels), math.ceil(len(labels) / _MOST_TICKS))
    slant: Style = {"rotation": 35, "ha": "right"} if len(ticks) * (max(map(len, labels)) + 1) > 48 else {}
    for tick in ticks:
        if not any(point.step_s for point in columns[tick]):
            cause = "too tight" if any(point.lacks_margin for point in columns[tick]) else "nothing fits"
            write(axes, tick, 0.5, cause, rotation=90, transform=axes.get_xaxis_transform())
    axes.set_xticks(ticks, [labels[tick] for tick in ticks], **slant)
    axes.set(xlim=(-0.5, len(labels) - 0.5), ylim=(0, 1.1 * axes.get_ylim()[1]))
    if panel in (_GAIN, _LEVER_GAIN):
        gains = [getattr(point, panel.quantity) or 1 for column in columns for point in column]
        axes.axhline(1, color=_STATIC["color"], linestyle="--")
        axes.set_ylim(0.97 * min(1, *gains), 1.03 * max(gains))
    axes.grid(alpha=0.3)
    is_bound = panel.has_range and are_upper_bounds(point for column in columns for point in column)
    label(axes, f"{panel.title}: an upper bound" if is_bound else panel.title, key)
