"""Holds what the search found at one setting of a sweep."""

from dataclasses import dataclass
from typing import Any

# Reallocation pays when it gains more than this.
WORTHWHILE_GAIN = 1.01


@dataclass(frozen=True)
class Point:
    """Times are None where nothing fits. `static_s` is the step of the best plan that never reallocates."""

    setting: dict[str, Any]
    devices: int
    tokens: float
    step_s: float | None
    lower_bound_s: float | None
    static_s: float | None

    @property
    def label(self) -> str:
        return ", ".join(map(str, self.setting.values()))

    @property
    def tokens_per_device_s(self) -> float | None:
        return self.step_s and self.tokens / self.step_s / self.devices

    @property
    def device_hours_per_step(self) -> float | None:
        return self.step_s and self.step_s * self.devices / 3600

    @property
    def reallocation_gain(self) -> float | None:
        return self.step_s and self.static_s and self.static_s / self.step_s

    @property
    def reallocation_pays(self) -> bool:
        return (self.reallocation_gain or float("inf")) > WORTHWHILE_GAIN
