"""Writes a job and its plan as AReaL's settings. The dialect drops the keys that its release lacks."""

from realplan.planner.frameworks.config import Settings
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.areal.allocation import MODE, mode_of
from realplan.planner.frameworks.dialects.areal.backends import Backend
from realplan.planner.frameworks.dialects.areal.keys import (
    CONCURRENT,
    CONTEXTS,
    EAGER,
    FRACTIONS,
    GRAPH_SIZES,
    RUNNING,
    SECTIONS,
    UPDATE_MODE,
)
from realplan.planner.frameworks.dialects.areal.releases import ArealRelease
from realplan.planner.frameworks.dialects.base import Placements
from realplan.planner.frameworks.dialects.helpers import section_of
from realplan.planner.frameworks.dialects.rollout import GENERATE, fraction_of
from realplan.planner.spec.job import Job
from realplan.planner.spec.placement import Placement

_CALLS = {"actor": "actor_train", "critic": "critic_train", "reference": "reference_infer"}


def experiment_settings(job: Job) -> Settings:
    batch, recomputes = job.batch, section_of(job).recompute_logprobs
    return {
        "actor.kl_ctl": job.algorithm.kl_coef,
        "actor.recompute_logprob": recomputes,
        "actor.use_decoupled_loss": recomputes and bool(job.training.staleness),
        "actor.prox_logp_method": "recompute",
        # Updates to bf16 weights are rounded, which changes what is learned. So only the user's config chooses that.
        **{f"{SECTIONS[model]}.optimizer_dtype": "float32" for model in _CALLS if model in job.shapes},
        "train_dataset.batch_size": batch.prompts,
        "train_dataset.max_length": job.lengths.prompt.max,
        "gconfig.n_samples": batch.samples_per_prompt,
        "gconfig.max_new_tokens": job.lengths.response.max,
        "gconfig.max_tokens": job.lengths.longest,
        **{f"{model}.ppo_n_minibatches": batch.minibatches for model in ("actor", "critic") if model in job.shapes},
        "rollout.max_head_offpolicyness": job.training.staleness,
    }


def plan_settings(release: ArealRelease, job: Job, placements: Placements) -> Settings:
    section, rollout = section_of(job), placements[GENERATE]
    models = {model: placements[call] for model, call in _CALLS.items() if call in placements}
    backends = {model: Backend.of(placement.layout, section.expert_tp) for model, placement in models.items()}
    backends["rollout"] = Backend.of(rollout.layout)
    mesh = models["actor"].layout.mesh
    shares = rollout.layout.mesh == mesh
    settings: Settings = {"cluster.n_nodes": job.cluster.nodes, "cluster.n_gpus_per_node": job.cluster.devices_per_node}
    if release.allocation == "backends":
        settings["enable_offload"] = shares or any("weights" in placement.offload for placement in models.values())
        settings |= {f"{SECTIONS[role]}.backend": str(backend) for role, backend in backends.items()}
    else:
        mode = mode_of(backends, shares)
        settings[MODE] = mode.replace(":", ".", 1).replace("fsdp:", "") if release.allocation == "dots" else mode
    can_use_awex = (backends["actor"].engine, backends["rollout"].engine) == ("megatron", "sglang")
    on_shared_gpus = "awex" if can_use_awex and "awex" in release.colocated_updates else "disk"
    settings[UPDATE_MODE] = on_shared_gpus if shares else "xccl"
    if settings[UPDATE_MODE] == "awex":
        settings["sglang.enable_memory_saver"] = True
    settings |= _scheduling("rollout", shares) | _rollout(job, rollout, backends["rollout"])
    for model, placement in models.items():
        name = SECTIONS[model]
        settings |= {
            f"{name}.path": helpers.model_name(job, model),
            f"{name}.mb_spec.max_tokens_per_mb": placement.options.micro_batch_tokens or job.lengths.longest,
            f"{name}.offload": "weights" in placement.offload,
        }
        if model != "actor":
            settings |= _scheduling(name, placement.layout.mesh == mesh)
        if model != "reference":
            settings[f"{name}.gradient_checkpointing"] = placement.options.recompute != "none"
            if placement.layout.engine == "megatron" and placement.options.recompute != "none":
                settings |= recompute_settings(name, placement.options.recompute == "full")
    return settings


def recompute_settings(name: str, is_full: bool) -> Settings:
    """Choose what Megatron recomputes. Selective recomputation takes neither a method nor a count of layers."""
    values = ("full", "uniform", 1) if is_full else ("selective", "null", "null")
    keys = (f"{name}.megatron.recompute_{key}" for key in ("granularity", "method", "num_layers"))
    return dict(zip(keys, values, strict=True))


def least_context(job: Job, engine: str) -> int:
    """Return the shortest context that cuts no sequence. SGLang keeps a position free, where the model has one."""
    longest, positions = job.lengths.longest, job.models.actor.positions
    return longest + (engine == "sglang" and not (positions and positions.scaled == longest))


def _rollout(job: Job, placement: Placement, backend: Backend) -> Settings:
    section, engine, replicas = section_of(job), backend.engine, backend.t // placement.layout.tp
    settings: Settings = {
        CONCURRENT: section.concurrent_prompts or job.batch.prompts * (1 + job.training.staleness),
        FRACTIONS[engine]: fraction_of(job, placement),
        RUNNING[engine]: helpers.most_running(job) * replicas,
        EAGER[engine]: not section.cuda_graphs,
        CONTEXTS[engine]: least_context(job, engine),
    }
    if engine == "sglang":
        settings |= expert_settings(placement.layout.ep, replicas) | {GRAPH_SIZES[0]: section.cuda_graph_sequences}
    return settings


def expert_settings(ep: int, attention_replicas: int) -> Settings:
    return {
        "sglang.ep_size": ep,
        "sglang.enable_dp_attention": attention_replicas > 1,
        "sglang.dp_size": attention_replicas,
    }


def _scheduling(name: str, with_actor: bool) -> Settings:
    strategy = f"{name}.scheduling_strategy"
    if with_actor:
        return {f"{strategy}.type": "colocation", f"{strategy}.target": "actor"}
    return {f"{strategy}.type": "separation"}
