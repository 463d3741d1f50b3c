"""Draws devices against time."""

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.program.instructions import Run
from realplan.planner.report.analysis.spans import InstructionSpan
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
    shortened,
    that_fits,
    write,
)
from realplan.planner.report.headline import describe_step
from realplan.planner.report.plan_view import PlanView, activity_of, degrees_of
from realplan.planner.spec.layout import describe_mesh

# A lane's height follows its devices, but is never less than its label needs.
_CLUSTER_IN, _LEAST_LANE_IN = 2.4, 1.15 * LINE_IN
_AXES_WIDTH_IN = WIDTH_IN - 1.1
# A reallocation or an offload is drawn at least this wide, as a share of the axis.
_LEAST_WIDTH = 0.002
_NEIGHBOUR_WHITENESS = 0.8


def timeline(view: PlanView) -> Canvas:
    return timelines({"": view})


def timelines(views: Mapping[str, PlanView]) -> Canvas:
    cluster_in = _CLUSTER_IN if len(views) == 1 else 0.6 * _CLUSTER_IN
    heights = [_lane_heights(view, cluster_in) for view in views.values()]
    figure = new_canvas(sum(map(sum, heights)) + 0.45 * len(views) + 0.55)
    panels = figure.subplots(len(views), sharex=True, squeeze=False, height_ratios=list(map(sum, heights)))[:, 0]
    end_s = max(view.end_s for view in views.values())
    key: dict[str, Style] = {}
    # One lettering, although the plans may order their calls differently.
    names = list(dict.fromkeys(name for view in views.values() for name in view.runs))
    letters = next((view.letters for view in views.values() if len(view.runs) == len(names)), {})
    for axes, (name, view), lane_heights in zip(panels, views.items(), heights, strict=True):
        key |= _draw(axes, view, lane_heights, end_s, letters)
        step = f"step of {describe_step(view.prediction)}{'' if view.prediction.fits else '; does not fit'}"
        title = f"{shortened(name, 36)}: predicted {step}" if name else f"Predicted {step}"
        label(axes, title, "seconds" if axes is panels[-1] else "", "devices")
        if max(lane_heights) > min(lane_heights) == _LEAST_LANE_IN and len(views) == 1:
            axes.set_ylabel("devices (thin rows are enlarged)")
    calls = {text: style for text, style in key.items() if text.split()[-1] in names}
    figure.add_key(dict(sorted(calls.items())) | key | {"idle": GREYS["idle"]})
    return figure


def _lane_heights(view: PlanView, cluster_in: float) -> list[float]:
    return [max(_LEAST_LANE_IN, cluster_in * len(lane) / view.job.cluster.devices) for lane in view.lanes]


