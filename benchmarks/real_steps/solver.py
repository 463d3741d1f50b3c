"""Finds the constants under which published runs' stages are predicted best.

Every constant belongs to an engine or to all frameworks' drivers, and none to a source.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from benchmarks.real_steps.runs import Run
from realplan.planner.cost.hardware import fitted, fitted_steps
from realplan.planner.cost.hardware.constants import Driver
from realplan.planner.cost.values import Values


class Unknown(NamedTuple):
    """Names a constant of the driver or of some engines. `doubt` is the factor by which its first guess may be off."""

    owners: str
    name: str
    guess: float
    doubt: float = 3.0

    @property
    def power(self) -> int:
        """Return the power of the constant that times grow with."""
        return -1 if self.name in RATES else 1


RATES = ("host_copy_share", "stream_share", "sync_byte_s", "wake_byte_s")
UNKNOWNS = [
    Unknown("driver", "call_s", 0.2),
    Unknown("driver", "padded_token_s", 5e-8),
    Unknown("driver", "stream_share", 0.7, 1.5),
    Unknown("driver", "wake_byte_s", 5e10),
    Unknown("driver", "sync_s", 0.5),
    Unknown("driver", "sync_byte_s", 1e10),
    Unknown("megatron", "unfused_traffic", 2.0, 2),
    Unknown("fsdp", "unfused_traffic", 2.0, 2),
    Unknown("megatron", "host_copy_share", 0.4),
    Unknown("fsdp", "host_copy_share", 0.4),
    Unknown("fsdp", "block_wait_s", 1e-3),
    Unknown("megatron fsdp", "micro_batch_s", 0.01),
    Unknown("megatron fsdp", "logit_traffic_bytes", 20, 2),
    Unknown("megatron fsdp", "exposed_share", 0.5, 1.5),
    Unknown("vllm", "step_s", 1.5e-3, 2),
    Unknown("vllm", "sequence_s", 6e-5, 2),
    Unknown("sglang", "step_s", 5e-4),
    Unknown("sglang", "sequence_s", 2e-5),
    Unknown("vllm sglang", "tp_layer_s", 2e-5),
    Unknown("vllm sglang", "eager_operation_s", 4e-5),
]
# Errors beyond this count ever less, so that one odd run cannot pull the constants far.
USUAL_ERROR = 0.15
# A source's stages together count as much as this many independent measurements.
SOURCE_WEIGHT = 5
_ROUNDS = 3


@contextmanager
def constants(values: Values) -> Iterator[None]:
    """Price frameworks with these values of the unknowns."""
    before = fitted_steps.DRIVER, fitted_steps.ENGINES
    owners = {"driver": Driver()} | fitted.ENGINES
    for unknown, value in zip(UNKNOWNS, values, strict=True):
        for owner in unknown.owners.split():
            owners[owner] = replace(owners[owner], **{unknown.name: float(value)})
    fitted_steps.DRIVER, fitted_steps.ENGINES = owners.pop("driver"), owners
    try:
        yield
    finally:
        fitted_steps.DRIVER, fitted_steps.ENGINES = before


class Fit:
    """Fits the unknowns to the stages of some of the runs.

    Times are almost linear in the constants. So the slopes are taken once, at the first guesses, where no measurement
    has had a say, and each round only prices the runs again.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = [run for run in runs if run.plan and run.is_steady]
        self.guesses, self.powers = (np.array([getattr(u, name) for u in UNKNOWNS]) for name in ("guess", "power"))
        self.stages = [(run.source, stage) for run in self.runs for stage in run.measured_s]
        self.measured_s = np.array([time_s for run in self.runs for time_s in run.measured_s.values()])
        self.guessed_s = self._times_s(self.guesses)
        nudged = self.guesses * (1 + 0.3 * np.eye(len(UNKNOWNS))) ** self.powers
        self.slopes = np.column_stack([(self._times_s(values) - self.guessed_s) / 0.3 for values in nudged])

    def values(self, without: str = "") -> Values:
        """Return the unknowns' values that fit all sources but one best.

        Rows of one source share its hosts and versions, so its weight grows only as the root of their number.
        """
        rows, kinds = Counter(self.stages), Counter(source for source, _ in set(self.stages))
        shares = {(source, stage): rows[source, stage] ** -0.5 / kinds[source] for source, stage in rows}
        weights = np.array([shares[source, stage] * (source != without) for source, stage in self.stages])
        logs, times_s = np.zeros(len(UNKNOWNS)), self.guessed_s
        for round_ in range(_ROUNDS):
            times_s = self._times_s(self._at(logs)) if round_ else times_s
            logs = self._improved(logs, times_s, SOURCE_WEIGHT * weights)
        return self._at(logs)

    def _improved(self, logs: Values, times_s: Values, weights: Values) -> Values:
        doubts = np.log([unknown.doubt for unknown in UNKNOWNS])

        def residuals(tried: Values) -> Values:
            expected_s = np.maximum(times_s + self.slopes @ (np.exp(tried) - np.exp(logs)), times_s / 10)
            errors = np.log(expected_s / self.measured_s) / USUAL_ERROR
            return np.concatenate([np.sign(errors) * np.sqrt(weights * np.log1p(errors**2)), tried / doubts])

        # No share exceeds 1.
        limits = [-u.power * np.log(u.guess) if u.name.endswith("share") else u.power * np.inf for u in UNKNOWNS]
        bounds = np.where(self.powers < 0, limits, -np.inf), np.where(self.powers > 0, limits, np.inf)
        return least_squares(residuals, logs, bounds=bounds).x

    def _at(self, logs: Values) -> Values:
        return self.guesses * np.exp(self.powers * logs)

    def _times_s(self, values: Values) -> Values:
        with constants(values):
            return np.array([time_s for run in self.runs for time_s in run.predicted_s().values()])
