"""Times work on a device: synchronised, warmed up, and the median of several runs."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean, median
from typing import Generic, TypeVar

from realplan.runtime.device.device import Device

Name = TypeVar("Name", bound=str)

_FEWEST_RUNS, _MOST_RUNS = 3, 60
_ENOUGH_S = 0.25
# A step sums thousands of laps, the slower ones too. So the median is taken over the means of a few batches.
_BATCHES = _FEWEST_RUNS


class Stopwatch(Generic[Name]):
    def __init__(self, device: Device) -> None:
        self._device = device
        self._laps: dict[Name, list[float]] = defaultdict(list)

    @contextmanager
    def lap(self, name: Name) -> Iterator[None]:
        self._device.synchronize()
        start_s = time.perf_counter()
        yield
        self._device.synchronize()
        self._laps[name].append(time.perf_counter() - start_s)

    def medians(self, work: Callable[[], None], runs: int | None = None) -> dict[Name, float]:
        """Repeat `work`, and return the median time of each lap. Devices that work together must agree on `runs`."""
        work()
        self._laps.clear()
        deadline_s = time.perf_counter() + _ENOUGH_S
        for done in range(runs or _MOST_RUNS):
            if not runs and done >= _FEWEST_RUNS and time.perf_counter() > deadline_s:
                break
            work()
        return {
            name: median(fmean(laps[turn::_BATCHES]) for turn in range(_BATCHES)) for name, laps in self._laps.items()
        }
