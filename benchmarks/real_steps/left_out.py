"""Predicts each published run with constants and a range that its own source had no say in."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from benchmarks.real_steps.runs import Run
from benchmarks.real_steps.solver import Fit, constants
from realplan.planner.cost.hardware import fitted_steps

# The shares of steps that are meant to lie below and above the range.
OUTSIDE = 0.1


@dataclass(frozen=True)
class Exam:
    """Holds a run, and what was predicted for its stages without its source."""

    run: Run
    predicted_s: dict[str, float]

    def ratio(self, stage: str) -> float:
        return self.predicted_s[stage] / self.run.measured_s[stage]


class LeftOut:
    def __init__(self, runs: Sequence[Run]) -> None:
        self.fit = Fit(runs)
        self._values = {source: self.fit.values(without=source) for source in {run.source for run in runs}}
        steps = self.examine([run for run in self.fit.runs if "step" in run.measured_s])
        self._residuals = [(exam.run.source, _residual(exam)) for exam in steps]

    def examine(self, runs: Sequence[Run]) -> list[Exam]:
        exams = []
        for run in (run for run in runs if run.plan):
            with constants(self._values[run.source]):
                exams.append(Exam(run, run.predicted_s()))
        return exams

    def step_range(self, without: str = "") -> tuple[float, float]:
        """Return the factors on a prediction between which most steps of the other sources lie, before any doubt."""
        residuals = [residual for source, residual in self._residuals if source != without]
        low, high = np.exp(np.quantile(residuals, [OUTSIDE, 1 - OUTSIDE]))
        return min(low, 1.0), max(high, 1.0)

    @contextmanager
    def without(self, source: str) -> Iterator[None]:
        """Predict as if this source had never been published."""
        with constants(self._values[source]), _range(self.step_range(without=source)):
            yield


@contextmanager
def _range(factors: tuple[float, float]) -> Iterator[None]:
    before, fitted_steps.STEP_RANGE = fitted_steps.STEP_RANGE, factors
    try:
        yield
    finally:
        fitted_steps.STEP_RANGE = before


def _residual(exam: Exam) -> float:
    """Return the logarithm of the measured step over the predicted one, less what the run's own doubts account for."""
    with _range((1.0, 1.0)):
        low, high, _ = exam.run.prediction().uncertainty
    error = -math.log(exam.ratio("step"))
    doubt = math.log(high if error > 0 else low)
    return math.copysign(math.sqrt(max(0.0, error**2 - doubt**2)), error)
