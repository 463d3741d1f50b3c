"""Reads the job from AReaL's config."""

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.areal.agent import response_tokens
from realplan.planner.frameworks.dialects.areal.allocation import MODE, Allocation
from realplan.planner.frameworks.dialects.areal.keys import (
    CONCURRENT,
    EAGER,
    GRAPH_SIZES,
    RUNNING,
    SECTIONS,
    attention_replicas,
    has_section,
    keeps_fp32,
)
from realplan.planner.frameworks.dialects.areal.lora import read_lora
from realplan.planner.io.documents import Document

# These values of `actor.prox_logp_method` do without a pass of their own.
_APPROXIMATIONS = ("loglinear", "reuse_train_logp")


def read_job(allocation: Allocation, notes: Notes) -> Document:
    config = allocation.config
    has_rollout = any(has_section(config, section) for section in ("rollout", "gconfig"))
    if not (has_rollout or any(engine in config.text(MODE) for engine in RUNNING)):
        raise InputError(f"{config.origin}: has no rollout, as in AReaL's SFT and DPO; only PPO and GRPO are checked")
    if config.is_on(MODE) and not (allocation.uses_mode or allocation.is_spmd):
        notes.assume("allocation_mode has no effect: only a launcher reads it, and the roles have their own backends.")
    models = {"actor": config.get("actor.path"), "reward": helpers.SOME_REWARD_FUNCTION}
    models |= {model: config.get(f"{SECTIONS[model]}.path") or models["actor"] for model in allocation.models[1:]}
    prompt = helpers.prompt_tokens(config, notes, "train_dataset.max_length")
    response = response_tokens(config, prompt, notes)
    prompts, samples = config.count("train_dataset.batch_size"), config.count("gconfig.n_samples")
    kl_coef = config.number("actor.kl_ctl") if "reference" in models else None
    return {
        "algorithm": helpers.algorithm_of("ppo" if "critic" in models else "grpo", kl_coef),
        "models": models,
        "cluster": {
            "nodes": config.count("cluster.n_nodes"),
            "devices_per_node": config.count("cluster.n_gpus_per_node"),
        },
        "batch": {
            "prompts": prompts,
            "samples_per_prompt": samples,
            "minibatches": min(minibatches_of(config, "actor"), prompts * samples),
        },
        "lengths": {"prompt": prompt, "response": response},
        "training": {"staleness": _staleness(config), "lora": read_lora(allocation, notes)},
        "framework": _section(allocation, notes),
    }


def minibatches_of(config: Config, section: str) -> int:
    if section == "actor" and config.text("actor.prox_logp_method") == "reuse_train_logp":
        return 1
    return config.count(f"{section}.ppo_n_minibatches")


def _staleness(config: Config) -> int:
    if "async_training" in config.given and not config.flag("async_training"):
        return 0
    return config.optional("rollout.max_head_offpolicyness") or 0


def _section(allocation: Allocation, notes: Notes) -> Document:
    config, actor, engine = allocation.config, allocation.backends["actor"], allocation.backends["rollout"].engine
    recomputes = config.flag("actor.recompute_logprob")
    if config.flag("actor.use_decoupled_loss"):
        recomputes = config.text("actor.prox_logp_method") not in _APPROXIMATIONS
    running = config.optional(RUNNING[engine])
    if running and engine == "sglang":
        running = max(1, running // attention_replicas(config))
    return {
        "recompute_logprobs": recomputes,
        "fp32_state": keeps_fp32(config, "actor"),
        "expert_tp": actor.expert_tp if actor.e > 1 else None,
        "rollout_sleeps": allocation.release.offloads or not allocation.is_colocated,
        **helpers.cuda_graphs(config, notes, EAGER[engine], *(GRAPH_SIZES if engine == "sglang" else ())),
        "running_sequences": helpers.running_sequences(running),
        "concurrent_prompts": _concurrent_prompts(config),
    }


def _concurrent_prompts(config: Config) -> int | None:
    """Return the cap on prompts in flight, if it is below what the staleness allows. Without one it is a batch."""
    prompts = config.count("train_dataset.batch_size")
    most = config.optional(CONCURRENT) or prompts
    return most if most < prompts * (1 + _staleness(config)) else None
