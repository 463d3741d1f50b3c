"""Writes a run's trace as its phases end, and beside it each step's times of calls, which are quick to read."""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from realplan.planner.cost.step.events import Event
from realplan.planner.report.measured import SWITCH, calls_s_in
from realplan.planner.report.run_files import CALL_TIMES_NAME, TRACE_NAME
from realplan.planner.report.trace import CLOSING, OPENING, SEPARATOR, slice_entries, track_entries
from realplan.runtime.output.file_ends import replace_end
from realplan.runtime.phase_record import PhaseRecord

logger = logging.getLogger("realplan")


class TraceWriter:
    """Keeps the trace a whole JSON document between two phases. No failure to write it ends a run."""

    def __init__(self, folder: Path) -> None:
        """Begin both files anew. Times in the trace count from now."""
        self._trace, self._call_times = folder / TRACE_NAME, folder / CALL_TIMES_NAME
        self._origin_s, self._switched_s = time.time(), 0.0
        self._tracks: set[range] = set()
        # Those of a switch that is under way, which may yet fail.
        self._moving_events: list[Event] = []
        self._has_warned = False
        with self._warning_of_failure():
            self._call_times.write_text("")
            self._trace.write_text(OPENING + CLOSING)

    def add(self, record: PhaseRecord) -> None:
        """Write the events of a phase that has ended."""
        with self._warning_of_failure():
            if record.phase.part == "body":
                self._note_call_times(record)
            self._write_phase(record)
            if record.phase.part == "prologue" and self._moving_events:
                self._end_switch()

    def close(self, open_records: Iterable[PhaseRecord], unfinished: Iterable[Event]) -> None:
        """Write the records that a failure cut short, and the events that devices were in."""
        with self._warning_of_failure():
            for record in open_records:
                self._write_phase(record)
            self._write([*self._moving_events, *unfinished], "Unfinished")

    def _note_call_times(self, record: PhaseRecord) -> None:
        # A batch that was in flight at a switch was generated under the earlier plan.
        calls_s = calls_s_in(event for event in record.events if event.start_s >= self._switched_s)
        replace_end(self._call_times, "", [json.dumps({"step": record.phase.step, "calls_s": calls_s}), "\n"])

    def _write_phase(self, record: PhaseRecord) -> None:
        if record.phase.part == "handover" or (record.phase.part == "prologue" and self._moving_events):
            self._moving_events += record.events
        else:
            self._write(record.events, "Validation" if record.phase.validates else None)

    def _end_switch(self) -> None:
        events, self._moving_events = self._moving_events, []
        self._switched_s = max(event.start_s for event in events)
        self._call_times.write_text("")
        self._write(events, SWITCH)

    def _write(self, events: Sequence[Event], category: str | None) -> None:
        if events:
            tracks = {event.mesh for event in events} - self._tracks
            entries = SEPARATOR.join([*track_entries(tracks), *slice_entries(events, category, self._origin_s)])
            replace_end(self._trace, CLOSING, [SEPARATOR if self._tracks else "", entries, CLOSING])
            self._tracks |= tracks

    @contextmanager
    def _warning_of_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("%s cannot be written (%s), so it will lack some events.", self._trace, error.strerror)
