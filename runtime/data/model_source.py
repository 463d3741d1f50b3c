"""Finds a model's files in Hugging Face's format, and checks that they can be run as planned."""

import logging
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils.tqdm import tqdm

from realplan.planner.errors import InputError
from realplan.planner.models.hf_config import read_config, shape_of_config
from realplan.planner.models.shape import WINDOW_KEYS, Shape, runnable_families
from realplan.planner.spec.job import Job
from realplan.planner.spec.models import Model, role_of
from realplan.runtime.data.weight_files import INDEX_NAME as INDEX_NAME
from realplan.runtime.data.weight_files import NO_HEAD, find_weights

logger = logging.getLogger("realplan")

_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_TEXT_FILES = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]
_QUIET_DOWNLOAD_S = 3.0


@dataclass(frozen=True)
class Numerics:
    """Holds the settings that change a model's results, and that its shape leaves out."""

    norm_epsilon: float = 1e-6
    rope: dict[str, Any] = field(default_factory=lambda: {"rope_type": "default", "rope_theta": 10_000.0})
    pad_token: int | None = None
    # The size of the sliding window in each layer that has one.
    windows: dict[int, int] = field(default_factory=dict)
    # Whether the weights of a token's chosen experts are scaled to sum to 1.
    normalises_routing: bool = True
    # The rows of the vocabulary that the tokenizer has no token for, which no softmax includes.
    padding_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    numerics: Numerics
    # The file that holds each tensor.
    files: dict[str, Path]
    # The name that a tensor has there, where that is not the shard map's.
    stored_names: dict[str, str] = field(default_factory=dict)


def find_source(job: Job, role: str, resumes: bool = False) -> ModelSource:
    """Find a model's files, and download a hub model once its config has passed."""
    model, shape = job.models.model(role), job.shapes[role]
    try:
        if not shape.runnable:
            raise ValueError(f"can be planned but not run; these families can: {', '.join(runnable_families())}")
        config = dict(shape.architecture.defaults) | read_config(_folder(model, _TEXT_FILES))
        _check_config(config, model.shape, role_of(role))
        numerics = _numerics(config)
        folder = _folder(model, ["model*.safetensors"])
        files, stored_names, remarks = find_weights(folder, shape, role_of(role), model.shape.tied_embeddings, resumes)
    except ValueError as error:
        raise InputError(f"{job.origin.label}: models.{role}: {model} {error}") from None
    if role == "actor" or model != job.models.actor:
        for remark in remarks:
            logger.warning("%s: models.%s: %s %s.", job.origin.label, role, model, remark)
    return ModelSource(folder, numerics, files, stored_names)


def _folder(model: Model, patterns: list[str]) -> Path:
    if model.path:
        if not model.path.exists():
            raise ValueError(f"is no longer at {model.path}")
        return model.path if model.path.is_dir() else model.path.parent
    if not model.name or "/" not in model.name:
        raise ValueError("has no weights; to run, name a hub id (organisation/model) or a folder")
    try:
        return _download(model.name, *patterns)
    except Exception as error:  # The client raises its own errors, its transport's, and OSError.
        raise ValueError(
            f"could not be downloaded ({type(error).__name__}); log in if it is gated, or name a local folder"
        ) from None


class _LateBar(tqdm):
    """Shows only in a download that takes a while, and not for files that are cached."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": _QUIET_DOWNLOAD_S})  # type: ignore[no-untyped-call]

    def display(self, *arguments: Any, **options: Any) -> bool:
        """Hold back the refreshes that the hub's client makes by hand, which `delay` does not."""
        return bool(self.format_dict["elapsed"] >= _QUIET_DOWNLOAD_S and super().display(*arguments, **options))


@cache
def _download(repository: str, *patterns: str) -> Path:
    """Download a model's files once, however many roles it has."""
    return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(patterns), tqdm_class=_LateBar))


def _check_config(config: dict[str, Any], planned: Shape, role: str) -> None:
    actual = shape_of_config(config)
    for key, value in actual:
        if key not in WINDOW_KEYS and value != getattr(planned, key):
            raise ValueError(f"has {key} {value}, but was planned with {getattr(planned, key)}; search again")
    if config.get("hidden_act", "silu") != "silu" or config.get("quantization_config"):
        raise ValueError("is quantised or has another activation than silu, which is not supported")
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1 or config.get("router_jitter_noise"):
        raise ValueError("has layers without experts, or noise in its router, which is not supported")
    architectures = config.get("architectures") or ["ForSequenceClassification"]
    if role == "reward" and not any(name.endswith("ForSequenceClassification") for name in architectures):
        raise ValueError(NO_HEAD)


def _numerics(config: dict[str, Any]) -> Numerics:
    shape = shape_of_config(config)
    experts = shape.architecture.experts
    return Numerics(
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        rope=_rope(config),
        pad_token=config.get("pad_token_id"),
        windows=windows_of(shape),
        normalises_routing=bool(config.get("norm_topk_prob") or (experts and experts.always_normalises)),
    )


def windows_of(shape: Shape) -> dict[int, int]:
    windowed = (layer for layer, kind in enumerate(shape.layer_kinds) if kind.mixer == "windowed")
    return dict.fromkeys(windowed, shape.sliding_window) if shape.sliding_window else {}


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """Return the RoPE settings, which transformers has written under several names."""
    rope = {"rope_theta": config.get("rope_theta", 10_000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    partial = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1
    if kind not in _ROPE_KEYS or partial or any(key not in rope for key in _ROPE_KEYS[kind]):
        raise ValueError(f"has RoPE settings that are not supported, {rope}; the types are {', '.join(_ROPE_KEYS)}")
    return rope
