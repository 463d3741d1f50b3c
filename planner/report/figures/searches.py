"""Draws a search's convergence, its baselines, and a sweep of searches."""

from collections.abc import Sequence

from matplotlib.ticker import EngFormatter

from realplan.planner.report.figures.canvas import (
    FONT_PT,
    OUTLINE,
    Canvas,
    Style,
    label,
    literal,
    new_canvas,
    shortened,
    write,
)
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.search_summary import Progress, percent_above
from realplan.planner.report.sweep_point import Point
from realplan.planner.report.terminal import seconds

_OURS, _OTHERS = "#222222", "#999999"
_BELOW: Style = {"loc": "outside lower center", "ncols": 2, "frameon": False, "fontsize": FONT_PT}


def convergence(view: PlanView) -> Canvas:
    search, step_s = view.required_search(), view.prediction.step_s
    history = [*search.history, Progress(search.plans_evaluated, *(search.unfused or (step_s, search.lower_bound_s)))]
    without = " without fusion" if search.unfused else ""
    figure = new_canvas(3.4)
    axes = figure.subplots()
    tried, best_s, bounds_s = zip(*history, strict=True)
    axes.step(tried, best_s, ".-", where="post", color=_OURS, label=f"the best plan so far{without}")
    axes.step(tried, bounds_s, ".--", where="post", color=_OTHERS, label=f"the bound: no plan{without} is faster")
    if search.unfused:
        axes.plot(tried[-1], step_s, "*", markersize=11, color=_OURS, label="the plan, once fusion was tried")
        axes.axhline(search.lower_bound_s, linestyle=":", color=_OTHERS, label="the bound with fusion")
    axes.xaxis.set_major_formatter(EngFormatter())
    figure.legend(**_BELOW)
    axes.grid(alpha=0.3)
    title = f"The search ended at {seconds(step_s)}, within {percent_above(step_s, search.lower_bound_s)} of its bound"
    label(axes, title, "plans tried", "predicted step (s)")
    return figure


def baselines(view: PlanView) -> Canvas:
    step_s = view.prediction.step_s
    times_s = {"this plan": step_s, **view.required_search().baselines}
    figure = new_canvas(0.9 + 0.32 * len(times_s))
    axes, longest_s = figure.subplots(), max(time_s or 0 for time_s in times_s.values())
    for row, time_s in enumerate(times_s.values()):
        axes.barh(row, time_s or 0, height=0.7, color=_OTHERS if row else _OURS, **OUTLINE)
        text = seconds(time_s) if time_s else "no plan fits"
        if time_s and row:
            text += f", {time_s / step_s:.2f}x"
        write(axes, (time_s or 0) + 0.01 * longest_s, row, text, ha="left")
    axes.set_yticks(range(len(times_s)), times_s)
    axes.set(xlim=(0, 1.2 * longest_s), ylim=(len(times_s) - 0.5, -0.5))
    label(axes, "Ways of placing the models, under one cost model", "predicted step (s)")
    return figure


def sweep(keys: Sequence[str], points: Sequence[Point]) -> Canvas:
    figure = new_canvas(5.6)
    panels = {
        "Predicted step (s)": {"searched plan": "step_s", "best static plan": "static_s"},
        "Gain from reallocation (static step / step)": {"searched plan": "reallocation_gain"},
        "Tokens a second a device": {"searched plan": "tokens_per_device_s"},
        "Device-hours a step": {"searched plan": "device_hours_per_step"},
    }
    labels = [literal(shortened(point.label, 24)) for point in points]
    ticks = range(0, len(labels), -(-len(labels) // 8))
    slant = {"rotation": 35, "ha": "right"} if len(ticks) * (max(map(len, labels)) + 1) > 48 else {}
    styles: tuple[Style, ...] = (
        {"marker": "o", "color": _OURS, "zorder": 3},
        {"marker": "s", "linestyle": "--", "color": _OTHERS},
    )
    for axes, (title, lines) in zip(figure.subplots(2, 2).flat, panels.items(), strict=True):
        for (name, quantity), style in zip(lines.items(), styles, strict=False):
            axes.plot([getattr(point, quantity) or float("nan") for point in points], label=name, **style)
        for index in (index for index in ticks if not points[index].step_s):
            write(axes, index, 0.5, "nothing fits", rotation=90, transform=axes.get_xaxis_transform())
        axes.set_xticks(ticks, [labels[tick] for tick in ticks], **slant)
        axes.set(xlim=(-0.5, len(labels) - 0.5), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.grid(alpha=0.3)
        label(axes, title, ",\n".join(keys))
    gains = [point.reallocation_gain or 1 for point in points]
    figure.axes[1].axhline(1, color=_OTHERS, linestyle="--")
    figure.axes[1].set_ylim(0.97, 1.03 * max(gains))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), **_BELOW)
    return figure
