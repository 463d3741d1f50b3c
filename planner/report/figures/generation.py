"""Draws how a generating call's batch empties, beside how it would without the plan's levers."""

from dataclasses import replace

import numpy as np
from matplotlib.artist import Artist
from matplotlib.patches import Patch
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.report.analysis.decoding_curve import DecodingCurve, decoding_curve
from realplan.planner.report.figures.canvas import GREYS, OUTLINE, Canvas, Style, label, new_canvas
from realplan.planner.report.levers import levers_in_use
from realplan.planner.report.plan_view import PlanView, degrees_of
from realplan.planner.report.terminal import listed
from realplan.planner.spec.variants import without_dynamic_sampling, without_partial_rollouts

# The axis of sequences is logarithmic, and starts below one so that the last sequence shows.
_FLOOR = 0.5
_PLAIN: Style = {"edgecolor": "#222222", "linestyle": "--", "linewidth": 1.3, "baseline": None}


def generation(view: PlanView) -> Canvas:
    assert view.job.dataflow.generator
    run = view.runs[view.job.dataflow.generator.name]
    resumed = next((each for each in view.program.runs if each.resumes and each.call == run.call), None)
    curve, figure = decoding_curve(view.costs, run, resumed), new_canvas(3.2)
    axes, colour = figure.subplots(), view.colours[run.call.name]

    first = curve.unfinished.max(initial=1)
    axes.stairs([first], [0, curve.edges_s[0]], baseline=_FLOOR, fill=True, **GREYS["data"])
    key: list[Artist] = [Patch(label="prefill", **GREYS["data"])]
    plainly = "decoding, or waiting for the environment" if view.prediction.rollouts.wait_s else "decoding"
    for text, hatch, chosen in ((plainly, "", curve.drafted == 0), (_drafting(curve), "///", curve.drafted > 0)):
        if chosen.any():
            style: Style = OUTLINE | {"facecolor": colour, "hatch": hatch}
            heights = np.where(chosen, curve.unfinished, _FLOOR)
            key.append(axes.stairs(heights, curve.edges_s, baseline=_FLOOR, fill=True, label=text, **style))
    if resumed:
        pause_s = next(span.time_s for span in view.spans if getattr(span.instruction, "pauses", False))
        key.append(axes.axvline(pause_s, color="#d55e00", label=f"the tail goes on with {degrees_of(resumed.layout)}"))
    if levers := levers_in_use(view):
        job = view.job if view.job.framework else without_dynamic_sampling(without_partial_rollouts(view.job))
        undrafted = replace(run, options=replace(run.options, draft_tokens=0))
        plain = decoding_curve(CostModel(job, view.costs.profile), undrafted)
        text = f"without {listed(levers)}: {rough_seconds(plain.edges_s[-1])}"
        key.append(axes.stairs(plain.unfinished, plain.edges_s, label=text, **_PLAIN))

    axes.set(yscale="log", xlim=(0, None), ylim=(_FLOOR, 2 * first))
    axes.yaxis.set(major_formatter=StrMethodFormatter("{x:,.0f}"), minor_formatter=NullFormatter())
    title = f"Predicted course of {run.call.name} on {run.layout}: {rough_seconds(curve.edges_s[-1])}"
    label(axes, title, "seconds", "sequences still to decode")
    figure.add_handles(key)
    return figure


def _drafting(curve: DecodingCurve) -> str:
    return f"decoding with drafts of up to {curve.drafted.max(initial=0):.0f}"
