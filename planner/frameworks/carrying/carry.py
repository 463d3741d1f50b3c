"""Puts what a config says of learning, data and reward into its job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from realplan.planner.errors import InputError
from realplan.planner.frameworks.carrying import areal, openrlhf, slime, verl
from realplan.planner.frameworks.carrying.carrier import Carrier, nested
from realplan.planner.frameworks.config import Config, Settings
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.helpers import SOME_REWARD_FUNCTION, with_keys
from realplan.planner.spec.job import Job


class _Carrying(Protocol):
    """States what the module of each framework has."""

    def carry(self, carrier: Carrier) -> None: ...

    def settings_for(self, carrier: Carrier) -> dict[str, Settings]:
        """Return, for each of some job keys, the settings to try if the framework's default is not the job's value."""


CARRIERS: dict[str, _Carrying] = {"verl": verl, "openrlhf": openrlhf, "areal": areal, "slime": slime}


@dataclass(frozen=True)
class Carried:
    """Holds the job, the values that it gained, the settings behind them, and why others were left."""

    job: Job
    values: dict[str, Any]
    settings: set[str]
    differences: dict[str, str]


def carried(dialect: Dialect, config: Config, job: Job) -> Carried:
    """Return the job with each value that it can hold. A key that `--set` gave stays as it is."""
    carrier = Carrier(dialect, config, job)
    CARRIERS[dialect.name].carry(carrier)
    values: dict[str, Any] = {}
    result = job
    for job_key, value in carrier.values.items():
        try:
            result = _with_values(job, values | {job_key: value})
            values[job_key] = value
        except InputError:
            # Such as a temperature of 0, or the columns of data that is not carried.
            continue
    return Carried(result, values, {key for job_key in values for key in carrier.sources[job_key]}, carrier.differences)


def _with_values(job: Job, values: Mapping[str, Any]) -> Job:
    sections = nested(values)
    reward = sections.pop("models", {}).get("reward")
    sections = {name: keys | (part.given if (part := getattr(job, name)) else {}) for name, keys in sections.items()}
    if reward and job.reward_function and job.outline()["models.reward"] == SOME_REWARD_FUNCTION:
        sections["models"] = job.models.given | {"reward": job.reward_function.given | reward}
    return with_keys(job, **sections)
