"""Adds a job's options of the loss and the optimizer to an export, and names the keys that the export still lacks.

A setting is added only if carrying it over gives the job's value back, so both directions share one meaning.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from realplan.planner.frameworks.carrying.carrier import Carrier
from realplan.planner.frameworks.carrying.carry import CARRIERS, carried
from realplan.planner.frameworks.config import Config, Settings
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.helpers import SOME_REWARD_FUNCTION, with_keys
from realplan.planner.io.documents import to_one_line
from realplan.planner.io.overrides import value_at
from realplan.planner.report.terminal import listed
from realplan.planner.spec.job import Job

_BOUNDED = ("algorithm.policy_loss", "algorithm.importance_ratio")
_BOUNDS = ("algorithm.clip_low", "algorithm.clip_high")
# These make gspo, dr_grpo and cispo, and go together.
_LOSS = (*_BOUNDED, "algorithm.scale_advantages", "algorithm.loss_aggregation", *_BOUNDS)
_OPTIONS = {
    "algorithm": ("dual_clip", "kl_clamp", "importance_cap", "entropy_coef", "mask_truncated"),
    "training": ("adam_betas", "adam_epsilon", "checkpoint_every_minutes"),
    "validation": ("every", "before_training", "greedy", "samples_per_prompt"),
    "data": ("hub",),
    "sampling": ("stop",),
    "logging": ("wandb",),
}


def with_options(dialect: Dialect, job: Job, settings: Settings, read: Callable[[Settings], Config | None]) -> Settings:
    """Return the settings with those of the job's options. `read` gives None for any that would spoil the plan."""
    if not (config := read(settings)):
        return settings
    theirs = CARRIERS[dialect.name].settings_for(Carrier(dialect, config, job))
    lacking = _lacking(dialect, config, job)
    for key in [*lacking]:
        # The bounds that suit CISPO or GSPO would ruin the loss that the framework has instead.
        if key not in lacking or key not in theirs or (key in _BOUNDS and lacking.keys() & _BOUNDED):
            continue
        if (config := read(tried := settings | theirs[key])) and key not in (rest := _lacking(dialect, config, job)):
            settings, lacking = tried, rest
    return settings


def remarks_on_options(dialect: Dialect, config: Config, job: Job, subject: str) -> Iterator[str]:
    """Name the job's options that a config does not give. `subject` is what the message calls that config."""
    lacking = _lacking(dialect, config, job)
    of_loss = {key: value for key, value in lacking.items() if key.startswith(("algorithm.", "training.adam"))}
    if of_loss:
        values = listed([f"{key} {to_one_line(value)}" for key, value in of_loss.items()])
        yield f"With {subject}, {dialect.title} learns otherwise than the job says: it is not given {values}."
    if rest := [key for key in lacking if key not in of_loss]:
        yield f"Not in {subject}, and yours to set for {dialect.title}: {listed(rest)}."


def _lacking(dialect: Dialect, config: Config, job: Job) -> dict[str, Any]:
    """Return the options that the job has chosen, and for which the config has another value or none."""
    ours, theirs = (_keys(each) for each in (job, carried(dialect, config, _without_options(job)).job))
    # Without a KL term, its bound does nothing.
    chosen = (key for key in _chosen(job) if job.algorithm.kl_coef or key != "algorithm.kl_clamp")
    return {key: value_at(ours, key) for key in chosen if value_at(ours, key) != value_at(theirs, key)}


def _keys(job: Job) -> dict[str, Any]:
    return job.model_dump(mode="json", context={"folder": Path.cwd()})


def _chosen(job: Job) -> Iterator[str]:
    algorithm = job.algorithm
    if algorithm.policy_loss != "clipped" or algorithm.importance_ratio != "token" or not algorithm.scale_advantages:
        yield from _LOSS
    for name, keys in _OPTIONS.items():
        if section := getattr(job, name):
            fields = type(section).model_fields
            yield from (f"{name}.{key}" for key in keys if getattr(section, key) not in (None, fields[key].default))
    if job.data and len(job.data.paths) > 1:
        yield "data.path"
    functions = job.reward_functions
    if len(functions) > 1 or any(not each.file or each.weight != 1 or each.on_error is not None for each in functions):
        yield "models.reward"


def _without_options(job: Job) -> Job:
    """Return the job as far as it decides the price, so that all the rest comes from a config."""
    algorithm = {"name": job.algorithm.base, "kl_coef": job.algorithm.kl_coef}
    models = job.models.given | ({"reward": SOME_REWARD_FUNCTION} if job.reward_functions else {})
    emptied = dict.fromkeys(("data", "validation", "sampling", "logging"))
    training = {"staleness": job.training.staleness, "lora": job.training.lora}
    return with_keys(job, algorithm=algorithm, models=models, training=training, **emptied)
