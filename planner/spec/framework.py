"""Defines a job's `framework` section: which other trainer runs it, and the settings that hold for all calls."""

from typing import Annotated, Literal

from pydantic import Field

from realplan.planner.io.section import AnyCase, Count, Integer, Section
from realplan.planner.spec.dataflow import Dataflow

FrameworkName = Literal["verl", "openrlhf", "areal", "slime"]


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
    pool_nodes: dict[str, Count] = Field(default_factory=dict)
    # The framework's own keys where they say more than the job can, such as an estimator that is priced as GRPO.
    # A null is a key that the config leaves unset, such as a cap on prompts.
    experiment: dict[str, bool | int | float | str | None] = Field(default_factory=dict)
    source: SourceConfig | None = None

    def with_its_calls(self, dataflow: Dataflow) -> Dataflow:
        """Add the call by which these trainers take the rollout engine's log-probabilities again."""
        return dataflow.with_recomputed_logprobs() if self.recompute_logprobs else dataflow
