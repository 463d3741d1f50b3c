"""Draws the order in which a pipeline's stages take their micro-batches, alone or fused with another's."""

from collections.abc import Mapping, Sequence
from statistics import median

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.option_costs import prices_of_run
from realplan.planner.program.instructions import Run
from realplan.planner.program.pipeline.fused_schedule import FusedSchedule, Slot
from realplan.planner.program.pipeline.schedules import Task, ticks
from realplan.planner.report.figures.canvas import (
    FONT_PT,
    OUTLINE,
    WIDTH_IN,
    Canvas,
    label,
    literal,
    new_canvas,
    paler,
    shortened,
    that_fits,
    write,
)
from realplan.planner.report.plan_view import PlanView
from realplan.planner.spec.layout import describe_mesh

_FEW_MICRO_BATCHES, _MOST_MICRO_BATCHES = 16, 128
_NARROWEST_OUTLINED_IN = 0.06
_DIRECTIONS = ("forward", "backward")


def play_schedule(run: Run, micro_batches: int) -> dict[tuple[int, Task], tuple[float, float]]:
    """Return when each stage starts and ends each task, counted in forward passes, if all stages are equally fast."""
    pp = run.layout.pp
    passes = {"forward": 1, "backward": 3 if run.options.recompute == "full" else 2}
    waiting = [ticks(run.tasks(stage, micro_batches), stage, pp)[::-1] for stage in range(pp)]
    times: dict[tuple[int, Task], tuple[float, float]] = {}
    free = [0.0] * pp
    while any(waiting):
        for stage, stage_tasks in enumerate(waiting):
            while stage_tasks and all((message.sender, message.task) in times for message in stage_tasks[-1].awaited):
                _, awaited, task = stage_tasks.pop()
                if task:
                    start = max([free[stage], *(times[message.sender, message.task][1] for message in awaited)])
                    free[stage] = start + passes[task.direction]
                    times[stage, task] = start, free[stage]
    return times


def schedule(view: PlanView, run: Run) -> Canvas:
    if fused := view.fused_schedule(run):
        return fused_schedule(fused, view.colours, run.layout.mesh)
    pp, count = run.layout.pp, _micro_batches(view, run)
    drawn = min(count, max(_FEW_MICRO_BATCHES, min(5 * pp, _MOST_MICRO_BATCHES)))
    rows: list[list[Slot]] = [[] for _ in range(pp)]
    for (stage, task), extent in play_schedule(run, drawn).items():
        rows[stage].append(Slot(task, *extent))
    amount = f"{_counted(count)}{' for each update' * (run.call.verb == 'train')}"
    title = f"{run.call.name}: {amount}" + (f", drawn with {drawn}" if drawn < count else "")
    figure, axes = _draw_rows(rows, view.colours)
    label(axes, title, "schematic time, in forward passes of equally fast stages", "stage")
    directions = _DIRECTIONS if run.call.verb == "train" else _DIRECTIONS[:1]
    styles = {way: {"facecolor": _shade(view.colours[run.call.name], way)} for way in directions}
    figure.add_key({**styles, "bubble": {"facecolor": "white"}})
    return figure


def fused_schedule(fused: FusedSchedule, colours: Mapping[str, str], mesh: range) -> Canvas:
    """Draw a fused schedule, with one of `colours` for each call."""
    counts: dict[str, int] = {}
    for pipeline in fused.pipelines:
        counts[pipeline.call] = max(pipeline.micro_batches, counts.get(pipeline.call, 0))
    busy_s = sum(slot.end_s - slot.start_s for lane in fused.lanes for slot in lane)
    idle = max(0.0, 1 - busy_s / (fused.makespan_s * len(fused.lanes)))
    figure, axes = _draw_rows(fused.lanes, colours)
    calls = " with ".join(f"{shortened(call, 24)} ({_counted(count)})" for call, count in counts.items())
    label(axes, f"{calls}: {idle:.0%} idle", "predicted seconds of one update's passes", "devices")
    each = len(mesh) // len(fused.lanes)
    names = {lane: describe_mesh(mesh[lane * each :][:each]) for lane in range(len(fused.lanes))}
    axes.yaxis.set_major_formatter(lambda lane, _: names.get(round(lane), ""))
    shades = {f"{shortened(call, 24)} {way}": _shade(colours[call], way) for call in counts for way in _DIRECTIONS}
    figure.add_key({literal(name): {"facecolor": shade} for name, shade in shades.items()})
    return figure


def _draw_rows(rows: Sequence[Sequence[Slot]], colours: Mapping[str, str]) -> tuple[Canvas, Axes]:
    """Draw a row of tasks for each stage or lane. Micro-batches are numbered, and outlined, where there is room."""
    slots = [slot for row in rows for slot in row]
    inches_per_s = (WIDTH_IN - 0.7) / max(slot.end_s for slot in slots)
    row_in = min(0.35, 4.5 / len(rows))
    widest_number = str(1 + max(slot.task.micro_batch for slot in slots))

    def is_numbered(slot: Slot) -> bool:
        return bool(that_fits([widest_number], 1.25 * inches_per_s * (slot.end_s - slot.start_s), row_in))

    usual_in = inches_per_s * median(slot.end_s - slot.start_s for slot in slots)
    outline = OUTLINE if usual_in >= _NARROWEST_OUTLINED_IN else {"linewidth": 0}
    figure = new_canvas(1.2 + len(rows) * row_in)
    axes = figure.subplots()
    for index, row in enumerate(rows):
        shades = [_shade(colours[slot.task.call], slot.task.direction) for slot in row]
        axes.broken_barh([(start, end - start) for _, start, end in row], (index - 0.45, 0.9), color=shades, **outline)
        for task, start, end in filter(is_numbered, row):
            write(axes, (start + end) / 2, index, str(task.micro_batch + 1), fontsize=FONT_PT - 2)
    axes.set(xlim=(0, max(slot.end_s for slot in slots)), ylim=(len(rows) - 0.5, -0.5))
    axes.yaxis.set_major_locator(MaxNLocator(min(len(rows), 13), integer=True, min_n_ticks=1))
    return figure, axes


def _shade(colour: str, direction: str) -> str:
    return paler(colour, 0.6) if direction == "forward" else colour


def _counted(micro_batches: int) -> str:
    return f"{micro_batches:,} micro-batch{'es' * (micro_batches > 1)}"


def _micro_batches(view: PlanView, run: Run) -> int:
    return int(prices_of_run(LayoutBatch.of(view.costs, run.call.model, run.layout), run).micro_batches.item())
