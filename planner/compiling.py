"""Says how the planner's inner loops are compiled."""

import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# Nothing compiled allocates, so reference counting is off.
_FLAGS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def compiled(function: Function) -> Function:
    """Compile a function at its first call, and keep the result for later processes wherever that is possible."""
    cached = numba.njit(cache=True, **_FLAGS)
    # numba raises RuntimeError if it can write neither beside the source nor in the home folder.
    with suppress(RuntimeError):
        return cast(Function, cached(function))
    with suppress(OSError, RuntimeError), _caching_in(_private_folder()):
        return cast(Function, cached(function))
    return cast(Function, numba.njit(**_FLAGS)(function))


def inlined(function: Function) -> Function:
    """Compile a function that only compiled code calls. A call would copy every table's descriptor."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_FLAGS)(function))


def _private_folder() -> Path:
    """Return this user's folder among the temporary files. A cache holds code, so nobody else may write there."""
    folder = Path(tempfile.gettempdir(), f"realplan-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(folder)
    return folder


@contextmanager
def _caching_in(folder: Path) -> Iterator[None]:
    earlier, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        yield
    finally:
        numba.config.CACHE_DIR = earlier
