"""Reads a model from a Hugging Face `config.json`: inline, on disk or on the hub."""

import errno
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypedDict

from pydantic import ValidationError

from realplan.planner.errors import InputError, suggest
from realplan.planner.io.files import read_json_object
from realplan.planner.io.section import describe_error
from realplan.planner.models.config_keys import ConfigKeys, UsualKeys
from realplan.planner.models.families import FAMILIES, family_named
from realplan.planner.models.foreign_keys import is_understood, refuse_foreign_layers
from realplan.planner.models.quantization import Quantization, quantization_of
from realplan.planner.models.shape import Shape
from realplan.planner.models.towers import Tower, language_config, towers_of

MAX_CONFIG_MIB = 4

# Keys that a person types need not come with a `model_type`, so every family's names for these are understood.
_BASIC_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "intermediate_size",
    "max_position_embeddings",
)
_SYNONYMS = {name: key for family in FAMILIES.values() for name, key in family.synonyms.items() if key in _BASIC_KEYS}


class ModelKeys(TypedDict):
    """Holds what a config says of a model, under the keys of a job's model."""

    shape: Shape
    quantization: Quantization | None
    towers: tuple[Tower, ...] | None


def shape_of_config(config: Mapping[str, Any]) -> Shape:
    """Return a config's shape, or raise a ValueError that the caller places in its own file and key."""
    config = language_config(config)
    family = family_named(config.get("model_type", "llama"))
    try:
        config = family.restate({_SYNONYMS.get(key, key): value for key, value in config.items()})
        refuse_foreign_layers(config, family)
        keys = {family.synonyms.get(key, key): value for key, value in config.items()}
        return ConfigKeys.model_validate({**family.defaults, **keys}).shape()
    except ValidationError as error:
        key, colon, problem = describe_error(error).partition(": ")
        as_given = next((name for name in config if family.synonyms.get(name) == key), key)
        raise ValueError(f"{as_given}{colon}{problem}") from None


def model_of_config(config: Mapping[str, Any]) -> ModelKeys:
    shape, quantization = shape_of_config(config), quantization_of(language_config(config))
    return ModelKeys(shape=shape, quantization=quantization, towers=towers_of(config) or None)


def model_of_inline_keys(keys: Mapping[str, Any]) -> ModelKeys:
    """Return the model that a job gives inline.

    A whole config, pasted, may hold any key. Among keys that a person typed, an unknown one is a mistake.
    """
    if not keys.keys() & {"transformers_version", "architectures", "text_config"}:
        family = family_named(language_config(keys).get("model_type", "llama"))
        known = (*ConfigKeys.model_fields, *_SYNONYMS, "quantization_config")
        for key in map(str, keys):
            if key not in known and not is_understood(key, family):
                raise ValueError(f"unknown key '{key}'; {suggest(key, UsualKeys.model_fields)}")
    return model_of_config(keys)


def read_config(path: Path) -> dict[str, Any]:
    """Read a config file, or the one in a folder."""
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path's raises on a long name)
    return read_json_object(path / "config.json" if is_folder else path, MAX_CONFIG_MIB)


def model_on_disk(path: Path) -> ModelKeys:
    try:
        return model_of_config(read_config(path))
    except InputError as error:
        raise ValueError(str(error)) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def downloaded_config(repository: str) -> Path | None:
    """Return the config that `model_on_hub` left in the hub's cache. This never asks the hub."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(repository, "config.json")
    except ValueError:  # It is no hub id.
        return None
    return Path(path) if isinstance(path, str) else None


def model_on_hub(repository: str) -> ModelKeys:
    with ExitStack() as cleanup:
        try:
            path = _download_config(repository, cleanup)
        except Exception as error:  # The client raises its own errors, its transport's, and OSError.
            raise ValueError(
                f"'{repository}' is no folder and no built-in model, and the hub did not give its config.json "
                f"({type(error).__name__}); check the name, log in if the model is gated, or name a local folder"
            ) from None
        return model_on_disk(Path(path))


def _download_config(repository: str, cleanup: ExitStack) -> str:
    """Download into the hub's cache or, if that cannot be written, into a temporary folder."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, "config.json")
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
    return hf_hub_download(repository, "config.json", cache_dir=cleanup.enter_context(TemporaryDirectory()))
