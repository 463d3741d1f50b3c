"""Sums up what a run's metrics say of its drafts, its dropped groups, its carried responses and its turns."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from realplan.planner.program.admission import Admission
from realplan.planner.spec.job import Job

LEVER_PREFIXES = (
    "rollout/",
    "speculation/",
    "turns/",
    "observation_length/",
    "trained_length/",
    "timing_s/turn/",
    "timing_s/wait/",
)
# Each figure's metric, and the metric that weighs its steps.
_METRICS = {
    "acceptance": ("speculation/acceptance", "speculation/drafted_tokens"),
    "kept_share": ("rollout/kept_share", "rollout/groups_started"),
    "groups_started": ("rollout/groups_started", None),
    "rounds": ("rollout/rounds", None),
    "stale_token_share": ("rollout/stale_token_share", None),
    "mean_age": ("rollout/age/mean", None),
    "turns": ("turns/mean", None),
    "observation": ("observation_length/mean", None),
    "trained_tokens": ("trained_length/mean", None),
    "turn_s": ("timing_s/turn/mean", None),
    "wait_s": ("timing_s/wait/mean", None),
    "longest_wait_s": ("timing_s/wait/max", None),
}
_OLDEST = "rollout/age/max"


@dataclass(frozen=True)
class MeasuredRollouts:
    """Holds the figures that a run has, under the names of a prediction's `rollouts`.

    A run begins with no response under way, so its first steps start more groups and train on shorter responses than
    later ones. They are over at `settled_step`, which is the first that could train on a token of the oldest age seen.
    """

    figures: dict[str, float] = field(default_factory=dict)
    settled_step: int = 1
    # Whether the last step trained on tokens of the first, so that longer responses may still be under way.
    is_starting: bool = False
    rounds_vary: bool = False

    @classmethod
    def of(cls, lines: Iterable[Mapping[str, Any]], first_step: int = 1) -> "MeasuredRollouts":
        """Sum up the lines of `metrics.jsonl` from a step on."""
        steps = [step for step in map(_numbers, lines) if step.get("step", 0) >= first_step and len(step) > 1]
        if not steps:
            return cls()
        oldest, last_step = max(step.get(_OLDEST, 0) for step in steps), steps[-1]["step"]
        # Staleness alone carries no response over, and has no count of the groups that start.
        carries = any("rollout/groups_started" in step for step in steps)
        settled_step = int(min(1 + oldest, last_step)) if carries else 1
        settled = [step for step in steps if step["step"] >= settled_step]
        means = {
            name: _mean(steps if name == "acceptance" else settled, *metrics) for name, metrics in _METRICS.items()
        }
        figures = {name: mean for name, mean in means.items() if mean is not None}
        if any(_OLDEST in step for step in steps):
            figures["max_age"] = oldest
        rounds = {step.get("rollout/rounds") for step in settled if step["step"] > first_step}
        return cls(figures, settled_step, 1 + oldest >= last_step, len(rounds) > 1)

    def start_up_caveat(self, job: Job) -> str | None:
        """Say so if the run has been too short for its longest responses to finish."""
        if not (self.is_starting and job.training.partial_rollout_tokens and (admission := Admission.of(job))):
            return None
        if self.settled_step > admission.most_age:
            return None
        return (
            "The run is still starting up: its longest responses may be under way, so the lengths that it has seen "
            f"may be too short. They are sure after step {admission.most_age + 1:,}."
        )

    def typical_s(self, times_s: Mapping[int, float]) -> float:
        """Return the typical time of these steps, without a plan's first, which warms up, and those before settling.

        It is their median, or their mean where some go round again, since a prediction counts those too.
        """
        steps = sorted(times_s)
        counted = [times_s[step] for step in steps[1:] if step >= self.settled_step] or [times_s[steps[-1]]]
        return fmean(counted) if self.rounds_vary else median(counted)


def _numbers(line: Mapping[str, Any]) -> dict[str, float]:
    return {
        key: value
        for key, value in line.items()
        if (key == "step" or key.startswith(LEVER_PREFIXES))
        and isinstance(value, int | float)
        and 0 <= value < math.inf
    }


def _mean(steps: Sequence[Mapping[str, float]], metric: str, weight: str | None) -> float | None:
    having = [step for step in steps if metric in step]
    weights = [step.get(weight, 1) if weight else 1 for step in having]
    # Steps that only guess at drafts have an acceptance, and no weight.
    return fmean([step[metric] for step in having], weights if any(weights) else None) if having else None
