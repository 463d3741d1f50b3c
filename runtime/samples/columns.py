"""Compresses samples and tables of integers for the way to the workers, to a few bytes a row."""

import pickle
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from realplan.runtime.samples.sample import NoiseKey, Sample

Integers = NDArray[np.int64]
# Each column's least value, how many bytes a value's distance from that takes, and those bytes.
CompressedTable = tuple[tuple[int, ...], int, bytes]
NO_TABLE: CompressedTable = (), 1, b""

# A smaller table would gain too little to pay for starting zlib.
_LEAST_ZIPPED_ROWS = 512
# A sample's fields up to its noise key are integers.
_INTEGER_FIELDS = Sample._fields.index("noise_key")


def compress_table(columns: ArrayLike) -> CompressedTable:
    """Compress columns of integers. All first bytes go first, and so on, which puts the bytes that agree together."""
    if not (table := np.asarray(columns, np.int64)).size:
        return NO_TABLE
    least = table.min(axis=1)
    distances = np.ascontiguousarray(table - least[:, None], "<u8")
    width = int(distances.max()).bit_length() // 8 + 1
    planes = distances.view(np.uint8).reshape(-1, 8)[:, :width].tobytes("F")
    level = zlib.Z_BEST_SPEED if table.shape[1] >= _LEAST_ZIPPED_ROWS else zlib.Z_NO_COMPRESSION
    return tuple(least.tolist()), width, zlib.compress(planes, level)


def expand_table(table: CompressedTable) -> list[list[int]]:
    if table == NO_TABLE:
        return []
    least, width, content = table
    planes = np.frombuffer(zlib.decompress(content), np.uint8).reshape(width, len(least), -1)
    distances = sum(plane.astype(np.int64) << 8 * place for place, plane in enumerate(planes))
    return list((np.array(least)[:, None] + distances).tolist())


def compress_samples(samples: Sequence[Sample]) -> tuple[CompressedTable, bytes]:
    if not samples:
        return NO_TABLE, b""
    fields: list[Any] = list(zip(*samples, strict=True))
    noise_keys, *others = fields[_INTEGER_FIELDS:]
    integers = np.array([*fields[:_INTEGER_FIELDS], *zip(*noise_keys, strict=True)])
    # In the order of the ids, groups and slots count up with them, and take next to no room.
    places = np.argsort(integers[0])
    table = np.vstack([places, integers[:, places]])
    return compress_table(table), zlib.compress(pickle.dumps(others), zlib.Z_BEST_SPEED)


def expand_samples(integers: CompressedTable, others: bytes) -> list[Sample]:
    if integers == NO_TABLE:
        return []
    _, *fields, steps, slots = zip(*sorted(zip(*expand_table(integers), strict=True)), strict=True)
    rows = zip(*fields, map(NoiseKey, steps, slots), *pickle.loads(zlib.decompress(others)), strict=True)
    return list(map(Sample._make, rows))
