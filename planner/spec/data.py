"""Defines the `data` section of a job: where the rows come from, and how they are read."""

from typing import ClassVar, Literal

from pydantic import Field, JsonValue

from realplan.planner.io.section import AnyCase, FilePath, Section


class Data(Section):
    shorthand = "path"
    # The keys that say where the rows are. The others say how to read them, which held-out data inherits.
    location: ClassVar[tuple[str, ...]] = ("path",)

    path: FilePath
    prompt_key: str | None = None
    answer_key: str | None = None
    chosen_key: str | None = None
    rejected_key: str | None = None
    as_messages: bool = False
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    overlong: AnyCase[Literal["drop", "cut", "error"]] = "drop"
