"""Finds the YAML file that a launch names, where its program would find it, and reads its settings."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise, product
from pathlib import Path

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.base import PROGRAM, Dialect
from realplan.planner.frameworks.dialects.verl.launch import STOCK_FILE
from realplan.planner.frameworks.reading.command_line import flattened
from realplan.planner.frameworks.shell.script import Command
from realplan.planner.frameworks.shell.values import first_unknown, option_for, readable, resolved
from realplan.planner.io.documents import read_document

YAML_SUFFIXES = (".yaml", ".yml", ".json")
_MOST_INCLUDES = 8


def file_settings(path: Path, notes: Notes, depth: int = 0) -> Settings:
    """Return a file's settings, with the files of its Hydra `defaults` list that lie beside it.

    The framework's own are its defaults.
    """
    if depth > _MOST_INCLUDES:
        raise InputError(f"{path}: defaults: the files include each other")
    document, settings = read_document(path), {}
    notes.files.append(path)
    if document.pop("_wandb", None):
        # W&B saves a run's config with each section under a `value`.
        document = {key: item.get("value") for key, item in document.items() if isinstance(item, dict)}
    listed = document.pop("defaults", None)
    if not isinstance(listed, list):
        listed = []
    # verl's files list older keys, empty, beside the keys that replace them.
    own = {key: value for key, value in flattened(document) if value is not None or not key.startswith("reward_model.")}
    for item in listed if "_self_" in listed else [*listed, "_self_"]:
        for group, name in item.items() if isinstance(item, dict) else [("", item)]:
            file = path.parent / f"{str(name).removesuffix('.yaml')}.yaml"
            if "model_engine" in str(group):
                settings["model_engine"] = name
            elif name == "_self_":
                settings |= own
            elif not group and re.fullmatch(r"/?ppo_\w*trainer", str(name)) and (file == path or not _whole(file)):
                settings["config-name"] = name
            elif not group and file != path and file.is_file():
                settings |= file_settings(file, notes, depth + 1)
            else:
                notes.assume(f"{path}: '{name}' of its defaults list is taken to change no default.")
    return settings


def checkout_settings(dialect: Dialect, config: Config, launch: Command, notes: Notes) -> Settings:
    """Return verl's own config, if the launch runs from a checkout of verl or from a folder that holds one."""
    if dialect.name != "verl" or PROGRAM not in config.given:
        return {}
    engine, *_ = dialect.variants_of(config)
    name = "ppo_trainer.yaml" if engine == "dp" else f"ppo_{engine}_trainer.yaml"
    for folder, package, prefix in product(_folders(launch), ("verl", "verl/verl"), ("_generated_", "")):
        if settings := _whole(file := Path(folder, package, "trainer/config", prefix + name)):
            notes.files.append(file)
            return settings
    return {}


def _whole(file: Path) -> Settings:
    """Return the settings of one of verl's files, unless it is absent or is put together from others, as from 0.5."""
    try:
        document = read_document(file)
    except InputError:
        return {}
    return {} if "defaults" in document else dict(flattened(document))


def _folders(launch: Command) -> list[str]:
    """Return the launch's folder, and the current one too if that is not on this machine."""
    return [launch.folder] if os.path.isdir(launch.folder) else [launch.folder, str(Path.cwd())]  # noqa: PTH112


def _first_file(files: Sequence[str], launch: Command, notes: Notes) -> Path | None:
    found = next(filter(os.path.isfile, files), None)
    if found and found != files[0] and len(_folders(launch)) > 1:
        notes.assume(f"The launch's folder, {readable(launch.folder)}, is not here, so {found} is read.")
    return Path(found) if found else None


def _way_to(file: str, addition: str) -> str:
    if option := option_for(first_unknown(file) or ""):
        return f"give {option}, or add {addition} after --"
    return f"check from the folder that it runs in, or add {addition} after --"


def named_file(given: Settings, launch: Command, origin: str, notes: Notes) -> Settings:
    """Read the YAML file that a launch names: AReaL's `--config`, or Hydra's `--config-name`."""
    if isinstance(name := given.get("config"), str):
        files = [resolved(folder, _with_suffix(name)) for folder in _folders(launch)]
        if found := _first_file(files, launch, notes):
            return file_settings(found, notes)
        way_out = _way_to(files[0], "--config FILE")
        raise InputError(f"{origin}: --config: no such file, {readable(files[0])}; {way_out}")
    if not isinstance(name := given.get("config-name"), str):
        return {}
    program_folder = _program_folder(launch.words)
    # Hydra takes a relative --config-path from the program's folder, and verl's programs default it to `config`.
    relative = str(given.get("config-path", "config" if program_folder is not None else ""))
    folders = [resolved(resolved(folder, program_folder or ""), relative) for folder in _folders(launch)]
    missing = folders[0]
    is_verls_folder = folders[0].endswith("verl/trainer/config") or "config-path" not in given
    if is_verls_folder and re.fullmatch(r"/?(_generated_)?ppo_\w*trainer(\.yaml)?", name):
        return {}
    if "config-dir" in given:
        missing = resolved(launch.folder, str(given["config-dir"]))
        folders += [resolved(folder, str(given["config-dir"])) for folder in _folders(launch)]
    if found := _first_file([resolved(folder, _with_suffix(name)) for folder in folders], launch, notes):
        return file_settings(found, notes)
    if STOCK_FILE.fullmatch(name) and not name.lstrip("/").startswith(("ppo", "_generated")):
        # The table of keys has these recipes' files.
        return {}
    file = resolved(missing, _with_suffix(name))
    way_out = _way_to(file, "--config-dir FOLDER")
    notes.unmodelled[f"whatever {readable(file)} sets, because that file is not here ({way_out})"] = "memory"
    return {}


def _with_suffix(name: str) -> str:
    return name if name.endswith(YAML_SUFFIXES) else f"{name}.yaml"


def _program_folder(words: Sequence[str]) -> str | None:
    """Return the folder of the Python module or file that a command runs, if it names one."""
    for before, word in pairwise(["", *words]):
        if before == "-m" and word != "torch.distributed.run":
            return "/".join(word.split(".")[:-1])
        if word.endswith(".py") and "=" not in word:
            return str(Path(word).parent)
    return None
