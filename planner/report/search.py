"""What a search found out beyond its plan: how good the plan is proved to be, and what the baselines reach."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from realplan.planner.report.terminal import seconds

_NEARLY_EQUAL = 0.01


class Progress(NamedTuple):
    """Where a search stood at its start, or after a generation of chains."""

    plans_evaluated: int
    step_s: float
    lower_bound_s: float


@dataclass(frozen=True)
class SearchSummary:
    """`baselines` are step seconds, or None where nothing fits. `search_s` is the chains' wall time."""

    lower_bound_s: float
    plans_evaluated: int
    search_s: float
    baselines: dict[str, float | None]
    interrupted: bool = False
    history: Sequence[Progress] = field(default=(), repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("lower_bound_s", "plans_evaluated", "search_s", "baselines")}


def percent_above(time_s: float, bound_s: float) -> str:
    """Rounded up, so that it claims no more than is proved."""
    return f"{-(-1000 * (time_s / bound_s - 1) // 1) / 10:.1f}%"


def search_view(summary: SearchSummary, step_s: float) -> RenderableType:
    table = Table(box=box.SIMPLE, collapse_padding=True, pad_edge=False)
    for title in ("baseline", "predicted step", "over this plan"):
        table.add_column(title, justify="left" if title == "baseline" else "right")
    for name, time_s in summary.baselines.items():
        table.add_row(name, *((seconds(time_s), f"{time_s / step_s:.2f}x") if time_s else ("no plan fits", "")))
    notes = ["Baselines stand for ways of placing models, not for those systems' kernels."]
    if (summary.baselines.get("symmetric") or float("inf")) <= step_s * (1 + _NEARLY_EQUAL):
        notes.append("The symmetric plan, one layout for every call, is within 1% of this one.")
    if winners := [name for name, time_s in summary.baselines.items() if time_s and time_s < step_s * (1 - 1e-6)]:
        notes.append(f"Faster here: {' and '.join(winners)}, with ZeRO-3, which 'realplan run' does not execute.")
    proof = (
        f"\nWithin {percent_above(step_s, summary.lower_bound_s)} of the best possible plan: under this cost model, "
        f"none in the searched space takes less than {seconds(summary.lower_bound_s)}."
    )
    return Group(Text(proof), table, Text("\n".join(notes)))
