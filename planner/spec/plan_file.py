"""Defines the keys of a plan file, and reads a job from either kind of file."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from realplan.planner.errors import InputError, suggest
from realplan.planner.io.documents import Document, read_document, with_overrides
from realplan.planner.io.files import check_writable
from realplan.planner.io.section import Count, FilePath, Section, supported_format
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job

PLAN_FORMAT = 1

Source = str | os.PathLike[str] | Mapping[str, Any]


class PlanFile(Section):
    format: Annotated[Count, supported_format(PLAN_FORMAT)] = PLAN_FORMAT
    job: Any
    profile: FilePath | None = None
    profile_digest: str | None = None
    calls: dict[str, CallEntry]
    order: tuple[str, ...] | None = None
    predicted: Any = None

    def read_job(self, origin: str, folder: Path | None, overrides: Iterable[str]) -> Job:
        if isinstance(self.job, str | os.PathLike):
            document, origin, folder = open_source((folder or Path()) / self.job, "job")
        elif isinstance(self.job, Mapping):
            document, origin = dict(self.job), f"{origin}: job"
        elif isinstance(self.job, Job):
            document, origin = self.job.to_document(folder or Path()), self.job.origin.label
        else:
            raise InputError(f"{origin}: job: expected the job's keys, or the path of a job file")
        return Job.parse(with_overrides(document, overrides), origin, folder)

    def entries(self, job: Job, origin: str) -> dict[str, CallEntry]:
        """Return an entry for each call of the job. `default` serves the rest, with the keys that apply to each."""
        names = job.dataflow.names
        for name in self.calls:
            if name not in (*names, "default"):
                raise InputError(f"{origin}: calls.{name}: this job has no such call; {suggest(name, names)}")
        entries = {}
        for call in job.dataflow.calls:
            if call.name in self.calls:
                entries[call.name] = self.calls[call.name]
            elif default := self.calls.get("default"):
                stray = default.stray_keys(call, job.shapes[call.model])
                if default.fuse_with == call.name:
                    stray += ["fuse_with", "fused_memory_factor"]
                entries[call.name] = default.model_copy(update=dict.fromkeys(stray))
            else:
                raise InputError(
                    f"{origin}: calls: {call.name} is missing; add it or a 'default' entry, or search again"
                )
        return entries


def open_source(source: Source, kind: str) -> tuple[Document, str, Path | None]:
    """Return a document, the name that messages give it, and the folder that its paths are relative to."""
    if isinstance(source, Mapping):
        return dict(source), kind, None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a {kind} is given as a path or a mapping, not as {type(source).__name__}")
    path = Path(source)
    return read_document(path), str(path), path.parent


def load_job(source: Source, overrides: Iterable[str] = ()) -> Job:
    """Read a job from a path or a mapping. From a plan, its job is taken. `overrides` are `KEY=VALUE` strings."""
    document, origin, folder = open_source(source, "job")
    if "job" in document:
        return PlanFile.parse(document, origin, folder).read_job(origin, folder, overrides)
    return Job.parse(with_overrides(document, overrides), origin, folder)


def kind_of_file(path: Path) -> Literal["job", "plan"] | None:
    try:
        document = read_document(path) if path.is_file() else {}
    except InputError:
        return None
    return "plan" if "job" in document else "job" if "algorithm" in document else None


def check_plan_destination(path: Path) -> None:
    """Refuse to write a plan over a job. It may replace an earlier plan."""
    check_writable(path)
    if kind_of_file(path) == "job":
        raise InputError(f"{path}: holds a job, which the plan would overwrite; choose another --out")