def _draw(axes: Axes, view: PlanView, heights: list[float], end_s: float, letters: dict[str, str]) -> dict[str, Style]:
    """Draw one plan's lanes on an axis that counts inches, and return what the legend must explain."""
    extents = dict(zip(view.lanes, pairwise(accumulate(heights, initial=0.0)), strict=True))
    key: dict[str, Style] = {}

    def box(span: InstructionSpan, style: Style, layer: int, least_s: float = 0.0) -> None:
        for top, bottom in _joined([extents[lane] for lane in span.lanes]):
            width_s = max(span.time_s, least_s)
            axes.add_artist(Rectangle((span.end_s - width_s, top), width_s, bottom - top, zorder=layer, **style))

    neighbours = view.neighbours(end_s)
    for span in neighbours:
        colour = _style(view, span)["facecolor"]
        box(span, {"facecolor": paler(colour, _NEIGHBOUR_WHITENESS), "linewidth": 0}, layer=0)
    for span in view.spans:
        style, activity = _style(view, span), activity_of(span)
        if not isinstance(run := span.instruction, Run):
            is_marked = activity in ("reallocation", "offload")
            if is_marked or span.time_s > _LEAST_WIDTH * end_s / 4:
                box(span, OUTLINE | style, 2 + (activity == "reallocation"), is_marked * _LEAST_WIDTH * end_s)
                key[activity] = style
            continue
        box(span, OUTLINE | style, layer=1)
        names = [member.call.name for member in run.members]
        letter = "".join(letters.get(name, "") for name in names)
        key |= {f"{letters.get(name, '')} {name}".strip(): {"facecolor": view.colours[name]} for name in names}
        if run.partner:
            key["striped: fused"] = style | {"hatch": "///", "hatch_linewidth": 2}
        top, bottom = extents[span.lanes[0]][0], extents[span.lanes[-1]][1]
        width_in = span.time_s / end_s * _AXES_WIDTH_IN
        text, rotation = _caption(run, _levers(view, run), span.time_s, letter, width_in, bottom - top)
        plate = {"facecolor": style["facecolor"], "linewidth": 0, "pad": 1} if run.partner else None
        write(axes, (span.start_s + span.end_s) / 2, (top + bottom) / 2, text, rotation=rotation, zorder=4, bbox=plate)

    if any(min(span.end_s, end_s) - max(span.start_s, 0) > _LEAST_WIDTH * end_s for span in neighbours):
        key["pale: other steps"] = {"facecolor": paler(view.colours["actor"], _NEIGHBOUR_WHITENESS), "linewidth": 0}
    axes.set_yticks([sum(extent) / 2 for extent in extents.values()], map(describe_mesh, extents))
    axes.set_yticks([0, *accumulate(heights)], minor=True)
    axes.tick_params(axis="y", which="major", length=0, pad=6)
    axes.tick_params(axis="y", which="minor", length=5)
    axes.set(xlim=(0, end_s), ylim=(sum(heights), 0))
    return key


def _levers(view: PlanView, run: Run) -> list[str]:
    """Return a few words for each lever that shapes a generating run."""
    if run.call.verb != "generate":
        return []
    limit, figures, drafts = (
        view.job.training.partial_rollout_tokens,
        view.prediction.rollouts,
        run.options.draft_tokens,
    )
    notes = [
        limit and f"up to {limit:,} tokens a round",
        figures.kept_share
        and figures.groups_started
        and f"{figures.groups_started:,.0f} groups for {view.job.batch.prompts:,}",
        drafts and f"drafts of {drafts}",
    ]
    return [str(note) for note in notes if note]


def _caption(
    run: Run, levers: list[str], time_s: float, letter: str, width_in: float, height_in: float
) -> tuple[str, int]:
    """Return as much of a caption as the box has room for, and its rotation."""
    name, time = run.label, rough_seconds(time_s)
    degrees = " + ".join(degrees_of(member.layout) for member in run.members)
    if run.ahead:
        time += f", for step {run.ahead:+}"
    full = [f"{name}\n{degrees}\n{time}"]
    if levers:
        full[:0] = ["\n".join([name, degrees, *levers, time]), f"{name}, {degrees}, {time}\n{', '.join(levers)}"]
    broken = name.replace(" " if " " in name else "_", "\n", 1)
    choices = [*full, f"{name}, {degrees}, {time}", f"{name}\n{time}", f"{broken}\n{time}"]
    if level := that_fits([*choices, name, broken], width_in, height_in):
        return level, 0
    upright = that_fits([f"{name}\n{time}", name], height_in, width_in)
    return (upright, 90) if upright else (that_fits([letter], width_in, height_in), 0)


def _style(view: PlanView, span: InstructionSpan) -> Style:
    if isinstance(run := span.instruction, Run):
        stripes = {"hatch": "/", "hatch_linewidth": 5, "edgecolor": view.colours[run.members[-1].call.name]}
        return {"facecolor": view.colours[run.call.name], **(stripes if run.partner else {})}
    return GREYS.get(activity_of(span), GREYS["data"])


def _joined(extents: list[tuple[float, float]]) -> Iterator[tuple[float, float]]:
    tops, bottoms = zip(*extents, strict=True)
    return zip((top for top in tops if top not in bottoms), (end for end in bottoms if end not in tops), strict=True)
