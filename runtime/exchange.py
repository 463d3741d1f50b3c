"""Point-to-point transfers between any devices, through two buckets of bounded size.

Pairs go in order of the exclusive or of their numbers, which matches devices two by two, and a pair's buckets in turn.
That order is the same on every device, so the exchange cannot deadlock even though each round blocks.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.program.limits import BUCKET_BYTES
from realplan.runtime.device import Device

# For each peer, tensors on the device or the host. Both ends list the same sizes in the same order.
Parcels = Mapping[int, Sequence[Tensor]]

_ALIGNMENT = 8


@dataclass(frozen=True)
class Exchange:
    device: Device
    group: dist.ProcessGroup
    bucket_bytes: int = BUCKET_BYTES

    def complete(self, sends: Parcels, receives: Parcels) -> None:
        for _ in self.rounds(sends, receives):
            pass

    def rounds(self, sends: Parcels, receives: Parcels) -> Iterator[None]:
        """Yields while each round is in flight. What a device sends to itself is copied in place."""
        me = self.device.index
        for source, target in zip(sends.get(me, ()), receives.get(me, ()), strict=True):
            target.copy_(source)
        for peer in sorted({*sends, *receives} - {me}, key=lambda peer: peer ^ me):
            buckets = self._buckets(sends.get(peer, ())), self._buckets(receives.get(peer, ()))
            for outgoing, incoming in zip_longest(*buckets):
                yield from self._round(peer, outgoing, incoming)

    def _round(self, peer: int, outgoing: list[Tensor] | None, incoming: list[Tensor] | None) -> Iterator[None]:
        operations = []
        arrived: list[Tensor] = []
        if outgoing:
            bucket, places = self._lay_out(outgoing)
            for place, tensor in zip(places, outgoing, strict=True):
                place.copy_(tensor)
            operations.append(dist.P2POp(dist.isend, bucket, peer, self.group))
        if incoming:
            bucket, arrived = self._lay_out(incoming)
            operations.append(dist.P2POp(dist.irecv, bucket, peer, self.group))
        requests = dist.batch_isend_irecv(operations)
        yield
        for request in requests:
            request.wait()
        for tensor, place in zip(incoming or (), arrived, strict=True):
            tensor.copy_(place)

    def _buckets(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """A tensor that is too large is split by rows."""
        bucket: list[Tensor] = []
        filled = 0
        for tensor in tensors:
            for part in tensor.split(max(1, self.bucket_bytes // tensor[0].nbytes)):
                if bucket and filled + _padded(part) > self.bucket_bytes:
                    yield bucket
                    bucket, filled = [], 0
                bucket.append(part)
                filled += _padded(part)
        if bucket:
            yield bucket

    def _lay_out(self, tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """A bucket, and a view of it in the shape of each tensor."""
        sizes = [_padded(tensor) for tensor in tensors]
        bucket = torch.empty(sum(sizes), dtype=torch.uint8, device=self.device.place)
        places = zip(bucket.split(sizes), tensors, strict=True)
        return bucket, [place[: tensor.nbytes].view(tensor.dtype).view(tensor.shape) for place, tensor in places]


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
