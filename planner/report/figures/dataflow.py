"""Draws the calls of a step, and the keys that pass between them."""

import textwrap

import networkx as nx
from matplotlib.patches import FancyArrowPatch, Rectangle
from matplotlib.path import Path

from realplan.planner.report.figures.canvas import (
    CHARACTER_IN,
    FONT_PT,
    LINE_IN,
    OUTLINE,
    Canvas,
    label,
    new_canvas,
    write,
)
from realplan.planner.report.plan_view import PlanView

_GAP_IN, _ROW_GAP_IN = 1.1, 0.25


def dataflow(view: PlanView) -> Canvas:
    """Draw a column for each depth. Both axes count inches, and arrows that skip a column pass below it."""
    flow = view.job.dataflow
    columns = [sorted(names, key=flow.names.index) for names in nx.topological_generations(flow.graph)]
    texts = {name: _text(view, name) for name in flow.names}
    width = 0.2 + CHARACTER_IN * max(len(line) for lines in texts.values() for line in lines)
    height = 0.15 + LINE_IN * max(map(len, texts.values()))
    deepest = max(map(len, columns))
    depths = {name: depth for depth, names in enumerate(columns) for name in names}
    corners = {
        name: (depth * (width + _GAP_IN), (row + (deepest - len(names)) / 2) * (height + _ROW_GAP_IN))
        for depth, names in enumerate(columns)
        for row, name in enumerate(names)
    }
    skipping = list(dict.fromkeys(a for a, b in flow.graph.edges if depths[b] > depths[a] + 1))
    floor = deepest * (height + _ROW_GAP_IN)
    right, bottom = max(4.5, len(columns) * (width + _GAP_IN) - _GAP_IN), floor + 0.12 * len(skipping)

    figure = new_canvas(bottom + 0.5, right + 0.3)
    axes = figure.subplots()
    for name, (x, y) in corners.items():
        axes.add_patch(Rectangle((x, y), width, height, facecolor=view.colours[name], **OUTLINE))
        write(axes, x + width / 2, y + 0.16, name, weight="bold", fontsize=FONT_PT - 0.5)
        write(axes, x + width / 2, y + 0.08 + LINE_IN, "\n".join(texts[name][1:]), va="top")
    for producer, consumer in flow.graph.edges:
        (x0, y0), (x1, y1) = corners[producer], corners[consumer]
        feeding = sorted(flow.graph.predecessors(consumer), key=lambda name: (-depths[name], corners[name][1]))
        start, end = (
            (x0 + width, y0 + height / 2),
            (x1, y1 + height * (feeding.index(producer) + 1) / (len(feeding) + 1)),
        )
        points = [start, end]
        if depths[consumer] > depths[producer] + 1:
            below = floor + 0.12 * skipping.index(producer) - 0.1
            points[1:1] = [(start[0] + 0.6 * _GAP_IN, below), (x1 - 0.8 * _GAP_IN, below), (x1 - 0.25, end[1])]
        axes.add_patch(FancyArrowPatch(path=Path(points), arrowstyle="-|>", mutation_scale=9, color="#444", lw=0.8))
    axes.set(xlim=(-0.03, right + 0.03), ylim=(bottom, -0.03))
    label(axes, "The calls of a step, and the keys that each makes")
    axes.set_axis_off()
    return figure


def _text(view: PlanView, name: str) -> list[str]:
    run = view.runs[name]
    made = ", ".join(key.name for key in run.call.outputs) or "new weights"
    return [name, f"on {run.layout}", *textwrap.wrap(f"makes {made}", 26)]
