"""Writes a plan as OpenRLHF's flags, and lists the small changes to them that are worth trying."""

from collections.abc import Iterator
from itertools import permutations

from realplan.planner.frameworks.config import Config, Settings
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.base import Placements
from realplan.planner.frameworks.dialects.helpers import among, section_of
from realplan.planner.frameworks.dialects.openrlhf.job import read_pools
from realplan.planner.frameworks.dialects.openrlhf.keys import AGENT, FILTER, PARTIAL, SECTIONS, STARTED
from realplan.planner.frameworks.dialects.openrlhf.releases import OpenRlhfRelease
from realplan.planner.frameworks.dialects.pools import MODELS, USUAL_NODE_DEVICES, Pool, nodes_and_devices
from realplan.planner.frameworks.dialects.rollout import GENERATE, fraction_of
from realplan.planner.spec.job import Job

_FIRST_CALLS = {
    "actor": "actor_train",
    "critic": "critic_train",
    "reference": "reference_infer",
    "reward": "reward_infer",
}


def experiment_settings(job: Job, release: OpenRlhfRelease) -> Settings:
    section, algorithm, batch, staleness = section_of(job), job.algorithm, job.batch, job.training.staleness
    return {
        "algo.advantage.estimator": {"ppo": "gae", "rloo": "rloo"}.get(algorithm.base, "group_norm"),
        "algo.kl.init_coef": algorithm.kl_coef,
        "algo.kl.use_loss": algorithm.base == "grpo" and bool(algorithm.kl_coef),
        "algo.kl.estimator": algorithm.kl_estimator,
        "reward.remote_url": None if job.environment and not job.source else _reward_file(job),
        AGENT: "your_agent.py" if job.environment else None,
        "rollout.batch_size": batch.prompts,
        "rollout.n_samples_per_prompt": batch.samples_per_prompt,
        "train.batch_size": batch.samples // batch.minibatches,
        "train.max_epochs": algorithm.update_epochs,
        "train.async_enable": bool(staleness),
        "data.max_len": job.lengths.longest if release.caps_the_sum else None,
        "prompt_max_len": job.lengths.prompt.max,
        "rollout.max_new_tokens": job.lengths.response.max,
        **({"train.async_queue_size": staleness} if staleness else {}),
        **({FILTER: True} if algorithm.dynamic_sampling else {}),
        **({STARTED: section.started_prompts} if section.started_prompts else {}),
        **({PARTIAL: True} if section.partial_rollouts else {}),
    }


def _reward_file(job: Job) -> str | None:
    """Return the one file that OpenRLHF takes. Several functions, or one in a module, have only a stand-in."""
    files = [function.file for function in job.reward_functions]
    return None if not files else str(files[0]) if len(files) == 1 and files[0] else "reward.py"


