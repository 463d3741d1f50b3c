"""`--verify`: checksums of what was sent and of what arrived, which do not rely on how it was cut or routed."""

import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

import torch
from torch import Tensor

from realplan.planner.program.sharding.shard_map import Box
from realplan.runtime.protocol import Checksums

_VALUES_AT_ONCE = 2**20
_MODULUS = 2**64
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


def of_box(values: Tensor, box: Box) -> int:
    """Each value's bits times a hash of its place in the logical tensor, summed. So the parts add up to the whole."""
    rows, columns = (
        _hashed(side, mixer, values.device) for side, mixer in zip((*box, range(1)), _MIXERS, strict=False)
    )
    bits = values.view(torch.int32 if values.itemsize == 4 else torch.int16).reshape(len(rows), len(columns))
    height = max(1, _VALUES_AT_ONCE // len(columns))
    blocks = zip(bits.split(height), rows.split(height), strict=True)
    return sum(int(((block.long() * columns).sum(dim=1) * own).sum()) for block, own in blocks) % _MODULUS


def of_sample(values: Tensor) -> int:
    return zlib.crc32(values.contiguous().numpy().tobytes())


def _hashed(side: range, mixer: int, place: torch.device) -> Tensor:
    """Odd, so that no change of a single value is lost."""
    mixed = torch.arange(side.start + 1, side.stop + 1, device=place) * mixer
    return (mixed ^ (mixed >> 29)) * mixer | 1


def mismatches(reports: Mapping[int, Checksums]) -> Iterator[tuple[str, set[int]]]:
    """From each device's checksums: what differs, and the devices that received it."""
    sent: dict[str, dict[Hashable, set[int]]] = defaultdict(lambda: defaultdict(set))
    received: dict[str, dict[Hashable, set[int]]] = defaultdict(lambda: defaultdict(set))
    for report in reports.values():
        for side, own in ((sent, report.sent), (received, report.received)):
            for (name, part), checksum in own.items():
                side[name][part].add(checksum)
    for name in sent | received:
        sides = [list(side[name].values()) for side in (sent, received)]
        copies_agree = all(len(checksums) == 1 for side in sides for checksums in side)
        if not copies_agree or len({sum(map(min, side)) % _MODULUS for side in sides}) > 1:
            yield name, {device for device, report in reports.items() if any(name == n for n, _ in report.received)}
