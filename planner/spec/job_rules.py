"""Says why keys from different sections of a job cannot hold together.

Each rule returns None where they can. One that speaks of several keys opens its message with the key at fault.
"""

import math

from realplan.planner.models.adapters import targets_obstacle
from realplan.planner.spec.algorithm import GROUPED, Algorithm
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.dataflow import Call, Dataflow
from realplan.planner.spec.environment import Environment
from realplan.planner.spec.framework import Framework
from realplan.planner.spec.layout import describe_mesh
from realplan.planner.spec.lengths import Lengths
from realplan.planner.spec.models import Model
from realplan.planner.spec.training import Dtype, Training, Validation

_ONLY_ON_ROLLOUTS = "applies only where the actor trains on what it generates; remove it"


def group_obstacle(samples: int, framework: Framework | None, algorithm: Algorithm, dataflow: Dataflow) -> str | None:
    if samples > 1 and not dataflow.generator:
        return f"{algorithm.name} generates nothing, so it must be 1"
    if samples == 1 and algorithm.name in GROUPED and not framework:
        return f"{algorithm.name} compares a prompt's samples, so it must be at least 2"
    return None


def validation_obstacle(validation: Validation | None, algorithm: Algorithm, dataflow: Dataflow) -> str | None:
    if not validation or dataflow.generator:
        return None
    if validation.samples_per_prompt > 1:
        return f"validation.samples_per_prompt: {algorithm.name} generates nothing, so it must be 1"
    return f"validation.greedy: {algorithm.name} generates nothing; remove it" if validation.greedy else None


def turns_obstacle(
    environment: Environment | None, lengths: Lengths, algorithm: Algorithm, dataflow: Dataflow
) -> str | None:
    turns, observation = lengths.turns, lengths.observation
    if not environment:
        given = [key for key in ("turns", "observation") if getattr(lengths, key) is not None]
        return f"lengths.{given[0]}: is for a job with an environment; add one, or remove it" if given else None
    if not dataflow.generator:
        return f"environment: {algorithm.name} generates nothing; remove it"
    if observation and not turns:
        return "lengths.observation: comes between two turns; give lengths.turns too"
    if turns and turns > (most := environment.max_turns or math.inf):
        return f"lengths.turns: a mean of {turns:g} cannot exceed environment.max_turns, {most}"
    mean = lengths.response.moment(1)
    if turns and (least := turns + (turns - 1) * (observation or 0)) > mean + 1e-6:
        between = f" with observations of {observation:,g} tokens between them" if observation else ""
        return (
            f"lengths.response: counts all that follows the prompt, and {turns:g} turns{between} take at least "
            f"{least:,.0f} tokens, where its mean is {mean:,.0f}; raise it, or lower lengths.turns"
        )
    return None


def lora_obstacle(training: Training, actor: Model, algorithm: Algorithm, dataflow: Dataflow) -> str | None:
    if not training.lora:
        return None
    if not (dataflow.trainer("actor") or actor.adapter):
        return f"{algorithm.name} does not train the actor; remove it"
    return targets_obstacle(actor.shape, training.lora.targets or ())


def staleness_obstacle(training: Training, dataflow: Dataflow) -> str | None:
    return _ONLY_ON_ROLLOUTS if training.staleness and not _trains_on_rollouts(dataflow) else None


def importance_cap_obstacle(algorithm: Algorithm, framework: Framework | None) -> str | None:
    # slime takes the weight from the update's own pass.
    if algorithm.importance_cap and framework and not framework.recompute_logprobs and framework.name != "slime":
        return "has no weight to cap without framework.recompute_logprobs"
    return None


def recomputation_obstacle(training: Training, framework: Framework | None, dataflow: Dataflow) -> str | None:
    if training.recompute_logprobs is None:
        return None
    if framework:
        return "is for realplan's runtime; remove it, and see framework.recompute_logprobs"
    if not _trains_on_rollouts(dataflow):
        return _ONLY_ON_ROLLOUTS
    if dataflow.recomputes_logprobs and not training.recompute_logprobs:
        return "cannot be false, since this job's loss needs them recomputed; remove it"
    return None


def rollout_dtype_obstacle(
    training: Training, dtype: Dtype, cluster: Cluster, algorithm: Algorithm, dataflow: Dataflow
) -> str | None:
    if not training.rollout_dtype:
        return None
    if not dataflow.generator:
        return f"{algorithm.name} generates nothing; remove it"
    if training.rollout_dtype == "fp8" and not cluster.datasheet.fp8_tflops:
        way_out = "choose another device" if isinstance(cluster.device, str) else "give its fp8_tflops"
        return f"the rollout is in FP8, which {cluster.device_name} lacks; {way_out}, or set this key to bf16"
    return None if dtype == "bf16" else f"needs training.dtype bf16, not {dtype}; remove it"


def partial_rollouts_obstacle(
    training: Training, lengths: Lengths, framework: Framework | None, algorithm: Algorithm, dataflow: Dataflow
) -> str | None:
    if not (limit := training.partial_rollout_tokens):
        return None
    if framework:
        return "other frameworks interrupt responses by the clock; remove it, and see framework.partial_rollouts"
    if not _trains_on_rollouts(dataflow):
        return _ONLY_ON_ROLLOUTS
    if len(generators := [call.name for call in dataflow.calls if call.verb == "generate"]) > 1:
        return f"needs a single call that generates, and this job also has {generators[1]}; remove it"
    # With dynamic sampling, any limit also asks that surplus groups wait for the next step.
    if limit >= (longest := lengths.response.max) and not algorithm.dynamic_sampling:
        return f"{limit:,} would interrupt no response, since lengths.response.max is {longest:,}; lower or remove it"
    return None


def size_obstacle(call: Call, entry: CallEntry, cluster: Cluster, longest_input: int) -> str | None:
    if entry.devices and entry.devices.stop > cluster.devices:
        present = describe_mesh(range(cluster.devices))
        return f"devices {describe_mesh(entry.devices)} go beyond the cluster, which has devices {present}"
    if entry.micro_batch_tokens and entry.micro_batch_tokens < longest_input:
        unit = "sequence" if call.together == 1 else "pair"
        return f"micro_batch_tokens must hold one longest {unit}, {longest_input} tokens"
    if (entry.micro_batch_sequences or 0) % call.together:
        return "micro_batch_sequences must be even, because a pair stays in one micro-batch"
    return None


def fusion_obstacle(call: Call, entry: CallEntry, framework: Framework | None, dataflow: Dataflow) -> str | None:
    if framework and (entry.tail or entry.fuse_with):
        return f"{framework.name} does not fuse calls; remove {'tail' if entry.tail else 'fuse_with'}"
    if entry.tail and dataflow.staleness:
        return "with training.staleness no call waits for this step's responses; remove tail"
    others = [other.name for other in dataflow.trainers if other != call]
    if entry.fuse_with and entry.fuse_with not in others:
        return f"fuse_with names another call that trains, and this job has {', '.join(others) or 'none'}"
    return None


def _trains_on_rollouts(dataflow: Dataflow) -> bool:
    return bool(dataflow.generator and dataflow.trainer("actor"))
