"""Gives what all sections of a file share: strictness, common value types, and errors in plain words."""

import errno
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializationInfo,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from realplan.planner.errors import InputError, suggest
from realplan.planner.io.documents import Document
from realplan.planner.io.files import likely_cause

T = TypeVar("T")

# What the file should hold, for the errors that pydantic words in Python's terms.
_EXPECTED = {
    **dict.fromkeys(("model_type", "dict_type"), "keys and values"),
    **dict.fromkeys(("tuple_type", "list_type"), "a list, as in [a, b]"),
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    "string_type": "text",
    "path_type": "a path",
}


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def absolute(path: Path | str, info: ValidationInfo) -> Path:
    """Resolve a path against the folder of the file that names it."""
    folder: Path = info.context["folder"] if info.context else Path.cwd()
    return Path(os.path.normpath(folder / os.path.expanduser(path)))  # noqa: PTH111 (Path's raises on a bad user)


def _nameable(path: Path) -> Path:
    """Refuse a path that cannot be asked for. The file need not exist yet."""
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise ValueError("is too long for a path") from None
    return path


def relative(path: Path, info: SerializationInfo) -> str:
    """Rebase a path onto the folder of the file being written, unless it is to stay as another machine has it."""
    if not info.context or (info.context.get("is_foreign") and _is_elsewhere(path, info.context["folder"])):
        return str(path)
    return os.path.relpath(path, info.context["folder"])


def _is_elsewhere(path: Path, folder: Path) -> bool:
    return not (path.is_relative_to(folder) or os.path.exists(path))  # noqa: PTH110 (Path's raises)


def supported_format(newest: int) -> AfterValidator:
    def check(version: int) -> int:
        if version > newest:
            raise ValueError(f"format {version} was written by a newer realplan; this one reads up to {newest}")
        return version

    return AfterValidator(check)


Integer = Annotated[int, BeforeValidator(_not_a_boolean)]
Number = Annotated[float, BeforeValidator(_not_a_boolean)]
Count = Annotated[Integer, Field(ge=1, le=2**31)]
CountOrZero = Annotated[Integer, Field(ge=0, le=2**31)]
Positive = Annotated[Number, Field(gt=0, le=1e9)]
NonNegative = Annotated[Number, Field(ge=0, le=1e9)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
AnyCase = Annotated[T, BeforeValidator(_lower_case)]
FilePath = Annotated[Path, AfterValidator(absolute), AfterValidator(_nameable), PlainSerializer(relative)]


class Section(BaseModel):
    """Holds an immutable group of keys, and refuses any others."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: Any, info: ValidationInfo) -> Any:
        value = cls.expand(value, info)
        if isinstance(value, Mapping):
            for key in value:
                if key not in cls.file_keys():
                    cls._check_format(value)
                    raise ValueError(f"unknown key '{key}'; {cls._nearest_to(str(key))}")
        return value

    @classmethod
    @cache
    def file_keys(cls) -> tuple[str, ...]:
        """Return the keys as a file spells them, which differs from a field's name for a keyword of Python."""
        return tuple(field.alias or name for name, field in cls.model_fields.items())

    @classmethod
    def _nearest_to(cls, key: str) -> str:
        """Suggest a key for an unknown one. A key that belongs one level down is likelier than a misspelling."""
        for name, field in cls.model_fields.items():
            for kind in (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, Section) and key in kind.file_keys():
                    return f"did you mean '{name}.{key}'?"
        return suggest(key, cls.file_keys())

    @classmethod
    def _check_format(cls, value: Mapping[str, Any]) -> None:
        """Check the format first. A newer format explains an unknown key better than a misspelling does."""
        if "format" in cls.model_fields and isinstance(value.get("format"), int):
            TypeAdapter(cls.model_fields["format"].rebuild_annotation()).validate_python(value["format"])

    @classmethod
    def expand(cls, value: Any, info: ValidationInfo) -> Any:
        """Rewrite the short ways of giving this section as its keys."""
        if cls.shorthand and not isinstance(value, Mapping | cls):
            return {cls.shorthand: value}
        return value

    @classmethod
    def parse(cls, document: Any, origin: str, folder: Path | None = None) -> Self:
        """Validate a document. `origin` opens each message, and paths are relative to `folder`."""
        try:
            return cls.model_validate(document, context={"folder": (folder or Path.cwd()).resolve()})
        except ValidationError as error:
            raise InputError(f"{origin}: {describe_error(error)}") from None

    @property
    def given(self) -> Document:
        """Return the keys that were given, without those that took their defaults."""
        spelled = dict(zip(type(self).model_fields, self.file_keys(), strict=True))
        return {spelled.get(key, key): value for key, value in self if key in self.model_fields_set}

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy without this section's cached properties, which pydantic would keep although keys change."""
        copied = super().model_copy(update=update, deep=deep)
        for cached in vars(self).keys() - type(self).model_fields.keys():
            del vars(copied)[cached]
        return copied

    def to_document(self, folder: Path, *, exclude_defaults: bool = False) -> Document:
        context = {"folder": folder.resolve()}
        return self.model_dump(mode="json", exclude_none=True, exclude_defaults=exclude_defaults, context=context)

    def to_given_document(self, folder: Path) -> Document:
        """Return only the keys that were given. The path of a file that is not on this machine stays absolute."""
        context = {"folder": folder.resolve(), "is_foreign": True}
        return self.model_dump(mode="json", exclude_none=True, exclude_unset=True, context=context)


def describe_error(failure: ValidationError) -> str:
    """Describe the first problem, as `key: what is wrong`."""
    error = failure.errors()[0]
    key = ".".join(str(part) for part in error["loc"])
    if error["type"] == "value_error":
        problem = str(error["ctx"]["error"])
    elif error["type"] == "missing":
        problem = "is missing; add it"
    elif expected := _EXPECTED.get(error["type"]):
        found = "nothing" if error["input"] is None else f"{error['input']!r:.60}"
        problem = f"expected {expected}, not {found}"
        if isinstance(text := error["input"], str) and text.strip():
            problem += likely_cause(text)
    else:
        problem = f"{error['msg'].replace('Input should', 'must')}, not {error['input']!r:.60}"
    return f"{key}: {problem}" if key else problem
