"""Draws what the devices' time and the fullest one's memory go to."""

import numpy as np
from matplotlib.ticker import PercentFormatter

from realplan.planner.cost.step.rounding import rough_gib
from realplan.planner.program.instructions import Run
from realplan.planner.report.analysis.holdings import OVERHEAD
from realplan.planner.report.figures.canvas import (
    GREYS,
    LINE_IN,
    OUTLINE,
    WIDTH_IN,
    Canvas,
    Style,
    label,
    new_canvas,
    paler,
    that_fits,
    write,
)
from realplan.planner.report.plan_view import USE_LABELS, PlanView
from realplan.planner.spec.call_entry import PARTS
from realplan.planner.units import GIB

_PART_STYLES = {"weights": (0.0, ""), "gradients": (0.35, "///"), "optimizer": (0.65, "...")}
_ANY_MODEL = "#f3ecd9"


def device_time(view: PlanView) -> Canvas:
    bars = {"whole step": view.device_time} | {name: each.shares for name, each in view.breakdowns.items()}
    figure = new_canvas(0.9 + 0.32 * len(bars))
    axes, key = figure.subplots(), {}
    for row, (name, shares) in enumerate(bars.items()):
        left = 0.0
        for use, share in shares.items():
            if share < 1e-4:
                continue
            key[USE_LABELS.get(use, use)] = style = GREYS.get(use, {"facecolor": _ANY_MODEL})
            if use == "compute":
                style = {"facecolor": view.colours.get(name, _ANY_MODEL)}
            axes.barh(row, share, left=left, height=0.75, **(OUTLINE | style))
            if share >= 0.05:
                plate = {"facecolor": "white", "linewidth": 0, "pad": 1} if use != "compute" else None
                write(axes, left + share / 2, row, f"{share:.0%}", bbox=plate)
            left += share
    axes.set_yticks(range(len(bars)), bars)
    axes.set(xlim=(0, 1.001), ylim=(len(bars) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    label(axes, "Predicted use of the devices' time, in the step and in each call")
    figure.add_key({"compute or decoding (coloured)": key.pop("compute", {"facecolor": _ANY_MODEL})} | key)
    return figure


def memory(view: PlanView) -> Canvas:
    holdings, prediction = view.holdings, view.prediction
    holders = {holder for holding in holdings for holder in holding.size_bytes}
    parts = {f"{model} {part}": (model, part) for model in view.job.dataflow.models for part in PARTS}
    styles: dict[str, Style] = {OVERHEAD: {"facecolor": "#e4e4e4"}}
    for holder, (model, part) in parts.items():
        if holder in holders:
            whiteness, hatch = _PART_STYLES[part]
            styles[holder] = {"facecolor": paler(view.colours[model], whiteness), "hatch": hatch}
    for holder in sorted(holders - styles.keys()):
        styles[holder] = {"facecolor": "#8c8c8c", "hatch": "" if holder == "activations" else "xx"}

    figure = new_canvas(3.8)
    axes, limit_gib = figure.subplots(), prediction.memory_limit_gib
    edges_s = [*(holding.start_s for holding in holdings), holdings[-1].end_s]
    below = np.zeros(len(holdings))
    for holder, style in styles.items():
        above = below + [holding.size_bytes.get(holder, 0.0) / GIB for holding in holdings]
        axes.stairs(above, edges_s, baseline=below, fill=True, edgecolor=OUTLINE["edgecolor"], linewidth=0, **style)
        below = above

    peak_gib, span_s = max(below.max(), prediction.peak_memory_gib), edges_s[-1] - edges_s[0]
    # A limit far above the peak would flatten the figure.
    top_gib = max(peak_gib, limit_gib) if limit_gib < 2 * peak_gib else peak_gib
    axes.axhline(limit_gib, color="black", gapcolor="white", linestyle="--", linewidth=1.5)
    for span in view.spans:
        if isinstance(run := span.instruction, Run) and prediction.peak.device in run.layout.mesh:
            height = 0.08 * top_gib / len(run.members)
            for index, member in enumerate(run.members):
                bottom, style = 1.045 * top_gib + index * height, {"color": view.colours[member.call.name]}
                axes.barh(bottom, span.time_s, height, span.start_s, align="edge", linewidth=0, **style)
            axes.barh(1.085 * top_gib, span.time_s, 0.08 * top_gib, span.start_s, fill=False, **OUTLINE)
            text = that_fits([run.label, run.call.verb], span.time_s / span_s * (WIDTH_IN - 0.8), LINE_IN)
            write(axes, (span.start_s + span.end_s) / 2, 1.085 * top_gib, text)
    axes.set(xlim=(edges_s[0], edges_s[-1]), ylim=(0, 1.13 * top_gib))
    limit = f"{'the dashed' if limit_gib <= top_gib else 'a'} limit of {rough_gib(limit_gib)} GiB"
    title = f"Predicted memory of the fullest device ({prediction.peak.device})"
    label(axes, f"{title}: a peak of {rough_gib(peak_gib)} GiB, with {limit}", "seconds", "GiB")
    figure.add_key(styles)
    return figure
