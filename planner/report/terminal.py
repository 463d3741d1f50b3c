"""A plan in the terminal: a summary, a table of its calls, and a timeline of one step."""

import io
from collections.abc import Mapping
from itertools import pairwise

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from realplan.planner.cost.prediction import Prediction
from realplan.planner.cost.timeline import Event, Timeline
from realplan.planner.program.instructions import Move, Offload, Reload, Run, Score, StartReallocation
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import describe_mesh
from realplan.planner.spec.models import role_of
from realplan.planner.spec.placement import Placement

WIDTH = 80

# From the Okabe-Ito palette, which colour-blind readers can tell apart.
_COLOURS = {"actor": "#56b4e9", "critic": "#e69f00", "reference": "#009e73", "reward": "#cc79a7"}
_MARKS = {StartReallocation: ">", Offload: "~", Reload: "~", Move: "+", Score: "$"}
_LEGEND = {">": "reallocation", "~": "offload", "+": "data", "$": "reward function", ".": "idle"}


def seconds(time_s: float) -> str:
    return f"{time_s:,.1f} s" if time_s >= 10 else f"{time_s:.3g} s"


def plan_view(job: Job, placements: Mapping[str, Placement], prediction: Prediction) -> RenderableType:
    letters = {name: chr(ord("A") + index) for index, name in enumerate(prediction.calls)}
    return Group(
        _summary(job, prediction),
        _calls(job, placements, prediction, letters),
        *(Text(f" {letter} {_options(placements[name])}") for name, letter in letters.items()),
        Text(),
        _timeline(prediction.timeline, letters),
    )


def as_text(view: RenderableType) -> str:
    page = io.StringIO()
    Console(file=page, width=WIDTH, color_system=None, force_jupyter=False).print(view)
    return page.getvalue().rstrip()


def _summary(job: Job, prediction: Prediction) -> Text:
    kind = "preset" if prediction.basis == "calibrated" else "datasheet"
    source = "the profile" if prediction.basis == "profiled" else f"the {job.cluster.device_name} {kind}"
    text = Text(f"{job.algorithm.name.upper()} of {job.models.actor} on {job.cluster}\n", style="bold")
    text = Text.assemble(text, f"Predicted step: {seconds(prediction.step_s)}, from {source}")
    text.append(f" (network: {prediction.network_basis})\n")
    if prediction.fits:
        text.append(f"Predicted to fit: {prediction.peak_memory_gib:,.1f} of {prediction.memory_limit_gib:,.1f} GiB ")
        text.append("on the fullest device")
    else:
        text.append(f"Does not fit: {prediction.shortfall()}", style="red")
    return text


def _calls(job: Job, placements: Mapping[str, Placement], prediction: Prediction, letters: dict[str, str]) -> Table:
    table = Table(box=box.SIMPLE, collapse_padding=True, pad_edge=False)
    table.add_column("call", no_wrap=True)
    for title in ("devices", "dp", "tp", "pp", "start", "time", "peak GiB"):
        table.add_column(title, justify="right", overflow="fold")
    for name, call in prediction.calls.items():
        layout = placements[name].layout
        table.add_row(
            Text(f"{letters[name]} {name}", style=_COLOURS[role_of(job.dataflow[name].model)]),
            *(describe_mesh(layout.mesh), str(layout.dp), str(layout.tp), str(layout.pp)),
            *(f"{call.start_s:,.2f} s", f"{call.time_s:,.2f} s", f"{call.peak_memory_gib:,.1f}"),
        )
    return table


def _options(placement: Placement) -> str:
    layout, options = placement.layout, placement.options
    tokens, sequences = options.micro_batch_tokens, options.micro_batch_sequences
    notes = [
        layout.engine != "megatron" and layout.engine,
        layout.ep > 1 and f"ep {layout.ep}",
        layout.cp > 1 and f"cp {layout.cp}",
        f"micro-batch {tokens:,} tokens" if tokens else f"micro-batch {sequences:,} sequences",
        options.kv_cache_gib and f"KV cache {options.kv_cache_gib:g} GiB",
        options.recompute != "none" and f"{options.recompute} recompute",
        placement.offload and f"offloads {' + '.join(placement.offload)}",
    ]
    return ", ".join(str(note) for note in notes if note)


def _timeline(timeline: Timeline, letters: dict[str, str]) -> Text:
    """A row for each run of devices that do the same, and in each cell what they do at its middle."""
    borders = sorted({end for event in timeline for end in (event.mesh.start, event.mesh.stop)})
    rows = [range(*pair) for pair in pairwise(borders)]
    margin = max(len("devices"), *(len(describe_mesh(row)) for row in rows)) + 2
    cells, span_s = WIDTH - margin - 1, max(event.end_s for event in timeline)
    text, used = Text(" devices".ljust(margin) + "0 s" + seconds(span_s).rjust(cells - 3) + "\n"), set()
    for row in rows:
        text.append(describe_mesh(row).rjust(margin - 1) + " ")
        events = [event for event in timeline if row.start in event.mesh]
        for cell in range(cells):
            now = (cell + 0.5) / cells * span_s
            mark, style = _mark(next((e for e in events if e.start_s <= now < e.end_s), None), letters)
            text.append(mark, style)
            used.add(mark)
        text.append("\n")
    text.append(" " * margin + "  ".join(f"{mark} {meaning}" for mark, meaning in _LEGEND.items() if mark in used))
    return text


def _mark(event: Event | None, letters: dict[str, str]) -> tuple[str, str]:
    if event is None:
        return ".", "dim"
    if isinstance(event.instruction, Run):
        call = event.instruction.call
        return letters[call.name], _COLOURS[role_of(call.model)]
    return _MARKS[type(event.instruction)], ""
