"""Checks what a resumed run must share with the run that it continues."""

import hashlib
import math
import os
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open

from realplan.planner.errors import InputError
from realplan.planner.models.adapters import adapted_layers
from realplan.planner.models.shape import WINDOW_KEYS
from realplan.planner.program.admission import Admission
from realplan.planner.spec.data import Data
from realplan.planner.spec.job import Job
from realplan.runtime.checkpoints.manifest import digest
from realplan.runtime.data.dataset import RowLengths
from realplan.runtime.data.model_source import ModelSource
from realplan.runtime.data.table import content_digest

# A run takes its windows from the model's config, whatever the plan's shape says.
_SHAPE = rf"shape\.(?!{'|'.join(WINDOW_KEYS)})"
# Ignoring a column shows in the digest of the rows. It lets a run go on reading its data as its release did.
_DATA = r"data\.(?!ignore_columns$)"
# Dynamic sampling's own keys only price it, and say when to give up.
_ALGORITHM = r"algorithm\.(?!dynamic_sampling\.)"
_TRAINING = r"training\.(seed|staleness|partial_rollout_tokens|lora\.\w+)$"
_MODELS = rf"models\.\w+\.({_SHAPE}|weights$|adapter$)"
_FIXED = re.compile(rf"{_ALGORITHM}|batch\.|{_TRAINING}|{_DATA}|{_MODELS}|environment\.(class|tools)$")
# The plan's side of the job, where its metrics go, and the places of what counts by its content.
_PLACES = rf"folder|models\.\w+\.path|data\.({'|'.join(Data.location)})"
# What prices turns, and what paces them.
_TURNS = r"lengths\.(turns|observation)|environment\.(time_per_turn_s|turn_deviation_s|timeout_s|concurrency)"
_UNREMARKABLE = re.compile(rf"(cluster|pin|logging|speculation)\.|(format|reader|longest_response|{_PLACES}|{_TURNS})$")
# Rises when a release corrects how data is read, so that the same file gives other tokens.
_READER = 2
_TENSORS_SAMPLED = 32
_DIFFERENCES_SHOWN = 6


class Identity(NamedTuple):
    """Holds the job's dotted keys with digests of its data and models, which a checkpoint stores as `values`."""

    values: dict[str, Any]
    # The keys that have their default. A release that lacked a key behaved as its default does.
    defaulted: frozenset[str] = frozenset()


def identity_of(job: Job, sources: dict[str, ModelSource], rows: RowLengths, folder: Path) -> Identity:
    """Return the run's identity. Models and data count by content, so they may move."""
    assert job.data
    values = dict(_flattened(job.to_document(folder)))
    defaulted = values.keys() - dict(_flattened(job.to_document(folder, exclude_defaults=True))).keys()
    if job.data.train_on == "last_turn":  # It is the default, said aloud.
        del values["data.train_on"]
    if job.algorithm.dynamic_sampling:  # Its keys may all have their defaults.
        values["algorithm.dynamic_sampling"] = True
    if lora := job.training.lora:  # The same adapters can be asked for in several ways.
        shape = job.shapes["actor"]
        values["training.lora.alpha"] = lora.scale * lora.rank
        values["training.lora.targets"] = sorted(
            {it for kind in shape.layer_kinds for it in adapted_layers(shape, kind)}
        )
    if Admission.of(job):
        values["longest_response"] = job.lengths.response.max
    values["reader"], values["folder"] = _READER, str(folder.resolve())
    values["data.sha256"] = content_digest(job.data)
    values["data.usable_rows"] = f"{len(rows)} ({digest(rows)[:8]})"
    values |= {f"models.{model}.weights": fingerprint_of(job, model, source) for model, source in sources.items()}
    if adapters := sources["actor"].adapters:
        values["models.actor.adapter"] = _fingerprint(dict.fromkeys(adapters.names.values(), adapters.path))
    return Identity(values, frozenset(defaulted))


def check_identity(stored: dict[str, Any], identity: Identity, checkpoint: Path, origin: str) -> list[str]:
    """Refuse a change that would make it another run, and describe the changes that are allowed."""
    now = identity.values
    earlier = {key: now[key] for key in identity.defaulted} | stored
    changes = {
        key: f"{key} was {earlier.get(key, 'absent')} and is now {now.get(key, 'absent')}"
        for key in stored | now
        if earlier.get(key) != now.get(key) and not _UNREMARKABLE.match(key) and not _is_same_path(key, earlier, now)
    }
    is_reread = stored.get("reader", 1) < _READER and not any(key.startswith("lengths.") for key in changes)
    if is_reread and (change := changes.pop("data.usable_rows", None)):
        changes["reader"] = (
            f"realplan has corrected how this data is read ({change}); if a column is new to it, "
            "data.ignore_columns gives the earlier reading"
        )
    refused = [change for key, change in changes.items() if _FIXED.match(key)]
    # With adapters or without, the reference and the actor's fingerprint differ as well.
    if "training.lora.rank" in changes:
        refused = [changes["training.lora.rank"]]
    if (allowed := now.get("longest_response", math.inf)) < (held := stored.get("longest_response", 0)):
        refused.append(
            f"lengths.response.max was {held} and is now {allowed}, which the responses in its buffer may exceed"
        )
    if refused:
        more = f"; and {len(refused) - _DIFFERENCES_SHOWN} more" if len(refused) > _DIFFERENCES_SHOWN else ""
        raise InputError(
            f"{origin}: cannot resume from {checkpoint}: {'; '.join(refused[:_DIFFERENCES_SHOWN])}{more}. "
            "Change it back, or start a new run with another --out"
        )
    return list(changes.values())


def _is_same_path(key: str, earlier: dict[str, Any], now: dict[str, Any]) -> bool:
    """Say whether a key names the same files as before, seen from a run's folder that has moved."""

    def resolved(values: dict[str, Any]) -> list[str]:
        paths = values[key] if isinstance(values[key], list) else [values[key]]
        return [os.path.normpath(Path(values["folder"], str(path))) for path in paths]

    is_known = all({key, "folder"} <= values.keys() for values in (earlier, now))
    return is_known and earlier["folder"] != now["folder"] and resolved(earlier) == resolved(now)


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flattened(item, f"{key}.{name}" if key else name)
    elif key.startswith(("algorithm.", "environment.")) and isinstance(value, str) and ".py:" in value:
        yield key, Path(value).name
    elif key == "environment.tools":
        yield key, [Path(tool).name for tool in value]
    else:
        yield key, value


def fingerprint_of(job: Job, model: str, source: ModelSource) -> str:
    """Hash some of a model's tensors, or all those of a base, into a few of which adapters may have been merged."""
    files = source.weights.files
    stride = 1 if job.shapes[model].lora else -(-len(files) // _TENSORS_SAMPLED)
    return _fingerprint({weight: files[weight] for weight in sorted(files)[::stride]})


def _fingerprint(files: dict[str, Path]) -> str:
    """Hash the first rows of tensors, which tell two trainings apart without reading either whole."""
    fingerprint = hashlib.sha256()
    for path, weights in groupby(sorted(files), files.__getitem__):
        with safe_open(path, "pt") as file:
            for tensor in map(file.get_slice, weights):
                fingerprint.update(tensor[:4].float().numpy().tobytes() if tensor.get_shape() else b"")
    return fingerprint.hexdigest()[:16]
