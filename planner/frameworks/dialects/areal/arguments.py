"""Ports the assertions that AReaL's config classes make on single sections, whatever the layout.

A rule applies to the releases that have its keys. Where a key takes one of some words, keys/areal.csv lists them.
"""

import re
from collections.abc import Iterator

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects.areal.keys import has_section

_ATTENTION = r"eager|sdpa|flash_attention_[23]|flex_attention|.+/.+"
# The least value of each key under a model's section.
_LEAST = {
    "logprobs_chunk_size": 1,
    "fsdp.optim_step_prefetch_layers": 0,
    "archon.pp_layers_per_stage": 1,
    "archon.pp_first_stage_less_layers": 0,
    "archon.pp_last_stage_less_layers": 0,
    "megatron.lm_head_loss_chunk_size": 0,
}


def check_arguments(config: Config, notes: Notes) -> None:
    models = (_of_a_model(config, name) for name in ("actor", "critic", "ref") if has_section(config, name))
    others = (_of_the_loss, _of_the_importance_weights, _of_the_rollout, _of_the_run)
    for violations in (*models, *(rules(config) for rules in others)):
        try:
            for violation in violations:
                notes.require(False, violation)
        except InputError as error:
            # These settings do not size the job, so the other answers still hold.
            notes.assume(f"Some rules are taken to hold, since this is unknown: {error}.")


def _of_the_run(config: Config) -> Iterator[str]:
    yield from _below(config, "total_train_epochs", 1)
    kind = config.text("teacher.engine_type")
    if kind and has_section(config, "teacher") and not has_section(config, f"teacher.{kind}"):
        yield f"teacher.engine_type {kind} needs the section teacher.{kind}"


def _of_a_model(config: Config, name: str) -> Iterator[str]:
    for key, least in _LEAST.items():
        yield from _below(config, f"{name}.{key}", least)
    yield from _spec_count(config, f"{name}.scheduling_spec", 2)
    # Kernels from the hub came with the check of this key.
    if f"{name}.use_kernels" in config.defaults and not re.fullmatch(_ATTENTION, config.text(f"{name}.attn_impl")):
        yield f"{name}.attn_impl takes eager, sdpa, flash_attention_2 or _3, flex_attention or a kernel on the hub"
    yield from _exclusive(config, f"{name}.fsdp.memory_efficient_load", f"{name}.init_from_scratch")
    if config.text(f"{name}.archon.fp8_config.mode") == "blockwise":
        yield from _needs(config, f"{name}.archon.fp8_config.mode", f"{name}.archon.fp8_config.use_triton")
    if config.text(key := f"{name}.archon.moe_router_dtype") not in ("fp32", ""):
        yield f"{key} takes fp32 or null"
    chunks = f"{name}.megatron.lm_head_loss_chunk_size"
    yield from _needs(config, chunks, f"{name}.megatron.enable_chunked_logits")
    yield from _exclusive(config, chunks, f"{name}.megatron.entropy_requires_grad")
    yield from _exclusive(config, chunks, f"{name}.megatron.enable_mtp")


def _of_the_loss(config: Config) -> Iterator[str]:
    for norm in ("actor.reward_norm", "actor.adv_norm"):
        if "group" in (config.get(f"{norm}.mean_level"), config.get(f"{norm}.std_level")):
            yield from _below(config, f"{norm}.group_size", 1)
    if config.flag("gconfig.reward_normalization") and has_section(config, "actor.reward_norm"):
        yield "gconfig.reward_normalization and actor.reward_norm would normalise the rewards twice"
    if config.flag("actor.use_sapo_loss"):
        taus = ("actor.sapo_tau_pos", "actor.sapo_tau_neg")
        yield from (f"{key} must be above 0" for key in taus if config.number(key) <= 0)
    yield from _exclusive(config, "actor.use_sapo_loss", "actor.use_decoupled_loss")
    yield from _exclusive(config, "actor.use_cispo_loss", "actor.use_sapo_loss")
    if config.flag("actor.use_cispo_loss"):
        if config.number("actor.eps_clip_higher") <= 0:
            yield "actor.use_cispo_loss needs an actor.eps_clip_higher above 0"
        if config.text("actor.importance_sampling_level") != "token":
            yield "actor.use_cispo_loss needs actor.importance_sampling_level=token"
    if config.flag("actor.overlong_reward_penalty"):
        needed = ("actor.overlong_tokens", "actor.overlong_penalty_factor")
        yield from (f"actor.overlong_reward_penalty needs {key}" for key in needed if config.get(key) is None)
    yield from _needs(config, "actor.log_agent_stats", "actor.log_agent_stats_keys")
    if str(config.get("actor.gae_lambda")).lower() in ("true", "false", ""):
        yield "actor.gae_lambda takes a number or the path of a function"


