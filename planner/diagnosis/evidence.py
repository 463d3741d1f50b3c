"""Holds what a diagnosis rests on, whether it was read from a framework's log or from one of our runs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from realplan.planner.cost.profile.file import Profile
from realplan.planner.diagnosis.measurements import LoggedLength, Measurements
from realplan.planner.frameworks.config import Notes
from realplan.planner.plan import Plan

# Less than this share of a step is not worth a word.
NOTABLE_SHARE = 0.05

Suggestion = dict[str, Any]


class Finding(NamedTuple):
    text: str
    # Roughly what it costs a step. It only orders the findings.
    at_stake_s: float


@dataclass(frozen=True)
class Evidence:
    framework: str
    title: str
    measurements: Measurements
    # All the steps under the last config, of which `measurements` may keep only the latest.
    steps: int
    # The run's plan, priced for the lengths that the run had, and each stage of it as the run times it.
    plan: Plan
    predicted_s: dict[str, float]
    # Whether `gen` is only the trainer's wait for a rollout that has devices of its own.
    gen_is_wait: bool
    correction: Profile
    # What happened to the run, such as a restart.
    events: list[str]
    notes: Notes

    @property
    def measured_s(self) -> dict[str, float]:
        return self.measurements.stages_s

    @property
    def lengths(self) -> dict[str, LoggedLength]:
        return {part: self.measurements.length(part, length.max) for part, length in self.plan.job.lengths}
