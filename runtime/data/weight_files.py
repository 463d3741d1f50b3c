"""Matches the tensors in a model's files with those that its config calls for, and accounts for every other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from realplan.planner.io.files import read_json_object
from realplan.planner.models.hf_config import MAX_CONFIG_MIB, shape_of_config
from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.shard_map import EMBEDDING, SCORE
from realplan.runtime.data.tensor_layout import HEAD, Place, Size, TensorLayout

INDEX_NAME = "model.safetensors.index.json"
NO_HEAD = (
    "has no trained score head, and a random one would reward noise; "
    "name a sequence-classification model with one label, or a function as FILE.py:NAME"
)

_SINGLE_NAME = "model.safetensors"
# How the names of towers, and of layers that draft further tokens, begin.
_BESIDE_THE_MODEL = tuple(
    f"{outer}{part}." for outer in ("", "model.") for part in ("visual", "vision_tower", "multi_modal_projector", "mtp")
)
# The others need scales to mean anything.
_DTYPES = ("F64", "F32", "F16", "BF16")
_COMPARED_ROWS = 4096
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Weights:
    """Says where a model's tensors are. Names are those of the files."""

    # The file of every tensor, used or not.
    files: dict[str, Path] = field(default_factory=dict)
    layout: TensorLayout = field(default_factory=TensorLayout)
    # The tensors that are not trained, and that a saved model has as they are: towers, draft layers, routers' biases.
    untrained: dict[str, Size] = field(default_factory=dict)

    def place(self, shape: Shape, weight: str) -> Place:
        """Say where one of the shard map's tensors is. A tied table may be stored as the head."""
        place = self.layout.place(shape, weight)
        return Place(self.layout.head) if weight == EMBEDDING and place.name not in self.files else place

    def read(self, name: str) -> Any:
        with safe_open(self.files[name], "pt") as file:
            return file.get_tensor(name)

    def router_biases(self, shape: Shape) -> dict[int, tuple[float, ...]]:
        return {layer: tuple(self.read(name).tolist()) for layer, name in _router_biases(shape, self.layout).items()}


class _Stored(NamedTuple):
    path: Path
    name: str
    size: tuple[int, ...]
    dtype: str


def find_weights(
    folder: Path, shape: Shape, role: str, config: Mapping[str, Any], resumes: bool = False
) -> tuple[Weights, list[str]]:
    """Check a model's files against its shape in a role, and remark on what they hold that a run will not use.

    Raises ValueError, with what follows the model's name in a message.
    """
    stored = _read_headers(folder)
    layout = TensorLayout.of(shape, {name: tensor.size for name, tensor in stored.items()})
    needed, embedding, head = layout.sizes(shape), layout.place(shape, EMBEDDING).name, layout.head
    # Of two tied tensors, safetensors' own `save_model` keeps the head.
    if shape_of_config(config).tied_embeddings and embedding not in stored and head in stored:
        needed[head] = needed.pop(embedding)
    if role == "critic" and SCORE not in stored:
        del needed[SCORE]
    biases: dict[str, Size] = {
        name: (shape.experts.count,) for name in _router_biases(shape, layout).values() if shape.experts
    }
    for name, size in (needed | biases).items():
        _check_tensor(name, size, stored.get(name), role)
    remarks = []
    if shape.tied_embeddings and {embedding, head} <= stored.keys() and _differ(stored[embedding], stored[head]):
        problem = f"ties its head to its embedding, but its files hold another {head}, which transformers would use"
        if not resumes:
            raise ValueError(
                f'{problem}; set "tie_word_embeddings": false in its config.json (in a copy, for a hub model), '
                "and search again"
            )
        remarks.append(f"{problem}; this run began without it, and goes on so")
    drafts = range(shape.layers, shape.layers + (config.get("num_nextn_predict_layers") or 0))
    beside = (*_BESIDE_THE_MODEL, *(f"{layout.prefix}layers.{layer}." for layer in drafts))
    untrained = biases | {name: tensor.size for name, tensor in stored.items() if name.startswith(beside)}
    # The head is by now the embedding's twin, or gives way to a score head. Old checkpoints store RoPE's frequencies.
    others = stored.keys() - {*needed, *untrained, head}
    if unused := sorted(name for name in others if not name.endswith("rotary_emb.inv_freq")):
        more = f" and {len(unused) - _NAMES_SHOWN:,} more" if len(unused) > _NAMES_SHOWN else ""
        listed = f"{', '.join(unused[:_NAMES_SHOWN])}{more}"
        remarks.append(f"holds tensors that are not loaded, since its config and role have no place for them: {listed}")
        if role == "critic" and SCORE not in stored:
            remarks.append(f"has no {SCORE}, so its value head starts afresh")
    return Weights({name: tensor.path for name, tensor in stored.items()}, layout, untrained), remarks


def _router_biases(shape: Shape, layout: TensorLayout) -> dict[int, str]:
    """Return the name of each layer's correction bias."""
    names = shape.architecture.experts
    if not (names and names.has_router_bias):
        return {}
    layers = filter(shape.has_experts, range(shape.layers))
    return {layer: f"{layout.prefix}layers.{layer}.{names.block}.gate.e_score_correction_bias" for layer in layers}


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
        hint = way_out if weight == HEAD and tensor is None else ""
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
