"""Holds what the simulator says about a plan."""

from dataclasses import asdict, dataclass, field
from typing import Any

from realplan.planner.cost.hardware.presets import Basis
from realplan.planner.cost.step.events import Timeline
from realplan.planner.cost.step.memory_timeline import Peak
from realplan.planner.program.instructions import Run
from realplan.planner.rules import fits
from realplan.planner.units import GIB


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
    peak: Peak = field(repr=False)
    timeline: Timeline = field(repr=False)
    run_peaks: dict[Run, Peak] = field(default_factory=dict, repr=False)

    @property
    def peak_memory_gib(self) -> float:
        return self.peak.total_bytes / GIB

    @property
    def fits(self) -> bool:
        return not self.shortfalls()

    def shortfall(self) -> str:
        """Say what is too large, for a plan that does not fit."""
        return "; ".join(self.shortfalls())

    def shortfalls(self) -> list[str]:
        host = (
            f"offloading needs {self.peak_host_memory_gib:,.1f} GiB of host memory on one node, "
            f"which has {self.host_memory_limit_gib:,.1f}"
        )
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
        parts = ", ".join(f"{label} {sizes[label] / GIB:,.2f}" for label in sorted(sizes, key=lambda k: -sizes[k]))
        return (
            f"{moment} needs {self.peak_memory_gib:,.2f} GiB on device {peak.device}, "
            f"which has {self.memory_limit_gib:,.2f} ({parts})"
        )

    def to_dict(self) -> dict[str, Any]:
        keys = (
            *("step_s", "fits", "peak_memory_gib", "peak_tensor_gib", "peak_host_memory_gib", "memory_limit_gib"),
            *("host_memory_limit_gib", "reallocation_s", "basis", "network_basis"),
        )
        calls = {name: asdict(call) for name, call in self.calls.items()}
        return {**{key: getattr(self, key) for key in keys}, "calls": calls}
