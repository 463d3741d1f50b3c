"""Matches the tensors in a model's files with those that its config calls for, and accounts for every other."""

from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from realplan.planner.io.files import read_json_object
from realplan.planner.models.hf_config import MAX_CONFIG_MIB
from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.shard_map import EMBEDDING, SCORE, weight_sizes

INDEX_NAME = "model.safetensors.index.json"
NO_HEAD = (
    "has no trained score head, and a random one would reward noise; "
    "name a sequence-classification model with one label, or a function as FILE.py:NAME"
)

_SINGLE_NAME, _HEAD = "model.safetensors", "lm_head.weight"
# The others need scales to mean anything.
_DTYPES = ("F64", "F32", "F16", "BF16")
_COMPARED_ROWS = 4096
_NAMES_SHOWN = 3


class Weights(NamedTuple):
    # The file of every tensor, used or not.
    files: dict[str, Path]
    stored_names: dict[str, str]
    # What the folder holds that a run will not use.
    remarks: list[str]


class _Stored(NamedTuple):
    path: Path
    name: str
    size: tuple[int, ...]
    dtype: str


def find_weights(folder: Path, shape: Shape, role: str, is_tied: bool, resumes: bool = False) -> Weights:
    """Check a model's files against its shape in a role. `is_tied` is what its config says, whatever the role.

    Raises ValueError, with what follows the model's name in a message.
    """
    stored, needed = _read_headers(folder), weight_sizes(shape)
    # Of two tied tensors, safetensors' own `save_model` keeps the head.
    names = {EMBEDDING: _HEAD} if is_tied and EMBEDDING not in stored and _HEAD in stored else {}
    if role == "critic" and SCORE not in stored:
        del needed[SCORE]
    for weight, size in needed.items():
        _check_tensor(weight, size, stored.get(names.get(weight, weight)), role)
    remarks = []
    if shape.tied_embeddings and {EMBEDDING, _HEAD} <= stored.keys() and _differ(stored[EMBEDDING], stored[_HEAD]):
        problem = f"ties its head to its embedding, but its files hold another {_HEAD}, which transformers would use"
        if not resumes:
            raise ValueError(
                f'{problem}; set "tie_word_embeddings": false in its config.json (in a copy, for a hub model), '
                "and search again"
            )
        remarks.append(f"{problem}; this run began without it, and goes on so")
    # The head is by now the embedding's twin, or gives way to a score head. Old checkpoints store RoPE's frequencies.
    if unused := sorted(name for name in stored.keys() - {*needed, _HEAD} if not name.endswith("rotary_emb.inv_freq")):
        more = f" and {len(unused) - _NAMES_SHOWN:,} more" if len(unused) > _NAMES_SHOWN else ""
        listed = f"{', '.join(unused[:_NAMES_SHOWN])}{more}"
        remarks.append(f"holds tensors that are not loaded, since its config and role have no place for them: {listed}")
        if role == "critic" and SCORE not in stored:
            remarks.append(f"has no {SCORE}, so its value head starts afresh")
    if (folder / "adapter_config.json").exists():
        remarks.append("has an adapter beside its weights, which is not applied; merge it first")
    return Weights({name: tensor.path for name, tensor in stored.items()}, names, remarks)


def _read_headers(folder: Path) -> dict[str, _Stored]:
    names = [_SINGLE_NAME]
    if (folder / INDEX_NAME).exists():
        names = sorted(set(read_json_object(folder / INDEX_NAME, 16 * MAX_CONFIG_MIB).get("weight_map", {}).values()))
        if _SINGLE_NAME not in names and (folder / _SINGLE_NAME).exists():
            raise ValueError(f"has two sets of weights, {_SINGLE_NAME} and those of {INDEX_NAME}; remove the stale one")
    stored: dict[str, _Stored] = {}
    for path in (folder / name for name in names):
        try:
            with safe_open(path, "numpy") as file:
                parts = {weight: file.get_slice(weight) for weight in file.keys()}  # noqa: SIM118 (not a dict)
        except (OSError, SafetensorError) as error:
            raise ValueError(f"needs its weights in safetensors, and {path} cannot be read ({error})") from None
        for weight, part in parts.items():
            tensor = _Stored(path, weight, tuple(part.get_shape()), part.get_dtype())
            if weight in stored and _differ(stored[weight], tensor):
                raise ValueError(f"has one {weight} in {stored[weight].path.name} and another in {path.name}; keep one")
            stored[weight] = tensor
    return stored


def _check_tensor(weight: str, size: tuple[int, ...], tensor: _Stored | None, role: str) -> None:
    if tensor is None or tensor.size != size:
        if weight == SCORE and role == "reward":
            raise ValueError(NO_HEAD)
        held = tensor.size if tensor else "no such tensor"
        way_out = '; if it is tied, set "tie_word_embeddings": true in its config.json, and search again'
        hint = way_out if weight == _HEAD and tensor is None else ""
        raise ValueError(f"needs {weight} of size {size}, and its files hold {held}{hint}")
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"stores {weight} as {tensor.dtype}; quantised weights are not supported")


def _differ(first: _Stored, second: _Stored) -> bool:
    """Say whether two tensors differ by more than the rounding of the coarser one. Neither is read whole."""
    if first.size != second.size:
        return True
    with safe_open(first.path, "pt") as first_file, safe_open(second.path, "pt") as second_file:
        tensors = first_file.get_slice(first.name), second_file.get_slice(second.name)
        for start in range(0, first.size[0] if first.size else 0, _COMPARED_ROWS):
            rows = slice(start, min(start + _COMPARED_ROWS, first.size[0]))
            coarse, fine = sorted((tensor[rows] for tensor in tensors), key=lambda part: part.itemsize)
            if not coarse.equal(fine.to(coarse.dtype)):
                return True
    return False
