"""Does a worker's part in saving and restoring state: through files, or through the workers' host memory."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from realplan.planner.errors import RunError
from realplan.planner.program.sharding.shard_map import box_size
from realplan.planner.units import MIB
from realplan.runtime.checkpoints.chunks import BYTES_PER_PARAMETER, KINDS, Chunk, ChunkIndex
from realplan.runtime.checkpoints.instructions import CheckpointSamples, RestoreSamples
from realplan.runtime.checkpoints.manifest import Manifest, StateFile
from realplan.runtime.data.tensor_layout import in_files
from realplan.runtime.device.exchange import Exchange
from realplan.runtime.samples.tensors import SampleTensors

# A worker holds one file in host memory at a time, twice.
FILE_BYTES = 256 * MIB

# For each chunk, a tensor of each of `KINDS`.
State = dict[Chunk, list[Tensor]]


def check_finite(tensor: Tensor, name: object) -> None:
    """Refuse a tensor that an update has overflowed. Its extremes show that without a temporary."""
    if not all(map(math.isfinite, torch.aminmax(tensor.detach()))):
        raise RunError(f"{name} is not finite, so nothing was saved; lower the learning rate")


def on_host(chunk: Chunk, tensors: list[Tensor]) -> list[Tensor]:
    """Copy a chunk's state to host memory, and check that it is finite."""
    copies = [torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor) for tensor in tensors]
    for kind, copy in zip(KINDS, copies, strict=True):
        check_finite(copy, f"the {kind} of {chunk.weight}")
    return copies


def write_files(state: State, folder: Path, model: str, device: int) -> list[StateFile]:
    files, sizes = [], {chunk: tuple(map(len, chunk.box)) for chunk in state}
    for number, chunks in enumerate(in_files(sizes, BYTES_PER_PARAMETER, FILE_BYTES)):
        copies = {chunk: on_host(chunk, state[chunk]) for chunk in chunks}
        content = save({f"{kind}/{c}": tensor for c in chunks for kind, tensor in zip(KINDS, copies[c], strict=True)})
        name = f"{model}-{device:05}-{number:03}.safetensors"
        files.append(StateFile.write(folder / name, content, model, [*map(str, chunks)]))
    return files


def find_damage(folder: Path, device: int, devices: int) -> str | None:
    """Check this worker's share of the files, and say what is wrong with one."""
    return next(filter(None, (damage_of(file, folder) for file in Manifest.read(folder).files[device::devices])), None)


def damage_of(file: StateFile, folder: Path) -> str | None:
    try:
        with (folder / file.name).open("rb") as content:
            if (size_bytes := os.fstat(content.fileno()).st_size) != file.size_bytes:
                return f"{file.name} has {size_bytes:,} bytes of {file.size_bytes:,}"
            if hashlib.file_digest(content, "sha256").hexdigest() != file.sha256:
                return f"{file.name} does not match its checksum"
    except FileNotFoundError:
        return f"{file.name} is missing"
    return None


def read_files(wanted: State, folder: Path, model: str) -> None:
    """Read only the wanted slices. A chunk with a single view gets just its masters."""
    files = [file for file in Manifest.read(folder).files if file.model == model]
    catalogue = ChunkIndex((Chunk.parse(text), file.name) for file in files for text in file.chunks)
    by_file = defaultdict(list)
    for needed in wanted:
        parts = list(catalogue.covering(needed))
        if sum(box_size(common) for _, _, common in parts) != box_size(needed.box):
            raise RunError(f"{folder} does not hold each value of the {model}'s {needed} once")
        for name, chunk, common in parts:
            by_file[name].append((needed, chunk, common))
    for name, reads in by_file.items():
        with safe_open(folder / name, "pt") as file:
            for needed, chunk, common in reads:
                for kind, view in zip(KINDS, wanted[needed], strict=False):
                    view[needed.slices_of(common)].copy_(file.get_slice(f"{kind}/{chunk}")[chunk.slices_of(common)])


def write_samples(samples: SampleTensors, item: CheckpointSamples, folder: Path, device: int) -> list[StateFile]:
    tensors = {f"{key}/{id_ - item.first_id}": values for key in samples for id_, values in samples[key].items()}
    return (
        [StateFile.write(folder / f"{item.name}-{device:05}.safetensors", save(tensors), item.name)] if tensors else []
    )


def read_samples(ids: Container[int], item: RestoreSamples, folder: Path) -> SampleTensors:
    samples: SampleTensors = defaultdict(dict)
    for name in (file.name for file in Manifest.read(folder).files if file.model == item.name):
        with safe_open(folder / name, "pt") as file:
            for entry in file.keys():  # noqa: SIM118 (not a dict)
                key, _, slot = entry.rpartition("/")
                if (id_ := item.first_id + int(slot)) in ids:
                    samples[key][id_] = file.get_tensor(entry).clone()
    return samples


def hand_over(kept: State, wanted: State, exchange: Exchange) -> None:
    """Send state from the host memory of the devices that kept it to those that want it. Every device takes part."""
    me = exchange.device.index
    listings: list[Any] = [None] * exchange.device.count
    dist.all_gather_object(listings, (list(kept), list(wanted)), exchange.group)
    everyones = ChunkIndex((chunk, device) for device, (chunks, _) in enumerate(listings) for chunk in chunks)
    mine = ChunkIndex((chunk, me) for chunk in kept)
    sends: dict[int, list[Tensor]] = defaultdict(list)
    receives: dict[int, list[Tensor]] = defaultdict(list)
    for receiver, (_, chunks) in enumerate(listings):
        for needed in chunks:
            for _, chunk, common in mine.covering(needed):
                sends[receiver] += [tensor[chunk.slices_of(common)] for tensor in kept[chunk]]
    for needed, views in wanted.items():
        for sender, _, common in everyones.covering(needed):
            receives[sender] += [view[needed.slices_of(common)] for view in views]
    exchange.complete(sends, receives)


def hand_over_samples(kept: SampleTensors, ids: set[int], exchange: Exchange) -> SampleTensors:
    """Return the samples with these ids, from whichever devices kept them. Every device takes part."""
    listing = [(key, sample, len(values), values.dtype) for key in kept for sample, values in kept[key].items()]
    listings: list[Any] = [None] * exchange.device.count
    dist.all_gather_object(listings, (listing, ids), exchange.group)
    receivers = {sample: device for device, (_, wanted) in enumerate(listings) for sample in wanted}
    sends: dict[int, list[Tensor]] = defaultdict(list)
    receives: dict[int, list[Tensor]] = defaultdict(list)
    columns: SampleTensors = defaultdict(dict)
    for key, sample, _, _ in listing:
        sends[receivers[sample]].append(kept[key][sample])
    for sender, (theirs, _) in enumerate(listings):
        for key, sample, size, dtype in theirs:
            if sample in ids:
                columns[key][sample] = torch.empty(size, dtype=dtype)
                receives[sender].append(columns[key][sample])
    exchange.complete(sends, receives)
    return columns
