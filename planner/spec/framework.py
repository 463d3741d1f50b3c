"""Defines a job's `framework` section: which other trainer runs it, and the settings that hold for all calls."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from realplan.planner.io.section import AnyCase, Count, Integer, Number, Section
from realplan.planner.spec.dataflow import Dataflow
from realplan.planner.spec.training import MAX_STALENESS

FrameworkName = Literal["verl", "openrlhf", "areal", "slime"]
# `nextn` is a model's own layers for multi-token prediction, and `mtp` the same where the trainer has them too.
Drafter = Literal["ngram", "eagle", "eagle3", "nextn", "mtp"]
# The keys that only some frameworks have a setting for.
_OWN_KEYS: dict[str, tuple[FrameworkName, ...]] = {
    **dict.fromkeys(("stale_share", "streamed_minibatches", "replica_prompts", "filters_in_rounds"), ("verl",)),
    **dict.fromkeys(("merges_adapters", "summons_whole_model", "bf16_base"), ("verl",)),
    "expert_targets": ("verl", "areal"),
    "started_prompts": ("verl", "openrlhf", "slime"),
    "concurrent_prompts": ("areal",),
    "drafter": ("verl", "slime"),
}


class SourceConfig(Section):
    """Records the config that `check` read a job from, and what of it the job does not hold."""

    config: str
    # The job's keys that the config does not give, with what stands in for each.
    assumed: dict[str, int | str] = Field(default_factory=dict)
    unmodelled: tuple[str, ...] = ()
    not_carried: tuple[str, ...] = ()
    # Why the config's rollout engine would not start. Its plan has the least cache instead, and a search drops this.
    starved: str | None = None


class Framework(Section):
    shorthand = "name"

    name: AnyCase[FrameworkName]
    version: str | None = None
    recompute_logprobs: bool = True
    chunked_logits: bool = False
    host_optimizer: bool = False
    zero_stage: Annotated[Integer, Field(ge=0, le=3)] = 3
    # FSDP keeps weights, gradients and Adam's moments in fp32, whatever the framework's usual precision is.
    fp32_state: bool = False
    shard_devices: Count | None = None
    expert_tp: Count | None = None
    padded_micro_batches: bool = False
    rollout_sleeps: bool = True
    cuda_graphs: bool = True
    cuda_graph_sequences: Count | None = None
    running_sequences: Count | None = None
    # Whether unfinished responses go on under new weights. Without it, they do where that is the framework's habit.
    partial_rollouts: bool | None = None
    # The batches that may be started and not yet trained on at a sync, where that is not `training.staleness`.
    stale_share: Annotated[Number, Field(ge=0, le=MAX_STALENESS)] | None = None
    # The minibatches that a trainer waits for, where it does not wait for the whole batch.
    streamed_minibatches: Count = 1
    # The prompts that are started together, where they are not a batch.
    started_prompts: Count | None = None
    # The most prompts in flight, in all and on one replica of the rollout.
    concurrent_prompts: Count | None = None
    replica_prompts: Count | None = None
    # Filtered groups are replaced only when all have finished.
    filters_in_rounds: bool = False
    drafter: AnyCase[Drafter] = "ngram"
    # Under LoRA, the rollout is sent whole weights with the adapters added in, and not the adapters.
    merges_adapters: bool = False
    # To send adapters, FSDP gathers the whole model on each device, and not one layer at a time.
    summons_whole_model: bool = False
    # FSDP holds the frozen weights and their adapters in 16 bits.
    bf16_base: bool = False
    # The projections of routed experts that have adapters too.
    expert_targets: tuple[Literal["gate_proj", "up_proj", "down_proj"], ...] = ()
    pool_nodes: dict[str, Count] = Field(default_factory=dict)
    # The framework's own keys where they say more than the job can, such as an estimator that is priced as GRPO.
    # A null is a key that the config leaves unset, such as a cap on prompts.
    experiment: dict[str, bool | int | float | str | None] = Field(default_factory=dict)
    source: SourceConfig | None = None

    @model_validator(mode="after")
    def _has_its_keys(self) -> Self:
        for key, names in _OWN_KEYS.items():
            if self.name not in names and getattr(self, key) != Framework.model_fields[key].default:
                raise ValueError(f"{self.name} has no setting for {key}; remove it")
        return self

    @property
    def loads_reference(self) -> bool:
        """Say whether a reference has weights of its own even where it is the frozen base of the actor."""
        return self.name != "verl"

    def with_its_calls(self, dataflow: Dataflow) -> Dataflow:
        """Add the call by which these trainers take the rollout engine's log-probabilities again."""
        return dataflow.with_recomputed_logprobs() if self.recompute_logprobs else dataflow
