"""Lists the engine model of each engine under each framework. No formula asks for an engine by name.

A plan's `engine: megatron` is the native runtime, unless the job names a framework: then it is that framework's
Megatron. The frameworks' bytes are read from their source, and their times are fitted to public logs.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from realplan.planner.cost.engine_model import EngineModel, Flow, LogitMemory, PartMemory, Refill
from realplan.planner.cost.hardware import fitted, fitted_steps
from realplan.planner.program.limits import (
    DECODE_BATCH_SEQUENCES,
    LOGITS_CHUNK_TOKENS,
    kv_page_tokens,
    recurrent_tile_tokens,
)
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.framework import Framework, FrameworkName
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine
from realplan.planner.spec.vllm_rules import VOCAB_MULTIPLE, vllm_obstacle
from realplan.planner.units import GIB

SERVING_PAGE_TOKENS = 16
# vLLM records CUDA graphs up to this batch unless it is told otherwise, and SGLang to at most this.
SERVING_GRAPH_SEQUENCES = 512
# What vLLM's CUDA graphs keep. It is an allowance, and no measurement.
VLLM_GRAPHS_BYTES = GIB
# The native runtime's unfused sampler hashes each logit's noise, in about twenty passes over 8-byte integers.
HASHED_NOISE_TRAFFIC_BYTES = 160
# An optimizer on the host keeps a master weight, two moments and a gradient, all fp32.
HOST_OPTIMIZER_BYTES = 16


class FrameworkRow(NamedTuple):
    """Holds the bytes that a framework spends on each trained parameter under ZeRO or FSDP, and on each logit."""

    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    zero_logits: LogitMemory
    # Megatron's last stage casts bf16 logits to fp32. Entropy, or a backward pass, takes a second fp32 tensor.
    megatron_logits: LogitMemory = LogitMemory(8, 8)
    streams_frozen_weights: bool = False
    # The controller holds the batch as tensors that are padded to the caps, and sends those to each call.
    sends_padded_batch: bool = False
    # With staleness, the rollout runs on from batch to batch, and its responses go on under new weights.
    runs_on: bool = False
    # Such a rollout's trainer begins with the first minibatch that is complete.
    streams_minibatches: bool = False
    # What replaces filtered groups, where the rollout does not run on.
    refill: Refill = "each"
    # Under LoRA: a sleeping SGLang frees only its KV cache, and Megatron shards the adapters' optimizer.
    sglang_keeps_weights: bool = False
    shards_adapter_state: bool = True


FRAMEWORKS: dict[FrameworkName, FrameworkRow] = {
    # FSDP stores fp32 weights. Logits stay bf16: they, their copy over the temperature, and entropy or a gradient.
    "verl": FrameworkRow(
        4,
        4,
        8,
        LogitMemory(6, 6, entropy_bytes=2),
        streams_frozen_weights=True,
        sends_padded_batch=True,
        runs_on=True,
        streams_minibatches=True,
        refill="twice",
        sglang_keeps_weights=True,
    ),
    # Logits are cast to fp32 and kept through the backward pass, which makes a gradient in each precision.
    "openrlhf": FrameworkRow(2, 2, 12, LogitMemory(6, 10)),
    # Without `fp32_state`, FSDP's weights are bf16, and so are Adam's moments. Log-probabilities keep an fp32 softmax.
    "areal": FrameworkRow(2, 2, 4, LogitMemory(6, 8), runs_on=True, shards_adapter_state=False),
    # It trains with Megatron alone, so these only price a plan that `export` refuses.
    "slime": FrameworkRow(4, 4, 8, LogitMemory(6, 6), refill="batch"),
}


def engine_models(job: Job) -> dict[Engine, EngineModel]:
    """Return what each value of a plan's `engine` stands for in this job."""
    if not (framework := job.framework):
        generator = job.dataflow.generator
        is_hosted = generator and job.is_runnable and not vllm_obstacle(job, generator, CallEntry())
        vllm = _hosted_vllm(job) if is_hosted else _vllm(job)
        return {"megatron": native_engine(job), "fsdp": _fsdp(job), "vllm": vllm, "sglang": _sglang(job)}
    row = FRAMEWORKS[framework.name]
    if framework.fp32_state:
        row = row._replace(weight_bytes=4, gradient_bytes=4, optimizer_bytes=8)
    engines: dict[Engine, EngineModel] = {
        "megatron": replace(
            _megatron(job), logits=row.megatron_logits, expert_cut="stated", expert_tp=framework.expert_tp
        ),
        "fsdp": _zero(job, framework, row),
        "vllm": replace(_vllm(job), expert_cut="tp_or_ep"),
        "sglang": replace(_sglang(job), expert_cut="tp_or_ep"),
    }
    if job.training.lora:
        engines = _with_adapters(engines, framework, row)
    driver = fitted_steps.DRIVER if row.sends_padded_batch else replace(fitted_steps.DRIVER, padded_token_s=0.0)
    return {
        name: _with_settings(replace(engine, overheads=fitted_steps.ENGINES[name], driver=driver), job, framework)
        for name, engine in engines.items()
    }


