"""Holds what the search found at one setting of a sweep."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from realplan.planner.cost.step.prediction import SUMMARY_KEYS, Prediction
from realplan.planner.cost.step.rollout_figures import RolloutFigures
from realplan.planner.report.plan_view import PlanView
from realplan.planner.units import HOUR_S

# Reallocation pays where the best static plan takes more than this many times as long.
_PAYING_RATIO = 1.01


@dataclass(frozen=True)
class Point:
    """Holds the result at one setting of a sweep. Its times are None where nothing fits.

    `static_s` is the step of the best plan that never reallocates.
    """

    setting: dict[str, Any]
    devices: int
    tokens: float
    step_s: float | None
    lower_bound_s: float | None
    static_s: float | None
    view: PlanView | None = field(default=None, repr=False, compare=False)
    # Whether only the job's margin of memory keeps the point from having a plan.
    lacks_margin: bool = False
    # In a sweep over partial rollouts or speculation, the step with those off.
    plain_s: float | None = None

    @property
    def label(self) -> str:
        return ", ".join(map(label_of, self.setting.values()))

    @property
    def prediction(self) -> Prediction:
        assert self.view, "only a point that fits has one"
        return self.view.prediction

    @property
    def is_native(self) -> bool:
        """Say whether the point's plan is for realplan's own runtime, the only one that has static plans too."""
        return bool(self.step_s) and not (self.view and self.view.job.framework)

    @property
    def run_hours(self) -> float | None:
        return self.prediction.run_hours if self.view else None

    @property
    def run_cost(self) -> float | None:
        return self.prediction.run_cost if self.view else None

    @property
    def tokens_per_device_s(self) -> float | None:
        return self.step_s and self.tokens / self.step_s / self.devices

    @property
    def device_hours_per_step(self) -> float | None:
        return self.step_s and self.step_s * self.devices / HOUR_S

    @property
    def reallocation_gain(self) -> float | None:
        return self.step_s and self.static_s and self.static_s / self.step_s

    @property
    def gain(self) -> float | None:
        return self.step_s and self.plain_s and self.plain_s / self.step_s

    @property
    def rollouts(self) -> RolloutFigures:
        return self.prediction.rollouts if self.view else RolloutFigures()

    @property
    def reallocation_pays(self) -> bool:
        return (self.reallocation_gain or float("inf")) > _PAYING_RATIO

    def to_dict(self) -> dict[str, Any]:
        names = (
            *("setting", "devices", "step_s", "lower_bound_s", "tokens_per_device_s", "device_hours_per_step"),
            *("static_s", "reallocation_gain", "lacks_margin", "plain_s", "gain"),
        )
        predicted = self.prediction.summary() if self.view else dict.fromkeys(SUMMARY_KEYS)
        return {"fits": bool(self.step_s), **predicted, **{name: getattr(self, name) for name in names}}


def label_of(value: object) -> str:
    """Write a swept value. A section that has a name, such as a device of the user's own, goes by that."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return str(value.get("name", value) if isinstance(value, dict) else value)


def are_upper_bounds(points: Iterable[Point]) -> bool:
    """Say whether the points that fit all take their responses at the cap."""
    return {point.prediction.step_is_upper_bound for point in points if point.view} == {True}
