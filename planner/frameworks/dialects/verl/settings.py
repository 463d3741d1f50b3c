"""Writes a plan as verl's overrides. The dialect leaves out the keys that its version lacks."""

from typing import Any

from realplan.planner.frameworks.config import Settings
from realplan.planner.frameworks.dialects import helpers, megatron
from realplan.planner.frameworks.dialects.base import Placements, Release
from realplan.planner.frameworks.dialects.drafting import Drafts
from realplan.planner.frameworks.dialects.helpers import section_of
from realplan.planner.frameworks.dialects.pools import nodes_and_devices
from realplan.planner.frameworks.dialects.rollout import GENERATE, fraction_of
from realplan.planner.frameworks.dialects.verl import releases
from realplan.planner.frameworks.dialects.verl.drafts import draft_settings
from realplan.planner.frameworks.dialects.verl.flow import PER_REPLICA, flow_settings
from realplan.planner.frameworks.dialects.verl.keys import (
    ACTOR,
    BUDGETS,
    DEGREES,
    FSDP,
    GRAPH_SIZES,
    MEGATRON,
    MODEL,
    OPTIMIZER,
    QUANTIZATION,
    REF,
    REWARD,
    ROLLOUT,
    SECTIONS,
    TRAINERS,
    ULYSSES,
)
from realplan.planner.frameworks.dialects.verl.launch import Launch, checkpointing_key
from realplan.planner.spec.job import Job
from realplan.planner.spec.placement import Placement

# How the name of each program's config file begins.
_FILES = {None: "ppo", "dapo": "dapo", "one_step_off": "one_step_off_ppo", "fully_async": "fully_async_ppo"}