def native_engine(job: Job) -> EngineModel:
    """Return the model of realplan's own runtime, which is built from Megatron's layers."""
    fused = not job.cluster.is_cpu
    return replace(
        _megatron(job),
        sizes_for_cap=True,
        logits=_chunked_logits(job, fused),
        recomputes_logits=True,
        skips_prompt_logits=True,
        fused_kernels=fused,
        fuses_adapters=True,
        recurrent_tile_tokens=recurrent_tile_tokens(job.cluster.is_cpu),
        experts_keep_whole_input=True,
        experts_keep_routing=True,
        trades_heads=True,
        has_peer_buffers=True,
        shares_communicators=True,
        agrees_on_step_size=True,
        has_native_rollouts=True,
    )


def pool_nodes(job: Job, model: str, engine: EngineModel) -> int | None:
    """Return the nodes that a framework spreads this model's pool over, if it takes only a few devices of each."""
    return job.framework.pool_nodes.get("rollout" if engine.in_rollout_pool else model) if job.framework else None


def _plain(job: Job, fit: Engine) -> EngineModel:
    """Return an engine with no habits of its own: mixed precision, and Adam's state cut over the replicas."""
    master_bytes = 0 if job.value_bytes == 4 else 4
    return EngineModel(
        weights=PartMemory(job.value_bytes),
        gradients=PartMemory(4),
        optimizer=PartMemory(8 + master_bytes, sharded=True),
        logits=_whole_logits(job),
        overheads=fitted.ENGINES[fit],
        page_tokens=SERVING_PAGE_TOKENS,
        most_running_sequences=DECODE_BATCH_SEQUENCES,
    )


def _megatron(job: Job) -> EngineModel:
    """Return Megatron's model. No framework generates with it, so its generation is the native runtime's."""
    return replace(
        _plain(job, "megatron"),
        stacks_experts=True,
        gathers_qkv=True,
        page_tokens=kv_page_tokens(job.cluster.is_cpu),
        reserves_growth=True,
        splits_cache=True,
        lock_step_pipeline=True,
        noise_traffic_bytes=HASHED_NOISE_TRAFFIC_BYTES,
    )


def _fsdp(job: Job) -> EngineModel:
    """Return plain FSDP's model. Its fp32 shard is the master weight, so a trained parameter takes 16 bytes in all."""
    return replace(
        _plain(job, "fsdp"),
        weights=PartMemory(job.value_bytes, sharded=True),
        gradients=PartMemory(4, sharded=True),
        optimizer=PartMemory(12 - job.value_bytes, sharded=True),
        accumulates_gradients=False,
        has_gradients_beside_logits=True,
        sizes_for_cap=True,
        runs_models_own_experts=True,
        always_has_replica_group=True,
    )


def _zero(job: Job, framework: Framework, row: FrameworkRow) -> EngineModel:
    """Return the model of a framework's FSDP or DeepSpeed, in which each ZeRO stage shards one more part."""
    stage = framework.zero_stage
    gradients_on_host = framework.host_optimizer and stage >= 2
    return replace(
        _fsdp(job),
        weights=PartMemory(row.weight_bytes, sharded=stage >= 3),
        gradients=PartMemory(0 if gradients_on_host else row.gradient_bytes, sharded=stage >= 2),
        optimizer=PartMemory(row.optimizer_bytes, sharded=stage >= 1),
        shard_devices=framework.shard_devices,
        has_gradients_beside_logits=False,
        sizes_for_cap=False,
        streamed_bytes=row.weight_bytes if row.streams_frozen_weights else 0,
        logits=row.zero_logits,
        expert_cut="stated",
    )


def _serving(job: Job, fit: Engine) -> EngineModel:
    return replace(
        _plain(job, fit),
        has_launch_floor=False,
        has_training_attention=False,
        follows_profile=False,
        has_fp8=True,
        fuses_adapters=True,
        fuses_experts=True,
        one_shot_all_reduce=True,
        in_rollout_pool=True,
        has_state_per_draft=True,
        most_drafting_sequences=math.inf,
    )


def _vllm(job: Job) -> EngineModel:
    return replace(
        _serving(job, "vllm"),
        fraction_covers_activations=True,
        needs_cache_for_context=True,
        shares_recurrent_prompts=False,
        frees_windows=True,
    )


