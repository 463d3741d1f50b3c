"""Reads OpenRLHF's flags as a job, its pools and its calls."""

import math
from collections.abc import Iterator

from realplan.planner.frameworks.config import Config, Notes
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.base import Meshes
from realplan.planner.frameworks.dialects.helpers import entry, parts
from realplan.planner.frameworks.dialects.openrlhf import keys
from realplan.planner.frameworks.dialects.openrlhf.releases import OpenRlhfRelease
from realplan.planner.frameworks.dialects.openrlhf.rules import batch_rules, rules
from realplan.planner.frameworks.dialects.pools import Pool
from realplan.planner.frameworks.dialects.rollout import GENERATE, Context, rollout_entry
from realplan.planner.frameworks.effects import Effect
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job

_ESTIMATORS = ("gae", "reinforce", "rloo", "reinforce_baseline", "group_norm", "dr_grpo")


def read_job(config: Config, release: OpenRlhfRelease, notes: Notes) -> Document:
    estimator = config.choice("algo.advantage.estimator", *_ESTIMATORS)
    for rule in rules(config, release):
        notes.require(*rule)
    for is_on, key, meaning, effect in _unmodelled(config, release):
        if is_on:
            notes.unmodelled[f"{meaning} ({config.name(key)})"] = effect
    actor, has_function = config.get("actor.model_name_or_path"), keys.has_function(config)
    reward = helpers.SOME_REWARD_FUNCTION if has_function else config.get("reward.model_name_or_path")
    models = {"actor": actor, "reward": reward}
    if estimator == "gae":
        models["critic"] = config.get("critic.model_name_or_path") or (actor if has_function else reward)
    name, kl_coef = {"gae": "ppo", "rloo": "rloo"}.get(estimator, "grpo"), config.number("algo.kl.init_coef")
    staleness = config.optional("train.async_queue_size") or 1
    algorithm, batch = (
        helpers.algorithm_of(name, kl_coef or None, config.count("train.max_epochs")),
        _batch(config, notes),
    )
    document = {
        "algorithm": helpers.with_filter(algorithm, batch, config.flag(keys.FILTER)),
        "models": models,
        "batch": batch,
        "lengths": _lengths(config, release, notes),
        "training": {"staleness": staleness if config.flag("train.async_enable") else 0},
        "framework": {
            "zero_stage": int(config.choice("ds.zero_stage", "0", "1", "2", "3")),
            "host_optimizer": config.flag("ds.adam_offload"),
            "padded_micro_batches": not keys.packs(config),
            **helpers.cuda_graphs(config, notes, "vllm.enforce_eager"),
            "rollout_sleeps": config.flag("vllm.enable_sleep") or not keys.shares_with_rollout(config),
            "partial_rollouts": config.flag(keys.PARTIAL) or None,
            "started_prompts": config.optional(keys.STARTED) if _generated_batches(config) > 1 else None,
        },
    }
    if config.flag(keys.FILTER) and not helpers.is_filtered(document):
        notes.unmodelled[f"generating again for filtered groups ({config.name(keys.FILTER)})"] = "time"
    if config.flag(keys.PARTIAL):
        notes.assume(f"{config.name(keys.PARTIAL)} gains no time: a batch still waits for its longest response.")
    return document


def _generated_batches(config: Config) -> float:
    prompts = config.count("rollout.batch_size")
    return (config.optional(keys.STARTED) or prompts) / prompts


def _unmodelled(config: Config, release: OpenRlhfRelease) -> Iterator[tuple[object, str, str, Effect]]:
    """Yield the settings that are not modelled at some of their values, each after whether it has such a value."""
    tp, stride, entropy = "ds.tensor_parallel_size", "ds.ring_attn_head_stride", "actor.entropy_coef"
    yield config.count(tp) > 1, tp, "DeepSpeed's TP, priced as ring attention", "memory"
    yield config.count("ds.zpg") > 1, "ds.zpg", "ZeRO++'s second copy of the weights", "more memory"
    is_wider = config.count("ds.ring_attn_size") > 1 and config.known_numbers(stride) > [1]
    yield is_wider, stride, "ring attention over several heads at once", "more activations"
    has_entropy = config.get(entropy) is not None if release.logs_entropy else config.is_on(entropy)
    yield has_entropy, entropy, "the entropy of the logits in training", "more activations"
    yield config.get("ds.grad_accum_dtype") == "fp32", "ds.grad_accum_dtype", "gradients in fp32", "more state"
    yield release.needs_bf16_flag and not config.flag("bf16"), "bf16", "training in fp32, without", "more memory"
    # Packing turns FlashAttention on.
    if not keys.packs(config):
        is_eager = release.needs_flash_flag and not config.flag("flash_attn")
        yield is_eager, "flash_attn", "attention's whole matrix of scores, without", "more memory"
        key = "ds.attn_implementation"
        yield config.get(key) == "eager", key, "attention's whole matrix of scores", "more memory"
    for key in ("actor.optim", "critic.optim"):
        yield config.get(key) == "muon", key, "the Muon optimizer", "less state"
    batches, queued = _generated_batches(config), config.optional("train.async_queue_size") or 1
    yield batches < 1, keys.STARTED, "generating fewer prompts than a step takes", "time"
    yield batches > queued, keys.STARTED, "the trainer's wait where more is generated than the queue holds", "time"
    yield config.get("vllm.sync_backend") == "gloo", "vllm.sync_backend", "weights sent through the host", "time"


