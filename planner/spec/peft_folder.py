"""Reads the config of a folder that peft has saved: the model that its adapters belong to, and their settings."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from realplan.planner.errors import InputError
from realplan.planner.io.files import read_json_object
from realplan.planner.io.section import Count, Positive, describe_error
from realplan.planner.models.adapters import adapted_layers, linear_layers
from realplan.planner.models.hf_config import MAX_CONFIG_MIB
from realplan.planner.models.lora import Lora
from realplan.planner.models.shape import Shape

logger = logging.getLogger("realplan")

CONFIG_NAME = "adapter_config.json"
# Where transformers keeps a language model: alone, beside a tower, and beside a tower in its older releases.
PREFIXES = ("model.", "model.language_model.", "language_model.model.")

# These say nothing of what the adapters compute. Any other key that is set turns on something that we lack.
_REMARKS = (
    "auto_mapping",
    "ensure_weight_tying",
    "inference_mode",
    "layers_pattern",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "task_type",
)
# The other ways to start, such as PiSSA, change the base as well.
_PLAIN_STARTS = (True, False, "gaussian", "orthogonal", "eva")
_MERGE = "merge it into its base with peft, and name the result"


class PeftConfig(BaseModel):
    """Holds the keys of `adapter_config.json`, with peft's defaults."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    peft_type: str
    base_model_name_or_path: str | None = None
    r: Count = 8
    lora_alpha: Positive = 8
    use_rslora: bool = False
    lora_dropout: float = 0.0
    bias: str = "none"
    init_lora_weights: bool | str = True
    target_modules: Any = None
    exclude_modules: Any = None

    @classmethod
    def read(cls, folder: Path) -> "PeftConfig":
        """Read a folder's config, or raise a ValueError that the caller places in its own file and key."""
        try:
            config = cls.model_validate(read_json_object(folder / CONFIG_NAME, MAX_CONFIG_MIB))
        except InputError as error:
            raise ValueError(str(error)) from None
        except ValidationError as error:
            raise ValueError(f"{folder / CONFIG_NAME}: {describe_error(error)}") from None
        for key, value in config._unsupported().items():
            raise ValueError(f"{folder / CONFIG_NAME}: {key}: {value!r:.60} is not supported; {_MERGE}")
        return config

    def _unsupported(self) -> dict[str, Any]:
        usual = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}
        unusual = {key: getattr(self, key) for key in usual if getattr(self, key) not in usual[key]}
        others = self.model_extra or {}
        # Layer 0 is a value of `layers_to_transform`.
        return unusual | {
            key: value for key, value in others.items() if (value or type(value) is int) and key not in _REMARKS
        }

    def lora(self, shape: Shape) -> Lora:
        """Return the adapters that peft would give this model."""
        modules = [(layer, name) for layer, kind in enumerate(shape.layer_kinds) for name in linear_layers(shape, kind)]
        is_adapted = {module: self._adapts(*module) for module in modules}
        targets = dict.fromkeys(name for layer, name in modules if is_adapted[layer, name])
        if not targets:
            raise ValueError(f"target_modules: {self.target_modules!r:.60} names no linear layer of the base's blocks")
        for layer, name in modules:
            if name in targets and not is_adapted[layer, name]:
                raise ValueError(f"target_modules: has {name} in some layers, but not in layer {layer}; {_MERGE}")
        alpha = self.lora_alpha * (self.r**0.5 if self.use_rslora else 1)
        try:
            return Lora(rank=self.r, alpha=alpha, targets=None if all(is_adapted.values()) else tuple(targets))
        except ValidationError as error:
            raise ValueError(describe_error(error)) from None

    def _adapts(self, layer: int, name: str) -> bool:
        paths = [f"{prefix}layers.{layer}.{name}" for prefix in PREFIXES]
        is_target = self.target_modules == "all-linear" or _matches(self.target_modules, paths)
        return is_target and not _matches(self.exclude_modules, paths)


def is_peft_folder(path: Path) -> bool:
    """Say whether a folder has adapters, and no model of its own."""
    return os.path.isfile(path / CONFIG_NAME) and not os.path.isfile(path / "config.json")  # noqa: PTH113 (Path's raises)


def base_of(folder: Path) -> str:
    """Return the hub id or the path of the model that a folder's adapters belong to."""
    if base := PeftConfig.read(folder).base_model_name_or_path:
        return base
    raise ValueError(f"{folder / CONFIG_NAME}: names no base model; give both, as {{path: BASE, adapter: {folder}}}")


def lora_to_continue(folder: Path, shape: Shape, asked: Lora | None) -> Lora:
    """Return the settings of a folder's adapters, which are what the job has `asked` for if it gives any."""
    config = PeftConfig.read(folder)
    try:
        found = config.lora(shape)
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG_NAME}: {error}") from None
    if asked and _effect(asked, shape) != _effect(found, shape):
        targets = ", ".join(found.targets or ["all-linear"])
        raise ValueError(
            f"{folder} has rank {found.rank}, alpha {found.alpha:g} and targets {targets}, and training.lora others; "
            "remove training.lora, which then follows the folder"
        )
    if config.lora_dropout and not asked:
        logger.warning("%s: lora_dropout is %g, and training goes on with none.", folder, config.lora_dropout)
    return asked or found


def _effect(lora: Lora, shape: Shape) -> object:
    return lora.rank, lora.scale, [adapted_layers(shape.with_lora(lora), kind) for kind in shape.layer_kinds]


def _matches(modules: Any, paths: list[str]) -> bool:
    """Say whether peft's `modules`, a regular expression or a list of names' ends, include one of these paths."""
    if not isinstance(modules, str):
        ends = tuple(f".{name}" for name in modules) if isinstance(modules, list) else ()
        return any(f".{path}".endswith(ends) for path in paths)
    try:
        return any(re.fullmatch(modules, path) for path in paths)
    except re.error as error:
        raise ValueError(f"{modules!r:.60} is no regular expression ({error})") from None
