"""Keeps what the user's code sets in torch, as with `torch.set_grad_enabled(False)`, from reaching the training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # It has been set only through `fp32_precision`, which replaces this.
        return "highest"


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)  # Any but None slows every operation.


_BACKENDS = torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
# How to read and to write each setting. Writing one may change those after it.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, _set_default_device),
    (torch.get_num_threads, torch.set_num_threads),
    (_matmul_precision, torch.set_float32_matmul_precision),
    *(
        (partial(getattr, backend, "fp32_precision"), partial(setattr, backend, "fp32_precision"))
        for backend in _BACKENDS
    ),
]


class TorchSettings:
    """Holds the process-wide settings that some of the user's code has made, which apply only while that code runs."""

    def __init__(self) -> None:
        self._values: list[Any] | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        ours = _read()
        _write(self._values or ours)
        try:
            yield
        finally:
            self._values = _read()
            _write(ours)


def _read() -> list[Any]:
    return [read() for read, _ in _SETTINGS]


def _write(values: list[Any]) -> None:
    for (read, write), value in zip(_SETTINGS, values, strict=True):
        if read() != value:
            write(value)
