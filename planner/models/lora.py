"""Defines `training.lora`, the low-rank adapters that an actor trains in place of its weights."""

from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator

from realplan.planner.io.section import Integer, Positive, Section

MAX_RANK = 1024


class Lora(Section):
    """Describes adapters that make a linear layer compute `W x + scale * B (A x)`, with W frozen."""

    rank: Annotated[Integer, Field(ge=1, le=MAX_RANK)]
    # Left out, it is twice the rank.
    alpha: Positive | None = None
    # Left out, they are all the linear layers of the blocks.
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None

    @classmethod
    def expand(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool | int):
            raise ValueError("give the adapters' rank, as in {rank: 32}; without this key all weights are trained")
        return value

    @field_validator("targets", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if value in ("all-linear", ["all-linear"]):
            return None
        if value == []:
            raise ValueError("is empty; name some layers, as in [q_proj, v_proj], or leave it out for all")
        return [value] if isinstance(value, str) else value

    @property
    def scale(self) -> float:
        return self.alpha / self.rank if self.alpha else 2.0
