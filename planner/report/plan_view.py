"""Holds a priced plan as its views see it, with the names and colours that they share."""

import string
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle

from realplan.planner.cost.calls.fused_trainers import FusedTrainers
from realplan.planner.cost.calls.run_cost import cost_of
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.errors import InputError
from realplan.planner.program.instructions import (
    AwaitReallocation,
    Instruction,
    Move,
    Offload,
    Program,
    Reload,
    Run,
    Score,
    StartReallocation,
)
from realplan.planner.program.pipeline.fused_schedule import FusedSchedule
from realplan.planner.report.analysis.breakdown import CAUSES, WAITING, Breakdown, breakdown_of, on_fewer_devices
from realplan.planner.report.analysis.critical_path import CriticalPath, critical_path
from realplan.planner.report.analysis.holdings import Holding, holdings_over_a_step
from realplan.planner.report.analysis.spans import InstructionSpan, lanes_of, neighbours_of, spans_of
from realplan.planner.report.search_summary import SearchSummary
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Placement, runtime_obstacle

# Okabe and Ito's palette, which colour-blind readers can tell apart, and then some of Paul Tol's.
_COLOURS = {"actor": "#56b4e9", "critic": "#e69f00", "reference": "#009e73", "reward": "#cc79a7"}
_FURTHER_COLOURS = ("#f0e442", "#d55e00", "#0072b2", "#999933", "#aa4499", "#44bb99")

# How sentences and legends name the uses in `PlanView.device_time`, where the key itself would not do.
USE_LABELS = {
    "bubbles": "pipeline bubbles",
    "tail": "waiting on the tail",
    "reward function": "the reward function",
    WAITING: "waiting for the environment",
}

_ACTIVITIES: dict[type[Instruction], str] = {
    Run: "call",
    StartReallocation: "reallocation",
    AwaitReallocation: "reallocation",
    Offload: "offload",
    Reload: "offload",
    Move: "data",
    Score: "reward function",
}


def activity_of(span: InstructionSpan) -> str:
    return _ACTIVITIES.get(type(span.instruction), "other")


def degrees_of(layout: Layout) -> str:
    return str(layout).partition(" ")[2]


@dataclass(frozen=True, eq=False)
class PlanView:
    """Holds a priced plan, and works out each thing that its views show at most once."""

    costs: CostModel
    placements: Mapping[str, Placement]
    program: Program
    prediction: Prediction
    search: SearchSummary | None

    @property
    def job(self) -> Job:
        return self.costs.job

    @property
    def title(self) -> str:
        return f"{self.job.algorithm.name.upper()} of {self.job.models.actor} on {self.job.cluster}"

    def required_search(self) -> SearchSummary:
        """Return the summary of the search, for a table or figure that cannot be made without one."""
        if self.search is None:
            raise InputError(
                "this plan was loaded or changed; only one from realplan.search has baselines and a history"
            )
        if self.job.framework:
            raise InputError("a search for a framework has no baselines and keeps no history; search without one")
        return self.search

    @cached_property
    def runs(self) -> dict[str, Run]:
        """Return each call as one run on all its samples, however it is fused."""
        return {
            run.call.name: replace(run, samples="all", tail=None) for run in self.program.runs if run.samples != "tail"
        }

    @cached_property
    def pairs(self) -> dict[str, Run]:
        """Return, for each fused trainer, the run that it shares."""
        fused = (item for item in self.program.body if isinstance(item, Run) and item.partner)
        return {member.call.name: run for run in fused for member in run.members}

    def fused_schedule(self, run: Run) -> FusedSchedule | None:
        return FusedTrainers(self.costs, self.pairs[run.call.name]).schedule() if run.call.name in self.pairs else None

    @cached_property
    def reallocations(self) -> list[StartReallocation]:
        """Return the reallocations that follow our shard map. Another framework cuts weights in its own way."""
        if self.job.framework:
            return []
        foreign = {each.layout for name, each in self.placements.items() if runtime_obstacle(self.job, name, each)}
        return [
            item
            for item in self.program.body
            if isinstance(item, StartReallocation) and not {item.source.layout, item.target.layout} & foreign
        ]

    @cached_property
    def letters(self) -> dict[str, str]:
        """Return what stands for each call where its name has no room."""
        return dict(zip(self.runs, string.ascii_uppercase + string.digits, strict=False))

    @cached_property
    def colours(self) -> dict[str, str]:
        """Return a colour for each model, and for each of its calls."""
        further, calls = cycle(_FURTHER_COLOURS), self.job.dataflow.calls
        models = {model: _COLOURS.get(model) or next(further) for model in sorted({call.role for call in calls})}
        return models | {call.name: models[call.role] for call in calls}

    @cached_property
    def lanes(self) -> list[range]:
        return lanes_of(self.prediction.timeline, self.job.cluster.devices)

    @cached_property
    def spans(self) -> list[InstructionSpan]:
        """Return the instructions that take time."""
        return [span for span in self._all_spans if span.time_s > 0]

    def neighbours(self, end_s: float) -> list[InstructionSpan]:
        return neighbours_of(self.spans, self.prediction.step_s, end_s)

    @property
    def end_s(self) -> float:
        return max(span.end_s for span in self.spans)

    @cached_property
    def critical_path(self) -> CriticalPath:
        return critical_path(self._all_spans, self.prediction.step_s)

    @cached_property
    def breakdowns(self) -> dict[str, Breakdown]:
        breakdowns = {name: breakdown_of(self.costs, self.pairs.get(name, run)) for name, run in self.runs.items()}
        for name, run in self.runs.items():
            if self.placements[name].tail:
                call_runs = (
                    span
                    for span in self.spans
                    if isinstance(span.instruction, Run) and span.instruction.call == run.call
                )
                unfused_s = cost_of(self.costs, run).time_s * len(run.layout.mesh)
                breakdowns[name] = on_fewer_devices(
                    breakdowns[name], sum(span.device_s for span in call_runs) / unfused_s
                )
        return breakdowns

    @cached_property
    def device_time(self) -> dict[str, float]:
        """Return each use's share of all devices' time in a step."""
        whole_s = self.prediction.step_s * self.job.cluster.devices
        shares = dict.fromkeys((*CAUSES, "reallocation", "offload", "reward function"), 0.0)
        for span in self.spans:
            parts = {activity_of(span) if activity_of(span) in shares else "communication": 1.0}
            if isinstance(span.instruction, Run):
                parts = self.breakdowns[span.instruction.call.name].shares
            for use, share in parts.items():
                shares[use] = shares.get(use, 0.0) + share * span.device_s / whole_s
        return shares | {"idle": max(0.0, 1 - sum(shares.values()))}

    @cached_property
    def holdings(self) -> list[Holding]:
        """Return what the fullest device holds over a step."""
        prediction = self.prediction
        return holdings_over_a_step(
            self.costs, self.program, self._all_spans, prediction.step_s, prediction.peak.device
        )

    @cached_property
    def _all_spans(self) -> list[InstructionSpan]:
        return spans_of(self.prediction.timeline, self.job.cluster.devices)
