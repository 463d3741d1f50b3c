"""Makes the files that `show` writes: one page with every view of a plan, and a trace."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from realplan.planner.cost.step.events import Event
from realplan.planner.errors import InputError
from realplan.planner.io.files import check_writable
from realplan.planner.report.blocks import Block, Heading, Paragraph, Picture, page_of
from realplan.planner.report.drawing import draw_plan, kinds_for
from realplan.planner.report.overview import overview
from realplan.planner.report.plan_view import PlanView
from realplan.planner.report.trace import chrome_trace

_SECTIONS = {
    "device_time": (
        "Device time",
        "The tail is the wait for the longest responses, or for the replica with the most tokens.",
    ),
    "generation": (
        "Generation",
        "With few sequences left, devices wait on the tail. A further round is drawn for its share of the steps.",
    ),
    "memory": ("Memory", "Each call is charged its peak for as long as it runs."),
    "dataflow": ("Dataflow", "An arrow carries the keys that one call makes and another reads."),
    "transfers": ("Reallocation", "In each step, a trained model's weights go to the other layouts that it has."),
    "schedule": ("Pipeline", "The order in which one replica's stages take their micro-batches."),
}


def check_destinations(page: Path | None, trace: Path | None) -> None:
    """Refuse to write either over anything but an earlier one of its kind, such as a plan or a measured trace."""
    for path, option, is_ours in ((page, "--html", _is_page), (trace, "--trace", _is_predicted_trace)):
        if path:
            check_writable(path)
            if path.is_file() and path.stat().st_size and not is_ours(path):
                raise InputError(f"{path}: holds something else, which would be lost; choose another {option}")
    if page and trace and page.resolve() == trace.resolve():
        raise InputError(f"{page}: is given for both --html and --trace; choose two files")


def _is_page(path: Path) -> bool:
    return path.suffix.lower() in (".html", ".htm") or _opening(path).startswith(b"<!doctype html>")


def _is_predicted_trace(path: Path) -> bool:
    is_in_a_run = path.name == "trace.json" and (path.parent / "metrics.jsonl").exists()
    return b'"traceEvents"' in _opening(path) and not is_in_a_run


def _opening(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(64)
    return b""


def html_page(view: PlanView, more: Sequence[Block] = ()) -> str:
    """Return a page with the overview, then `more`, then each further figure that the plan has."""
    blocks, kinds = [*overview(view), *more], kinds_for(view)
    for kind, (title, caption) in _SECTIONS.items():
        if kind in kinds:
            blocks += [Heading(title), Paragraph(caption), Picture(title, partial(draw_plan, view, kind))]
    return page_of(view.title, blocks)


def predicted_trace(view: PlanView) -> str:
    """Return the predicted step as a trace.

    Both ends are whole microseconds, because Perfetto drops a slice that overlaps the next by one.
    """
    events = (
        Event(0, span.instruction, lane, round(span.start_s, 6), round(span.end_s, 6))
        for span in view.spans
        for lane in span.lanes
    )
    return chrome_trace(tuple(events))
