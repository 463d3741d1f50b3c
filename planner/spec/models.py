"""Defines the `models` section of a job: where each model comes from, and its shape."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import ConfigDict, ValidationInfo, field_validator, model_validator

from realplan.planner.errors import InputError, suggest
from realplan.planner.io.section import FilePath, Section, absolute
from realplan.planner.models.catalog import SHAPES, built_in_shape, has_vision_tower
from realplan.planner.models.hf_config import (
    ModelKeys,
    downloaded_config,
    model_of_inline_keys,
    model_on_disk,
    model_on_hub,
    read_config,
)
from realplan.planner.models.positions import Positions, positions_by_name, positions_of_config
from realplan.planner.models.quantization import Quantization
from realplan.planner.models.shape import WINDOW_KEYS, Shape
from realplan.planner.models.towers import Tower
from realplan.planner.spec.peft_folder import PeftConfig, base_of, is_peft_folder
from realplan.planner.spec.rewards import RewardFunction, function_list, is_function

ROLES = ("actor", "critic", "reference", "reward")

_FURTHER_MODEL = re.compile(r"(critic|reference|reward)_[a-z0-9_]+")
_MAX_CORRECTED_KEYS = 3


def role_of(model: str) -> str:
    """Return a model's role, which is its name without a suffix such as that of `reward_safety`."""
    return model.partition("_")[0]


class Model(Section):
    """Holds a shape, with the built-in name, hub id or path that it came from."""

    name: str | None = None
    path: FilePath | None = None
    shape: Shape
    quantization: Quantization | None = None
    # They are left out of the shape, and so of every prediction.
    towers: tuple[Tower, ...] | None = None
    # A folder of LoRA adapters, as peft saves them. The other keys describe their base.
    adapter: FilePath | None = None

    @classmethod
    def expand(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, str | os.PathLike):
            text = os.fspath(value).strip()
            is_path = text.startswith((".", "/", "~")) or os.path.exists(absolute(text, info))  # noqa: PTH110
            value = {"path" if is_path else "name": text}
        if not isinstance(value, Mapping) or "shape" in value:
            return value
        if isinstance(value.get("adapter"), str):
            PeftConfig.read(absolute(value["adapter"], info))  # Only a stored plan may outlive that folder.
        if isinstance(value.get("path"), str) and is_peft_folder(folder := absolute(value["path"], info)):
            return cls._with_base(folder, value, info)
        if isinstance(value.get("path"), str):
            return {**model_on_disk(absolute(value["path"], info)), **value}
        if isinstance(value.get("name"), str):
            return {**_model_by_name(value["name"]), **value}
        if isinstance(value.get("adapter"), str):
            return cls._with_base(absolute(value["adapter"], info), value, info)
        return model_of_inline_keys(value)

    @classmethod
    def _with_base(cls, folder: Path, given: Mapping[str, Any], info: ValidationInfo) -> Any:
        """Return the keys of a peft folder's base, with the folder as its adapter."""
        if len(given) > 1:
            raise ValueError(f"{folder} holds adapters; name it alone, or give {{path: BASE, adapter: {folder}}}")
        base = base_of(folder)
        try:
            if is_peft_folder(absolute(base, info)):
                raise ValueError("it holds only adapters itself")
            return cls.expand(base, info) | {"adapter": folder}
        except ValueError as error:
            raise ValueError(
                f"the base of {folder} is not found ({error}); give both, as {{path: BASE, adapter: {folder}}}"
            ) from None

    @model_validator(mode="after")
    def _name_was_not_changed_alone(self) -> Self:
        """Refuse a stored shape under another model's name.

        A stored shape outlives corrections to the catalogue, which touch few of its keys.
        """
        if built_in := built_in_shape(self.name or ""):
            keys = Shape.model_fields.keys() - set(WINDOW_KEYS)
            changed = {key for key in keys if getattr(self.shape, key) != getattr(built_in, key)}
            is_another_model = self.shape in SHAPES.values() and changed - {"vocab"}
            if is_another_model or len(changed) > _MAX_CORRECTED_KEYS:
                raise ValueError(f"shape is not that of {self.name}; to change the model, give its name alone")
        return self

    @model_validator(mode="after")
    def _has_no_adapters(self) -> Self:
        if self.shape.lora or self.shape.expert_targets:
            raise ValueError("adapters are no part of a shape; give them as training.lora")
        return self

    @property
    def base(self) -> Self:
        return self.model_copy(update={"adapter": None}) if self.adapter else self

    @property
    def is_fp8(self) -> bool:
        return bool(self.quantization and self.quantization.format == "fp8")

    @property
    def is_outdated(self) -> bool:
        """Say whether the catalogue has another shape under this model's name."""
        return built_in_shape(self.name or "") not in (None, self.shape)

    @property
    def positions(self) -> Positions | None:
        """Return the positions that the model's config states or, where that is not here, that its name suggests."""
        if learned := self.shape.learned_positions:
            return Positions(learned, learned)
        named = positions_by_name(self.name or str(self.path or ""))
        if named and not named.is_guess:
            return named
        is_hub_id = self.name and re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.name)
        file = downloaded_config(str(self.name)) if is_hub_id else self.path
        try:
            return positions_of_config(read_config(file)) if file else named
        except InputError:  # A stored plan outlives its model's folder.
            return named

    def __str__(self) -> str:
        return self.name or (self.path.name if self.path else f"a {self.shape.family} shape")


