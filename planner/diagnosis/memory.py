"""Sets the peak memory that verl logs beside the predicted one.

verl's figure is `torch.cuda.max_memory_allocated` of its fullest worker. It is not reset between stages, so it covers
all that the process has done, and nothing of another process.
"""

from typing import NamedTuple

from realplan.planner.cost.step.memory_timeline import Peak
from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.cost.step.rounding import rough_gib
from realplan.planner.diagnosis.measurements import Measurements
from realplan.planner.units import GIB

# Whatever their names say, both are in GiB.
ALLOCATED, RESERVED = "max_memory_allocated_gb", "max_memory_reserved_gb"
# An excess of less than this share of a GPU is not worth a word.
_NOTABLE_EXCESS = 0.05


class LoggedMemory(NamedTuple):
    """Holds a log's peaks, and the most that tensors are predicted to take in a call of the trainer."""

    allocated_gib: float
    reserved_gib: float | None
    predicted_gib: float
    # How far the log lies above that prediction, or 0 if not clearly.
    excess_gib: float

    def describe(self) -> str:
        reserved = f" ({rough_gib(self.reserved_gib)} reserved)" if self.reserved_gib else ""
        return (
            f"The log's peak memory is {rough_gib(self.allocated_gib)} GiB of tensors{reserved}, and the trainer's "
            f"calls are predicted to hold {rough_gib(self.predicted_gib)}. The log's figure covers a worker's whole "
            "life: also loading, the weight sync, and a rollout engine if that runs in the same process."
        )

    def caveat(self) -> str:
        return (
            f"The log's peak is {rough_gib(self.excess_gib)} GiB above the trainer's predicted one. If that excess is "
            "the trainer's own, these changes may need as much more than is shown, so it is less sure that they fit."
        )

    def may_overflow(self, changed: Prediction) -> bool:
        """Say whether a change gives the trainer more to hold, and leaves no room for the excess."""
        peak = _trainers_peak(changed)
        grows = peak.tensor_bytes / GIB > self.predicted_gib
        return bool(self.excess_gib and grows and peak.total_bytes / GIB + self.excess_gib > changed.memory_limit_gib)


def logged_memory(measurements: Measurements, prediction: Prediction) -> LoggedMemory | None:
    if not (allocated_gib := max(measurements.series(ALLOCATED), default=0.0)):
        return None
    predicted_gib = float(_trainers_peak(prediction).tensor_bytes / GIB)
    excess_gib = allocated_gib - predicted_gib
    is_notable = excess_gib >= _NOTABLE_EXCESS * prediction.memory_limit_gib
    reserved_gib = max(measurements.series(RESERVED), default=None)
    return LoggedMemory(allocated_gib, reserved_gib, predicted_gib, excess_gib if is_notable else 0.0)


def _trainers_peak(prediction: Prediction) -> Peak:
    peaks = (peak for run, peak in prediction.run_peaks.items() if run.layout.engine not in ("vllm", "sglang"))
    return max(peaks, key=lambda peak: peak.tensor_bytes)
