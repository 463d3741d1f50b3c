"""Defines the sections of a job that say how a run trains, validates and reports."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from realplan.planner.io.section import AnyCase, Count, CountOrZero, Integer, NonNegative, Number, Positive, Section
from realplan.planner.models.lora import Lora
from realplan.planner.spec.data import Data

MAX_STALENESS = 64

Dtype = Literal["bf16", "fp32"]
_Decay = Annotated[Number, Field(ge=0, lt=1)]


class Training(Section):
    steps: Count | None = None
    epochs: Count | None = None
    learning_rate: NonNegative = 1e-6
    critic_learning_rate: NonNegative = 1e-5
    warmup_steps: CountOrZero = 0
    schedule: AnyCase[Literal["constant", "linear", "cosine"]] = "constant"
    weight_decay: NonNegative = 0.0
    adam_betas: tuple[_Decay, _Decay] = (0.9, 0.999)
    adam_epsilon: Positive = 1e-8
    max_grad_norm: Positive = 1.0
    seed: Annotated[Integer, Field(ge=0, lt=2**63)] = 0
    lora: Lora | None = None
    dtype: AnyCase[Dtype] | None = None
    rollout_dtype: AnyCase[Literal["bf16", "fp8"]] | None = None
    staleness: Annotated[Integer, Field(ge=0, le=MAX_STALENESS)] = 0
    partial_rollout_tokens: Count | None = None
    recompute_logprobs: bool | None = None
    checkpoint_every: Count | None = None
    checkpoint_every_minutes: NonNegative = 30.0
    keep_checkpoints: Count = 2
    save_actor_every: Count | None = None

    @field_validator("checkpoint_every_minutes", mode="before")
    @classmethod
    def _null_is_never(cls, minutes: Any) -> Any:
        """Take null as 0, which a plan can store."""
        return 0 if minutes is None else minutes

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class Validation(Section):
    data: Data
    every: Count | None = None
    before_training: bool = False
    greedy: bool = False
    samples_per_prompt: Annotated[Integer, Field(ge=1, le=4096)] = 1
    pass_reward: Number = 1.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.greedy and self.samples_per_prompt > 1:
            raise ValueError("greedy responses to a prompt are all the same; set greedy or samples_per_prompt")
        return self


class WeightsAndBiases(Section):
    shorthand = "project"

    project: str
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: tuple[str, ...] = ()
    mode: AnyCase[Literal["online", "offline"]] | None = None


class Logging(Section):
    wandb: WeightsAndBiases | None = None