def experiment_settings(job: Job, release: Release) -> Settings:
    algorithm, batch = job.algorithm, job.batch
    in_loss = algorithm.base == "grpo"
    settings: Settings = {
        "algorithm.adv_estimator": "gae" if algorithm.base == "ppo" else algorithm.base,
        "algorithm.use_kl_in_reward": bool(algorithm.kl_coef) and not in_loss,
        f"{ACTOR}.use_kl_loss": bool(algorithm.kl_coef) and in_loss,
        "algorithm.kl_ctrl.kl_coef": 0.0 if in_loss else algorithm.kl_coef,
        f"{ACTOR}.kl_loss_coef": algorithm.kl_coef if in_loss else 0.0,
        "data.train_batch_size": batch.prompts,
        f"{ROLLOUT}.n": batch.samples_per_prompt,
        f"{ACTOR}.ppo_mini_batch_size": max(1, batch.prompts // batch.minibatches),
        f"{ACTOR}.ppo_epochs": algorithm.update_epochs,
        "data.max_prompt_length": job.lengths.prompt.max,
        "data.max_response_length": job.lengths.response.max,
    }
    if job.training.rollout_dtype == "fp8":
        settings[QUANTIZATION] = "fp8"
    return settings | flow_settings(job, release)


def engine_settings(release: Release, placements: Placements, recipe: str | None) -> Settings:
    is_megatron = placements["actor_train"].layout.engine == "megatron"
    if releases.ONLY_ENGINE_WORKERS.is_of(release) and not recipe:
        return {"model_engine": "megatron" if is_megatron else "dp"}
    return {"config-name": f"{_FILES[recipe]}_megatron_trainer"} if is_megatron else {}


def plan_settings(launch: Launch, job: Job, placements: Placements) -> Settings:
    """Return a plan's settings. `launch` has only the choice of the program, the engine and the adapters."""
    section, actor = section_of(job), placements["actor_train"]
    settings: Settings = {
        f"{MODEL}.path": helpers.model_name(job, "actor"),
        **_pool_settings(job, "trainer", "actor", actor),
        f"{MODEL}.use_fused_kernels": section.chunked_logits,
        "algorithm.rollout_correction.bypass_mode": not section.recompute_logprobs,
        **_rollout_settings(launch, job, placements),
    }
    if section.host_optimizer and launch.is_megatron:
        settings |= host_optimizer_settings(job)
    if "critic" in job.shapes:
        settings["critic.model.path"] = helpers.model_name(job, "critic")
    in_workers = {name: each for name, each in placements.items() if name != "reward_infer" or not launch.serves_reward}
    for model in SECTIONS:
        if placement := in_workers.get(f"{model}_train") or in_workers.get(f"{model}_infer"):
            if launch.is_megatron:
                settings |= _megatron_settings(launch, job, model, placement, actor)
            else:
                settings |= _fsdp_settings(job, model, placement)
            if key := launch.packing_key(model):
                settings[key] = not section.padded_micro_batches
    # Where two calls have the same key, the update's value holds.
    for call in sorted((call for call in BUDGETS if call in in_workers), key=lambda call: call.endswith("train")):
        settings |= _budget_settings(launch, job, call, placements[call])
    if "reference_infer" in placements and launch.budget("reference_infer") == BUDGETS["actor_infer"]:
        # The reference's own keys are then idle, but verl still asks for them.
        holding = placements.get("actor_infer", placements["reference_infer"])
        budget = _budget_settings(launch, job, "actor_infer", holding)
        settings |= budget | {key.replace(ROLLOUT, REF): value for key, value in budget.items()}
    return settings | _reward_settings(launch, job, placements)


def _rollout_settings(launch: Launch, job: Job, placements: Placements) -> Settings:
    section, rollout, longest = section_of(job), placements[GENERATE], job.lengths.longest
    prefill = rollout.options.micro_batch_tokens or longest
    if launch.has(releases.IN_PROCESS_ROLLOUT) and rollout.layout.engine == "vllm":
        prefill = max(prefill, longest)
    needs_kept_cache = section.cuda_graphs and launch.has(releases.ROLLOUT_ALWAYS_SLEEPS)
    settings: Settings = {
        f"{ROLLOUT}.name": rollout.layout.engine,
        f"{ROLLOUT}.tensor_model_parallel_size": rollout.layout.tp,
        f"{ROLLOUT}.data_parallel_size": max(1, rollout.layout.ep // rollout.layout.tp),
        f"{ROLLOUT}.expert_parallel_size": rollout.layout.ep,
        f"{ROLLOUT}.gpu_memory_utilization": fraction_of(job, rollout),
        f"{ROLLOUT}.max_num_batched_tokens": prefill,
        f"{ROLLOUT}.max_num_seqs": helpers.most_running(job),
        f"{ROLLOUT}.max_model_len": None if launch.has(releases.IGNORES_MAX_MODEL_LEN) else longest,
        f"{ROLLOUT}.free_cache_engine": section.rollout_sleeps and not needs_kept_cache,
        f"{ROLLOUT}.enforce_eager": not section.cuda_graphs,
    }
    if not section.recompute_logprobs:
        settings[f"{ROLLOUT}.calculate_log_probs"] = True
    if most := section.cuda_graph_sequences:
        engine = "sglang" if rollout.layout.engine == "sglang" else "vllm"
        sizes = [*(2**power for power in range((most - 1).bit_length())), most]
        settings[GRAPH_SIZES[engine]] = most if engine == "sglang" else sizes
    if job.training.staleness and rollout.layout.mesh != placements["actor_train"].layout.mesh:
        pool = _pool_settings(job, "rollout" if launch.is_experimental else ROLLOUT, "rollout", rollout)
        settings |= pool | {f"{ROLLOUT}.checkpoint_engine.backend": "nccl"}
    if launch.recipe == "fully_async":
        settings[PER_REPLICA] = section.replica_prompts or job.batch.prompts * (1 + job.training.staleness)
    if tokens := rollout.options.draft_tokens:
        settings |= draft_settings(rollout.layout.engine, Drafts(section.drafter, tokens))
    return settings


def _pool_settings(job: Job, section: str, role: str, placement: Placement) -> Settings:
    nodes, devices = nodes_and_devices(job, role, placement.layout.mesh)
    return {f"{section}.nnodes": nodes, f"{section}.n_gpus_per_node": devices}


def _budget_settings(launch: Launch, job: Job, call: str, placement: Placement) -> Settings:
    is_dynamic, tokens, sequences = launch.budget(call)
    if placement.options.micro_batch_sequences:
        return {is_dynamic: False, sequences: placement.options.micro_batch_sequences}
    keys = [BUDGETS[call].tokens, tokens] if call == "critic_train" else [tokens]
    settings: Settings = {is_dynamic: True} | dict.fromkeys(keys, helpers.tokens_per_device(job, placement))
    if launch.is_megatron and not launch.has_engine_workers and call in ("actor_train", "reference_infer"):
        # The older workers insist on these, and then go by the tokens.
        settings[sequences] = 1
    return settings


def _offload_settings(engine: str, model: str, placement: Placement) -> Settings:
    flags = {"param_offload": "weights"} | ({"optimizer_offload": "optimizer"} if model in TRAINERS else {})
    return {f"{engine}.{key}": part in placement.offload for key, part in flags.items()}


def _fsdp_settings(job: Job, model: str, placement: Placement) -> Settings:
    settings = _offload_settings(FSDP[model], model, placement)
    for section in (SECTIONS[model], FSDP[model]):
        settings[f"{section}.{ULYSSES}"] = placement.layout.cp
    settings[f"{FSDP[model]}.fsdp_size"] = section_of(job).shard_devices or -1
    return settings | ({checkpointing_key(model): placement.options.recompute == "full"} if model in TRAINERS else {})


def host_optimizer_settings(job: Job) -> Settings:
    keys = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1, "use_precision_aware_optimizer": True}
    sections = [section for model, section in TRAINERS.items() if model in job.shapes]
    return {f"{section}.{OPTIMIZER}.{key}": value for section in sections for key, value in keys.items()}


def recompute_settings(launch: Launch, model: str, recompute: str) -> Settings:
    values: tuple[Any, ...] = ("full", "uniform", 1) if recompute == "full" else (recompute, "null", "null")
    switch = {checkpointing_key(model): True} if launch.has(releases.CHECKPOINTING_KWARGS) else {}
    prefix = Launch(launch.config.changed(switch), launch.release).recompute_prefix(model)
    keys = (f"{prefix}{key}" for key in ("granularity", "method", "num_layers"))
    return switch | {key: "null" if value == "none" else value for key, value in zip(keys, values, strict=True)}


def _megatron_settings(launch: Launch, job: Job, model: str, placement: Placement, actor: Placement) -> Settings:
    engine, layout = MEGATRON[model], actor.layout
    settings = {f"{engine}.{key}": getattr(layout, degree) for degree, key in DEGREES.items()}
    settings[f"{engine}.expert_tensor_parallel_size"] = section_of(job).expert_tp or "null"
    settings[f"{engine}.sequence_parallel"] = actor.options.sequence_parallel
    settings |= _offload_settings(engine, model, placement)
    if model in TRAINERS:
        settings[f"{engine}.grad_offload"] = "weights" in placement.offload
        shares_recompute = launch.has(releases.CRITIC_SHARES_OVERRIDES) and not launch.has(
            releases.CHECKPOINTING_KWARGS
        )
        settings |= recompute_settings(launch, model, (actor if shares_recompute else placement).options.recompute)
        for end, layers in zip(("first", "last"), megatron.stage_ends(layout.stage_layers), strict=True):
            settings[f"{launch.overrides(model)}.num_layers_in_{end}_pipeline_stage"] = layers
    return settings


def _reward_settings(launch: Launch, job: Job, placements: Placements) -> Settings:
    if not (reward := placements.get("reward_infer")):
        return {f"{REWARD}.enable": False}
    has_pool = reward.layout.mesh != placements["actor_train"].layout.mesh
    settings: Settings = {
        f"{REWARD}.enable": True,
        f"{REWARD}.model_path": helpers.model_name(job, "reward"),
        f"{REWARD}.enable_resource_pool": has_pool,
        **(_pool_settings(job, REWARD, "reward", reward) if has_pool else {}),
    }
    if launch.serves_reward:
        settings[f"{REWARD}.rollout.name"] = placements[GENERATE].layout.engine
        settings[f"{REWARD}.rollout.tensor_model_parallel_size"] = reward.layout.tp
        settings[f"{REWARD}.rollout.max_num_batched_tokens"] = helpers.tokens_per_device(job, reward)
    return settings
