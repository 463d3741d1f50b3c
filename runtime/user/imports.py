"""Imports the functions that a job names as FILE.py:NAME or MODULE:NAME. Only a run does this."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from realplan.planner.errors import InputError, suggest
from realplan.planner.spec.functions import file_of, name_of


def import_function(reference: str, code: bytes | None = None, kind: str = "function") -> Callable[..., Any]:
    """Import a function or a class. `code` is what its file held at an earlier time."""
    source, _, name = reference.rpartition(":")
    file = file_of(reference)
    module = _import_file(file, code or _read(file, name)) if file else _import_module(source, name)
    # A package may import a member only once it is asked for, as trl.rewards does.
    with _importing(source):
        function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        members = vars(module)
        names = {key for key, value in members.items() if callable(value)}.union(members.get("__all__", ()))
        hint = f"; {suggest(name, sorted(names))}" if names else ""
        raise InputError(f"{source}: defines no {kind} '{name}'{hint}")
    return function


def code_of(reference: str) -> bytes | None:
    """Return what a function's file holds now, or None for a function of an installed module."""
    file = file_of(reference)
    return _read(file, name_of(reference)) if file else None


@contextmanager
def _importing(source: Path | str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{source}: cannot be imported ({type(error).__name__}: {error})") from None


def _import_module(module: str, function: str) -> ModuleType:
    with _importing(module):
        if importlib.util.find_spec(module.partition(".")[0]):
            return importlib.import_module(module)
    as_file = f"{module.replace('.', '/')}.py:{function}"
    raise InputError(f"{module}: is not installed; install it on every node, or name a file, as in {as_file}")


def _read(file: Path, function: str) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InputError(
            f"{file}: cannot be read ({error.strerror}); the job names its function '{function}'"
        ) from None


def _import_file(file: Path, code: bytes) -> ModuleType:
    """Import a file once for all its functions, and again if it has been edited since."""
    name = f"realplan_user_{hashlib.blake2b(bytes(file) + code, digest_size=8).hexdigest()}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # It may import its neighbours.
    try:
        with _importing(file):
            exec(compile(code, file, "exec"), vars(module))
    except InputError:
        del sys.modules[name]
        raise
    return module
