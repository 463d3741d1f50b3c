"""Makes the plan that `check --out` saves: the config's own values, and a record of what only stands in for one."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.frameworks.carrying.carry import Carried, carried
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.base import LAUNCHER_KEYS, Dialect
from realplan.planner.frameworks.dialects.helpers import SOME_REWARD_FUNCTION, section_of, with_keys
from realplan.planner.frameworks.effects import EFFECTS
from realplan.planner.frameworks.export import key_name
from realplan.planner.frameworks.reading.audit import Audit
from realplan.planner.frameworks.reading.reader import Reading, facts_of, read
from realplan.planner.frameworks.round_trip import written
from realplan.planner.frameworks.shell.values import first_unknown, option_for, readable
from realplan.planner.frameworks.stand_ins import LENGTHS, could_be, keys_following, uncapped
from realplan.planner.io.documents import Document
from realplan.planner.plan import Plan
from realplan.planner.report.source import NO_KEY_OF
from realplan.planner.spec.framework import SourceConfig
from realplan.planner.spec.job import Job
from realplan.planner.spec.models import Model


def checked_plan(audit: Audit, reading: Reading) -> Plan:
    assert reading.plan, "only a config with a layout is saved"
    dialect, config = audit.dialect, audit.config
    stated = dialect.job(config, Notes())
    learning = carried(dialect, config, _with_own_paths(reading.job, stated["models"]))
    job = learning.job
    writer = _nearest_writer(dialect, reading.plan)
    following = keys_following(writer, job, reading.plan.calls, job.outline())
    assumed = [*_assumed_lengths(config, job, stated["lengths"], following), *_assumed_models(job, stated["models"])]
    source = SourceConfig(
        config=Path(config.origin).name,
        assumed={key: job.outline()[key] for key in assumed},
        unmodelled=tuple(_unmodelled(audit, reading.notes)),
        not_carried=tuple(_not_carried(dialect, writer, config, reading, learning)),
        starved=reading.notes.starved,
    )
    experiment = section_of(job).experiment | _own_values(writer, config, job, reading, following, assumed)
    job = with_keys(job, framework=section_of(job).model_copy(update={"source": source, "experiment": experiment}))
    return Plan(job, reading.entries, None, reading.plan.profile, reading.plan.origin)


def _nearest_writer(dialect: Dialect, plan: Plan) -> Dialect:
    """Return the first version, from this one on, that can export the plan. Some configs can only be read in theirs."""
    *earlier, newest = dialect.versions()[dialect.releases.index(dialect.release) :]
    for version in earlier:
        with suppress(InputError):
            version.settings(plan.job, plan.calls)
            return version
    return newest


def _unmodelled(audit: Audit, notes: Notes) -> list[str]:
    """Describe each setting whose effect is not priced."""
    return [
        *(f"{setting}, which may mean {EFFECTS[effect].meaning}" for setting, effect in notes.unmodelled.items()),
        *(f"{readable(key)}{NO_KEY_OF}{audit.dialect.title} {audit.dialect.release.name}" for key in audit.unknown),
    ]


def _not_carried(
    dialect: Dialect, writer: Dialect, config: Config, reading: Reading, learning: Carried
) -> Iterator[str]:
    """Name the settings that the plan does not hold. Their values are left out, since some are secrets."""
    assert reading.plan
    yield from (f"{_name(dialect, config, key)} ({reason})" for key, reason in learning.differences.items())
    held = {
        *LAUNCHER_KEYS,
        *learning.settings,
        *learning.differences,
        *written(writer, reading.job, reading.plan.calls),
        *_listed_defaults(config),
    }
    rest = [key for key in config.given if key not in held]
    priced = _priced(dialect, config, reading, rest)
    for key in (key for key in rest if key not in priced):
        variable = first_unknown(str(config.given[key]))
        option = option_for(variable) if variable else None
        yield _name(dialect, config, key) + (f" (it needs {option})" if option else "")


def _listed_defaults(config: Config) -> Iterator[str]:
    """Yield the keys that a file or a log's dump lists with their defaults. A dump has hundreds."""
    typed = {each.key for each in config.written if each.prefix is not None}
    for key in config.given.keys() & config.defaults.keys() - typed:
        with suppress(InputError):
            if str(config.changed({key: config.defaults[key]}).get(key)) == str(config.get(key)):
                yield key


def _name(dialect: Dialect, config: Config, key: str) -> str:
    return readable(config.spellings.get(key) or key_name(dialect, key))


def _priced(dialect: Dialect, config: Config, reading: Reading, keys: list[str]) -> list[str]:
    """Return those of some settings without which the plan would be another. They are few, so halving finds them."""

    def outcome(without: list[str]) -> object:
        given = {key: value for key, value in config.given.items() if key not in without}
        try:
            other = read(dialect, replace(config, given=given), facts_of(reading.job))
        except InputError:
            return None
        return other.entries, other.job.batch, other.job.algorithm, other.job.training, other.job.framework

    whole = outcome([])

    def among(keys: list[str]) -> list[str]:
        if not keys or outcome(keys) == whole:
            return []
        return keys if len(keys) == 1 else among(keys[: len(keys) // 2]) + among(keys[len(keys) // 2 :])

    return among(keys)


def _with_own_paths(job: Job, paths: Document) -> Job:
    """Name each model as the config does, where a built-in name or `--set` only gave its shape."""
    models = job.models.given
    for role in job.shapes:
        path, model = paths.get(role), job.models.model(role)
        if not isinstance(path, str) or first_unknown(path) or (model.path and model.path == Path(path).absolute()):
            continue
        # Another model than the one that the path is named after was asked for.
        if could_be(path, model):
            is_folder = Path(path).is_absolute()
            models[role] = Model.model_validate({"path" if is_folder else "name": path, "shape": model.shape})
    return with_keys(job, models=models)


def _assumed_lengths(config: Config, job: Job, stated: Document, following: dict[str, list[str]]) -> list[str]:
    """Return the lengths whose own cap the config leaves unset, and that `--set` did not give either."""
    return [key for key in uncapped(config, following) if stated[key.removeprefix("lengths.")] == job.outline()[key]]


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
