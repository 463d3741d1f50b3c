"""Computes the checksums of `--verify`, which do not rely on how a tensor was cut or routed."""

import zlib

import torch
from torch import Tensor

from realplan.planner.program.sharding.shard_map import Box
from realplan.runtime.protocol import CHECKSUM_MODULUS

_VALUES_AT_ONCE = 2**20
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


def of_box(values: Tensor, box: Box) -> int:
    """Sum each value's bits times a hash of its place in the logical tensor, so that the parts add up to the whole."""
    rows, columns = (
        _hashed(side, mixer, values.device) for side, mixer in zip((*box, range(1)), _MIXERS, strict=False)
    )
    bits = values.view(torch.int32 if values.itemsize == 4 else torch.int16).reshape(len(rows), len(columns))
    height = max(1, _VALUES_AT_ONCE // len(columns))
    blocks = zip(bits.split(height), rows.split(height), strict=True)
    return (
        sum(int(((block.long() * columns).sum(dim=1) * row_hashes).sum()) for block, row_hashes in blocks)
        % CHECKSUM_MODULUS
    )


def of_sample(values: Tensor) -> int:
    return zlib.crc32(values.contiguous().numpy().tobytes())


def _hashed(side: range, mixer: int, place: torch.device) -> Tensor:
    """Return a hash of each index, which is odd so that no change of a single value is lost."""
    mixed = torch.arange(side.start + 1, side.stop + 1, device=place) * mixer
    return (mixed ^ (mixed >> 29)) * mixer | 1
