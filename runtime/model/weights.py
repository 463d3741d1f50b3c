"""Copies weights between Hugging Face's safetensors files and a rank's parameters, by the shard map."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from realplan.planner.program.sharding.shard_map import (
    EMBEDDING,
    SCORE,
    Box,
    Piece,
    box_size,
    shard_map,
    stage_pieces,
    weight_sizes,
)
from realplan.planner.units import GIB
from realplan.runtime.data.model_source import ModelSource
from realplan.runtime.device.exchange import Exchange
from realplan.runtime.model.gpt import ModelShard

FILE_BYTES = 4 * GIB


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(side.start, side.stop) for side in box)


def part_of(model: ModelShard, parameter: str, box: Box) -> Tensor:
    weight: Tensor = model.get_parameter(parameter).data
    return weight[slices(box)]


def _pieces(model: ModelShard, device: int) -> tuple[Piece, ...]:
    return shard_map(model.shape, model.layout, device)


def load_weights(model: ModelShard, source: ModelSource, seed: int) -> None:
    """Read only this rank's slices."""
    by_file = defaultdict(list)
    for piece in _pieces(model, model.device.index):
        if piece.weight == SCORE and SCORE not in source.files:
            part_of(model, piece.parameter, piece.local_box).copy_(new_value_head(model.shape.hidden, seed))
        else:
            name = source.stored_names.get(piece.weight, piece.weight)
            by_file[source.files[name]].append((name, piece))
    for path, pieces in by_file.items():
        with safe_open(path, "pt") as file:
            for name, piece in pieces:
                part_of(model, piece.parameter, piece.local_box).copy_(file.get_slice(name)[slices(piece.box)])


def new_value_head(hidden: int, seed: int) -> Tensor:
    """Return a new value head, small enough that the first values are near zero beside the rewards."""
    return torch.randn(1, hidden, generator=torch.Generator().manual_seed(seed)) / (hidden + 1)


def save_weights(model: ModelShard, exchange: Exchange, folder: Path) -> dict[str, str]:
    """Write the weights, and return each one's file. Each stage's first rank writes, in the first `ep` replicas."""
    stage, replica, tp_rank = model.position
    if replica >= model.layout.ep:
        return {}
    writer, sizes = model.layout.device(stage, replica, 0), weight_sizes(model.shape)
    files: dict[str, str] = {}
    for number, weights in enumerate(_files(model, sizes)):
        here = [piece for piece in _pieces(model, model.device.index) if piece.weight in weights]
        sends = [part_of(model, piece.parameter, piece.local_box) for piece in here]
        tensors = {weight: torch.empty(sizes[weight], dtype=model.dtype) for weight in weights if tp_rank == 0}
        receives = {
            device: [tensors[p.weight][slices(p.box)] for p in _pieces(model, device) if p.weight in weights]
            for device in model.layout.group(writer, "tp")
            if tp_rank == 0
        }
        exchange.complete({writer: sends}, receives)
        if tensors:
            name = f"model-{writer:04}-{number:03}.safetensors"
            save_file(tensors, folder / name, metadata={"format": "pt"})
            files |= dict.fromkeys(tensors, name)
    return files


def _files(model: ModelShard, sizes: dict[str, tuple[int, ...]]) -> Iterator[set[str]]:
    """Yield the tensors that no earlier stage or replica writes, in groups that bound a file's size."""
    stage, replica, _ = model.position

    def weights_of(ep_rank: int) -> list[str]:
        pieces = stage_pieces(model.shape, model.layout.layers(stage), 1, 0, model.layout.ep, ep_rank)
        return list(dict.fromkeys(piece.weight for piece in pieces))

    written = set(weights_of(0) if replica else [EMBEDDING] if stage else [])
    group: set[str] = set()
    size_bytes = 0
    for weight in weights_of(replica):
        if weight not in written:
            if size_bytes >= FILE_BYTES:
                yield group
                group, size_bytes = set(), 0
            group.add(weight)
            size_bytes += box_size(tuple(map(range, sizes[weight]))) * model.dtype.itemsize
    yield group
