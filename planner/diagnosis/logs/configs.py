"""Makes a framework's config of what its log shows, for `diagnose` and for `check`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from realplan.planner.diagnosis.logs.history import LoggedConfig
from realplan.planner.diagnosis.logs.reading import reader_if_log
from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.reading.command_line import written_in
from realplan.planner.frameworks.reading.sources import load_config


def config_of(
    dialect: Dialect,
    logged: LoggedConfig,
    path: Path,
    words: Sequence[str],
    variables: Mapping[str, str],
    notes: Notes,
) -> Config:
    """Return a log's config, with the settings in `words` added."""
    if logged.words:
        _, config = load_config(None, (*logged.words, *words), dialect, variables, notes)
        return replace(config, origin=str(path))
    return dialect.config(str(path), logged.settings, variables, written_in(dialect, words, notes))


def load_script_or_log(
    path: Path | None,
    words: Sequence[str],
    only: Dialect | None,
    variables: Mapping[str, str],
    notes: Notes,
    arguments: Sequence[str] = (),
) -> tuple[Dialect, Config]:
    """Do what `load_config` does, and also take a log that shows its config."""
    if not (path and (reader := reader_if_log(path))):
        return load_config(path, words, only, variables, notes, arguments)
    dialect, logged = reader.dialect, reader.history.config
    if only and only.name != dialect.name:
        raise InputError(f"{path}: is a log of {dialect.title}, and not of {only.title}; leave out --framework")
    if not logged:
        raise InputError(f"{path}: is a log of {dialect.title} without its whole config; check its launch script")
    if arguments:
        raise InputError(f"{path}: is no script, so it takes no --arg; settings go after --")
    notes.files.append(path)
    if reader.history.has_steps:
        notes.assume(
            "The log's lengths and times count only through --profile, which 'realplan diagnose --out' writes. "
            "Its own config ran, whatever is said of it here."
        )
    return dialect, config_of(dialect, logged, path, words, variables, notes)
