"""Defines the functions that `models.reward` may name in place of a model: one, or a list whose scores are summed."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, JsonValue, TypeAdapter, ValidationInfo

from realplan.planner.io.section import NonNegative, Number, Positive, Section
from realplan.planner.spec.functions import Function, file_of, name_of

Score = Annotated[Number, Field(ge=-1e9, le=1e9)]
ScoreOrStop = Annotated[
    Score | None,
    BeforeValidator(
        lambda value: None if value == "stop" else value, json_schema_input_type=float | Literal["stop"] | None
    ),
]


class RewardFunction(Section):
    shorthand = "function"

    function: Function
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    weight: Score = 1.0
    # Stands in for the result of a call that fails, before weighting. Without it the run stops.
    on_error: ScoreOrStop = None
    timeout_s: Positive | None = None
    time_per_sample_s: NonNegative = 0.0

    @property
    def file(self) -> Path | None:
        return file_of(self.function)

    @property
    def name(self) -> str:
        return name_of(self.function)

    @property
    def label(self) -> str:
        """Return the function as the job names it, without its folder."""
        return Path(self.function).name


def is_function(value: Any) -> bool:
    """Say whether a value of a job's `models` is meant as a function."""
    if isinstance(value, Mapping):
        return any(key in RewardFunction.model_fields for key in value)
    if isinstance(value, str | os.PathLike):
        return ":" in str(value) or str(value).endswith(".py")
    return isinstance(value, RewardFunction)


def _not_a_model(value: Any) -> Any:
    if not is_function(value) or (isinstance(value, Mapping) and "function" not in value):
        raise ValueError(
            "a list holds only functions, each as FILE.py:NAME or MODULE:NAME, or with that under 'function'. "
            "A reward model goes alone in models.reward; to combine it with other rewards, name it reward_NAME "
            "in a custom algorithm, as plans/two-rewards does"
        )
    return value


_LIST = TypeAdapter(tuple[Annotated[RewardFunction, BeforeValidator(_not_a_model)], ...])


def function_list(values: Sequence[Any], info: ValidationInfo) -> tuple[RewardFunction, ...]:
    if not values:
        raise ValueError("the list is empty; name a function, as FILE.py:NAME or MODULE:NAME")
    return _LIST.validate_python(values, context=info.context)
