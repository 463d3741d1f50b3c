"""Shows a plan at a glance: a summary, its calls, a timeline of one step, and why it takes that long."""

from functools import partial

from rich.text import Text

from realplan.planner.cost.step.rounding import rough_gib, rough_seconds
from realplan.planner.program.instructions import Run
from realplan.planner.report.analysis.spans import InstructionSpan
from realplan.planner.report.blocks import Block, Paragraph, Picture, Row, Table
from realplan.planner.report.drawing import draw_plan
from realplan.planner.report.explanation import why
from realplan.planner.report.givens import (
    assumed_hardware,
    assumed_shares,
    hosted_engine,
    layer_kinds,
    model_table,
    other_engines,
    precision_of,
    price_source,
)
from realplan.planner.report.headline import explain_ranges, fullness, headline
from realplan.planner.report.lora import describe_lora
from realplan.planner.report.plan_view import PlanView, activity_of
from realplan.planner.report.search_summary import search_blocks
from realplan.planner.report.source import source_remarks
from realplan.planner.report.terminal import WIDTH
from realplan.planner.spec.layout import describe_mesh
from realplan.planner.spec.placement import Placement
from realplan.planner.units import GIB

_MARKS = {"reallocation": ">", "offload": "~", "data": "+", "reward function": "$", "other steps": "=", "idle": "."}


def overview(view: PlanView) -> list[Block]:
    opening = [Paragraph(view.title, "title"), _fit(view), *headline(view.prediction)]
    return [*opening, *map(Paragraph, source_remarks(view.job)), *details(view)]


def details(view: PlanView) -> list[Block]:
    """Return all of the overview that follows its headline."""
    timeline = Picture("The timeline of a step", partial(draw_plan, view, "timeline"), _sketch(view))
    searched = search_blocks(view.search, view.prediction.step_s, bool(view.job.pin)) if view.search else []
    kinds = [Paragraph(text)] if (text := layer_kinds(view)) else []
    return [*_notes(view), model_table([view]), *kinds, _calls(view), timeline, *why(view), *searched]


def _fit(view: PlanView) -> Paragraph:
    prediction, source = view.prediction, view.job.source
    if not prediction.fits:
        return Paragraph(f"Does not fit: {prediction.shortfall()}", "alarm")
    if source and source.starved:
        return Paragraph(f"{source.config} does not fit, though its plan gets more cache: {source.starved}", "alarm")
    overheads = f"{rough_gib((prediction.peak.total_bytes - prediction.peak.tensor_bytes) / GIB)} of it overheads"
    return Paragraph(f"Predicted to fit: about {fullness(prediction)} on the fullest device, {overheads}.")


def _notes(view: PlanView) -> list[Block]:
    unused = view.job.cluster.devices - len({device for run in view.runs.values() for device in run.layout.mesh})
    idle = f"No call uses {unused:,} of the devices." if unused else ""
    engines = hosted_engine(view), other_engines(view), precision_of(view)
    sources = explain_ranges([view.prediction]), price_source(view), *engines
    assumed = assumed_shares(view), assumed_hardware(view), idle, *view.job.models.remarks_on_towers()
    return [Paragraph(note) for note in (describe_lora(view), *sources, *assumed) if note]


def _calls(view: PlanView) -> Table:
    rows = []
    for name, call in view.prediction.calls.items():
        layout = view.placements[name].layout
        cells = [f"{view.letters[name]} {name}", describe_mesh(layout.mesh), *map(str, (layout.dp, layout.tp))]
        cells += [
            str(layout.pp),
            rough_seconds(call.start_s),
            rough_seconds(call.time_s),
            rough_gib(call.peak_memory_gib),
        ]
        notes = options_of(view.placements[name])
        if any(run.call.name == name and run.samples == "finished" and not run.pauses for run in view.program.runs):
            notes.append("starts while the tail decodes")
        if view.runs[name].call.adapters_off:
            notes.append("the actor with its adapters off")
        if ahead := view.runs[name].ahead:
            notes.append(f"works on the batch of step {ahead:+}")
        rows.append(Row(cells, view.colours[name], ", ".join(notes)))
    return Table(("call", "devices", "dp", "tp", "pp", "start", "time", "peak GiB"), rows)


def options_of(placement: Placement) -> list[str]:
    layout, options = placement.layout, placement.options
    tokens, sequences = options.micro_batch_tokens, options.micro_batch_sequences
    notes = [
        layout.engine != "megatron" and layout.engine,
        layout.ep > 1 and f"ep {layout.ep}",
        layout.cp > 1 and f"cp {layout.cp}",
        f"micro-batch {tokens:,} tokens" if tokens else f"micro-batch {sequences:,} sequence{'s' * (sequences != 1)}",
        options.kv_cache_gib and f"KV cache {options.kv_cache_gib:g} GiB",
        options.draft_tokens and f"drafts {options.draft_tokens} token{'s' * (options.draft_tokens > 1)}",
        options.recompute != "none" and f"{options.recompute} recompute",
        placement.offload and f"offloads {' + '.join(placement.offload)}",
    ]
    return [str(note) for note in notes if note] + fusion_of(placement)


def fusion_of(placement: Placement) -> list[str]:
    if tail := placement.tail:
        last = f"its last {tail.samples:,} samples" if tail.samples > 1 else "its last sample"
        stays, after = tail.devices == placement.layout.mesh, tail.layout_after(placement.layout)
        verb = ("go on" if stays else "move") if tail.samples > 1 else ("goes on" if stays else "moves")
        where = "" if stays else f" to device{'s' * (len(tail.devices) > 1)} {describe_mesh(tail.devices)}"
        degrees = (key for key in ("tp", "ep") if getattr(after, key) != getattr(placement.layout, key))
        changes = " and ".join(f"{key} {getattr(after, key)}" for key in degrees)
        return [f"{last} {verb}{where}{changes and f' with {changes}'}"]
    return [f"reversed, in the bubbles of {placement.fuse_with}"] if placement.fuse_with else []


def _sketch(view: PlanView) -> Text:
    """Sketch a row for each run of devices that do the same, and in each cell what they do at its middle."""
    margin = max(len("devices"), *(len(describe_mesh(lane)) for lane in view.lanes)) + 2
    cells, end_s = WIDTH - margin - 1, view.end_s
    text = Text("\n" + "devices ".rjust(margin) + "0 s" + rough_seconds(end_s).rjust(cells - 3))
    marked = [(span, *_mark(view, span)) for span in view.spans]
    marked += [(span, _MARKS["other steps"], "dim") for span in view.neighbours(end_s)]
    used = set()
    for lane in view.lanes:
        text.append("\n" + describe_mesh(lane).rjust(margin - 1) + " ")
        on_lane = [each for each in marked if lane in each[0].lanes]
        for cell in range(cells):
            now_s = (cell + 0.5) / cells * end_s
            present = ((mark, style) for span, mark, style in on_lane if span.start_s <= now_s < span.end_s)
            marks, style = next(present, (_MARKS["idle"], "dim"))
            mark = marks[cell % len(marks)]
            text.append(mark, style)
            used.add(mark)
    key = "  ".join(f"{mark} {meaning}" for meaning, mark in _MARKS.items() if mark in used)
    return text.append(key and f"\n  {key}")


def _mark(view: PlanView, span: InstructionSpan) -> tuple[str, str]:
    if isinstance(span.instruction, Run):
        letters = "".join(view.letters[run.call.name] for run in span.instruction.members)
        return letters, view.colours[span.instruction.call.name]
    return _MARKS.get(activity_of(span), _MARKS["data"]), ""
