"""Finds the edits to a job's file that a plan has missed, and merges them into the plan's job.

Three jobs are compared: the file's as it was read, the file's now, and the plan's. What only the plan's has is no
edit, be it an override, a framework's section or a change by hand.
"""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from realplan.planner.errors import InputError
from realplan.planner.io.documents import Document, read_document, to_one_line
from realplan.planner.io.overrides import key_of, value_at
from realplan.planner.io.quoting import as_argument, command_line
from realplan.planner.spec.job import Job
from realplan.planner.spec.job_file import JobFile
from realplan.planner.spec.job_reading import parse_job, parse_job_file

logger = logging.getLogger("realplan")

# What follows from the other keys of a model or a length.
_DERIVED = ("shape", "percentiles")


class Edit(NamedTuple):
    """Holds a key whose value in the plan is not the file's. None is a key that is left out."""

    names: tuple[str, ...]
    planned: Any
    edited: Any

    def describe(self, file: str) -> str:
        planned, edited = shown(self.planned), shown(self.edited)
        if planned == edited:
            planned, edited = to_one_line(self.planned), to_one_line(self.edited)
        return f"{'.'.join(self.names)}: {planned} in the plan, {edited} in {file}"


@dataclass(frozen=True)
class JobEdits:
    """Holds a plan's job, the job in the file now, and the keys to take from that one, with paths from `folder`."""

    planned: Job
    edited: Job
    folder: Path
    edits: list[Edit]

    def lines(self) -> str:
        return "".join(f"\n  {edit.describe(self.edited.origin.label)}" for edit in self.edits)

    def merged(self) -> Job:
        document = self.planned.to_document(self.folder)
        for (*parents, last), _, value in self.edits:
            section = document
            for parent in parents:
                section = section[parent]
            if value is None:
                del section[last]
            else:
                section[last] = value
        return Job.parse(document, self.planned.origin.label, self.folder, self.edited.origin.file)


def edits_since(planned: Job, file: JobFile, folder: Path) -> JobEdits:
    """Return the edits to the file that the plan's job came from. An edit to an overridden key ends that override."""
    path = _short(file.path)
    now = read_document(path)
    lasting = [each for each in file.overrides if value_at(file.as_read, key_of(each)) == value_at(now, key_of(each))]
    edited = parse_job_file(path, now, lasting)
    try:
        earlier = parse_job(file.as_read, file.overrides, str(path), path.parent)
    except InputError:  # A model or a file that it named has gone.
        return differences(planned, edited, folder)
    return _compare(earlier.to_document(folder), planned, edited, folder)


def differences(planned: Job, edited: Job, folder: Path) -> JobEdits:
    """Take every difference for an edit, but for the section that a search for a framework has added."""
    earlier = planned.to_document(folder)
    if not edited.framework:
        earlier.pop("framework", None)
    return _compare(earlier, planned, edited, folder)


def warn_of_edits(job: Job, plan: Path) -> None:
    """Say which edits to its job's file a plan lacks. A file that is missing has none."""
    file = job.origin.file
    if not file or not os.path.isfile(file.path):  # noqa: PTH113 (Path's raises without permission)
        return
    try:
        if JobFile.of(file.path, read_document(_short(file.path)), file.overrides) == file:
            return
        found = edits_since(job, file, plan.parent)
    except InputError as error:
        logger.warning("%s is used as it is, since the job that it came from cannot be read now: %s", plan, error)
        return
    if found.edits:
        logger.warning(
            "%s has been edited since %s was made, and the plan's values are used:%s\n"
            "To take over the edits and keep the placement: %s",
            found.edited.origin.label,
            plan,
            found.lines(),
            command_line(["realplan", "update", as_argument(plan)]),
        )


def shown(value: Any) -> str:
    """Write a job's value for a message, without what follows from the rest of it."""
    if isinstance(value, dict) and value.keys() & _DERIVED:
        value = {key: part for key, part in value.items() if key not in _DERIVED} or value
        value = value.get("name") or value.get("path") or value
    return "none" if value is None else to_one_line(value)


def _compare(earlier: Document, planned: Job, edited: Job, folder: Path) -> JobEdits:
    edits = _edits((), earlier, planned.to_document(folder), edited.to_document(folder))
    return JobEdits(planned, edited, folder, [*edits])


def _edits(names: tuple[str, ...], earlier: Any, planned: Any, edited: Any) -> Iterator[Edit]:
    if edited in (earlier, planned):
        return
    # A model or a length is one value, since its keys make sense only together.
    has_keys = all(isinstance(each, dict) and "shape" not in each for each in (planned, edited))
    if not has_keys or (len(names) == 2 and names[0] == "lengths"):
        yield Edit(names, planned, edited)
        return
    earlier = earlier if isinstance(earlier, dict) else {}
    for key in planned | edited:
        yield from _edits((*names, key), earlier.get(key), planned.get(key), edited.get(key))


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