def _hosted_vllm(job: Job) -> EngineModel:
    """Return the model of vLLM inside the native runtime, where no fraction of a device covers what it holds."""
    return replace(
        _vllm(job),
        is_hosted=True,
        repeats_kv_heads=True,
        vocab_multiple=VOCAB_MULTIPLE,
        # The logits as they are gathered and as they are joined, and in fp32 before and after the keyed sampler.
        gathered_logit_bytes=2 * job.value_bytes + 8,
        graphs_bytes=0.0 if job.cluster.is_cpu else VLLM_GRAPHS_BYTES,
    )


def _sglang(job: Job) -> EngineModel:
    return _serving(job, "sglang")


def _with_adapters(
    engines: dict[Engine, EngineModel], framework: Framework, row: FrameworkRow
) -> dict[Engine, EngineModel]:
    """Apply how a framework holds the actor's frozen base, and how it sends the adapters to its rollout."""

    def served(engine: EngineModel, is_resident: bool) -> EngineModel:
        if framework.merges_adapters:
            return replace(engine, merges_adapters=True)
        return replace(engine, keeps_base_on="device" if is_resident else "host")

    return {
        "megatron": replace(
            engines["megatron"], shards_adapter_state=row.shards_adapter_state, shares_expert_adapters=True
        ),
        "fsdp": replace(
            engines["fsdp"],
            base_bytes=2 if framework.bf16_base else None,
            summons_whole_model=framework.summons_whole_model,
        ),
        "vllm": served(engines["vllm"], is_resident=False),
        "sglang": served(engines["sglang"], row.sglang_keeps_weights),
    }


def _with_settings(engine: EngineModel, job: Job, framework: Framework) -> EngineModel:
    """Apply the keys of the job's `framework` section that hold for every engine."""
    if framework.host_optimizer:
        engine = replace(engine, optimizer=PartMemory(0), host_optimizer_bytes=HOST_OPTIMIZER_BYTES)
    if framework.chunked_logits:
        engine = replace(engine, logits=_chunked_logits(job, fused=False))
    graphed = framework.cuda_graph_sequences or SERVING_GRAPH_SEQUENCES
    return replace(
        engine,
        pads_micro_batches=framework.padded_micro_batches,
        most_graphed_sequences=graphed if framework.cuda_graphs else 0,
        most_running_sequences=framework.running_sequences or engine.most_running_sequences,
        sleeps=framework.rollout_sleeps,
        flow=_flow(job, framework),
        drafter_layers=int(framework.drafter != "ngram"),
    )


def resumes_responses(job: Job, framework: Framework) -> bool:
    """Say whether the framework lets this job's unfinished responses go on under new weights."""
    by_habit = FRAMEWORKS[framework.name].runs_on and bool(job.training.staleness)
    return by_habit if framework.partial_rollouts is None else framework.partial_rollouts


def _flow(job: Job, framework: Framework) -> Flow | None:
    """Return how the framework fills this job's batch, unless it simply decodes one."""
    row, batch, staleness = FRAMEWORKS[framework.name], job.batch, job.training.staleness
    limited = Flow(
        most_groups=framework.concurrent_prompts or math.inf, most_replica_groups=framework.replica_prompts or math.inf
    )
    resumes = resumes_responses(job, framework)
    if staleness and row.runs_on and (resumes or framework.stale_share is not None):
        parts = batch.minibatches // framework.streamed_minibatches if row.streams_minibatches else 1
        return limited._replace(
            unfinished="resumed" if resumes else "awaited",
            spare_batches=staleness if framework.stale_share is None else framework.stale_share,
            streamed_parts=max(1, parts),
        )
    flow = limited._replace(started_batches=(framework.started_prompts or batch.prompts) / batch.prompts)
    if flow == Flow() and not job.algorithm.dynamic_sampling:
        return None
    if framework.filters_in_rounds:
        return flow._replace(refill="round")
    if row.refill == "batch":
        return flow._replace(refill="batch", unfinished="resumed" if resumes else "dropped")
    return flow._replace(refill=row.refill)


def _whole_logits(job: Job) -> LogitMemory:
    """Return the memory of a whole micro-batch's logits, in the job's dtype and in fp32."""
    return LogitMemory(job.value_bytes + 4, job.value_bytes + 4)


def _chunked_logits(job: Job, fused: bool) -> LogitMemory:
    """Return the memory of logits that are taken in chunks. Unfused kernels need them in fp32."""
    logit_bytes = job.value_bytes + (4 if job.value_bytes == 2 and not fused else 0)
    return LogitMemory(logit_bytes, logit_bytes, LOGITS_CHUNK_TOKENS)
