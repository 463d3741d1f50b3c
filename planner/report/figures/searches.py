"""Draws a search's convergence and its baselines."""

from matplotlib.ticker import EngFormatter

from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.report.figures.canvas import (
    FONT_PT,
    OUTLINE,
    Canvas,
    Style,
    label,
    new_canvas,
    write,
)
from realplan.planner.report.headline import with_range
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.search_summary import Progress, percent_above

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
    step = with_range(step_s, view.prediction.uncertainty, "s")
    title = f"The search ended at {step}, within {percent_above(step_s, search.lower_bound_s)} of its bound"
    label(axes, title, "plans tried", "predicted step (s)")
    return figure


def baselines(view: PlanView) -> Canvas:
    step_s = view.prediction.step_s
    times_s = {"this plan": step_s, **view.required_search().baselines}
    figure = new_canvas(0.9 + 0.32 * len(times_s))
    axes, longest_s = figure.subplots(), max(time_s or 0 for time_s in times_s.values())
    for row, (name, time_s) in enumerate(times_s.items()):
        axes.barh(row, time_s or 0, height=0.7, color=_OTHERS if row else _OURS, **OUTLINE)
        text = rough_seconds(time_s) if time_s else view.required_search().describe_lack(name)
        if time_s and row:
            text += f", {time_s / step_s:.2f}x"
        write(axes, (time_s or 0) + 0.01 * longest_s, row, text, ha="left")
    axes.set_yticks(range(len(times_s)), times_s)
    axes.set(xlim=(0, 1.2 * longest_s), ylim=(len(times_s) - 0.5, -0.5))
    label(axes, "Ways of placing the models, under one cost model", "predicted step (s)")
    return figure
