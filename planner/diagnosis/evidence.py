"""Holds what a diagnosis rests on, whether it was read from a framework's log or from one of our runs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from realplan.planner.cost.profile.file import Profile
from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.diagnosis.check_command import CheckCommand
from realplan.planner.diagnosis.measurements import LoggedLength, Measurements
from realplan.planner.frameworks.config import Notes
from realplan.planner.plan import Plan

# Less than this share of a step is not worth a word.
NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class Change:
    """Holds a change that is predicted to make the run faster. Both steps are priced under the run's correction."""

    text: str
    settings: dict[str, Any]
    prediction: Prediction
    unchanged_step_s: float
    # It needs more of some memory than the run did, and the predicted memory cannot tell whether there is room.
    may_not_fit: bool = False
    old_values: str = ""

    def to_dict(self) -> dict[str, Any]:
        prediction = self.prediction
        return {
            "change": self.text,
            "settings": self.settings,
            "step_s": prediction.step_s,
            "step_range_s": list(prediction.step_range_s),
            "gain_s": self.unchanged_step_s - prediction.step_s,
            "gain_share": 1 - prediction.step_s / self.unchanged_step_s,
            "peak_memory_gib": prediction.peak_memory_gib,
            "near_memory_limit": prediction.near_memory_limit,
            "fits": None if self.may_not_fit else True,
        }


class Lever(NamedTuple):
    """Holds a change that is predicted to gain, and why it is no plain suggestion."""

    change: Change
    proviso: str


class Finding(NamedTuple):
    text: str
    # Roughly what it costs a step. It only orders the findings.
    at_stake_s: float


@dataclass(frozen=True)
class Evidence:
    """Holds what a run measured, beside its plan as that is predicted."""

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
    levers: tuple[Lever, ...] = ()
    # The rest is only of a framework's log.
    check: CheckCommand | None = None
    # Says that the user's settings make another config than the one that was timed.
    contradiction: str | None = None
    # How many GPUs the run had, if its roles shared fewer than are priced.
    shared_devices: int | None = None
    # A GPU's whole memory, if the log prints it.
    device_gib: float | None = None

    @property
    def measured_s(self) -> dict[str, float]:
        return self.measurements.stages_s

    @property
    def lengths(self) -> dict[str, LoggedLength]:
        parts = self.plan.job.lengths.parts
        return {part: self.measurements.length(part, length.max) for part, length in parts.items()}
