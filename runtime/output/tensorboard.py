"""Writes metrics for TensorBoard. Its own writer works on a thread, where a full disk would end in a traceback."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class TensorBoardWriter:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Start a file of events. TensorBoard hides what earlier attempts wrote from `first_step` on."""
        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}"
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        self._append(Event(wall_time=time.time(), step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def add(self, line: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in line.items() if name != "step"]
        self._append(Event(wall_time=time.time(), step=line["step"], summary=Summary(value=values)))

    def _append(self, event: Event) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
