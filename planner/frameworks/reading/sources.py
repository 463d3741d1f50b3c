"""Reads one framework's config from a script, a YAML file or a command line."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.base import PROGRAM, Dialect
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.reading.command_line import flattened, settings_of, written_in
from realplan.planner.frameworks.shell.script import read_script
from realplan.planner.frameworks.shell.values import readable
from realplan.planner.io.documents import read_document
from realplan.planner.spec.plan_file import kind_of_file

_YAML_SUFFIXES = (".yaml", ".yml", ".json")
_MOST_INCLUDES = 8


def load_config(
    path: Path | None, words: Sequence[str], only: Dialect | None, variables: Mapping[str, str], notes: Notes
) -> tuple[Dialect, Config]:
    """Find the framework and its config, as its newest version reads it.

    `words` are a launch command, or else settings that are added to those of the file.
    """
    origin, dialects = str(path or "the command"), [only] if only else list(DIALECTS.values())
    folders = [Path(), *([path.parent, *path.absolute().parents] if path else [])]
    base: Settings = {}
    commands, stop = [list(words)], None
    added: Sequence[str] = ()
    if path and path.suffix.lower() in _YAML_SUFFIXES:
        if "actor_rollout_ref" not in read_document(path) and (kind := kind_of_file(path)):
            reader = "show" if kind == "plan" else "search"
            raise InputError(f"{path}: is realplan's own {kind}; 'realplan {reader}' reads it")
        base = _file_settings(path, notes)
    elif path:
        script = read_script(path, variables)
        commands, added, stop = script.commands, words, script.stop
        notes.assumptions += script.doubts
    elif len(words) == 1:
        commands = [_split(words[0])]

    # The added settings would make any command look like a launch, such as a `tee` after the real one.
    launches = [(d, command) for command in commands for d in dialects if _launches(d, command, base)] or [
        (d, command) for command in commands for d in dialects if _launches(d, [*command, *added], base)
    ]
    if not launches and only and len(commands) == 1 and (base or not path):
        launches = [(only, commands[0])]
    if not launches:
        known = only.title if only else ", ".join(dialect.title for dialect in dialects)
        cause = "give the script that launches it" if only else "name the framework with --framework"
        cause = f"{stop}; --env NAME=VALUE sets a variable" if stop else cause
        raise InputError(f"{origin}: no PPO or GRPO launch of {known} was found; {cause}")
    if len(launches) > 1:
        notes.assume(f"Of the {len(launches)} launches in {origin}, the last is checked.")
    dialect, command = launches[-1]
    written = written_in(dialect, [*command, *added], notes)
    in_files = _named_file(base | {each.key: each.value for each in written}, folders, origin, notes) | base
    return dialect, dialect.config(origin, in_files, variables, written)


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\\n", " "))
    except ValueError as error:
        raise InputError(f"the command: cannot be split into words ({error})") from None


def _launches(dialect: Dialect, command: list[str], base: Settings) -> bool:
    """Say whether a command launches this framework, by a key or a program that only it has."""
    if command and Path(command[0]).name in ("pkill", "pgrep", "grep", "cp", "cat", "kill"):
        return False
    settings = base | settings_of(dialect, command, Notes())
    if dialect.name == "areal" and str(settings.get("config")).endswith(_YAML_SUFFIXES):
        return True
    has_program = PROGRAM in settings and dialect.name != "slime"
    other_program = any(re.search(r"openrlhf\.cli\.|sft_trainer|main_generation|main_eval", word) for word in command)
    has_key = any(re.fullmatch(dialect.signature, key) for key in settings)
    return (has_program or has_key) and (not other_program or (has_program and dialect.name == "openrlhf"))


def _file_settings(path: Path, notes: Notes, depth: int = 0) -> Settings:
    """Return a file's settings, with the files of its Hydra `defaults` list that lie beside it.

    The framework's own are its defaults.
    """
    if depth > _MOST_INCLUDES:
        raise InputError(f"{path}: defaults: the files include each other")
    document, settings = read_document(path), {}
    if document.pop("_wandb", None):
        # W&B saves a run's config with each section under a `value`.
        document = {key: item.get("value") for key, item in document.items() if isinstance(item, dict)}
    listed = document.pop("defaults", None)
    if not isinstance(listed, list):
        listed = []
    for item in listed:
        for group, name in item.items() if isinstance(item, dict) else [("", item)]:
            file = path.parent / f"{str(name).removesuffix('.yaml')}.yaml"
            if "model_engine" in str(group):
                settings["model_engine"] = name
            elif not group and file != path and file.is_file():
                settings |= _file_settings(file, notes, depth + 1)
            elif not group and re.fullmatch(r"/?ppo_\w*trainer", str(name)):
                settings["config-name"] = name
            elif name != "_self_":
                notes.assume(f"{path}: '{name}' of its defaults list is taken to change no default.")
    # verl's files list older keys, empty, beside the keys that replace them.
    return settings | {k: v for k, v in flattened(document) if v is not None or not k.startswith("reward_model.")}


def _named_file(given: Settings, folders: list[Path], origin: str, notes: Notes) -> Settings:
    """Read the YAML file that a command names: AReaL's `--config`, or Hydra's `--config-name`."""
    name = given.get("config") or given.get("config-name")
    if not isinstance(name, str):
        return {}
    relative = Path(str(given.get("config-path", "")), name if name.endswith(_YAML_SUFFIXES) else f"{name}.yaml")
    if re.fullmatch(r"/?(_generated_)?ppo_\w*trainer(\.yaml)?", name) and not relative.is_file():
        return {}
    if file := next((folder / relative for folder in folders if (folder / relative).is_file()), None):
        return _file_settings(file, notes)
    if "config" in given:
        raise InputError(f"{origin}: --config {readable(name)}: no such file; check from the folder that it runs in")
    notes.unmodelled[f"whatever {readable(str(relative))} sets, because that file is not here"] = "memory"
    return {}
