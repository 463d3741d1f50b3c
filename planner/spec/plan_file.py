"""Defines the keys of a plan file, and reads a job from either kind of file."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from realplan.planner.errors import InputError, suggest
from realplan.planner.io.documents import Document, read_document
from realplan.planner.io.files import check_writable
from realplan.planner.io.overrides import Overrides, as_assignments
from realplan.planner.io.section import Count, FilePath, Section, supported_format
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.dependent_keys import may_change_defaults, remark_on_job, remark_on_plan
from realplan.planner.spec.job import Job
from realplan.planner.spec.job_edits import warn_of_edits
from realplan.planner.spec.job_file import JobFile
from realplan.planner.spec.job_reading import parse_job, parse_job_file
from realplan.planner.spec.moved_plan import with_files_found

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
    job_file: JobFile | None = None
    # The folder in which a run saved this plan, as an absolute path.
    saved_in: str | None = None

    @classmethod
    def parse(cls, document: Any, origin: str, folder: Path | None = None) -> Self:
        if folder and isinstance(saved_in := document.get("saved_in"), str):
            document = with_files_found(document, Path(saved_in), folder.resolve())
        return super().parse(document, origin, folder)

    def read_job(self, origin: str, folder: Path | None, overrides: Sequence[str]) -> Job:
        if isinstance(self.job, str | os.PathLike):
            path = (folder or Path()) / self.job
            return _job_in_file(path, read_document(path), overrides)
        if isinstance(self.job, Mapping):
            return parse_job(self.job, overrides, f"{origin}: job", folder, self.job_file)
        if isinstance(self.job, Job):
            document = self.job.to_document(folder or Path())
            return parse_job(document, overrides, self.job.origin.label, folder, self.job.origin.file)
        raise InputError(f"{origin}: job: expected the job's keys, or the path of a job file")

    def job_with_remarks(self, origin: str, folder: Path | None, overrides: Sequence[str]) -> Job:
        """Return the job, and warn of edits to its file and of keys that the overrides leave behind."""
        job = self.read_job(origin, folder, overrides)
        if isinstance(self.job, Mapping):
            if folder:
                warn_of_edits(job, Path(origin))
            if may_change_defaults(overrides):
                with suppress(InputError):  # The overrides may be what makes it a valid job.
                    remark_on_plan(self.read_job(origin, folder, ()), job, overrides)
        return job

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
            # A saved plan, which has a prediction, leaves the engine out only where it is megatron. An FP8
            # rollout cannot have that, and so was asked for since.
            if job.training.rollout_dtype == "fp8" or not (self.predicted or job.is_runnable):
                entry = entries[call.name]
                entries[call.name] = entry.model_copy(update={"engine": job.engine_for(call, entry)})
        return entries


def open_source(source: Source, kind: str) -> tuple[Document, str, Path | None]:
    """Return a document, the name that messages give it, and the folder that its paths are relative to."""
    if isinstance(source, Mapping):
        return dict(source), kind, None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a {kind} is given as a path or a mapping, not as {type(source).__name__}")
    path = Path(source)
    return read_document(path), str(path), path.parent


def open_plan(source: Source) -> tuple[PlanFile, str, Path | None]:
    document, origin, folder = open_source(source, "plan")
    if "job" not in document and "algorithm" in document:
        raise InputError(f"{origin}: is a job, not a plan; 'realplan search {origin}' makes a plan from it")
    return PlanFile.parse(document, origin, folder), origin, folder


def load_job(source: Source, overrides: Overrides = ()) -> Job:
    """Read a job from a path or a mapping. From a plan, its job is taken.

    `overrides` are `KEY=VALUE` strings, or a mapping such as `{"cluster.nodes": 4}`.
    """
    document, origin, folder = open_source(source, "job")
    assignments = as_assignments(overrides)
    if "job" in document:
        return PlanFile.parse(document, origin, folder).job_with_remarks(origin, folder, assignments)
    if folder:
        return _job_in_file(Path(origin), document, assignments)
    return parse_job(document, assignments, origin, folder)


def _job_in_file(path: Path, document: Document, overrides: Sequence[str]) -> Job:
    job = parse_job_file(path, document, overrides)
    remark_on_job(document, job, overrides)
    return job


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
