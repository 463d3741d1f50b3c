"""Sums a run's steps up as one typical step: the median of each metric over the steps that do not warm up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from statistics import median

from realplan.planner.diagnosis.length_fit import fitted_length
from realplan.planner.diagnosis.logs.history import Metrics, Step
from realplan.planner.diagnosis.stages import TIMED_STAGES
from realplan.planner.spec.job import Job
from realplan.planner.spec.lengths import Lengths

# Work that only some steps have, and that a prediction leaves out.
PAUSES = ("testing", "save_checkpoint")
# Marks a step that holds a validation without a timer.
UNTIMED_VALIDATION = "untimed_validation"
# The mean tokens that the model drew of a response, in a log whose longest response also leaves observations out.
DRAWN = "drawn_length/mean"


@dataclass(frozen=True)
class LoggedLength:
    """Holds the tokens of a typical step's prompts or responses, as far as the log has them."""

    mean: float | None
    max: float | None
    share_at_cap: float | None
    cap: int


class Measurements:
    """Holds the steps of a run, with validation and checkpoints taken out of each step's time."""

    def __init__(self, steps: Sequence[Step], stages: Sequence[str] = TIMED_STAGES) -> None:
        self._stages = stages
        plain = [step for step in steps if not step.warms_up and not _pauses(step) and not _is_untimed(step)]
        usual_s = max(0.0, median(self._untimed_s(step.metrics) for step in plain)) if plain else 0.0
        self.steps = [self._without_pauses(step, usual_s) for step in steps]
        self.steady = [step for step in self.steps if not step.warms_up] or self.steps

    def series(self, name: str) -> list[float]:
        return [step.metrics[name] for step in self.steady if name in step.metrics]

    def typical(self, name: str) -> float | None:
        return median(values) if (values := self.series(name)) else None

    @cached_property
    def stages_s(self) -> dict[str, float]:
        """Return the typical seconds of each stage and of the step. Being medians, they need not add up."""
        return {stage: time_s for stage in (*self._stages, "step") if (time_s := self.typical(stage)) is not None}

    @property
    def step_s(self) -> float:
        return self.stages_s["step"]

    @cached_property
    def between_stages_s(self) -> float:
        """Return the typical seconds that no stage's timer covers. It is negative where stages overlap."""
        return median(self._untimed_s(step.metrics) for step in self.steady)

    def length(self, part: str, cap: int) -> LoggedLength:
        """Return the lengths of each "prompt" or "response"."""
        mean, longest, share = (self.typical(f"{part}_length/{kind}") for kind in ("mean", "max", "clip_ratio"))
        if part == "response" and (drawn := self.typical(DRAWN)):
            mean = mean or drawn
            longest = longest and longest * max(1.0, mean / drawn)
        # verl's newest trainer counts the share at the batch's longest response, whether or not that is at the cap.
        if share and longest and longest < cap:
            share = 0.0
        # AReaL's longest response is an estimate, which may lie beyond the cap.
        if longest and mean and mean <= cap:
            longest = min(longest, cap)
        return LoggedLength(mean, longest, share, cap)

    def fitted_lengths(self, job: Job) -> Lengths:
        """Return the job's lengths, with a distribution fitted to each part that the log has a mean of."""
        fitted = {}
        counts = job.batch.prompts, job.batch.samples
        for (part, assumed), count in zip(job.lengths.parts.items(), counts, strict=True):
            seen = self.length(part, assumed.max)
            if seen.mean is None:
                fitted[part] = assumed
            else:
                fitted[part] = fitted_length(seen.mean, seen.cap, count, seen.max, seen.share_at_cap)
        return job.lengths.model_copy(update=fitted)

    def _untimed_s(self, metrics: Metrics) -> float:
        return metrics["step"] - sum(metrics.get(stage, 0.0) for stage in self._stages)

    def _without_pauses(self, step: Step, usual_s: float) -> Step:
        """Take out of a step's time the pauses that lie inside its timer.

        Which do has changed between versions, so they are those that best explain its time between stages.
        """
        pauses_s = _pauses(step)
        if not pauses_s and not _is_untimed(step):
            return step
        metrics, excess_s = dict(step.metrics), self._untimed_s(step.metrics) - usual_s
        sums_s = (sum(some) for count in range(len(pauses_s) + 1) for some in combinations(pauses_s, count))
        inside_s = min((each for each in sums_s if each < metrics["step"] or not each), key=lambda s: abs(excess_s - s))
        if _is_untimed(step):
            metrics["testing"] = max(0.0, excess_s - sum(pauses_s))
            inside_s = metrics["testing"] + sum(pauses_s)
        metrics["step"] -= inside_s
        return replace(step, metrics=metrics)


def _pauses(step: Step) -> list[float]:
    """Return the seconds of the step's pauses. AReaL also times the moment in which it decides against one."""
    return [time_s for pause in PAUSES if (time_s := step.metrics.get(pause, 0.0)) > 1e-3 * step.metrics["step"]]


def _is_untimed(step: Step) -> bool:
    return UNTIMED_VALIDATION in step.metrics and not step.warms_up
