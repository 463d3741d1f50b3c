"""Holds what a search found out beyond its plan: how good the plan is proved to be, and what the baselines reach."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.report.blocks import Block, Heading, Paragraph, Row, Table
from realplan.planner.report.offers import WORTH_OFFERING, Offers
from realplan.planner.spec.layout import Engines

# A search keeps a fusion only for this gain, since the cost model cannot tell a smaller one from none.
LEAST_FUSION_GAIN = 0.02
# The same holds for splitting sequences.
LEAST_CP_GAIN = LEAST_FUSION_GAIN
# From a checked config, it takes another engine only for this gain, since moving to one costs days.
LEAST_ENGINE_GAIN = 0.1
_NEARLY_EQUAL = 0.01
_LEAST_COST = 0.0005


class Progress(NamedTuple):
    """Says where a search stood at its start, or after an iteration of its chains."""

    plans_evaluated: int
    step_s: float
    lower_bound_s: float


class Unfused(NamedTuple):
    """Holds the step time of the best plan of whole calls, and the bound for such plans."""

    step_s: float
    lower_bound_s: float


class MarginCost(NamedTuple):
    """Holds the step times of the best plans of whole calls that leave a `share` of each device free, and none."""

    share: float
    step_s: float
    step_without_s: float


class CpGain(NamedTuple):
    """Holds the step times of the best plans of whole calls with context parallelism, and without if any fits."""

    step_s: float
    step_without_s: float | None


class Starting(NamedTuple):
    """Describes the plan that a framework's search started at. It has no time where it does not suit the job."""

    step_s: float | None
    fits: bool | None
    engines: Engines
    chosen_engines: Engines
    # The best step that was found with the start's engines.
    step_with_its_engines_s: float | None
    # The config's rollout engine, where `vllm` only stands in for it.
    priced_as_vllm: str | None = None


