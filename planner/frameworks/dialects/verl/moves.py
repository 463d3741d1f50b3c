"""Proposes small changes to verl's config. The adviser drops those whose keys the version lacks."""

from collections.abc import Iterator

from realplan.planner.frameworks.config import Settings
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.verl import releases
from realplan.planner.frameworks.dialects.verl.drafts import draft_moves
from realplan.planner.frameworks.dialects.verl.flow import PER_REPLICA
from realplan.planner.frameworks.dialects.verl.keys import (
    BUDGETS,
    DEGREES,
    FSDP,
    MEGATRON,
    MODEL,
    REWARD,
    ROLLOUT,
    TRAINERS,
)
from realplan.planner.frameworks.dialects.verl.launch import Launch, checkpointing_key
from realplan.planner.frameworks.dialects.verl.lora import lora_moves
from realplan.planner.frameworks.dialects.verl.settings import host_optimizer_settings, recompute_settings
from realplan.planner.spec.job import Job


def moves(launch: Launch, job: Job) -> Iterator[Settings]:
    yield from _budget_moves(launch, job)
    yield from _training_moves(launch, job)
    yield from _rollout_moves(launch, job)
    yield from draft_moves(launch, job)
    yield from lora_moves(launch, job)
    yield from helpers.halved_or_doubled(launch.config, PER_REPLICA)


def _budget_moves(launch: Launch, job: Job) -> Iterator[Settings]:
    config = launch.config
    for call in job.dataflow.calls:
        if call.name not in BUDGETS or (call.model == "reward" and launch.serves_reward):
            continue
        is_dynamic, tokens, sequences = launch.budget(call.name)
        if call.name == "critic_infer" and not launch.has_engine_workers and not {tokens, sequences} & {*config.given}:
            # Its keys follow the update's.
            continue
        longest = -(-job.lengths.longest // launch.context_degree(call.model))
        if launch.is_dynamic(call.name):
            yield from helpers.halved_or_doubled(config, tokens)
            yield {tokens: longest}
        else:
            yield from helpers.halved_or_doubled(config, sequences)
        if not config.flag(is_dynamic):
            yield {is_dynamic: True, tokens: max(longest, config.optional(tokens) or 0)}
        elif call.name == "reference_infer" and launch.is_megatron and not launch.has_engine_workers:
            yield {sequences: config.optional(sequences) or 1}


def _training_moves(launch: Launch, job: Job) -> Iterator[Settings]:
    config = launch.config
    for model in (model for model in TRAINERS if model in job.shapes):
        engine = (MEGATRON if launch.is_megatron else FSDP)[model]
        yield from helpers.toggled(config, f"{engine}.param_offload", f"{engine}.optimizer_offload")
        if launch.is_megatron:
            recomputes = config.text(f"{launch.recompute_prefix(model)}granularity") == "full"
            yield recompute_settings(launch, model, "none" if recomputes else "full")
        else:
            yield from helpers.toggled(config, checkpointing_key(model))
            yield from helpers.halved_or_doubled(config, launch.ulysses_key(model))
    if launch.is_megatron:
        yield from helpers.halved_or_doubled(config, *(f"{MEGATRON['actor']}.{key}" for key in DEGREES.values()))
        yield host_optimizer_settings(job)
        yield {f"{MEGATRON['reference']}.param_offload": True}
    yield {f"{MODEL}.use_fused_kernels": True}
    yield {key: True for model in TRAINERS if model in job.shapes and (key := launch.packing_key(model))}


def _rollout_moves(launch: Launch, job: Job) -> Iterator[Settings]:
    config, longest = launch.config, job.lengths.longest
    if launch.has(releases.ROLLOUT_ALWAYS_SLEEPS):
        yield {f"{ROLLOUT}.enforce_eager": False, f"{ROLLOUT}.free_cache_engine": False}
    else:
        yield {f"{ROLLOUT}.enforce_eager": False}
        yield {f"{ROLLOUT}.free_cache_engine": True}
    if config.is_on(launch.graph_sizes_key):
        yield {launch.graph_sizes_key: "null"}
    if launch.has(releases.IN_PROCESS_ROLLOUT):
        prefill = f"{ROLLOUT}.max_num_batched_tokens"
        yield {prefill: max(config.count(prefill), config.optional(f"{ROLLOUT}.max_model_len") or longest)}
    else:
        yield {f"{ROLLOUT}.mode": "async"}
        yield {f"{ROLLOUT}.max_model_len": longest}
    yield {f"{ROLLOUT}.name": config.get(f"{ROLLOUT}.name") or "vllm"}
    if launch.has_reward_model and launch.serves_reward:
        yield {f"{REWARD}.rollout.name": config.get(f"{REWARD}.rollout.name") or launch.rollout_engine}
    yield {f"{ROLLOUT}.max_num_seqs": 1024}
    yield from helpers.halved_or_doubled(config, f"{ROLLOUT}.tensor_model_parallel_size")
    yield from helpers.other_fractions(config, f"{ROLLOUT}.gpu_memory_utilization")
