"""Imports a job's environment class or tools, and fits a row or a model's arguments to their signatures."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from realplan.planner.errors import InputError
from realplan.runtime.user.arguments import accepted_by
from realplan.runtime.user.imports import import_function

_METHODS = "reset(self, **row) and step(self, text)"


def import_class(reference: str, code: bytes | None = None) -> Any:
    """Import an environment's class, and check its methods without making one."""
    found: Any = import_function(reference, code, kind="class")
    if not inspect.isclass(found):
        raise InputError(f"{reference}: is not a class; name one with {_METHODS}, or list functions under `tools`")
    for name in ("reset", "step"):
        if not callable(getattr(found, name, None)):
            raise InputError(f"{reference}: has no method '{name}'; an environment has {_METHODS}")
    for problem, signature, arguments in (
        ("is made without arguments, and gets its row in reset", inspect.signature(found), ()),
        ("step gets only the turn's text", _method_signature(found, "step"), ("",)),
    ):
        try:
            signature.bind(*arguments)
        except TypeError as error:
            raise InputError(f"{reference}: {problem}: {error}") from None
    return found


def reset_arguments(environment_class: Any, row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that `reset` names, or all of them for `**row`. Raises TypeError if it needs others."""
    signature = _method_signature(environment_class, "reset")
    arguments = accepted_by(signature, row)
    signature.bind(**arguments)
    return arguments


class Tool:
    """Holds a function that a model may call."""

    def __init__(self, reference: str, code: bytes | None = None) -> None:
        self.function: Callable[..., Any] = import_function(reference, code)
        if not inspect.isroutine(inspect.unwrap(self.function)):
            raise InputError(f"{reference}: is not a function; an environment's class goes under `class`")
        try:
            self._signature, hints = inspect.signature(self.function), get_type_hints(self.function)
        except (NameError, ValueError) as error:
            raise InputError(f"{reference}: its signature cannot be read ({error})") from None
        for name, parameter in self._signature.parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise InputError(f"{reference}: a model gives each argument by its name, which '{name}' cannot take")
        config = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
        self._types = {name: TypeAdapter(hints.get(name, Any), config=config) for name in self._signature.parameters}

    def arguments(self, written: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's arguments in the types of the function's hints. Raises TypeError, in words for the model."""
        self._signature.bind(**written)
        return {name: self._converted(name, value) for name, value in written.items()}

    def _converted(self, name: str, value: Any) -> Any:
        try:
            return self._types[name].validate_python(value)
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
        try:  # Some formats write every value as text, a list too.
            return self._types[name].validate_json(value)
        except ValidationError:
            raise TypeError(f"argument '{name}': {problem}") from None


def _method_signature(owner: Any, name: str) -> inspect.Signature:
    """Return a method's signature as an instance has it."""
    signature = inspect.signature(getattr(owner, name))
    if isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod):
        return signature
    return signature.replace(parameters=list(signature.parameters.values())[1:])
