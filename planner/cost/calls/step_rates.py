"""Fits the prices of an engine step to the whole steps that a profile timed.

A step's time is taken as its modelled kernels times a factor, plus the host's time for the step and for each
sequence. Unlike a curve through noisy points, that never makes a larger batch dearer for each token, on which the
search's bound relies.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.values import Values


class StepRates(NamedTuple):
    """Holds the host's time for a step and for each sequence in it, and factors on the device's modelled time."""

    step_s: float
    sequence_s: float
    decode_factor: float = 1.0
    prefill_factor: float = 1.0


class TimedSteps(NamedTuple):
    """Holds some steps' sequences or tokens, the device's modelled time for each, and what the whole step took."""

    sizes: Values
    modelled_s: Values
    measured_s: Values


def fitted_rates(decode: TimedSteps, prefill: TimedSteps) -> StepRates:
    terms = [decode.modelled_s, np.ones(len(decode.sizes)), decode.sizes]
    factor, step_s, sequence_s = _least_relative_error(terms, decode.measured_s)
    prefill_factor = np.sum(np.maximum(prefill.measured_s - step_s, 0)) / np.sum(prefill.modelled_s)
    return StepRates(step_s, sequence_s, factor, float(prefill_factor))


def _least_relative_error(terms: list[Values], measured: Values) -> list[float]:
    """Return a weight for each term, none below 0. Of equally good fits, that of the earliest terms is taken."""
    columns = np.stack(terms, axis=1) / measured[:, None]
    fits: list[tuple[float, list[float]]] = []
    for is_used in product((0, 1), repeat=len(terms)):
        weights = np.linalg.lstsq(columns * is_used[::-1], np.ones(len(measured)))[0].clip(0)
        fits.append((round(float(np.sum((columns @ weights - 1) ** 2)), 9), weights.tolist()))
    return min(fits, key=lambda fit: fit[0])[1]
