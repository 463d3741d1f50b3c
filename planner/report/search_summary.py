"""Holds what a search found out beyond its plan: how good the plan is proved to be, and what the baselines reach."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from realplan.planner.report.blocks import Block, Heading, Paragraph, Row, Table
from realplan.planner.report.terminal import seconds

_NEARLY_EQUAL = 0.01
_WORTH_STALENESS = 0.05


class Progress(NamedTuple):
    """Says where a search stood at its start, or after a generation of chains."""

    plans_evaluated: int
    step_s: float
    lower_bound_s: float


class Unfused(NamedTuple):
    """Holds the step time of the best plan of whole calls, and the bound for such plans."""

    step_s: float
    lower_bound_s: float


@dataclass(frozen=True)
class SearchSummary:
    """Holds what a search found out.

    `baselines` are step seconds, or None where nothing fits. `search_s` is the chains' wall time.

    `one_step_stale_s` estimates the step with `training.staleness: 1`, where the job could take that.
    """

    lower_bound_s: float
    plans_evaluated: int
    search_s: float
    baselines: dict[str, float | None]
    interrupted: bool = False
    history: Sequence[Progress] = field(default=(), repr=False)
    one_step_stale_s: float | None = None
    # Only where the job has calls that could be fused.
    unfused: Unfused | None = None

    def to_dict(self) -> dict[str, Any]:
        keys = ("lower_bound_s", "plans_evaluated", "search_s", "baselines", "one_step_stale_s")
        return {key: getattr(self, key) for key in keys} | {"unfused": self.unfused and self.unfused._asdict()}


def percent_above(time_s: float, bound_s: float) -> str:
    """Say how far a time is above a bound, rounded up so that it claims no more than is proved."""
    return f"{-(-1000 * (time_s / bound_s - 1) // 1) / 10:.1f}%"


def search_blocks(summary: SearchSummary, step_s: float) -> list[Block]:
    rows = [
        Row([name, *((seconds(time_s), f"{time_s / step_s:.2f}x") if time_s else ("no plan fits",))])
        for name, time_s in summary.baselines.items()
    ]
    notes = ["Baselines stand for ways of placing models, not for those systems' kernels."]
    if (summary.baselines.get("symmetric") or float("inf")) <= step_s * (1 + _NEARLY_EQUAL):
        notes.append("The symmetric plan, one layout for every call, is within 1% of this one.")
    if winners := [name for name, time_s in summary.baselines.items() if time_s and time_s < step_s * (1 - 1e-6)]:
        notes.append(f"Faster here: {' and '.join(winners)}, with ZeRO-3, which 'realplan run' does not execute.")
    if (stale_s := summary.one_step_stale_s) and stale_s < step_s * (1 - _WORTH_STALENESS):
        notes.append(
            f"Training one step stale would take an estimated {seconds(stale_s)} ({step_s / stale_s:.2f}x): "
            "--set training.staleness=1. It changes learning."
        )
    proof = (
        f"Within {percent_above(step_s, summary.lower_bound_s)} of the best possible plan: under this cost model, "
        f"none in the searched space takes less than {seconds(summary.lower_bound_s)}."
    )
    if unfused := summary.unfused:
        verdict = "The pins fuse calls." if step_s > unfused.step_s else "No fusion was found to gain."
        if step_s == unfused.step_s and summary.interrupted:
            verdict = "The search was stopped before it had tried fusion."
        if step_s < unfused.step_s:
            verdict = f"Fusion makes it {unfused.step_s / step_s:.2f}x as fast."
        proof += (
            f" {verdict} Without fusion, the best plan takes {seconds(unfused.step_s)}, "
            f"and is within {percent_above(*unfused)} of the best possible."
        )
    if not rows:
        return [Heading("The search"), Paragraph(proof)]
    table = Table(("baseline", "predicted step", "over this plan"), rows)
    return [Heading("The search"), Paragraph(proof), table, *map(Paragraph, notes)]
