"""Says what Hydra and verl's dataclasses refuse of a config's keys, and which versions its keys speak against."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from realplan.planner.frameworks.config import Written
from realplan.planner.frameworks.dialects.base import LAUNCHER_KEYS, PROGRAM, STRAY
from realplan.planner.frameworks.dialects.schema import REQUIRED, Schema
from realplan.planner.frameworks.dialects.verl import releases
from realplan.planner.frameworks.dialects.verl.keys import ACTOR, BUDGETS, MODEL, OLDER_NAMES, REF, ROLLOUT
from realplan.planner.frameworks.dialects.verl.launch import Launch
from realplan.planner.frameworks.reading.hydra import Refusals, refusals

# Files with this many keys in these sections are a whole config, such as the one in a log. verl 0.1 has 99.
_WHOLE_CONFIG_KEYS = 90
_SECTIONS = ("data.", "actor_rollout_ref.", "critic.", "reward_model.", "reward.", "algorithm.", "trainer.")
_HYDRAS_FLAGS = ("cfg", "resolve", "package", "run", "multirun", "info")


def faults(launch: Launch, schema: Schema) -> Iterator[str]:
    found = _refusals(launch, schema)
    yield from (fault for fault in found.faults if fault not in found.clashes)
    if PROGRAM in launch.config.given:
        yield from _faults_of_the_command(launch.config.written)


def faults_of_listing(launch: Launch, schema: Schema) -> Iterator[str]:
    found = _refusals(launch, schema)
    yield from found.clashes
    for each in found.absent:
        if schema.get(each.key) and not launch.lacks_its_file:
            yield f"Hydra refuses {each.key}, which verl's files do not list; write +{each.key}"


def _refusals(launch: Launch, schema: Schema) -> Refusals:
    return refusals(launch.config.written, schema.defaults, ["model_engine"] if schema.get("model_engine") else [])


def _faults_of_the_command(written: Sequence[Written]) -> Iterator[str]:
    for each in (each for each in written if each.prefix == "--"):
        if each.key == STRAY:
            yield f"Hydra refuses '{each.value:.80}', which is not of the form key=value"
        elif each.key not in (*LAUNCHER_KEYS, *_HYDRAS_FLAGS):
            yield f"Hydra refuses --{each.key}; write a setting as key=value"
    words = (each for each in written if each.word or (each.prefix == "--" and each.key.startswith("config-")))
    if sum(is_override for is_override, _ in groupby(words, lambda each: bool(each.word))) > 1:
        yield "Hydra refuses --config-name or --config-path between two overrides; put it first"


def faults_of_an_unused_group(written: Sequence[Written], schema: Schema, of_any_variant: Schema) -> Iterator[str]:
    """Hydra knows `model_engine` by its folder, even under a file that does not use it."""
    if (group := of_any_variant.get("model_engine")) and not schema.get("model_engine"):
        for each in (each for each in written if each.key == "model_engine"):
            if each.prefix == "++" or (each.prefix == "+" and each.value not in group.type.split("|")):
                yield f"Hydra refuses {each.word:.80}, and this --config-name has its own engine; leave the key out"


def refuses_unknown(launch: Launch, schema: Schema, setting: Written) -> bool:
    """Say whether Hydra refuses a key that verl lacks, or else the dataclass that its section becomes."""
    if re.search("[@/]", setting.key):
        return False
    # Only the settings on this key's path bear on whether Hydra finds it.
    root = setting.word.partition("=")[0].lstrip("+~") or setting.key
    on_its_path = [each for each in launch.config.written if each.key.startswith(root)]
    if any(each.key == setting.key for each in refusals(on_its_path, schema.defaults).absent):
        return True
    sections = [ACTOR, ROLLOUT, MODEL]
    if launch.has_engine_workers:
        sections.append(REF)
    if str(launch.config.get("algorithm.adv_estimator")) == "gae":
        sections.append("critic")
    return launch.has(releases.BUILDS_DATACLASSES) and setting.key.startswith(tuple(f"{name}." for name in sections))


def is_whole(launch: Launch) -> bool:
    ours = sum(key.startswith(_SECTIONS) for key in launch.in_files)
    return ours >= _WHOLE_CONFIG_KEYS and "trainer.total_epochs" in launch.in_files


def shows_no_key(launch: Launch, key: str, default: object) -> bool:
    """Say whether a whole config lacks a key. It may leave out older names, and keys that follow another."""
    is_optional = key in OLDER_NAMES or "${" in str(default) or default == {} or key.startswith("reward_model.")
    return key not in launch.in_files and not is_optional


def signs_against(launch: Launch, schema: Schema) -> Iterator[str]:
    given, name = launch.config.given, f"{ROLLOUT}.name"
    if schema.defaults.get(name) == REQUIRED and name not in given and not launch.lacks_its_file:
        yield f"it needs {name}"
    if launch.ignores_reward_model:
        yield "it ignores reward_model.enable"
    if is_whole(launch):
        yield from (f"it has no {key}" for key in sorted(launch.in_files) if not schema.get(key))
        lacking = (key for key, default in schema.defaults.items() if shows_no_key(launch, key, default))
        yield from (f"it lists {key}" for key in lacking)
        return
    has_idle_coefficient = "algorithm.kl_ctrl.kl_coef" in given and "algorithm.use_kl_in_reward" not in given
    if has_idle_coefficient and BUDGETS["actor_train"].sequences_of_all in given:
        if not launch.has(releases.REFERENCE_ALWAYS_RUNS):
            yield "it ignores algorithm.kl_ctrl.kl_coef without use_kl_in_reward"
        has_later_keys = name in given or any(key.endswith("_per_gpu") for key in given)
        if not has_later_keys and not launch.has(releases.GLOBAL_MICRO_BATCHES):
            yield "it replaces ppo_micro_batch_size by ppo_micro_batch_size_per_gpu"