def plan_settings(job: Job, release: OpenRlhfRelease, placements: Placements) -> Settings:
    section, actor, rollout = section_of(job), placements["actor_train"], placements[GENERATE]
    meshes = {model: placements[call].layout.mesh for model, call in _FIRST_CALLS.items() if call in placements}
    shares_rollout = rollout.layout.mesh == actor.layout.mesh
    on_the_actors = all(mesh.start == actor.layout.mesh.start for mesh in meshes.values())
    together = shares_rollout or (on_the_actors and bool(job.training.staleness))
    # Where all else is colocated, only this flag keeps the critic apart, even if there is no reward model.
    has_own_pool = "critic" in meshes and not on_the_actors and (together or meshes.get("reward") == meshes["critic"])
    trainers = among(placements, "actor_train", "critic_train")
    passes = among(placements, *(f"{model}_infer" for model in MODELS)) or trainers
    settings: Settings = {
        "train.colocate_all": together,
        "train.colocate_actor_ref": not together and meshes.get("reference") == meshes["actor"],
        "train.colocate_critic_reward": has_own_pool,
        "vllm.num_engines": len(rollout.layout.mesh) // rollout.layout.tp,
        "vllm.tensor_parallel_size": rollout.layout.tp,
        "vllm.gpu_memory_utilization": fraction_of(job, rollout),
        "vllm.enable_sleep": shares_rollout and section.rollout_sleeps,
        "vllm.enforce_eager": not section.cuda_graphs,
        "bf16": True,
        "flash_attn": True,
        "ds.zero_stage": section.zero_stage,
        "ds.adam_offload": section.host_optimizer,
        "ds.enable_sleep": any("optimizer" in trainer.offload for trainer in trainers),
        "ds.ring_attn_size": actor.layout.cp,
        "ds.packing_samples": not section.padded_micro_batches,
        "actor.gradient_checkpointing_enable": any(trainer.options.recompute == "full" for trainer in trainers),
        "train.dynamic_batch_enable": not actor.options.micro_batch_sequences,
    }
    for stage, calls in (("train", trainers), ("rollout", passes)):
        if actor.options.micro_batch_sequences:
            settings[f"{stage}.micro_batch_size"] = helpers.sequences_of(*calls)
        else:
            settings[f"{stage}.max_tokens_per_gpu"] = helpers.tokens_per_device(job, *calls)
    for model, mesh in meshes.items():
        keys = (f"{SECTIONS[model]}.num_nodes", f"{SECTIONS[model]}.num_gpus_per_node")
        settings |= dict(zip(keys, nodes_and_devices(job, model, mesh), strict=True))
        if model != "reference":
            settings[f"{model}.model_name_or_path"] = helpers.model_name(job, model)
        if model in ("reference", "reward"):
            key = "ref.offload" if release.offloads_together else f"{SECTIONS[model]}.offload"
            settings[key] = settings.get(key) or bool(placements[_FIRST_CALLS[model]].offload)
    if has_own_pool:
        settings |= {f"reward.{key}": settings[f"critic.{key}"] for key in ("num_nodes", "num_gpus_per_node")}
    return settings


def moves(config: Config) -> Iterator[Settings]:
    yield from _transfers(config)
    is_dynamic = config.flag("train.dynamic_batch_enable")
    budget = "max_tokens_per_gpu" if is_dynamic else "micro_batch_size"
    if is_dynamic and not config.optional("rollout.max_tokens_per_gpu"):
        config = config.changed({"rollout.max_tokens_per_gpu": config.count("train.max_tokens_per_gpu")})
    yield from helpers.halved_or_doubled(config, f"train.{budget}", f"rollout.{budget}", "ds.ring_attn_size")
    yield from helpers.toggled(config, "actor.gradient_checkpointing_enable", "ds.adam_offload", "ds.enable_sleep")
    yield from ({flag: True} for flag in ("train.dynamic_batch_enable", "ref.offload", "vllm.enable_sleep"))
    yield from ({"ds.packing_samples": True}, {"vllm.enforce_eager": False})
    yield from ({"ds.zero_stage": stage} for stage in (2, 3))
    yield from helpers.other_fractions(config, "vllm.gpu_memory_utilization")
    tp, engines = config.count("vllm.tensor_parallel_size"), config.count("vllm.num_engines")
    for other in (other for other in (tp // 2, 2 * tp) if other and tp * engines % other == 0):
        yield {"vllm.tensor_parallel_size": other, "vllm.num_engines": tp * engines // other}


def _transfers(config: Config) -> Iterator[Settings]:
    """Yield moves of GPUs from one pool to another, the same number on each node, or else whole nodes."""
    tp = config.count("vllm.tensor_parallel_size")

    def resized(pool: Pool, change: int) -> Settings | None:
        devices = pool.devices + change
        has_engines, sections = "rollout" in pool.roles, [SECTIONS[role] for role in pool.roles if role in SECTIONS]
        if devices <= 0 or (has_engines and devices % tp):
            return None
        engines: Settings = {"vllm.num_engines": devices // tp} if has_engines else {}
        if not pool.nodes:
            return engines
        each = pool.devices // pool.nodes
        if devices % pool.nodes == 0 and devices <= USUAL_NODE_DEVICES * pool.nodes:
            return {f"{section}.num_gpus_per_node": devices // pool.nodes for section in sections} | engines
        if devices % each == 0:
            return {f"{section}.num_nodes": devices // each for section in sections} | engines
        return None

    for giver, taker in permutations(read_pools(config), 2):
        unit = max(giver.nodes or 1, taker.nodes or 1)
        for count in range(unit, (USUAL_NODE_DEVICES + 1) * unit, unit):
            if (less := resized(giver, -count)) and (more := resized(taker, count)):
                yield less | more
