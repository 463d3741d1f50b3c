"""Defines the `algorithm` section of a job: its name, and the options that apply to it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from realplan.planner.io.section import AnyCase, Fraction, Integer, NonNegative, Number, Positive, Section
from realplan.planner.spec.custom_dataflows import MAX_CALLS, DeclaredCall

AlgorithmName = Literal[
    "ppo", "grpo", "dapo", "gspo", "dr_grpo", "cispo", "rloo", "remax", "dpo", "sft", "generate", "custom"
]
Aggregation = Literal["token_mean", "sequence_mean", "sequence_sum"]
KlEstimator = Literal["k1", "k2", "k3"]

# The names that stand for grpo with other defaults, which are their papers'.
_GRPO_VARIANTS: dict[str, dict[str, Any]] = {
    "dapo": {"clip_high": 0.28, "mask_truncated": True, "dynamic_sampling": True},
    "gspo": {"importance_ratio": "sequence", "loss_aggregation": "sequence_mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "dr_grpo": {"scale_advantages": False, "loss_aggregation": "sequence_sum"},
    # The paper has no lower bound, and gives no upper one. TRL's recipe bounds the weight at 5.
    "cispo": {"policy_loss": "cispo", "clip_low": 1.0, "clip_high": 4.0},
}
# The algorithms that compare a prompt's samples with each other, and those whose responses come with the data.
GROUPED, OFFLINE = ("grpo", *_GRPO_VARIANTS, "rloo"), ("dpo", "sft")

_UPDATES = ("loss_aggregation", "update_epochs")
_KL = ("kl_coef", "kl_estimator", "kl_clamp")
_CLIPS = ("policy_loss", "clip_low", "clip_high", "dual_clip", "importance_cap")
_POLICY_GRADIENT = (*_KL, *_CLIPS, "entropy_coef", "mask_truncated", *_UPDATES)
_OPTIONS: dict[str, tuple[str, ...]] = {
    "ppo": (*_POLICY_GRADIENT, "gamma", "gae_lambda", "value_clip"),
    "grpo": (*_POLICY_GRADIENT, "scale_advantages", "importance_ratio", "dynamic_sampling"),
    "rloo": (*_POLICY_GRADIENT, "dynamic_sampling"),
    "remax": _POLICY_GRADIENT,
    "dpo": ("beta",),
    "sft": ("loss_aggregation",),
    "generate": (),
    "custom": ("calls", *_UPDATES),
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": {"kl_coef": 0.05},
    "grpo": {"kl_coef": 0.001, "kl_estimator": "k3"},
    "rloo": {"kl_coef": 0.05},
    **{name: {"kl_estimator": "k3", **options} for name, options in _GRPO_VARIANTS.items()},
}


class DynamicSampling(Section):
    """Says that groups of equal rewards are replaced. `kept_share` is the share of groups expected to differ."""

    kept_share: Annotated[Number, Field(gt=0, le=1)] = 0.6
    max_rounds: Annotated[Integer, Field(ge=1, le=1000)] = 10

    @classmethod
    def expand(cls, value: Any, info: ValidationInfo) -> Any:
        return {} if value is True else value


class Algorithm(Section):
    shorthand = "name"

    name: AnyCase[AlgorithmName]
    kl_coef: NonNegative = 0.0
    kl_estimator: AnyCase[KlEstimator] = "k1"
    clip_low: Fraction = 0.2
    clip_high: NonNegative = 0.2
    dual_clip: Annotated[Number, Field(gt=1)] | None = None
    importance_cap: Positive | None = None
    kl_clamp: Positive | None = None
    entropy_coef: NonNegative = 0.0
    mask_truncated: bool = False
    dynamic_sampling: DynamicSampling | None = None
    policy_loss: AnyCase[Literal["clipped", "cispo"]] = "clipped"
    value_clip: Positive = 0.5
    loss_aggregation: AnyCase[Aggregation] = "token_mean"
    scale_advantages: bool = True
    importance_ratio: AnyCase[Literal["token", "sequence"]] = "token"
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    update_epochs: Annotated[Integer, Field(ge=1, le=1000)] = 1
    beta: Positive = 0.1
    calls: dict[str, DeclaredCall] = Field(default_factory=dict)

    @classmethod
    def expand(cls, value: Any, info: ValidationInfo) -> Any:
        value = super().expand(value, info)
        if not isinstance(value, Mapping):
            return value
        return {**_DEFAULTS.get(str(value.get("name")).strip().lower(), {}), **value}

    @property
    def base(self) -> str:
        """Return the algorithm whose calls and loss this one has. Branch on this, and show `name`."""
        return "grpo" if self.name in _GRPO_VARIANTS else self.name

    @model_validator(mode="wrap")
    @classmethod
    def _defaults_were_not_given(cls, value: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        algorithm = validate(value)
        if algorithm is not value:
            algorithm.model_fields_set.intersection_update(value if isinstance(value, Mapping) else ("name",))
        return algorithm

    @field_validator("dynamic_sampling", mode="before")
    @classmethod
    def _false_is_off(cls, value: Any) -> Any:
        return None if value is False else value

    @field_validator("calls", mode="before")
    @classmethod
    def _few_enough(cls, calls: Any) -> Any:
        if isinstance(calls, Mapping) and len(calls) > MAX_CALLS:
            raise ValueError(f"{len(calls):,} calls exceed the limit of {MAX_CALLS}")
        return calls

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        given = {key for key, value in self.given.items() if value is not None}
        if stray := sorted(given - {"name", *_OPTIONS[self.base]}):
            raise ValueError(f"{self.name} has no option '{stray[0]}'; remove it")
        if self.name == "custom" and not self.calls:
            raise ValueError("custom needs calls, each with its inputs and outputs")
        if self.dual_clip and self.policy_loss == "cispo":
            raise ValueError("cispo's loss has no dual clip, since clip_high bounds every weight; remove dual_clip")
        # Whoever writes kl_coef: 0 means it, and keeps the clamp for when the term is turned on again.
        if self.kl_clamp and not self.kl_coef and "kl_coef" not in given:
            raise ValueError(
                "kl_clamp bounds the KL term, and kl_coef is 0 by default; set kl_coef, or remove kl_clamp"
            )
        if self.kl_clamp and self.kl_estimator != "k3":
            raise ValueError(
                f"kl_clamp bounds only k3, and kl_estimator is {self.kl_estimator}; remove kl_clamp, or set it to null"
            )
        return self

    @model_serializer(mode="wrap")
    def _only_what_applies(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        options = {key: value for key, value in serialize(self).items() if key in ("name", *_OPTIONS[self.base])}
        if self.name == "dapo" and not self.dynamic_sampling:
            options["dynamic_sampling"] = False  # A file drops nulls, and the name would turn it on again.
        return options
