"""Finds which of a framework's settings follow from a key of the job, by changing that key and writing them again.

So whatever a version calls its caps on lengths, a length that was only assumed is never written to one of them.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from realplan.planner.frameworks.config import Config, Settings
from realplan.planner.frameworks.dialects.base import Dialect, Placements
from realplan.planner.frameworks.dialects.model_paths import shape_name
from realplan.planner.models.catalog import SHAPES
from realplan.planner.spec.job import Job
from realplan.planner.spec.models import Model

LENGTHS = ("lengths.prompt", "lengths.response")


def keys_following(dialect: Dialect, job: Job, placements: Placements, job_keys: Iterable[str]) -> dict[str, list[str]]:
    """Return the settings that follow from each of some keys of `Job.outline`."""
    if not (job_keys := list(job_keys)):
        return {}
    # A budget that is left open follows the lengths too, but caps nothing.
    budget: dict[str, Any] = {"micro_batch_tokens": 2 * job.lengths.longest, "micro_batch_sequences": None}
    roomy = {name: replace(each, options=replace(each.options, **budget)) for name, each in placements.items()}

    def stated(job: Job) -> Settings:
        settings = dialect.experiment(job) | dialect.settings(job, roomy)
        return {key: value for key, value in settings.items() if not isinstance(value, float)}

    ours = stated(job)
    others = {job_key: stated(_with_another(job, job_key)) for job_key in job_keys}
    return {job_key: [key for key in ours if ours[key] != other.get(key)] for job_key, other in others.items()}


def uncapped(config: Config, following: Mapping[str, list[str]]) -> list[str]:
    """Return the lengths whose own cap a config leaves unset. A cap on their sum is neither's own."""
    own = {key: set(following[key]) - set(following[other]) for key, other in (LENGTHS, LENGTHS[::-1])}
    return [key for key in LENGTHS if not all(map(config.is_on, own[key]))]


def could_be(path: str, model: Model) -> bool:
    """Say whether a config's path may hold this model. It does not if it is named after one of another size."""
    if not (known := shape_name(path)):
        return True
    return (SHAPES[known].layers, SHAPES[known].hidden) == (model.shape.layers, model.shape.hidden)


def _with_another(job: Job, job_key: str) -> Job:
    section, _, part = job_key.partition(".")
    # The others are spelled out, since one that is left out would follow the actor.
    parts: dict[str, Any] = {role: job.models.model(role) for role in job.shapes} if section == "models" else {}
    if section == "lengths":
        length = getattr(job.lengths, part)
        parts[part] = length.model_copy(update={"max": length.max + 1})
    elif part in parts:
        parts[part] = parts[part].model_copy(update={"name": "another", "path": None})
    elif job.reward_function:
        parts[part] = job.reward_function.model_copy(update={"function": "another.py:another"})
    return job.model_copy(update={section: getattr(job, section).model_copy(update=parts)})
