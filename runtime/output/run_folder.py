"""Manages the folder that a run writes."""

import fcntl
import json
import logging
import os
import shutil
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from realplan.planner.errors import InputError
from realplan.planner.io.documents import read_document
from realplan.planner.io.files import check_writable, sync, write_text
from realplan.planner.plan import Plan, save_in_run
from realplan.planner.report.run_files import CALL_TIMES_NAME, TRACE_NAME
from realplan.runtime.checkpoints.folder import CheckpointFolder, unused
from realplan.runtime.checkpoints.manifest import Manifest
from realplan.runtime.output.actors import SavedActors
from realplan.runtime.output.file_ends import replace_end
from realplan.runtime.output.tensorboard import TensorBoardWriter

logger = logging.getLogger("realplan")

_BY_STEP = ("metrics.jsonl", "rollouts.jsonl", "validation.jsonl")
_FOLDERS = ("tensorboard", "logs", "actor", "actors", "best-actor", "checkpoints")
_CONTENTS = ("plan.yaml", *_BY_STEP, TRACE_NAME, *_FOLDERS)
_START_NAME = ".started"


def start_of_run(folder: Path) -> datetime:
    """Return when the run in this folder first began, or the present if none has."""
    try:
        return datetime.fromisoformat((folder / _START_NAME).read_text(encoding="utf-8").strip())
    except (OSError, ValueError):
        return datetime.now()


class RunFolder:
    def __init__(self, path: Path, resumes: bool = False) -> None:
        """Check the place, and write nothing yet."""
        self.path, self.logs, self.actors = path, path / "logs", SavedActors(path)
        self.actor_draft, self.checkpoints = self.actors.draft, CheckpointFolder(path / "checkpoints")
        self._resumes, self._lock_path = resumes, path / ".lock"
        self._lock: IO[str] | None = None
        self._curves: TensorBoardWriter | None = None
        # The one in plan.yaml, once this run has written that.
        self.plan: Plan | None = None
        check_writable(path / "metrics.jsonl")
        if self._lock_path.exists():
            self._take_lock().close()
        self._check_free()

    def claim(self) -> None:
        """Keep other runs out until `release`, or until this process ends in any way."""
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = self._take_lock()
            self._check_free()
            with suppress(OSError):  # It only words another run's message.
                self._lock.truncate(0)
                os.write(self._lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())

    def release(self) -> None:
        """Give up the lock. A folder in which nothing happened goes again."""
        if self._lock:
            if [*self.path.iterdir()] == [self._lock_path]:
                shutil.rmtree(self.path, ignore_errors=True)
            self._lock.close()
            self._lock = None

    def create(self, plan: Plan | None, after_step: int = 0) -> list[dict[str, Any]]:
        """Drop what an earlier attempt recorded beyond `after_step`, and return the metrics that remain.

        Without a plan no step will follow, so the earlier plan and its trace stay.
        """
        self.claim()
        self.checkpoints.tidy()
        self.actors.recover(after_step)
        if plan:
            self._save_plan(plan)
            self.actor_draft.mkdir()
            if (trace := self.path / TRACE_NAME).exists():
                trace.rename(unused(trace))
            (self.path / CALL_TIMES_NAME).unlink(missing_ok=True)
        for path in self._records():
            if after_step or not path.stat().st_size:
                os.truncate(path, sum(len(line) for line, _ in _lines_through(path, after_step)))
            else:
                path.rename(unused(path))  # These may be a whole run's, whose checkpoints were deleted.
        metrics = self.path / "metrics.jsonl"
        return [line for _, line in _lines_through(metrics, after_step)] if metrics.exists() else []

    def note_start(self, started: datetime) -> None:
        write_text(self.path / _START_NAME, f"{started.isoformat()}\n")

    def switch_to(self, plan: Plan, after_step: int) -> None:
        """Save the plan that the run has switched to.

        Its profile has what the run measured, so plan.yaml predicts later what it predicts now.
        """
        assert plan.profile
        plan.profile.save(unused(self.path / f"profile-step-{after_step:06}.json"))
        self._save_plan(plan)

    def append(self, name: str, lines: Sequence[dict[str, Any]]) -> None:
        """Add all the lines to a file or, raising `OSError`, none."""
        if lines:
            (path := self.path / name).touch()
            replace_end(path, "", (json.dumps(line) + "\n" for line in lines))

    def draw_curves(self, line: dict[str, Any]) -> None:
        self._curves = self._curves or TensorBoardWriter(self.path / "tensorboard", line["step"])
        self._curves.add(line)

    def commit_checkpoint(self, manifest: Manifest, keep: int) -> None:
        """Make a checkpoint final.

        A run that resumes from it repeats none of its steps, so their records must be on the disk first.
        """
        for path in self._records():
            sync(path)
        self.actors.sync()
        self.checkpoints.commit(manifest, keep)

    def close(self) -> None:
        """Remove the drafts."""
        self.actors.drop_draft()
        self.checkpoints.tidy()

    def _records(self) -> list[Path]:
        return [self.path / name for name in _BY_STEP if (self.path / name).exists()]

    def _save_plan(self, plan: Plan) -> None:
        path, draft = self.path / "plan.yaml", self.path / ".plan-draft.yaml"
        save_in_run(plan, draft)
        if path.exists() and not _says_the_same(path, draft):
            shutil.copyfile(path, unused(path))
        draft.replace(path)
        self.plan = plan

    def _check_free(self) -> None:
        taken = [name for name in _CONTENTS if (self.path / name).exists()]
        if taken and not self._resumes:
            raise InputError(
                f"{self.path}: already holds a run ({taken[0]}), which is never overwritten; "
                "choose another --out, or continue it with --resume"
            )
        if taken and not self._lock_path.exists() and not self.checkpoints.finished():
            raise InputError(f"{self.path}: holds {taken[0]}, but no run that can be resumed; choose another --out")

    def _take_lock(self) -> IO[str]:
        lock = self._lock_path.open("a+")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            owner = self._lock_path.read_text() or "a process that is starting"
            raise InputError(f"{self.path}: is in use by {owner}; stop that run, or choose another --out") from None
        except OSError as error:
            logger.warning("%s cannot be locked (%s), so nothing keeps a second run out.", self.path, error.strerror)
        return lock


def _lines_through(path: Path, step: int) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Yield a file's lines up to a step. Steps come in order, and a kill can leave the last line unfinished."""
    if not step:
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                if not line.endswith(b"\n") or (content := json.loads(line))["step"] > step:
                    return
            except (ValueError, TypeError, KeyError):
                raise InputError(f"{path}, line {number}: is not a step's record; mend or remove it") from None
            yield line, content


def _says_the_same(path: Path, other: Path) -> bool:
    """Say whether two YAML files have the same keys and values, in whatever order."""
    try:
        return read_document(path) == read_document(other)
    except InputError:
        return False
