"""Gives a rank's LoRA adapters their first values, and collects those of all ranks."""

import hashlib
from collections import defaultdict

import torch
from safetensors import safe_open
from torch import Tensor

from realplan.planner.program.sharding.shard_map import shard_map
from realplan.planner.program.sharding.transfers import holdings_of
from realplan.runtime.data.adapter_files import AdapterFile, adapter_sizes
from realplan.runtime.data.tensor_layout import Size
from realplan.runtime.device.exchange import Exchange
from realplan.runtime.model.gpt import ModelShard
from realplan.runtime.model.weights import part_of, slices


def load_adapters(model: ModelShard, start: AdapterFile | None, seed: int) -> None:
    """Read this rank's slices of the adapters to start from, or make new ones that are the same in every layout."""
    pieces = [piece for piece in shard_map(model.shape, model.layout, model.device.index) if piece.is_adapter]
    if start:
        with safe_open(start.path, "pt") as file:
            for piece in pieces:
                values = file.get_slice(start.names[piece.weight])[slices(piece.box)]
                part_of(model, piece.parameter, piece.local_box).copy_(values)
        return
    sizes = adapter_sizes(model.shape)
    for piece in pieces:
        values = new_adapter(piece.weight, sizes[piece.weight], seed)[slices(piece.box)]
        part_of(model, piece.parameter, piece.local_box).copy_(values)


def new_adapter(weight: str, size: Size, seed: int) -> Tensor:
    """Return an A or a B as peft starts it: A as torch starts a linear layer, and B at zero."""
    if weight.endswith(".lora_B.weight"):
        return torch.zeros(()).expand(size)
    key = int.from_bytes(hashlib.blake2b(f"{seed} {weight}".encode(), digest_size=8).digest(), "little")
    bound = size[1] ** -0.5
    return torch.empty(size).uniform_(-bound, bound, generator=torch.Generator().manual_seed(key))


def collect_adapters(model: ModelShard, exchange: Exchange) -> dict[str, Tensor]:
    """Return all adapters whole, in the host memory of the mesh's first device. The others return none."""
    me, collector = model.device.index, model.layout.mesh[0]
    sizes, holdings = adapter_sizes(model.shape), holdings_of(model.shape, model.layout)
    whole = {weight: torch.empty(size, dtype=model.dtype) for weight, size in sizes.items() if me == collector}
    sends, receives = defaultdict(list), defaultdict(list)
    for weight in sizes:
        for box, holders in holdings[weight].items():
            sender, piece = next(iter(holders.items()))
            if me == sender:
                sends[collector].append(part_of(model, piece.parameter, piece.local_box))
            if me == collector:
                receives[sender].append(whole[weight][slices(box)])
    exchange.complete(sends, receives)
    return whole
