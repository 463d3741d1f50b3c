"""Finds a model's files in Hugging Face's format, and checks that they can be run as planned."""

import logging
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.utils.tqdm import tqdm

from realplan.planner.errors import InputError
from realplan.planner.models.hf_config import read_config, shape_of_config
from realplan.planner.models.shape import WINDOW_KEYS, Shape, runnable_families
from realplan.planner.models.towers import language_config
from realplan.planner.spec.job import Job
from realplan.planner.spec.models import Model, role_of
from realplan.planner.spec.peft_folder import CONFIG_NAME
from realplan.runtime.data.adapter_files import AdapterFile, find_adapters
from realplan.runtime.data.numerics import Numerics, read_numerics
from realplan.runtime.data.tokenizer import has_tokenizer
from realplan.runtime.data.weight_files import NO_HEAD, Weights, find_weights

logger = logging.getLogger("realplan")

_TEXT_FILES = ["*.json", "*.txt", "*.jinja", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors", "mtp*.safetensors"]
_QUIET_DOWNLOAD_S = 3.0


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    numerics: Numerics
    weights: Weights = field(default_factory=Weights)
    adapters: AdapterFile | None = None

    @property
    def tokenizer_folder(self) -> Path:
        """Return where its tokenizer is. Adapters may have been trained with a chat template that the base lacks."""
        beside_adapters = self.adapters.path.parent if self.adapters else self.folder
        return beside_adapters if has_tokenizer(beside_adapters) else self.folder


def find_source(job: Job, role: str, resumes: bool = False) -> ModelSource:
    """Find a model's files, and download a hub model once its config has passed."""
    model, shape = job.models.model(role), job.shapes[role]
    try:
        if not shape.runnable:
            raise ValueError(f"can be planned but not run; these families can: {', '.join(runnable_families())}")
        config = dict(shape.architecture.defaults) | language_config(read_config(_folder(model, _TEXT_FILES)))
        _check_config(config, model.shape, role_of(role))
        numerics = read_numerics(config, shape_of_config(config))
        folder = _folder(model, _WEIGHT_FILES)
        weights, remarks = find_weights(folder, shape.with_lora(None), role_of(role), config, resumes)
        adapters = find_adapters(model.adapter, shape) if model.adapter else None
        if (folder / CONFIG_NAME).exists() and model.adapter != folder:
            remarks.append("has an adapter beside its weights, which is not applied; merge it, or name it as `adapter`")
        numerics = replace(numerics, router=replace(numerics.router, biases=weights.router_biases(shape)))
    except ValueError as error:
        raise InputError(f"{job.origin.label}: models.{role}: {model} {error}") from None
    if role == "actor" or model != job.models.actor.base:
        for remark in remarks:
            logger.warning("%s: models.%s: %s %s.", job.origin.label, role, model, remark)
    return ModelSource(folder, numerics, weights, adapters)


def source_in(folder: Path, shape: Shape) -> ModelSource:
    """Return the files of an actor that a run has saved."""
    weights, _ = find_weights(folder, shape, "actor", language_config(read_config(folder)))
    return ModelSource(folder, Numerics.of(shape), weights)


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
    if quantisation := config.get("quantization_config"):
        method = quantisation.get("quant_method", quantisation) if isinstance(quantisation, dict) else quantisation
        raise ValueError(
            f"is quantised (quantization_config: {method!s:.40}), and cannot be run; name its bf16 version"
        )
    architectures = config.get("architectures") or ["ForSequenceClassification"]
    if role == "reward" and not any(name.endswith("ForSequenceClassification") for name in architectures):
        raise ValueError(NO_HEAD)
