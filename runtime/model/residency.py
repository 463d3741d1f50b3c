"""Takes tensors off the device and brings them back, by resizing their storage so that every view stays valid."""

from collections.abc import Iterable

import torch
from torch import Tensor

from realplan.runtime.device.device import Device


class Residency:
    """Moves one part of one copy. Its host buffers are kept, since pinning memory is slow."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._released: list[tuple[torch.UntypedStorage, int]] = []
        self._on_host: dict[int, Tensor] = {}

    def write_back(self, tensors: Iterable[Tensor], frozen: Iterable[Tensor] = ()) -> None:
        """Copy the tensors to host memory. Those that are `frozen` are copied only the first time."""
        unchanged = set(map(id, _storages(frozen)))
        for index, storage in enumerate(_storages(tensors)):
            if index not in self._on_host:
                self._on_host[index] = self._device.host_buffer(storage.nbytes())
            elif id(storage) in unchanged:
                continue
            self._on_host[index].copy_(_as_bytes(storage), non_blocking=True)
        self._device.synchronize()

    def release(self, tensors: Iterable[Tensor]) -> None:
        self._released = [(storage, storage.nbytes()) for storage in _storages(tensors)]
        for storage, _ in self._released:
            storage.resize_(0)

    def on_host(self, flat: Tensor) -> Tensor | None:
        """Return the values of a flat tensor whose storage is released, if they were written back."""
        for index, (storage, _) in enumerate(self._released):
            if storage is flat.untyped_storage() and index in self._on_host:
                return self._on_host[index].view(flat.dtype).narrow(0, flat.storage_offset(), len(flat))
        return None

    def restore(self) -> None:
        """Bring the storage back. What was never written back returns uninitialised."""
        for index, (storage, size_bytes) in enumerate(self._released):
            storage.resize_(size_bytes)
            if index in self._on_host:
                _as_bytes(storage).copy_(self._on_host[index], non_blocking=True)
        self._released = []


def _storages(tensors: Iterable[Tensor]) -> list[torch.UntypedStorage]:
    return list({id(tensor.untyped_storage()): tensor.untyped_storage() for tensor in tensors}.values())


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
