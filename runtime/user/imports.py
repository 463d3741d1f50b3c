"""Imports the functions that a job names as FILE.py:NAME. Only a run does this."""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from realplan.planner.errors import InputError, suggest


def import_function(reference: str, parameters: Sequence[str] | None = None) -> Callable[..., Any]:
    """Import a function. With `parameters`, the function must accept that many arguments by position."""
    file, _, name = reference.rpartition(":")
    members = vars(_import(Path(file), name))
    functions: dict[str, Callable[..., Any]] = {key: value for key, value in members.items() if callable(value)}
    if name not in functions:
        hint = f"; {suggest(name, functions)}" if functions else ""
        raise InputError(f"{file}: defines no function '{name}'{hint}")
    if parameters is not None:
        try:
            inspect.signature(functions[name]).bind(*parameters)
        except TypeError:
            raise InputError(f"{reference}: must take ({', '.join(parameters)})") from None
    return functions[name]


def _import(file: Path, function: str) -> ModuleType:
    """Import a file once for all its functions, and again if it has been edited since."""
    try:
        source = file.read_bytes()
    except OSError as error:
        raise InputError(
            f"{file}: cannot be read ({error.strerror}); the job names its function '{function}'"
        ) from None
    name = f"realplan_user_{hashlib.blake2b(bytes(file) + source, digest_size=8).hexdigest()}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # It may import its neighbours.
    try:
        exec(compile(source, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"{file}: cannot be imported ({type(error).__name__}: {error})") from None
    return module
