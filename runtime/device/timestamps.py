"""Notes when a device did each piece of its work, on the wall clock, without making the host wait for a GPU."""

import time

import torch

from realplan.runtime.device.device import Device


class Timestamps:
    def __init__(self, device: Device) -> None:
        self._is_cuda = device.is_cuda
        self._times_s: list[float] = []
        self._events: list[torch.cuda.Event] = []

    def mark(self) -> None:
        """Note when the work issued so far ends."""
        if self._is_cuda:
            self._events.append(_recorded_event())
        else:
            self._times_s.append(time.time())

    def read(self) -> list[float]:
        """Return the time of each mark. On a GPU this waits for the last."""
        if not self._is_cuda:
            return self._times_s
        now = _recorded_event()
        now.synchronize()
        now_s = time.time()
        return [now_s - event.elapsed_time(now) / 1000 for event in self._events]


def _recorded_event() -> torch.cuda.Event:
    event: torch.cuda.Event = torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
    return event