@dataclass(frozen=True)
class SearchSummary:
    """Holds what a search found out.

    `lower_bound_s` holds for every plan that fits, whether or not it leaves the job's margin.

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
    # Only where the job has a margin, and the search had time to try without it.
    margin: MarginCost | None = None
    # Only where the fastest plan found has a `cp` that no pin asks for.
    cp: CpGain | None = None
    start: Starting | None = None
    offers: Offers = field(default_factory=Offers)
    # The devices that a baseline needs for its pools, where the cluster has fewer.
    needed_devices: dict[str, int] = field(default_factory=dict)

    def describe_lack(self, baseline: str) -> str:
        """Say in a few words why a baseline has no step."""
        devices = self.needed_devices.get(baseline)
        return f"needs {devices} devices" if devices else "no plan fits"

    def to_dict(self) -> dict[str, Any]:
        keys = ("lower_bound_s", "plans_evaluated", "search_s", "baselines", "one_step_stale_s")
        parts = {"unfused": self.unfused, "margin": self.margin, "cp": self.cp, "start": self.start}
        nested = {key: part and part._asdict() for key, part in parts.items()} | {"offers": self.offers.to_dict()}
        return {key: getattr(self, key) for key in keys} | nested


def percent_above(time_s: float, bound_s: float) -> str:
    """Say how far a time is above a bound, rounded up so that it claims no more than is proved."""
    return f"{math.ceil(1000 * (time_s / bound_s - 1)) / 10:.1f}%"


def search_blocks(summary: SearchSummary, step_s: float, has_pins: bool = False) -> list[Block]:
    gains = _context_parallelism(summary), _fusion(summary, step_s)
    findings = filter(None, (_proof(summary, step_s, has_pins), *gains, describe_margin(summary)))
    blocks: list[Block] = [Heading("The search"), *map(Paragraph, (*describe_start(summary, step_s), *findings))]
    if not summary.baselines:
        return blocks
    rows = [
        Row([name, *((rough_seconds(time_s), f"{time_s / step_s:.2f}x") if time_s else (summary.describe_lack(name),))])
        for name, time_s in summary.baselines.items()
    ]
    table = Table(("baseline", "predicted step", "over this plan"), rows)
    return [*blocks, table, *map(Paragraph, _notes(summary, step_s))]


def describe_margin(summary: SearchSummary) -> str | None:
    """Say what it costs to leave the margin free, if the search found that it costs anything."""
    if not (margin := summary.margin) or (cost := margin.step_s / margin.step_without_s - 1) < _LEAST_COST:
        return None
    opening = f"Leaving {100 * margin.share:g}% of each device free (cluster.memory_margin)"
    scope = ", fusion aside" if summary.unfused else ""
    lost = rough_seconds(margin.step_s - margin.step_without_s)
    return f"{opening} costs about {cost:.1%}{scope}: {lost} a step, against the best plan found that fills them."


def describe_start(summary: SearchSummary, step_s: float) -> Iterator[str]:
    """Compare the plan with the one that the search started at, and say whether it has other engines."""
    if not (start := summary.start):
        return
    if start.step_s is None:
        yield "The config that was given does not suit this job, so only its engines are carried over."
    else:
        verdict = f"This plan is {start.step_s / step_s:.2f}x as fast" if start.fits else "It does not fit"
        yield f"The config that was given is predicted at {rough_seconds(start.step_s)} a step. {verdict}."
    parts = {"training backend": "actor_train", "rollout engine": "actor_generate"}
    if other := start.priced_as_vllm:
        yield f"{other} is only priced as vLLM, so a gain in generation holds only if {other} behaves as vLLM does."
    training, rollout = start.engines
    names = training, other or rollout
    for (part, call), name, own, chosen in zip(parts.items(), names, start.engines, start.chosen_engines, strict=True):
        if chosen != own:
            yield f"The {part} changes from {name} to {chosen}. To keep it: --set pin.{call}.engine={own}"
    pair, own_s = " and ".join(names), start.step_with_its_engines_s
    if start.chosen_engines == start.engines:
        yield f"It keeps {pair}, which the search changes only for a gain of {LEAST_ENGINE_GAIN:.0%}."
    elif own_s:
        yield f"With {pair}, the best step found is {rough_seconds(own_s)}, or {own_s / step_s:.2f}x as long."
    else:
        yield f"With {pair}, no plan was found that fits and leaves the margin."


def _proof(summary: SearchSummary, step_s: float, has_pins: bool) -> str | None:
    if not summary.lower_bound_s:
        return None
    pins, unpinned = (" and the job's pins", " that are not pinned") if has_pins else ("", "")
    return (
        f"Within {percent_above(step_s, summary.lower_bound_s)} of the best plan with the searched layouts{pins}, "
        "under this cost model. That counts every such plan that fits, with any micro-batches and KV budgets"
        f"{unpinned}, and with no margin of memory."
    )


def _context_parallelism(summary: SearchSummary) -> str | None:
    if not summary.cp:
        return None
    step_s, without_s = summary.cp
    if without_s is None:
        return "Without context parallelism (cp), no plan was found that fits and leaves the margin."
    if step_s < without_s * (1 - LEAST_CP_GAIN):
        return f"Context parallelism (cp) makes it {without_s / step_s:.2f}x as fast."
    return f"Context parallelism (cp) was not found to gain {LEAST_CP_GAIN:.0%} on whole calls."


def _fusion(summary: SearchSummary, step_s: float) -> str | None:
    if not (unfused := summary.unfused):
        return None
    if step_s < unfused.step_s:
        verdict = f"Fusion makes it {unfused.step_s / step_s:.2f}x as fast."
    elif step_s > unfused.step_s:
        verdict = "The pins fuse calls."
    elif summary.interrupted:
        verdict = "The search was stopped before it had tried fusion."
    else:
        verdict = f"No fusion was found to gain {LEAST_FUSION_GAIN:.0%}."
    return (
        f"{verdict} The bound on fused plans is loose, so that gap may be more than any plan can gain. "
        f"Without fusion, the best plan found is within {percent_above(*unfused)} of the best."
    )


def _notes(summary: SearchSummary, step_s: float) -> Iterator[str]:
    yield "Baselines stand for ways of placing models, not for those systems' kernels."
    if (summary.baselines.get("symmetric") or float("inf")) <= step_s * (1 + _NEARLY_EQUAL):
        yield "The symmetric plan, one layout for every call, is within 1% of this one."
    clearly_less_s = step_s * (1 - _NEARLY_EQUAL)
    if winners := [name for name, time_s in summary.baselines.items() if time_s and time_s < clearly_less_s]:
        yield f"Faster here: {' and '.join(winners)}, with ZeRO-3, which 'realplan run' does not execute."
    if (stale_s := summary.one_step_stale_s) and stale_s < step_s * (1 - WORTH_OFFERING):
        yield (
            f"Training one step stale would take an estimated {rough_seconds(stale_s)} ({step_s / stale_s:.2f}x): "
            "--set training.staleness=1. It changes learning."
        )
    yield from summary.offers.describe(step_s)
