"""Holds what the simulator says about a plan."""

from dataclasses import asdict, dataclass, field
from typing import Any

from realplan.planner.cost.hardware.presets import Basis
from realplan.planner.cost.step.events import Timeline
from realplan.planner.cost.step.memory_timeline import Peak
from realplan.planner.cost.step.model_sizes import ModelSize
from realplan.planner.cost.step.rollout_figures import RolloutFigures
from realplan.planner.cost.step.rounding import describe_need, rough_gib
from realplan.planner.cost.step.uncertainty import Uncertainty
from realplan.planner.program.instructions import Run
from realplan.planner.rules import fits
from realplan.planner.units import GIB, HOUR_S

# A plan that leaves less than this share of a memory free is close to its limit, even where the job asks for no margin.
LEAST_SAFE_SHARE = 0.02
# What every JSON object that stands for a prediction has.
SUMMARY_KEYS = (
    *("step_s", "step_range_s", "step_is_upper_bound", "doubts", "run_hours", "run_cost"),
    *("memory_headroom_gib", "near_memory_limit", "models", "rollouts"),
)


@dataclass(frozen=True)
class CallPrediction:
    start_s: float
    time_s: float
    peak_memory_gib: float


@dataclass(frozen=True)
class Prediction:
    step_s: float
    peak_tensor_gib: float
    peak_host_memory_gib: float
    memory_limit_gib: float
    host_memory_limit_gib: float
    reallocation_s: float
    basis: Basis
    network_basis: str
    calls: dict[str, CallPrediction]
    uncertainty: Uncertainty
    # Whether every response is taken at its cap, because the job says no more about their lengths.
    step_is_upper_bound: bool
    models: dict[str, ModelSize]
    # These four are the job's. All of the cluster's devices are paid for, whether or not a call uses them.
    steps: int | None
    devices: int
    price_per_device_hour: float | None
    memory_margin: float
    peak: Peak = field(repr=False)
    timeline: Timeline = field(repr=False)
    run_peaks: dict[Run, Peak] = field(default_factory=dict, repr=False)
    rollouts: RolloutFigures = field(default_factory=RolloutFigures)

    @property
    def peak_memory_gib(self) -> float:
        return self.peak.total_bytes / GIB

    @property
    def step_range_s(self) -> tuple[float, float]:
        """Return the times between which four real steps in five lie."""
        return self.step_s * self.uncertainty.low, self.step_s * self.uncertainty.high

    @property
    def doubts(self) -> tuple[str, ...]:
        """Return what has widened the range."""
        return self.uncertainty.doubts

    @property
    def step_cost(self) -> float | None:
        return self.price_per_device_hour and self.price_per_device_hour * self.devices * self.step_s / HOUR_S

    @property
    def run_hours(self) -> float | None:
        return self.steps and self.steps * self.step_s / HOUR_S

    @property
    def run_cost(self) -> float | None:
        return self.steps and self.step_cost and self.steps * self.step_cost

    @property
    def memory_headroom_gib(self) -> float:
        """Return what the fullest device has left at its peak, which is negative where that does not fit."""
        return self.memory_limit_gib - self.peak_memory_gib

    def is_near_device_limit(self, peak_gib: float) -> bool:
        """Say whether such a peak leaves less of a device free than the job's margin asks."""
        return bool(peak_gib > (1 - max(self.memory_margin, LEAST_SAFE_SHARE)) * self.memory_limit_gib)

    @property
    def near_host_limit(self) -> bool:
        return bool(self.peak_host_memory_gib > (1 - LEAST_SAFE_SHARE) * self.host_memory_limit_gib)

    @property
    def near_memory_limit(self) -> bool:
        """Say whether the plan fits, but so closely that a real run may not."""
        return self.fits and (self.is_near_device_limit(self.peak_memory_gib) or self.near_host_limit)

    @property
    def fits(self) -> bool:
        return not self.shortfalls()

    @property
    def leaves_margin(self) -> bool:
        """Say whether the plan fits with the job's margin to spare, as every searched plan does."""
        return self.fits and bool(self.peak_memory_gib <= (1 - self.memory_margin) * self.memory_limit_gib)

    def shortfall(self) -> str:
        """Say what is too large, for a plan that does not fit."""
        return "; ".join(self.shortfalls())

    def shortfalls(self) -> list[str]:
        needed, limit = describe_need(self.peak_host_memory_gib, self.host_memory_limit_gib), self.host_memory_limit_gib
        host = f"offloading needs {needed} of host memory on one node, which has {rough_gib(limit)}"
        device = (
            [self.describe_peak()]
            if not fits(self.peak.tensor_bytes, self.peak.overhead_bytes, self.memory_limit_gib * GIB)
            else []
        )
        return [*device, host] if self.peak_host_memory_gib > self.host_memory_limit_gib else device

    def describe_peak(self) -> str:
        peak = self.peak
        moment = peak.instruction.label if isinstance(peak.instruction, Run) else f"'{peak.instruction}'"
        sizes = {**peak.tensors, "allocator and communicators": peak.total_bytes - peak.tensor_bytes}
        parts = ", ".join(
            f"{label} {rough_gib(sizes[label] / GIB)}" for label in sorted(sizes, key=lambda k: -sizes[k])
        )
        return (
            f"{moment} needs {describe_need(self.peak_memory_gib, self.memory_limit_gib)} on device {peak.device}, "
            f"which has {rough_gib(self.memory_limit_gib)} ({parts})"
        )

    def to_dict(self) -> dict[str, Any]:
        keys = (
            *("fits", "peak_memory_gib", "peak_tensor_gib", "peak_host_memory_gib", "memory_limit_gib"),
            *("host_memory_limit_gib", "reallocation_s", "basis", "network_basis"),
        )
        calls = {name: asdict(call) for name, call in self.calls.items()}
        return {**self.summary(), **{key: getattr(self, key) for key in keys}, "calls": calls}

    def summary(self) -> dict[str, Any]:
        """Return the values of `SUMMARY_KEYS`, as JSON holds them."""
        return {key: getattr(self, key) for key in SUMMARY_KEYS} | {
            "step_range_s": list(self.step_range_s),
            "doubts": list(self.doubts),
            "models": {name: asdict(size) for name, size in self.models.items()},
            "rollouts": self.rollouts._asdict() if self.rollouts != RolloutFigures() else None,
        }
