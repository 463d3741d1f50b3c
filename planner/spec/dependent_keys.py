"""Warns of keys that keep their value although an override has changed the key that their default depends on."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from realplan.planner.io.overrides import key_of, value_at
from realplan.planner.io.quoting import command_line
from realplan.planner.spec.algorithm import Algorithm
from realplan.planner.spec.data import Data
from realplan.planner.spec.job import Job
from realplan.planner.spec.job_edits import shown

logger = logging.getLogger("realplan")

_ROLES = ("critic", "reference")


def may_change_defaults(overrides: Sequence[str]) -> bool:
    """Say whether an override may change a key that the defaults of others depend on."""
    return any(key_of(each).startswith(("models", "algorithm", "cluster", "data")) for each in overrides)


def remark_on_plan(before: Job, after: Job, overrides: Sequence[str]) -> None:
    """Remark on a plan's job, which spells out values that a job's file leaves to follow."""
    folder = after.origin.folder or Path()
    old, new = before.to_document(folder), after.to_document(folder)
    if old["models"]["actor"] != new["models"]["actor"]:
        for role in _unset_roles(after, overrides):
            _remark_on_role(role, new)
    old_defaults = _defaults(before, old)
    for key, default in _defaults(after, new).items():
        is_left_behind = value_at(new, key) == value_at(old, key) == old_defaults.get(key) != default
        if is_left_behind and not _is_set(key, overrides):
            logger.warning(
                "%s stays %s, which the plan spells out. In a job it would now be %s; for that, add %s",
                key,
                shown(value_at(new, key)),
                shown(default),
                command_line(["--set", f"{key}={'null' if default is None else shown(default)}"]),
            )


def remark_on_job(document: Mapping[str, Any], after: Job, overrides: Sequence[str]) -> None:
    """Remark on a job that names its actor a second time, as the critic or the reference."""
    for role in _unset_roles(after, overrides):
        named = value_at(document, f"models.{role}")
        if named and named == value_at(document, "models.actor") and after.models.model(role) != after.models.actor:
            _remark_on_role(role, after.to_document(after.origin.folder or Path()))


def _remark_on_role(role: str, keys: Mapping[str, Any]) -> None:
    key, actor, named = f"models.{role}", keys["models"]["actor"], keys["models"][role]
    if named != actor:
        logger.warning(
            "%s stays %s, while the actor is now %s. For it to follow, add --set %s=null",
            key,
            shown(named),
            shown(actor),
            key,
        )


def _unset_roles(job: Job, overrides: Sequence[str]) -> list[str]:
    return [role for role in _ROLES if role in job.shapes and not _is_set(f"models.{role}", overrides)]


def _is_set(key: str, overrides: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{each}.") or each.startswith(f"{key}.") for each in map(key_of, overrides))


def _defaults(job: Job, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that keys would take from others, if the job left them out."""
    defaults: dict[str, Any] = {"training.dtype": "fp32" if job.cluster.is_cpu else "bf16"}
    if job.algorithm.name != "custom":
        options = Algorithm.model_validate(job.algorithm.name).model_dump()
        defaults |= {f"algorithm.{key}": value for key, value in options.items()}
    if job.data and job.validation:
        inherited = (key for key in Data.model_fields if key not in Data.location)
        defaults |= {f"validation.data.{key}": keys["data"].get(key) for key in inherited}
    return defaults
