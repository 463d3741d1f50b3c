"""Makes point-to-point transfers between any devices, through two buckets of bounded size.

Pairs go in order of the exclusive or of their numbers, which matches devices two by two, and a pair's buckets in turn.
That order is the same on every device, so the exchange cannot deadlock even though each round blocks.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.program.limits import BUCKET_BYTES
from realplan.runtime.device.device import Device

# For each peer, tensors on the device or the host. Both ends list the same sizes in the same order.
Parcels = Mapping[int, Sequence[Tensor]]

_ALIGNMENT = 8
# A tensor of this size is worth a message of its own, which can go from or to its place without a copy.
_OWN_MESSAGE_BYTES = 128 * 1024


@dataclass(frozen=True)
class Exchange:
    device: Device
    group: dist.ProcessGroup
    bucket_bytes: int = BUCKET_BYTES
    # The pairs of a sender and a receiver that NCCL has connected.
    _connected: set[tuple[int, int]] = field(default_factory=set)

    def complete(self, sends: Parcels, receives: Parcels) -> None:
        self.prepare(sends, receives)()

    def prepare(self, sends: Parcels, receives: Parcels) -> Callable[[], None]:
        """Allocate the buckets, and return the work. What a device sends to itself is copied in place."""
        me = self.device.index
        pairs = {(me, peer) for peer in sends} | {(peer, me) for peer in receives}
        if not pairs - {(me, me)} <= self._connected:
            # Assignments follow the lengths, so any step can meet a new peer, for which NCCL needs free memory.
            self.device.release_cache()
            self._connected.update(pairs)
        rounds = [
            (peer, outgoing, incoming)
            for peer in sorted({*sends, *receives} - {me}, key=lambda peer: peer ^ me)
            for outgoing, incoming in zip_longest(
                self._loads(sends.get(peer, ())), self._loads(receives.get(peer, ())), fillvalue=list[Tensor]()
            )
        ]
        outbox = _Bucket([outgoing for _, outgoing, _ in rounds], self.device.place)
        inbox = _Bucket([incoming for _, _, incoming in rounds], self.device.place)

        def work() -> None:
            for source, target in zip(sends.get(me, ()), receives.get(me, ()), strict=True):
                target.copy_(source)
            for peer, outgoing, incoming in rounds:
                self._round(peer, outbox.lay_out(outgoing), inbox.lay_out(incoming))

        return work

    def _round(self, peer: int, outgoing: "_Messages", incoming: "_Messages") -> None:
        for tensor, place in outgoing.staged:
            place.copy_(tensor)
        operations = [dist.P2POp(dist.irecv, buffer, peer, self.group) for buffer in incoming.buffers]
        operations += [dist.P2POp(dist.isend, buffer, peer, self.group) for buffer in outgoing.buffers]
        for request in dist.batch_isend_irecv(operations):
            request.wait()
        for tensor, place in incoming.staged:
            tensor.copy_(place)
        # Rounds queued far ahead on a GPU would hold up the kernels of a call beside them.
        self.device.synchronize()

    def _loads(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        """Yield what goes in each round. A tensor that is too large is split by rows."""
        load: list[Tensor] = []
        filled = 0
        for tensor in tensors:
            rows = max(1, self.bucket_bytes * len(tensor) // tensor.nbytes)
            for part in tensor.split(rows) if rows < len(tensor) else [tensor]:
                if load and filled + _padded(part) > self.bucket_bytes:
                    yield load
                    load, filled = [], 0
                load.append(part)
                filled += _padded(part)
        if load:
            yield load


class _Messages(NamedTuple):
    buffers: list[Tensor]
    # Tensors that pass through the bucket, each with its place there.
    staged: list[tuple[Tensor, Tensor]]


class _Bucket:
    """Lays out one round's messages.

    The messages follow from the sizes alone, so both ends agree on them. Each end decides what it has to stage.
    """

    def __init__(self, loads: list[list[Tensor]], place: torch.device) -> None:
        self._place = place
        needs = (sum(_padded(tensor) for tensor in load if not self._goes_directly(tensor)) for load in loads)
        self._bytes = torch.empty(max(needs, default=0), dtype=torch.uint8, device=place)

    def lay_out(self, load: list[Tensor]) -> _Messages:
        small = [tensor for tensor in load if tensor.nbytes < _OWN_MESSAGE_BYTES]
        large = [tensor for tensor in load if tensor.nbytes >= _OWN_MESSAGE_BYTES]
        messages, filled = _Messages([self._bytes[: sum(map(_padded, small))]] if small else [], []), 0
        for index, tensor in enumerate(small + large):
            place = tensor
            if not self._goes_directly(tensor):
                place = self._bytes[filled : filled + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                messages.staged.append((tensor, place))
                filled += _padded(tensor)
            if index >= len(small):
                messages.buffers.append(place)
        return messages

    def _goes_directly(self, tensor: Tensor) -> bool:
        return tensor.nbytes >= _OWN_MESSAGE_BYTES and tensor.device == self._place and tensor.is_contiguous()


def _padded(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
