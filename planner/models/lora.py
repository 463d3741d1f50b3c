"""Defines `training.lora`, the low-rank adapters that an actor trains in place of its weights."""

from typing import Annotated, Any

from pydantic import Field, field_validator

from realplan.planner.io.section import Integer, Positive, Section

MAX_RANK = 1024


class Lora(Section):
    """Describes adapters that make a linear layer compute `W x + scale * B (A x)`, with W frozen."""

    rank: Annotated[Integer, Field(ge=1, le=MAX_RANK)]
    # Left out, it is twice the rank.
    alpha: Positive | None = None
    # Left out, they are all the linear layers of the blocks.
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None

    @field_validator("targets", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if value == "all-linear":
            return None
        return [value] if isinstance(value, str) else value

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0
