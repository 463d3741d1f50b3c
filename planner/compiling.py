"""Says how the planner's inner loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Nothing compiled allocates, so reference counting is off.
_FLAGS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def compiled(function: Function) -> Function:
    return cast(Function, numba.njit(cache=True, **_FLAGS)(function))


def inlined(function: Function) -> Function:
    """Compile a function that only compiled code calls. A call would copy every table's descriptor."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_FLAGS)(function))
