"""Draws which devices send weights to which."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import MaxNLocator

from realplan.planner.program.instructions import StartReallocation
from realplan.planner.report.analysis.traffic import traffic_of
from realplan.planner.report.figures.canvas import FONT_PT, WIDTH_IN, Canvas, darker, label, new_canvas, paler, write
from realplan.planner.report.plan_view import PlanView, degrees_of
from realplan.planner.report.terminal import gibibytes
from realplan.planner.units import GIB

# On a larger mesh a cell stands for several devices, so that it stays visible.
_MOST_CELLS, _MOST_NUMBERED = 128, 6


def transfers(view: PlanView) -> Canvas:
    reallocations = view.reallocations
    columns = min(2, len(reallocations))
    rows = -(-len(reallocations) // columns)
    figure = new_canvas(4.6 * rows, WIDTH_IN if columns == 2 else 0.6 * WIDTH_IN)
    for index, reallocation in enumerate(reallocations, start=1):
        _draw(figure.add_subplot(rows, columns, index), view, reallocation)
    return figure


def _draw(axes: Axes, view: PlanView, reallocation: StartReallocation) -> None:
    job, model, old, new = (
        view.job,
        reallocation.source.model,
        reallocation.source.layout,
        reallocation.target.layout,
    )
    traffic = traffic_of(job.shapes[model], old, new, job.cluster.domain_devices, reallocation.adapters_only)
    senders, receivers = np.array(list(traffic)).T
    gib = np.array(list(traffic.values()), float) * job.value_bytes / GIB
    group = -(-max(len(old.mesh), len(new.mesh)) // _MOST_CELLS)
    x, y = (np.arange(mesh.start, mesh.stop + group, group) - 0.5 for mesh in (new.mesh, old.mesh))
    cells = np.histogram2d(senders, receivers, (y, x), weights=gib)[0]

    colour = view.colours[model]
    shades = LinearSegmentedColormap.from_list(model, [paler(colour, 0.65), colour, darker(colour, 0.6)])
    image = axes.pcolormesh(x, y, np.ma.masked_equal(cells, 0), cmap=shades, vmin=0)
    if max(cells.shape) <= _MOST_NUMBERED:
        image.set(edgecolor="white", linewidth=2)
        for row, column in np.argwhere(cells):
            ink = "white" if cells[row, column] > 0.7 * cells.max() else "black"
            write(axes, new.mesh[column], old.mesh[row], f"{cells[row, column]:.3g}", color=ink)
    bar = axes.figure.colorbar(image, ax=axes)
    bar.set_label("GiB" if group == 1 else f"GiB between groups of {group} devices", size=FONT_PT)
    bar.ax.tick_params(labelsize=FONT_PT)
    axes.invert_yaxis()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1, steps=[1, 2, 4, 8, 10]))
    kept = senders == receivers
    sent, copied = gibibytes(gib[~kept].sum()), gibibytes(gib[kept].sum())
    is_for_tail = any(run.paused_in == old and run.copy == reallocation.target for run in view.program.runs)
    moved = "Adapters" if reallocation.adapters_only else "Weights"
    title = f"{moved} of the {model}{', for the tail' * is_for_tail}\n{sent} sent, {copied} copied in place"
    label(axes, title, f"receiving device ({degrees_of(new)})", f"sending device ({degrees_of(old)})")
