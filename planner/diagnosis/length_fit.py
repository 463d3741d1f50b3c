"""Fits a distribution of lengths to the three figures that logs give: the mean, the longest, and the share at the cap.

The body is a lognormal. A model that falls into a loop runs to the cap however short its usual answer is, so whatever
share a lognormal of a usual width does not put at the cap is added there.
"""

from collections.abc import Callable

import numpy as np

from realplan.planner.cost.calls.workload import rarest_share
from realplan.planner.spec.lengths import DEFAULT_SIGMA, LEVELS, Length

# The lognormals that fit published rollouts lie between these widths.
_NARROWEST, _WIDEST = 0.05, 1.1


def fitted_length(
    mean: float, cap: int, samples: int, longest: float | None = None, share_at_cap: float | None = None
) -> Length:
    """Return lengths with this mean, of which a step's `samples` have this longest one and this share at the cap."""
    mean = min(max(mean, 1.0), cap)
    if longest is None and not share_at_cap:
        return Length(max=cap, mean=mean, sigma=DEFAULT_SIGMA)
    rarest = rarest_share(samples)
    end = cap if share_at_cap or longest is None else max(mean, min(longest, cap))
    # At least one sample is as long as the longest, and the others must still be able to reach the mean.
    share = min(max(share_at_cap or 0.0, rarest), (mean - 1) / max(end - 1, 1))

    def body(sigma: float, added: float = 0.0) -> Length:
        return Length(max=round(end), mean=min(max(1.0, (mean - added * end) / (1 - added)), round(end)), sigma=sigma)

    def reaches_end(sigma: float, added: float = 0.0) -> bool:
        fraction = (1 - share) / (1 - added)
        return fraction >= 1 or body(sigma, added).quantile(max(fraction, 1e-9)) >= round(end)

    sigma = _least(reaches_end, _NARROWEST, _WIDEST)
    added = _least(lambda added: reaches_end(sigma, added), 0.0, min(share, 1 - 1e-9))
    rest = body(sigma, added)
    lengths = [rest.quantile(at) for at in np.clip(LEVELS / (1 - added), 1e-3, 1 - 1e-9)]
    # The percentiles are joined by lines, so the one below the share must be at the end too.
    at_end = LEVELS[max(0, int(np.searchsorted(LEVELS, 1 - rarest, side="right")) - 1)] <= LEVELS
    percentiles = np.where(at_end | (1 - added <= LEVELS), end, lengths)
    return Length(max=cap, percentiles=_with_mean(percentiles, mean, end))


def _least(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Return the least value in a range from which on something holds, or else the range's end."""
    if holds(low):
        return low
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _with_mean(lengths: np.ndarray, mean: float, end: float) -> tuple[int, ...]:
    """Scale the percentiles below the end, since joining them by lines moves the mean a little."""

    def scaled(factor: float) -> np.ndarray:
        return np.where(lengths >= end, end, np.clip(factor * lengths, 1, end))

    def mean_of(percentiles: np.ndarray) -> float:
        return float(np.diff(LEVELS) @ (percentiles[1:] + percentiles[:-1]) / 2)

    return tuple(round(length) for length in scaled(_least(lambda factor: mean_of(scaled(factor)) >= mean, 0.1, 10)))
