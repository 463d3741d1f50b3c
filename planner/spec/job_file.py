"""Defines what a plan remembers of the file that its job came from, so that later edits to that file are noticed."""

import json
from pathlib import Path
from typing import Self

from pydantic import Json, JsonValue, field_serializer

from realplan.planner.io.documents import Document
from realplan.planner.io.section import FilePath, Section


class JobFile(Section):
    path: FilePath
    overrides: tuple[str, ...] = ()
    # The file's keys at that time. A plan has them as one text, which nobody takes for the keys to edit.
    as_read: Json[dict[str, JsonValue]]

    @classmethod
    def of(cls, path: Path, document: Document, overrides: tuple[str, ...]) -> Self:
        keys = {"path": path, "overrides": overrides, "as_read": json.dumps(document, default=str)}
        return cls.parse(keys, str(path))

    @field_serializer("as_read")
    def _as_text(self, document: Document) -> str:
        return json.dumps(document, ensure_ascii=False)