def _of_the_importance_weights(config: Config) -> Iterator[str]:
    mode, cap = "actor.behave_imp_weight_mode", "actor.behave_imp_weight_cap"
    if mode in config.defaults and config.get(cap) is not None:
        if config.text(mode) == "disabled":
            yield f"{mode} disabled needs {cap}=null"
        elif config.number(cap) <= 1:
            yield f"{cap} must be above 1"
    if not has_section(config, section := "actor.rejection_sampling"):
        return
    metric, upper = config.text(f"{section}.metric"), config.number(f"{section}.upper")
    if (floor := {"ratio": 1, "kl_k2": 0, "kl_k3": 0}.get(metric)) is not None and upper <= floor:
        yield f"{section}.upper must be above {floor} for the metric {metric}"
    if config.get(f"{section}.lower") is not None:
        if (lower := config.number(f"{section}.lower")) > upper:
            yield f"{section}.lower must not exceed its upper"
        elif metric == "ratio" and lower <= 0:
            yield f"{section}.lower must be above 0 for the metric ratio"
    if config.text(f"{section}.action") == "clamp" and metric != "ratio":
        yield f"{section}.action clamp needs the metric ratio"


def _of_the_rollout(config: Config) -> Iterator[str]:
    yield from _spec_count(config, "rollout.scheduling_spec", 2)
    yield from _spec_count(config, "rollout.agent.scheduling_spec", 1)
    yield from _below(config, "rollout.agent.set_reward_finish_timeout", 0)
    for key in ("admin_api_key", "agent.admin_api_key", "openai.admin_api_key", "agent.agent_cls_path"):
        if not str(config.given.get(f"rollout.{key}")).strip():
            yield f"rollout.{key} must not be empty"
    if config.flag("rollout.deterministic_sampling"):
        for section in ("gconfig", "eval_gconfig"):
            if config.get(f"{section}.seed") is not None and config.number(f"{section}.n_samples") > 1:
                yield f"rollout.deterministic_sampling with {section}.seed would make a prompt's samples all alike"
    if "online" in (config.get("rollout.agent.mode"), config.get("rollout.openai.mode")):
        if config.number("total_train_steps") < config.number("total_train_epochs"):
            yield "online rollouts need total_train_steps, of at least total_train_epochs"
        if has_section(config, "valid_dataset") and "rollout.backend" in config.defaults:
            yield "online rollouts take no valid_dataset"


def _below(config: Config, key: str, least: int) -> Iterator[str]:
    if key in config.given and config.get(key) is not None and config.number(key) < least:
        yield f"{key} must be at least {least}"


def _needs(config: Config, key: str, other: str) -> Iterator[str]:
    if config.is_on(key) and not config.is_on(other):
        yield f"{key} needs {other}"


def _exclusive(config: Config, key: str, other: str) -> Iterator[str]:
    if config.is_on(key) and config.is_on(other):
        yield f"{key} cannot go with {other}"


def _spec_count(config: Config, key: str, most: int) -> Iterator[str]:
    if isinstance(specs := config.get(key), list) and key in config.given and not 1 <= len(specs) <= most:
        yield f"{key} has {len(specs)} entries, and takes {'1 or 2' if most == 2 else most}"