def _batch(config: Config, notes: Notes) -> Document:
    prompts, samples = config.count("rollout.batch_size"), config.count("rollout.n_samples_per_prompt")
    minibatches = prompts * samples // config.count("train.batch_size")
    if not minibatches:
        outcome = "no update is made" if config.flag("train.dynamic_batch_enable") else "an update spans several steps"
        notes.assume(
            f"{config.name('train.batch_size')} is more than a step's {prompts * samples} samples, so {outcome}. "
            "A step is priced with one."
        )
    return {"prompts": prompts, "samples_per_prompt": samples, "minibatches": max(1, minibatches)}


def _lengths(config: Config, release: OpenRlhfRelease, notes: Notes) -> Document:
    if not release.caps_the_sum:
        return {"prompt": config.count("prompt_max_len"), "response": config.count("rollout.max_new_tokens")}
    total, response = max(2, config.count("data.max_len")), config.optional("rollout.max_new_tokens")
    is_capped = bool(response and response < total)
    if response and is_capped and not config.is_on(keys.AGENT):
        return {"prompt": total - response, "response": response}
    # An agent's turns may fill all that its prompt leaves. The cap on new tokens only cuts a long prompt short.
    prompt = min(helpers.ASSUMED_PROMPT_TOKENS, total // 2, total - (response or 0) * is_capped)
    notes.assume(f"Of the {total} tokens of {config.name('data.max_len')}, {prompt} are taken to be the prompt.")
    return {"prompt": prompt, "response": total - prompt}


def read_pools(config: Config) -> list[Pool]:
    together, has_critic = config.flag("train.colocate_all"), keys.has_critic(config)
    # The critic's pool with the reward model is a new one, even where all else is colocated.
    has_own_pool = has_critic and config.flag("train.colocate_critic_reward")
    leaders = {"actor": "actor"}
    if config.number("algo.kl.init_coef") > 0:
        leaders["reference"] = "actor" if together or config.flag("train.colocate_actor_ref") else "reference"
    for model, is_present in (("critic", has_critic), ("reward", not keys.has_function(config))):
        if is_present:
            leaders[model] = "critic" if has_own_pool else "actor" if together else model
    if keys.shares_with_rollout(config):
        leaders["rollout"] = "actor"
    pools = []
    for leader in dict.fromkeys(leaders.values()):
        nodes, each = keys.pool_size(config, leader)
        pools.append(Pool(tuple(role for role in leaders if leaders[role] == leader), nodes * each, nodes))
    engines = config.count("vllm.num_engines") * config.count("vllm.tensor_parallel_size")
    return pools if "rollout" in leaders else [*pools, Pool(("rollout",), engines)]


def read_calls(
    config: Config, release: OpenRlhfRelease, job: Job, meshes: Meshes, notes: Notes
) -> dict[str, CallEntry]:
    rollout = CallEntry(devices=meshes["rollout"], tp=config.count("vllm.tensor_parallel_size"), engine="vllm")
    context = Context("data.max_len", refuses="context")
    calls = {GENERATE: rollout_entry(config, job, notes, "vllm.gpu_memory_utilization", rollout, context=context)}
    cp, sleeps = keys.replica_devices(config), config.flag("ds.enable_sleep") and not config.flag("ds.adam_offload")
    for model in job.shapes:
        # A colocated model may take only the first of the actor's GPUs.
        mesh = meshes[model][: math.prod(keys.pool_size(config, model))]
        for rule in batch_rules(config, release, model, len(mesh), job.batch.samples):
            notes.require(*rule)
        layout, is_trained = CallEntry(devices=mesh, cp=cp, engine="fsdp"), job.dataflow.trainer(model) is not None
        offload_key = "ref.offload" if release.offloads_together else f"{keys.SECTIONS[model]}.offload"
        offload = parts(weights=not is_trained and config.flag(offload_key))
        calls[f"{model}_infer"] = entry(layout, offload=offload, **_budget(config, job, "rollout"))
        if is_trained:
            batch, dp = config.count("train.batch_size"), max(1, len(mesh) // cp)
            if config.flag("train.dynamic_batch_enable") and batch % dp:
                notes.side_effect(
                    f"The {model}'s {dp} ranks do not divide {batch} sequences, so an update takes {batch // dp * dp}."
                )
            calls[f"{model}_train"] = entry(
                layout,
                recompute="full" if config.flag("actor.gradient_checkpointing_enable") else "none",
                offload=parts(gradients=sleeps, optimizer=sleeps),
                **_budget(config, job, "train"),
            )
    return calls


def _budget(config: Config, job: Job, stage: str) -> Document:
    if not config.flag("train.dynamic_batch_enable"):
        return {"micro_batch_sequences": config.count(f"{stage}.micro_batch_size")}
    tokens = config.optional(f"{stage}.max_tokens_per_gpu") or config.count("train.max_tokens_per_gpu")
    return helpers.token_budget(job, tokens * keys.replica_devices(config))
