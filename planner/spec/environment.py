"""Defines the `environment` section of a job, which answers an agent's turns. Planning imports none of its code."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import ConfigDict, Field, ValidationInfo, model_validator

from realplan.planner.io.section import Count, NonNegative, Positive, Section
from realplan.planner.spec.functions import Class, Function, name_of
from realplan.planner.spec.rewards import ScoreOrStop


class Environment(Section):
    """Names a class or tools. With neither it can only be planned, as another framework's agent is."""

    model_config = ConfigDict(serialize_by_alias=True)
    shorthand = "class"

    class_: Class | None = Field(default=None, alias="class")
    tools: tuple[Function, ...] | None = None
    max_turns: Count | None = None
    timeout_s: Positive = 300.0
    # The calls that may run at once for each replica that generates.
    concurrency: Count = 256
    # The reward of a turn in which the class fails, which ends that sample. Without it the run stops.
    on_error: ScoreOrStop = None
    # For planning: the mean time of one answer, and its standard deviation.
    time_per_turn_s: NonNegative = 0.0
    turn_deviation_s: NonNegative | None = None

    @property
    def references(self) -> tuple[str, ...]:
        """Return the class or the tools, each as the job names it."""
        return (self.class_,) if self.class_ else self.tools or ()

    @property
    def tool_names(self) -> list[str]:
        return [name_of(tool) for tool in self.tools or ()]

    @classmethod
    def expand(cls, value: Any, info: ValidationInfo) -> Any:
        value = super().expand(value, info)
        if isinstance(value, Mapping) and isinstance(value.get("tools"), str):
            return {**value, "tools": [value["tools"]]}
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.class_ and self.tools:
            raise ValueError("has both a class and tools; keep one")
        if self.on_error is not None and not self.class_:
            raise ValueError("on_error is for a class, since a tool's failure becomes an observation; remove it")
        if self.turn_deviation_s and not self.time_per_turn_s:
            raise ValueError("turn_deviation_s is the spread of time_per_turn_s; give that too")
        if self.tools == ():
            raise ValueError("the list of tools is empty; name a function, as FILE.py:NAME or MODULE:NAME")
        names = self.tool_names
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two tools are named '{repeated}', and a model calls a tool by its name; rename one")
        return self

    def timed(self, mean_s: float, deviation_s: float | None) -> Self:
        """Return the environment with answers that take this long."""
        return self.model_copy(update={"time_per_turn_s": mean_s, "turn_deviation_s": deviation_s if mean_s else None})
