"""Compresses samples and tables of integers for the way to the workers, to a few bytes a row."""

import pickle
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from realplan.runtime.samples.sample import NoiseKey, Sample

Integers = NDArray[np.int64]

_DTYPE = np.dtype("<i8")
_FASTEST = 1
# A sample's fields up to its noise key are integers.
_INTEGER_FIELDS = Sample._fields.index("noise_key")


def compress_table(columns: ArrayLike) -> bytes:
    """Compress columns of integers. Their first bytes go first, and so on, which puts the bytes that agree together."""
    return zlib.compress(np.ascontiguousarray(columns, _DTYPE).view(np.uint8).reshape(-1, 8).tobytes("F"), _FASTEST)


def expand_table(content: bytes, columns: int) -> list[list[int]]:
    planes = np.frombuffer(zlib.decompress(content), np.uint8).reshape(8, -1)
    table: list[list[int]] = np.frombuffer(planes.tobytes("F"), _DTYPE).reshape(columns, -1).tolist()
    return table


def compress_samples(samples: Sequence[Sample]) -> tuple[bytes, bytes]:
    fields: list[Any] = list(zip(*samples, strict=True)) or [()] * len(Sample._fields)
    noise_keys, *others = fields[_INTEGER_FIELDS:]
    integers = [*fields[:_INTEGER_FIELDS], *zip(*noise_keys, strict=True)]
    return compress_table(integers), zlib.compress(pickle.dumps(others), _FASTEST)


def expand_samples(integers: bytes, others: bytes) -> list[Sample]:
    *fields, steps, slots = expand_table(integers, _INTEGER_FIELDS + len(NoiseKey._fields))
    rows = zip(*fields, map(NoiseKey, steps, slots), *pickle.loads(zlib.decompress(others)), strict=True)
    return list(map(Sample._make, rows))
