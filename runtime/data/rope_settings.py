"""Reads a config's rotary embeddings, which transformers has written under several names."""

import math
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from realplan.planner.io.section import describe_error

# The keys that each type needs.
_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}


class Rope(BaseModel):
    """Holds the settings of one rotary embedding, under transformers' names.

    The sections of a multimodal one are left out, since a text token has the same position in all of them.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: str = "default"
    rope_theta: float = Field(default=10_000.0, gt=1)
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveFloat = 1.0
    # Llama 3's.
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # YaRN's.
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0

    def channels(self, head_dim: int) -> int:
        """Return how many of a head's channels turn."""
        return int(head_dim * self.partial_rotary_factor)

    @property
    def magnitude(self) -> float:
        """Return the factor on the channels that turn, by which YaRN sharpens attention over a longer context."""
        if self.rope_type != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(1.0, self.factor))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return self.attention_factor or 1 + growth


def read_ropes(config: Mapping[str, Any], has_two: bool) -> tuple[Rope, Rope]:
    """Return the rotary embedding of the layers without a window, and that of the layers with one."""
    scaling, parameters = _section(config, "rope_scaling"), _section(config, "rope_parameters")
    if not has_two:
        return (_rope(config, scaling or parameters),) * 2
    if strange := sorted(parameters.keys() - {"full_attention", "sliding_attention"}):
        raise ValueError(f"has rope_parameters.{strange[0]}, which belongs under full_attention or sliding_attention")
    full = _section(parameters, "full_attention") | scaling
    windowed = {"rope_theta": config["rope_local_base_freq"]} | _section(parameters, "sliding_attention")
    return _rope(config, full), _rope(config, windowed)


def _section(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := config.get(key) or {}, dict):
        raise ValueError(f"has RoPE settings that are not supported: {key} is {section!r:.40}, and not an object")
    return section


def _rope(config: Mapping[str, Any], stated: Mapping[str, Any]) -> Rope:
    keys = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    keys |= {"original_max_position_embeddings": config.get("max_position_embeddings"), **stated}
    keys = {key: value for key, value in keys.items() if value is not None}
    kind = keys.get("rope_type", keys.get("type", "default"))
    keys["rope_type"] = kind = "default" if kind == "mrope" else kind
    if kind not in _TYPES or any(isinstance(value, Mapping) for value in stated.values()):
        raise ValueError(f"has RoPE settings that are not supported, {stated}; the types are {', '.join(_TYPES)}")
    if missing := [key for key in _TYPES[kind] if key not in keys]:
        raise ValueError(f"has RoPE settings that are not supported, {stated}; {kind} needs {', '.join(missing)}")
    try:
        return Rope.model_validate(keys)
    except ValidationError as error:
        raise ValueError(f"has RoPE settings that are not supported: {describe_error(error)}") from None
