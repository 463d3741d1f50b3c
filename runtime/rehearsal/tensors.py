"""Runs torch's operations on meta tensors, and counts the bytes that those would hold on a device."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

META = torch.device("meta")

aten = torch.ops.aten
# They change their arguments' values and return nothing new, and some versions of torch cannot run them on meta.
_UNCHECKED = {aten._fused_adamw_.default, aten.addmm.dtype_out, aten.copy_.default}
# These return their argument's storage, though their schemas do not say so.
_UNDECLARED_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes}

Kind = Literal["view", "in place", "new"]


class MetaTensors(TorchDispatchMode):
    """Counts the bytes of live meta tensors.

    Whatever the host reads from the device is 1. Collectives go to `on_collective`.

    torch works out most shapes on meta in slow Python, so each operation does that once for the same arguments.
    """

    def __init__(self, on_collective: Callable[[OpOverload, tuple[Any, ...]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live_bytes = self.peak_bytes = 0
        self._on_collective = on_collective
        self._sizes: dict[int, int] = {}
        self._results: dict[Hashable, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skip the guard against compiling, which would take a third of the time."""
        return False

    def count(self, storage: torch.UntypedStorage) -> None:
        """Take note of a storage that is new, or has a new size."""
        key, size_bytes = storage._cdata, storage.nbytes()
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key).atexit = False
        self.live_bytes += size_bytes - self._sizes.get(key, 0)
        self._sizes[key], self.peak_bytes = size_bytes, max(self.peak_bytes, self.live_bytes)

    def _forget(self, key: int) -> None:
        self.live_bytes -= self._sizes.pop(key)

    def __torch_dispatch__(self, operation: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, _kind_of(operation)
        if operation.namespace == "c10d":
            return self._on_collective(operation, args)
        if kind == "view":
            return operation(*args, **kwargs)
        if not (kwargs.get("device") == META or any(tensor.is_meta for tensor in tensors_in(args))):
            return operation(*args, **kwargs)
        if operation is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if operation is aten._to_copy.default and kwargs.get("device", META) != META:
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        key = operation, _signature(args), _signature(list(kwargs.items()))
        if kind == "in place":
            if key not in self._results and operation not in _UNCHECKED:
                self._results[key] = operation(*args, **kwargs) is None
            return _written(operation, args, kwargs) if operation._schema.returns else None
        if key not in self._results:
            self._results[key] = _signature(operation(*args, **kwargs))
        result = self._allocate(self._results[key])
        if scratch_bytes := _scratch_bytes(operation, args):
            self.peak_bytes = max(self.peak_bytes, self.live_bytes + scratch_bytes)
        return result

    def _allocate(self, signature: Any) -> Any:
        if type(signature) is not _Layout:
            return tuple(map(self._allocate, signature)) if isinstance(signature, tuple) else signature
        tensor = torch.empty_strided(*signature[:2], dtype=signature[2], device=META)
        self.count(tensor.untyped_storage())
        return tensor


class _Layout(tuple[Any, ...]):
    """Holds a tensor's shape, strides and dtype."""


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Layout((value.shape, value.stride(), value.dtype))
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    # 1 and 1.0 are equal, and give results of different dtypes.
    return repr(value) if isinstance(value, float) else value


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


@cache
def _kind_of(operation: OpOverload) -> Kind:
    if operation.is_view or torch.Tag.inplace_view in operation.tags or operation.overloadpacket in _UNDECLARED_VIEWS:
        return "view"
    return "in place" if operation._schema.is_mutable else "new"


def _written(operation: OpOverload, args: Any, kwargs: Any) -> Tensor:
    outputs = [kwargs[argument.name] for argument in operation._schema.arguments if argument.is_out]
    written: Tensor = outputs[0] if outputs else args[0]
    return written


def _scratch_bytes(operation: OpOverload, args: Any) -> int:
    """Return an operation's temporary memory.

    FlashAttention's backward pass sums the queries' gradient in fp32, and has one of k and v for each query head.
    """
    if operation._opname != "_varlen_attn_backward":
        return 0
    query, key, sequences = args[1], args[2], len(args[6]) - 1
    padded_tokens = len(query) + 128 * sequences
    return int(padded_tokens * query.shape[1:].numel() * 4 + 2 * query.nbytes * (query.shape != key.shape))
