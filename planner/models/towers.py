"""Finds the language model inside the config of a model that also reads images or sound."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from realplan.planner.models.families import FAMILIES

Tower = Literal["vision", "audio"]

# The outer config decides these, where it has them.
_OUTER_KEYS = ("tie_word_embeddings", "quantization_config", "architectures", "dtype", "torch_dtype")


def language_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the language model's config, which for a text model is the config itself."""
    wrapper, inner = str(config.get("model_type")), config.get("text_config")
    family = next((family for family in FAMILIES.values() if wrapper in family.wrappers), None)
    if not isinstance(inner, Mapping):
        # Older vision configs have the language model's keys beside the tower's section.
        return {**config, "model_type": family.name} if family else dict(config)
    assumed = {"model_type": family.name, **family.wrappers[wrapper]} if family else {"model_type": wrapper}
    return {**assumed, **inner, **{key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}}


def towers_of(config: Mapping[str, Any]) -> tuple[Tower, ...]:
    """Return the encoders that stand before the language model."""
    return tuple(tower for tower in get_args(Tower) if config.get(f"{tower}_config"))
