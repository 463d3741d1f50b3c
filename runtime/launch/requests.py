"""Describes a call that the controller asks workers to make, in a form that a type checker can follow.

The controller must not import Megatron, and so cannot name the functions that do the work. It names a method of an
abstract `Service` instead, as in `remote(WorkerApi.execute, bound)`, and each worker calls its own implementation.
"""

import math
import pickle
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")

# Opens an urgent request. No pickle begins with it.
URGENT = b"!"


class Service:
    """Lists a set of abstract methods that workers answer."""

    # The subclass that each worker builds from its `Process`, as MODULE:CLASS.
    implementation: ClassVar[str]

    @classmethod
    def module(cls) -> str:
        """Return the module of the implementation, which workers can import while they start."""
        return cls.implementation.partition(":")[0]


@dataclass(frozen=True)
class RemoteCall(Generic[Answer]):
    function: Callable[..., Answer]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def service(self) -> type[Service] | None:
        """Return the service whose method this calls, if it is not a plain function."""
        owner = self.function.__qualname__.rpartition(".")[0]
        return pkgutil.resolve_name(f"{self.function.__module__}:{owner}") if owner else None


def remote(
    function: Callable[Concatenate[Any, Arguments], Answer], *arguments: Arguments.args, **keywords: Arguments.kwargs
) -> RemoteCall[Answer]:
    """Describe a call of a service's method, or of a plain function that takes the worker's `Process` first."""
    return RemoteCall(function, arguments, keywords)


@dataclass(frozen=True)
class Request(Generic[Answer]):
    """Carries a remote call, with what to say if it fails and how long it may take."""

    call: RemoteCall[Answer]
    # Completes "device 3 failed ...".
    label: str = "while starting"
    # Counted from when all its devices have reached it.
    limit_s: float = math.inf

    def to_bytes(self) -> bytes:
        return pickle.dumps(self)
