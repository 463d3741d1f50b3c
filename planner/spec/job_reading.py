"""Makes a job from a user's keys and overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.io.documents import Document, with_overrides
from realplan.planner.spec.job import Job
from realplan.planner.spec.job_file import JobFile
from realplan.planner.spec.other_trainers.translation import answers_to, with_our_keys


def parse_job(
    document: Mapping[str, Any], overrides: Sequence[str], origin: str, folder: Path | None, file: JobFile | None = None
) -> Job:
    """Return the job. A key of verl or TRL is taken, or else answered with ours."""
    keys = with_our_keys(with_overrides(document, overrides), overrides, origin)
    try:
        return Job.parse(keys, origin, folder, file)
    except InputError:
        if answers := answers_to(keys):
            raise InputError(f"{origin}: " + "\n  ".join(answers)) from None
        raise


def parse_job_file(path: Path, document: Document, overrides: Sequence[str]) -> Job:
    """Return the job of a file, which remembers that file unless it is a pipe."""
    file = JobFile.of(path.parent.resolve() / path.name, document, tuple(overrides)) if path.is_file() else None
    return parse_job(document, overrides, str(path), path.parent, file)
