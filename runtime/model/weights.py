"""Between Hugging Face's safetensors files and a rank's parameters, by the shard map."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from realplan.planner.program.shards import EMBEDDING, SCORE, Box, Piece, box_size, stage_pieces, weight_sizes
from realplan.planner.spec.units import GIB
from realplan.runtime.exchange import Exchange
from realplan.runtime.model.gpt import Model
from realplan.runtime.model.source import ModelSource

FILE_BYTES = 4 * GIB


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(side.start, side.stop) for side in box)


def part_of(model: Model, parameter: str, box: Box) -> Tensor:
    weight: Tensor = model.get_parameter(parameter).data
    return weight[slices(box)]


def _pieces(model: Model, tp_rank: int) -> tuple[Piece, ...]:
    return stage_pieces(model.shape, model.layout.layers(model.position.stage), model.layout.tp, tp_rank)


def load_weights(model: Model, source: ModelSource, seed: int) -> None:
    """Read only this rank's slices."""
    by_file = defaultdict(list)
    for piece in _pieces(model, model.position.tp_rank):
        if piece.weight == SCORE and SCORE not in source.files:
            part_of(model, piece.parameter, piece.local_box).copy_(new_value_head(model.shape.hidden, seed))
        else:
            by_file[source.files[piece.weight]].append(piece)
    for path, pieces in by_file.items():
        with safe_open(path, "pt") as file:
            for piece in pieces:
                part_of(model, piece.parameter, piece.local_box).copy_(file.get_slice(piece.weight)[slices(piece.box)])


def new_value_head(hidden: int, seed: int) -> Tensor:
    """Small, so that the first values are near zero beside the rewards."""
    return torch.randn(1, hidden, generator=torch.Generator().manual_seed(seed)) / (hidden + 1)


def save_weights(model: Model, exchange: Exchange, folder: Path) -> dict[str, str]:
    """In the first replica, each stage's first rank collects and writes its tensors. Returns the file of each."""
    stage, replica, tp_rank = model.position
    if replica > 0:
        return {}
    writer, sizes = model.layout.device(stage, 0, 0), weight_sizes(model.shape)
    files: dict[str, str] = {}
    for number, weights in enumerate(_files(model, sizes)):
        sends = [part_of(model, p.parameter, p.local_box) for p in _pieces(model, tp_rank) if p.weight in weights]
        tensors = {weight: torch.empty(sizes[weight], dtype=model.dtype) for weight in weights if tp_rank == 0}
        receives = {
            writer + rank: [tensors[p.weight][slices(p.box)] for p in _pieces(model, rank) if p.weight in weights]
            for rank in range(model.layout.tp if tp_rank == 0 else 0)
        }
        exchange.complete({writer: sends}, receives)
        if tensors:
            name = f"model-{stage:03}-{number:03}.safetensors"
            save_file(tensors, folder / name, metadata={"format": "pt"})
            files |= dict.fromkeys(tensors, name)
    return files


def _files(model: Model, sizes: dict[str, tuple[int, ...]]) -> Iterator[set[str]]:
    """The stage's tensors, in groups that bound a file's size. A tied embedding is written by the first stage."""
    layers = model.layout.layers(model.position.stage)
    group: set[str] = set()
    size_bytes = 0
    for weight in dict.fromkeys(piece.weight for piece in stage_pieces(model.shape, layers, 1, 0)):
        if weight != EMBEDDING or model.pre_process:
            if size_bytes >= FILE_BYTES:
                yield group
                group, size_bytes = set(), 0
            group.add(weight)
            size_bytes += box_size(tuple(map(range, sizes[weight]))) * model.dtype.itemsize
    yield group
