"""Writes a plan as a framework's settings, reads those back, and says what has changed on the way."""

from collections.abc import Iterator
from itertools import combinations

from realplan.planner.cost.profile.file import Profile
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.base import Dialect, Placements
from realplan.planner.frameworks.dialects.helpers import section_of
from realplan.planner.frameworks.lora import describe_lora
from realplan.planner.frameworks.reading.command_line import words_of, written_in
from realplan.planner.frameworks.reading.reader import Reading, facts_of, read
from realplan.planner.frameworks.rollout_options import (
    flow_keys,
)
from realplan.planner.plan import Plan
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import overlap


def written(dialect: Dialect, job: Job, placements: Placements) -> Settings:
    return dialect.experiment(job) | dialect.settings(job, placements) | section_of(job).experiment


def config_of(dialect: Dialect, job: Job, settings: Settings) -> Config:
    return dialect.config(job.origin.label, {}, words=written_in(dialect, words_of(dialect, settings), Notes()))


def read_back(dialect: Dialect, job: Job, settings: Settings, profile: Profile | None = None) -> Reading:
    return read(dialect, config_of(dialect, job, settings), facts_of(job, profile))


def changed_experiment(job: Job, other: Job) -> str | None:
    """Say what a framework would do to the experiment, if anything."""
    for what, ours, theirs in (
        ("algorithm", job.algorithm.base, other.algorithm.base),
        ("training.lora", describe_lora(job), describe_lora(other)),
        ("models", sorted(job.shapes), sorted(other.shapes)),
        ("algorithm.kl_coef", job.algorithm.kl_coef, other.algorithm.kl_coef),
        ("algorithm.update_epochs", job.algorithm.update_epochs, other.algorithm.update_epochs),
        *((f"batch.{key}", value, getattr(other.batch, key)) for key, value in job.batch),
        ("training.staleness", job.training.staleness, other.training.staleness),
        *((key, value, flow_keys(other)[key]) for key, value in flow_keys(job).items()),
    ):
        if ours != theirs:
            hint = "; give the reward as a function, as in --set models.reward=rewards.py:score"
            return f"{what} would be {theirs}, not {ours}" + hint * ("reward" in set(job.shapes) - set(other.shapes))
    changed = (model for model in job.shapes if job.models.shape(model) != other.models.shape(model))
    return next((f"the {model} would have the actor's shape" for model in changed), None)


def uneven_updates(job: Job) -> str | None:
    """Say if a job's updates are unequal, which no framework can be told. A checked config has its own way to that."""
    batch = job.batch
    is_uneven = batch.samples % batch.minibatches and not job.source
    return f"its {batch.minibatches} minibatches do not divide the {batch.samples} samples" if is_uneven else None


def departures(plan: Plan, back: Plan) -> Iterator[str]:
    """Say in what the plan that was read back is another."""
    yield from other_layouts(plan, back)
    yield from _other_options(plan, back)


def other_layouts(plan: Plan, back: Plan) -> Iterator[str]:
    """Say how the plan that was read back differs in its layouts.

    Frameworks number the devices themselves, so only sizes and sharing must agree.
    """
    ours, theirs = ({name: placement.layout for name, placement in each.calls.items()} for each in (plan, back))
    names = [name for name in ours if name in theirs]
    for first, second in combinations(names, 2):
        shared, kept = (len(overlap(each[first].mesh, each[second].mesh)) for each in (ours, theirs))
        if shared != kept:
            yield f"{first} and {second} share {shared} devices, and would share {kept}"
    for name in names:
        for key in ("engine", "tp", "pp", "cp", "ep", "dp"):
            if (wanted := getattr(ours[name], key)) != (got := getattr(theirs[name], key)):
                yield f"{name} has {key} {wanted}, and would have {got}"


def _other_options(plan: Plan, back: Plan) -> Iterator[str]:
    for (key, wanted), (_, got) in zip(section_of(plan.job), section_of(back.job), strict=True):
        if wanted != got and key not in ("experiment", "version", "fp32_state"):
            yield f"framework.{key} is {wanted}, and would be {got}"
    for name, placement in plan.calls.items():
        for (key, wanted), (_, got) in zip(placement.to_entry(), back.calls[name].to_entry(), strict=True):
            if wanted != got and key != "devices":
                yield f"{name} has {key} {wanted or 'off'}, and would have {got or 'none'}"
    if plan.order != back.order:
        yield f"its calls would go in the order {', '.join(back.order)}"