def _model_by_name(name: str) -> ModelKeys:
    if shape := built_in_shape(name):
        return ModelKeys(shape=shape, quantization=None, towers=("vision",) if has_vision_tower(name) else None)
    if name.count("/") == 1:
        return model_on_hub(name)
    raise ValueError(f"'{name}' is no folder, hub id (organisation/model) or built-in model; {suggest(name, SHAPES)}")


class Models(Section):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Model]

    actor: Model
    critic: Model | None = None
    reference: Model | None = None
    reward: Model | RewardFunction | tuple[RewardFunction, ...] | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, Mapping):
            return value
        for key, model in value.items():
            if key in ROLES:
                continue
            if not _FURTHER_MODEL.fullmatch(str(key)):
                raise ValueError(f"unknown key '{key}'; {suggest(str(key), ROLES)}")
            if is_function(model) or isinstance(model, list):
                raise ValueError(f"{key} must be a model; only 'reward' can be a function")
        return value

    @field_validator("reward", mode="before")
    @classmethod
    def _function_or_model(cls, value: Any, info: ValidationInfo) -> Any:
        """Choose the kind here, so that an error speaks of that kind alone."""
        if value is None or isinstance(value, Section):
            return value
        if isinstance(value, list | tuple):
            return function_list(value, info)
        return (RewardFunction if is_function(value) else Model).model_validate(value, context=info.context)

    @model_validator(mode="after")
    def _no_model_has_two_sources(self) -> Self:
        for role, model in self:
            if isinstance(model, Model) and model.name and model.path:
                raise ValueError(f"{role} has both a name and a path; keep one")
        return self

    @model_validator(mode="after")
    def _only_the_actor_has_adapters(self) -> Self:
        for role, model in self:
            if isinstance(model, Model) and model.adapter and role != "actor":
                raise ValueError(
                    f"{role} has adapters, which only the actor can; merge them, as 'realplan save-actor --merge' "
                    "does, and name the result"
                )
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self)

    @property
    def reward_functions(self) -> tuple[RewardFunction, ...]:
        if isinstance(self.reward, RewardFunction):
            return (self.reward,)
        return self.reward if isinstance(self.reward, tuple) else ()

    def remarks_on_towers(self) -> list[str]:
        towers = {
            str(model): " and ".join(model.towers) for _, model in self if isinstance(model, Model) and model.towers
        }
        return [
            f"Only the language model of {name} is planned: its {kinds} tower is in no count, time or memory."
            for name, kinds in towers.items()
        ]

    def model(self, role: str) -> Model:
        """Return the model in a role.

        One that is left out is the actor's base, and a reward left out is planned as the critic.
        """
        named = getattr(self, role)
        if isinstance(named, Model):
            return named
        return self.model("critic") if role == "reward" else self.actor.base

    def shape(self, role: str) -> Shape:
        shape = self.model(role).shape
        return shape.with_scalar_head() if role_of(role) in ("critic", "reward") else shape
