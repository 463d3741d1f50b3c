"""Defines the `data` section of a job: where the rows come from, and how they are read."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    PlainSerializer,
    PrivateAttr,
    SerializationInfo,
    TypeAdapter,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from realplan.planner.io.section import AnyCase, FilePath, Section, absolute, relative

_FILE, _FILES = TypeAdapter(FilePath), TypeAdapter(tuple[FilePath, ...])


def _hub_id_or_folder(hub: str, info: ValidationInfo) -> str:
    if hub.startswith((".", "/", "~")):
        return str(absolute(hub, info))
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", hub):
        raise ValueError(f"expected a hub id, as in openai/gsm8k, or a folder, as in ./gsm8k, not {hub!r:.60}")
    return hub


def _relative_if_folder(hub: str, info: SerializationInfo) -> str:
    written = relative(Path(hub), info) if hub.startswith("/") else hub
    return written if written == hub or written.startswith(".") else f"./{written}"


HubId = Annotated[str, AfterValidator(_hub_id_or_folder), PlainSerializer(_relative_if_folder)]


class Data(Section):
    shorthand = "path"
    # The keys that say where the rows are. The others say how to read them, which held-out data inherits.
    location: ClassVar[tuple[str, ...]] = ("path", "hub", "name", "split", "revision")

    path: FilePath | tuple[FilePath, ...] | None = None
    hub: HubId | None = None
    name: str | None = None
    split: str | None = None
    revision: str | None = None
    prompt_key: str | None = None
    answer_key: str | None = None
    chosen_key: str | None = None
    rejected_key: str | None = None
    ignore_columns: tuple[str, ...] | None = None
    train_on: AnyCase[Literal["last_turn", "all_turns"]] | None = None
    as_messages: bool = False
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    overlong: AnyCase[Literal["drop", "cut", "error"]] = "drop"
    _download: Path | None = PrivateAttr(None)

    @field_validator("path", mode="wrap")
    @classmethod
    def _one_file_or_several(cls, value: Any, _: Any, info: ValidationInfo) -> Any:
        """Choose the form here, so that an error speaks of that form alone."""
        if not isinstance(value, list | tuple):
            return None if value is None else _FILE.validate_python(value, context=info.context)
        if not value:
            raise ValueError("is an empty list; name at least one file")
        paths = _FILES.validate_python(value, context=info.context)
        return paths if len(paths) > 1 else paths[0]

    @field_validator("ignore_columns", mode="before")
    @classmethod
    def _one_name_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_serializer("path")
    def _relative_paths(self, path: Path | tuple[Path, ...] | None, info: SerializationInfo) -> Any:
        return [relative(each, info) for each in path] if isinstance(path, tuple) else path and relative(path, info)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path and self.hub:
            raise ValueError("has both a path and a hub data set; keep one")
        if not self.path and not self.hub:
            raise ValueError("path is missing; add it, or name a data set as hub")
        if self.path and (stray := [key for key in ("name", "split", "revision") if getattr(self, key)]):
            raise ValueError(f"{stray[0]} is for a hub data set; remove it")
        return self

    @property
    def paths(self) -> tuple[Path, ...]:
        """Return the files that hold the rows. A hub data set has none until a run has downloaded it."""
        path = self.path or self._download or ()
        return (path,) if isinstance(path, Path) else path

    @property
    def label(self) -> str:
        """Return what messages call the rows."""
        if not self.hub:
            return ", ".join(map(str, self.paths))
        part = ", ".join(filter(None, (self.name, self.split)))
        return f"{self.hub} ({part})" if part else self.hub

    def downloaded_to(self, file: Path) -> Self:
        """Return this hub data set with the file that holds its rows, which no document records."""
        downloaded = self.model_copy()
        downloaded._download = file
        return downloaded
