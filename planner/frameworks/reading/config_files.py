"""Finds the YAML file that a launch names, where its program would find it, and reads its settings."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Notes, Settings
from realplan.planner.frameworks.dialects.verl.launch import STOCK_FILE
from realplan.planner.frameworks.reading.command_line import flattened
from realplan.planner.frameworks.shell.script import Command
from realplan.planner.frameworks.shell.values import readable, resolved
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
    for item in listed:
        for group, name in item.items() if isinstance(item, dict) else [("", item)]:
            file = path.parent / f"{str(name).removesuffix('.yaml')}.yaml"
            if "model_engine" in str(group):
                settings["model_engine"] = name
            elif not group and file != path and file.is_file():
                settings |= file_settings(file, notes, depth + 1)
            elif not group and re.fullmatch(r"/?ppo_\w*trainer", str(name)):
                settings["config-name"] = name
            elif name != "_self_":
                notes.assume(f"{path}: '{name}' of its defaults list is taken to change no default.")
    # verl's files list older keys, empty, beside the keys that replace them.
    return settings | {k: v for k, v in flattened(document) if v is not None or not k.startswith("reward_model.")}


def named_file(given: Settings, launch: Command, origin: str, notes: Notes) -> Settings:
    """Read the YAML file that a launch names: AReaL's `--config`, or Hydra's `--config-name`."""
    if isinstance(name := given.get("config"), str):
        file = resolved(launch.folder, _with_suffix(name))
        if not os.path.isfile(file):  # noqa: PTH113 (Path's raises on a long name)
            way_out = "check from the folder that it runs in, or add --config FILE after --"
            raise InputError(f"{origin}: --config: no such file, {readable(file)}; {way_out}")
        return file_settings(Path(file), notes)
    if not isinstance(name := given.get("config-name"), str):
        return {}
    program_folder = _program_folder(launch.words)
    # Hydra takes a relative --config-path from the program's folder, and verl's programs default it to `config`.
    relative = str(given.get("config-path", "config" if program_folder is not None else ""))
    folders = [resolved(resolved(launch.folder, program_folder or ""), relative)]
    is_verls_folder = folders[0].endswith("verl/trainer/config") or "config-path" not in given
    if is_verls_folder and re.fullmatch(r"/?(_generated_)?ppo_\w*trainer(\.yaml)?", name):
        return {}
    if "config-dir" in given:
        folders.append(resolved(launch.folder, str(given["config-dir"])))
    files = [resolved(folder, _with_suffix(name)) for folder in folders]
    if found := next(filter(os.path.isfile, files), None):
        return file_settings(Path(found), notes)
    if STOCK_FILE.fullmatch(name) and not name.lstrip("/").startswith(("ppo", "_generated")):
        # The table of keys has these recipes' files.
        return {}
    way_out = "check from the folder that it runs in, or add --config-dir FOLDER after --"
    notes.unmodelled[f"whatever {readable(files[-1])} sets, because that file is not here ({way_out})"] = "memory"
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
