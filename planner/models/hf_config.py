"""Reads a shape from a Hugging Face `config.json`: inline, on disk or on the hub."""

import errno
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ValidationError

from realplan.planner.errors import InputError, suggest
from realplan.planner.io.files import read_json_object
from realplan.planner.io.section import describe_error
from realplan.planner.models.config_keys import ConfigKeys
from realplan.planner.models.families import FAMILIES, family_named
from realplan.planner.models.foreign_keys import refuse_foreign_layers
from realplan.planner.models.shape import Shape
from realplan.planner.models.towers import language_config

MAX_CONFIG_MIB = 4

# Keys that a person types need not come with a `model_type`, so every family's names are understood.
_SYNONYMS = {synonym: key for family in FAMILIES.values() for synonym, key in family.synonyms.items()}
# Keys that change a model in ways that a shape cannot hold, each with the value that changes nothing.
_UNMODELLED = {
    "mlp_bias": False,
    "mlp_only_layers": [],
    "decoder_sparse_step": 1,
    "moe_layer_freq": 1,
    "no_bias": True,
    "add_cross_attention": False,
}
# The usual keys of a config that leave its shape alone.
_HARMLESS = re.compile(
    r".*(_token_id|_eps|_epsilon|dropout|_pdrop|dtype)|(rope|rotary|router|output)_.*|"
    r"hidden_act.*|initializer_range|use_cache|pretraining_tp|norm_topk_prob|num_labels"
)


def shape_of_config(config: Mapping[str, Any]) -> Shape:
    """Return a config's shape, or raise a ValueError that the caller places in its own file and key."""
    config = language_config(config)
    family = family_named(config.get("model_type", "llama"))
    refuse_foreign_layers(config, family)
    for key, allowed in ({key: (neutral,) for key, neutral in _UNMODELLED.items()} | dict(family.fixed)).items():
        if (value := config.get(key, family.defaults.get(key))) not in (None, *allowed):
            raise ValueError(f"{family.name} with {key} {value!r:.40} is not a known architecture")
    try:
        keys = {_SYNONYMS.get(key, key): value for key, value in config.items()}
        return ConfigKeys.model_validate({**family.defaults, **keys}).shape()
    except ValidationError as error:
        raise ValueError(describe_error(error)) from None


def shape_of_inline_keys(keys: Mapping[str, Any]) -> Shape:
    """Return the shape that a job gives inline.

    A whole config, pasted, may hold any key. Among keys that a person typed, an unknown one is a mistake.
    """
    is_pasted = "transformers_version" in keys or "architectures" in keys or "text_config" in keys
    for key in () if is_pasted else keys:
        if key not in (*ConfigKeys.model_fields, *_SYNONYMS, *_UNMODELLED) and not _HARMLESS.fullmatch(str(key)):
            raise ValueError(f"unknown key '{key}'; {suggest(str(key), ConfigKeys.model_fields)}")
    return shape_of_config(keys)


def read_config(path: Path) -> dict[str, Any]:
    """Read a config file, or the one in a folder."""
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path's raises on a long name)
    return read_json_object(path / "config.json" if is_folder else path, MAX_CONFIG_MIB)


def shape_on_disk(path: Path) -> Shape:
    try:
        return shape_of_config(read_config(path))
    except InputError as error:
        raise ValueError(str(error)) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def downloaded_config(repository: str) -> Path | None:
    """Return the config that `shape_on_hub` left in the hub's cache. This never asks the hub."""
    from huggingface_hub import try_to_load_from_cache

    try:
        path = try_to_load_from_cache(repository, "config.json")
    except ValueError:  # It is no hub id.
        return None
    return Path(path) if isinstance(path, str) else None


def shape_on_hub(repository: str) -> Shape:
    with ExitStack() as cleanup:
        try:
            path = _download_config(repository, cleanup)
        except Exception as error:  # The client raises its own errors, its transport's, and OSError.
            raise ValueError(
                f"'{repository}' is no folder and no built-in model, and the hub did not give its config.json "
                f"({type(error).__name__}); check the name, log in if the model is gated, or name a local folder"
            ) from None
        return shape_on_disk(Path(path))


def _download_config(repository: str, cleanup: ExitStack) -> str:
    """Download into the hub's cache or, if that cannot be written, into a temporary folder."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, "config.json")
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
    return hf_hub_download(repository, "config.json", cache_dir=cleanup.enter_context(TemporaryDirectory()))
