"""Copies weights between Hugging Face's safetensors files and a rank's parameters, by the shard map."""

from collections import defaultdict
from pathlib import Path
from typing import Protocol

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from realplan.planner.models.shape import Shape
from realplan.planner.program.sharding.shard_map import EMBEDDING, SCORE, Box, Piece, shard_map, stage_pieces
from realplan.planner.spec.layout import Layout
from realplan.runtime.data.model_source import ModelSource
from realplan.runtime.data.tensor_layout import Place, TensorLayout, in_files
from realplan.runtime.device.device import Device
from realplan.runtime.device.exchange import Exchange, Parcels
from realplan.runtime.model.gpt import ModelShard


class Shard(Protocol):
    """Holds one rank's parameters under the shard map's names, for either engine."""

    shape: Shape
    layout: Layout
    device: Device
    groups: ProcessGroupCollection

    def get_parameter(self, target: str) -> Tensor: ...


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(side.start, side.stop) for side in box)


def part_of(model: Shard, parameter: str, box: Box) -> Tensor:
    weight: Tensor = model.get_parameter(parameter).data
    return weight[slices(box)]


def load_weights(model: Shard, source: ModelSource, seed: int) -> None:
    """Read only this rank's slices. Adapters are left to `load_adapters`."""
    files, by_file = source.weights.files, defaultdict(list)
    for piece in shard_map(model.shape.with_lora(None), model.layout, model.device.index):
        place = source.weights.place(model.shape, piece.weight)
        if piece.weight == SCORE and SCORE not in files:
            part_of(model, piece.parameter, piece.local_box).copy_(new_value_head(model.shape.hidden, seed))
            continue
        by_file[files[place.name]].append((place, piece))
    for path, pieces in by_file.items():
        with safe_open(path, "pt") as file:
            for place, piece in pieces:
                part_of(model, piece.parameter, piece.local_box).copy_(
                    place.part(file.get_slice(place.name), piece.box)
                )


def new_value_head(hidden: int, seed: int) -> Tensor:
    """Return a new value head, small enough that the first values are near zero beside the rewards."""
    return torch.randn(1, hidden, generator=torch.Generator().manual_seed(seed)) / (hidden + 1)


def save_weights(model: ModelShard, exchange: Exchange, folder: Path, stored: TensorLayout) -> dict[str, str]:
    """Write the weights, and return each one's file. The first holder of each stage's experts writes.

    An `ep` rank writes its own experts. A fused tensor has those of all, which then collect one file each at a time.
    """
    stage, layout, me = model.position.stage, model.layout, model.device.index
    if layout.rank(me, "expert_dp"):
        return {}
    team = [layout.rank(me, "ep")] if stored.experts == "separate" else range(layout.ep)
    writers, sizes = [layout.first_holder(stage, member, 0) for member in team], stored.sizes(model.shape)
    senders = [device for writer in writers for device in layout.group(writer, "tp")] if me in writers else [me]
    held = {device: _pieces_to_save(model, device, stored) for device in senders}
    names = [stored.place(model.shape, weight).name for member in team for weight in _weights_to_save(model, member)]
    groups = list(in_files({name: sizes[name] for name in names}, model.dtype.itemsize))
    files: dict[str, str] = {}
    for number, first in enumerate(range(0, len(groups), len(writers))):
        turn = dict(zip(writers, groups[first:], strict=False))
        tensors = {name: torch.empty(sizes[name], dtype=model.dtype) for name in turn.get(me, ())}
        sends = {
            writer: [part_of(model, p.parameter, p.local_box) for name in group for _, p in held[me][name]]
            for writer, group in turn.items()
        }
        receives = {
            device: [place.part(tensors[name], p.box) for name in tensors for place, p in held[device][name]]
            for device in senders
        }
        exchange.complete(_without_empty(sends), _without_empty(receives))
        if tensors:
            file = f"model-{me:04}-{number:03}.safetensors"
            save_file(tensors, folder / file, metadata={"format": "pt"})
            files |= dict.fromkeys(tensors, file)
    return files


def _without_empty(parcels: Parcels) -> Parcels:
    return {peer: tensors for peer, tensors in parcels.items() if tensors}


def _weights_to_save(model: ModelShard, member: int) -> list[str]:
    """Return an `ep` rank's tensors in this stage that no earlier stage or rank has."""
    stage = model.position.stage

    def weights_of(ep_rank: int) -> list[str]:
        pieces = stage_pieces(model.shape, model.layout.layers(stage), 1, 0, model.layout.ep, ep_rank)
        return list(dict.fromkeys(piece.weight for piece in pieces))

    written = set(weights_of(0) if member else [EMBEDDING] if stage else [])
    return [weight for weight in weights_of(member) if weight not in written]


def _pieces_to_save(model: ModelShard, device: int, stored: TensorLayout) -> dict[str, list[tuple[Place, Piece]]]:
    """Return what a device adds to each stored tensor."""
    weights, by_name = set(_weights_to_save(model, model.layout.rank(device, "ep"))), defaultdict(list)
    for piece in shard_map(model.shape, model.layout, device):
        if piece.weight in weights:
            place = stored.place(model.shape, piece.weight)
            by_name[place.name].append((place, piece))
    return by_name
