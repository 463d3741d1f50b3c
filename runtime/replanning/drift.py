"""Notices that recent steps are not what the plan expects, once for each drift."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import NamedTuple

from realplan.planner.cost.model import CostModel
from realplan.planner.plan import Plan
from realplan.planner.report.measured import calls_s_in
from realplan.planner.report.terminal import seconds
from realplan.planner.spec.job import Job
from realplan.runtime.output.metrics import samples_of
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.replanning.policy import ReplanningPolicy

# A call's drift counts only if it amounts to this share of a step.
_NOTABLE = 0.1


@dataclass(frozen=True)
class StepMeasurement:
    """Holds what one step measured. `lengths` has each sample's tokens, under "prompt" and "response"."""

    step: int
    step_s: float
    calls_s: Mapping[str, float]
    lengths: Mapping[str, Sequence[int]]

    @classmethod
    def of(cls, job: Job, record: PhaseRecord, step_s: float) -> "StepMeasurement":
        samples = samples_of(job, record)
        lengths = {"prompt": [s.prompt_tokens for s in samples], "response": [s.response_tokens for s in samples]}
        return cls(record.phase.step, step_s, calls_s_in(record.events), lengths)


@dataclass(frozen=True)
class TypicalStep:
    """Describes a typical step, as predicted or as measured."""

    step_s: float
    calls_s: Mapping[str, float]
    mean_lengths: Mapping[str, float]

    @classmethod
    def predicted(cls, plan: Plan) -> "TypicalStep":
        prediction, lengths = plan.predict(), CostModel(plan.job, plan.profile).job.lengths
        calls_s = {name: call.time_s for name, call in prediction.calls.items()}
        return cls(prediction.step_s, calls_s, {kind: length.moment(1) for kind, length in lengths.parts.items()})

    @classmethod
    def measured(cls, steps: Sequence[StepMeasurement]) -> "TypicalStep":
        return cls(
            median(step.step_s for step in steps),
            {name: median(step.calls_s[name] for step in steps) for name in steps[0].calls_s},
            {kind: fmean(fmean(step.lengths[kind]) for step in steps) for kind in steps[0].lengths},
        )

    def growth_since(self, earlier: "TypicalStep") -> list[float]:
        """Return the factor by which each kind of length has grown."""
        return [mean / earlier.mean_lengths[kind] for kind, mean in self.mean_lengths.items()]


class Drift(NamedTuple):
    of_lengths: bool
    description: str


def drifts(expected: TypicalStep, steps: Sequence[StepMeasurement], tolerance: float) -> Iterator[Drift]:
    """Yield the ways in which these steps differ from what was expected.

    Lengths come first, since they would explain the times.
    """

    def is_off(wanted: float, values: list[float]) -> bool:
        return min(values) > wanted * tolerance or max(values) < wanted / tolerance

    seen = TypicalStep.measured(steps)
    for kind, wanted in expected.mean_lengths.items():
        if is_off(wanted, [fmean(step.lengths[kind]) for step in steps]):
            yield Drift(True, f"{kind}s average {seen.mean_lengths[kind]:,.1f} tokens, not {wanted:,.1f}")
    if is_off(expected.step_s, [step.step_s for step in steps]):
        yield Drift(False, f"a step takes {seconds(seen.step_s)}, not {seconds(expected.step_s)}")
    for name, wanted_s in expected.calls_s.items():
        is_notable = abs(seen.calls_s[name] - wanted_s) > _NOTABLE * seen.step_s
        if is_notable and is_off(wanted_s, [step.calls_s[name] for step in steps]):
            yield Drift(False, f"{name} takes {seconds(seen.calls_s[name])}, not {seconds(wanted_s)}")


class DriftDetector:
    """Compares the latest steps with the prediction at first, and later with what was last acted on."""

    def __init__(self, expected: TypicalStep, policy: ReplanningPolicy, after_step: int, warm_up_steps: int) -> None:
        self.recent: deque[StepMeasurement] = deque(maxlen=policy.window_steps)
        self._expected, self._policy, self._warm_up_steps = expected, policy, warm_up_steps
        self._warm_after_step = after_step + warm_up_steps
        # Times can swing for ever on a busy machine, so each drift of theirs doubles the wait for the next.
        self._quiet_steps, self._quiet_until_step = policy.window_steps, 0

    @property
    def is_full(self) -> bool:
        return len(self.recent) == self._policy.window_steps

    def see(self, measurement: StepMeasurement) -> None:
        if measurement.step > self._warm_after_step:
            self.recent.append(measurement)

    def drift(self) -> Drift | None:
        drift = next(drifts(self._expected, self.recent, self._policy.tolerance), None) if self.is_full else None
        return drift if drift and (drift.of_lengths or self.recent[-1].step > self._quiet_until_step) else None

    def settle(self, drift: Drift) -> None:
        """Expect steps like the recent ones, now that the drift has been dealt with."""
        self._quiet_steps = self._policy.window_steps if drift.of_lengths else 2 * self._quiet_steps
        self._quiet_until_step = self.recent[-1].step + self._quiet_steps
        self._expected = TypicalStep.measured(self.recent)

    def expect_recent_times(self) -> None:
        """Expect a new plan's first times, which are better than its prediction. Its lengths stay as planned."""
        self._expected = replace(TypicalStep.measured(self.recent), mean_lengths=self._expected.mean_lengths)

    def start_afresh(self, after_step: int) -> None:
        self.recent.clear()
        self._warm_after_step = after_step + self._warm_up_steps
