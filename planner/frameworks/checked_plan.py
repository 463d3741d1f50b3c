"""Makes the plan that `check --out` saves: the config's own values, and a record of what only stands in for one."""

from pathlib import Path
from typing import Any

from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.helpers import SOME_REWARD_FUNCTION, section_of
from realplan.planner.frameworks.dialects.model_paths import shape_name
from realplan.planner.frameworks.effects import EFFECTS
from realplan.planner.frameworks.export import with_keys, written
from realplan.planner.frameworks.reading.audit import Audit
from realplan.planner.frameworks.reading.reader import Reading
from realplan.planner.frameworks.shell.values import first_unknown, readable
from realplan.planner.frameworks.stand_ins import LENGTHS, keys_following
from realplan.planner.io.documents import Document
from realplan.planner.models.catalog import SHAPES
from realplan.planner.plan import Plan
from realplan.planner.spec.framework import SourceConfig
from realplan.planner.spec.job import Job
from realplan.planner.spec.models import Model


def checked_plan(audit: Audit, reading: Reading) -> Plan:
    assert reading.plan, "only a config with a layout is saved"
    dialect, config = audit.dialect, audit.config
    stated = dialect.job(config, Notes())
    job = _with_own_paths(reading.job, stated["models"])
    following = keys_following(dialect, job, reading.plan.calls, job.outline())
    assumed = [*_assumed_lengths(config, job, stated["lengths"], following), *_assumed_models(job, stated["models"])]
    source = SourceConfig(
        config=Path(config.origin).name,
        assumed={key: job.outline()[key] for key in assumed},
        unmodelled=tuple(unmodelled_in(audit, reading.notes)),
    )
    experiment = section_of(job).experiment | _own_values(dialect, config, job, reading, following, assumed)
    job = with_keys(job, framework=section_of(job).model_copy(update={"source": source, "experiment": experiment}))
    return Plan(job, reading.entries, None, reading.plan.profile, reading.plan.origin)


def unmodelled_in(audit: Audit, notes: Notes) -> list[str]:
    """Describe each setting whose effect is not priced."""
    return [
        *(f"{setting}, which may mean {EFFECTS[effect].meaning}" for setting, effect in notes.unmodelled.items()),
        *(
            f"{readable(key)}, which is no key of {audit.dialect.title} {audit.dialect.release.name}"
            for key in audit.unknown
        ),
    ]


def _with_own_paths(job: Job, paths: Document) -> Job:
    """Name each model as the config does, where a built-in name or `--set` only gave its shape."""
    models = dict(job.models)
    for role in job.shapes:
        path, model = paths.get(role), job.models.model(role)
        if not isinstance(path, str) or first_unknown(path) or (model.path and model.path == Path(path).absolute()):
            continue
        # Another model than the one that the path is named after was asked for.
        if (known := shape_name(path)) is None or SHAPES[known] == model.shape:
            models[role] = Model(name=path, shape=model.shape)
    return with_keys(job, models=models)


def _assumed_lengths(config: Config, job: Job, stated: Document, following: dict[str, list[str]]) -> list[str]:
    """Return the lengths whose own cap the config leaves unset, and that `--set` did not give either."""
    assumed = []
    for key, other in (LENGTHS, LENGTHS[::-1]):
        is_capped = all(config.is_on(cap) for cap in following[key] if cap not in following[other])
        if not is_capped and stated[key.removeprefix("lengths.")] == job.outline()[key]:
            assumed.append(key)
    return assumed


def _assumed_models(job: Job, paths: Document) -> list[str]:
    unknown = (role for role in job.shapes if first_unknown(str(paths.get(role, paths["actor"]))))
    is_stand_in = job.outline().get("models.reward") == SOME_REWARD_FUNCTION
    return [f"models.{role}" for role in (*unknown, *["reward"] * is_stand_in)]


def _own_values(
    dialect: Dialect, config: Config, job: Job, reading: Reading, following: dict[str, list[str]], assumed: list[str]
) -> Settings:
    """Return the config's caps on lengths and its reward, set or unset, where the job would give others."""
    assert reading.plan
    derived, kept = written(dialect, job, reading.plan.calls), {}
    for job_key in (*LENGTHS, *["models.reward"] * bool(job.reward_function)):
        for key in following[job_key]:
            value = _stored(config.get(key))
            # A search may mend an engine that starves, by capping its context at the longest sequence.
            may_be_set = reading.notes.starved and key not in dialect.experiment(job) and key in following[LENGTHS[0]]
            if first_unknown(str(value)):
                continue
            if job_key in assumed or (value != derived[key] and not may_be_set):
                kept[key] = value
    return kept


def _stored(value: Any) -> int | str | None:
    return None if value is None else int(value) if str(value).isdecimal() else str(value)
