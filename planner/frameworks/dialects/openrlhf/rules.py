"""Holds the assertions that OpenRLHF, and DeepSpeed under it, make on the flags."""

import math
from collections.abc import Iterator

from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.flags import Rule
from realplan.planner.frameworks.dialects.openrlhf import keys
from realplan.planner.frameworks.dialects.openrlhf.releases import OpenRlhfRelease
from realplan.planner.frameworks.shell.values import first_unknown


def rules(config: Config, release: OpenRlhfRelease) -> Iterator[Rule]:
    yield from _on_colocation(config)
    yield from _on_generation(config, release)
    yield from _on_rewards(config, release)
    yield from _on_training(config, release)


def _on_colocation(config: Config) -> Iterator[Rule]:
    together = config.flag("train.colocate_all")
    has_own_pool = keys.has_critic(config) and config.flag("train.colocate_critic_reward")
    has_reference = config.number("algo.kl.init_coef") > 0
    for model, partner, is_colocated in (
        ("reference", "actor", has_reference and (together or config.flag("train.colocate_actor_ref"))),
        ("reward", "critic", has_own_pool),
    ):
        yield (
            not is_colocated or keys.pool_size(config, model) == keys.pool_size(config, partner),
            f"the {model} is colocated with the {partner}, so they need the same nodes and GPUs per node",
        )
    devices = math.prod(keys.pool_size(config, "actor"))
    for model, is_present in (("critic", keys.has_critic(config)), ("reward", not keys.has_function(config))):
        if together and is_present and not has_own_pool:
            wanted = math.prod(keys.pool_size(config, model))
            yield wanted <= devices, f"the {model} is colocated on the actor's {devices} GPUs, and asks for {wanted}"
    if keys.shares_with_rollout(config):
        engines = config.count("vllm.num_engines") * config.count("vllm.tensor_parallel_size")
        yield engines == devices, f"colocated vLLM engines have {engines} GPUs, and the actor {devices}"


def _on_generation(config: Config, release: OpenRlhfRelease) -> Iterator[Rule]:
    name = config.name
    if config.flag("train.async_enable"):
        # Without colocation, OpenRLHF turns the sleep off itself.
        sleeps = config.flag("vllm.enable_sleep") and config.flag("train.colocate_all")
        yield not sleeps, f"asynchronous training does not allow {name('vllm.enable_sleep')}"
        yield config.optional("train.async_queue_size"), f"{name('train.async_queue_size')} must be at least 1"
    else:
        needs_async = f"needs {name('train.async_enable')}"
        yield not config.flag("train.partial_rollout_enable"), f"{name('train.partial_rollout_enable')} {needs_async}"
        oversamples = config.number("rollout.vllm_generate_batch_size") > config.count("rollout.batch_size")
        yield (
            not (oversamples and release.oversamples_only_async),
            f"{name('rollout.vllm_generate_batch_size')} above {name('rollout.batch_size')} {needs_async}",
        )
    if agent := str(config.get("train.agent_func_path") or ""):
        yield agent.endswith(".py") or first_unknown(agent), f"{name('train.agent_func_path')} must name a .py file"


def _on_rewards(config: Config, release: OpenRlhfRelease) -> Iterator[Rule]:
    name, estimator = config.name, config.text("algo.advantage.estimator")
    has_groups = config.count("rollout.n_samples_per_prompt") > 1
    needs_function = f"needs {name('reward.remote_url')} or {name('train.agent_func_path')}"
    yield has_groups or estimator not in release.group_estimators, f"{estimator} needs several samples a prompt"
    yield keys.has_function(config) or not config.is_on("eval.dataset"), f"{name('eval.dataset')} {needs_function}"
    if config.flag("algo.dynamic_filtering_enable"):
        filtering, ends = name("algo.dynamic_filtering_enable"), config.known_numbers("algo.dynamic_filtering_range")
        yield keys.has_function(config), f"{filtering} {needs_function}"
        yield has_groups, f"{filtering} needs several samples a prompt"
        is_rising = not ends or (len(ends) == 2 and ends[0] < ends[1])
        yield is_rising, f"{name('algo.dynamic_filtering_range')} takes a lower end and then a higher one"
    for buffer in config.known_numbers("reward.overlong_buffer_len"):
        cap = "rollout.max_new_tokens" if config.optional("rollout.max_new_tokens") else "data.max_len"
        yield buffer <= config.number(cap), f"{name('reward.overlong_buffer_len')} must not exceed {name(cap)}"
    for factor in config.known_numbers("reward.stop_properly_penalty_coef"):
        yield factor <= 1, f"{name('reward.stop_properly_penalty_coef')} must be at most 1"


def _on_training(config: Config, release: OpenRlhfRelease) -> Iterator[Rule]:
    name, is_bf16 = config.name, keys.is_bf16(config, release)
    yield is_bf16 or config.count("ds.tensor_parallel_size") == 1, f"{name('ds.tensor_parallel_size')} needs bf16"
    yield is_bf16 or not config.flag("ds.load_in_4bit"), f"{name('ds.load_in_4bit')} needs bf16"
    yield not config.optional("ds.lora.rank"), f"{name('ds.lora.rank')} fails at the first update: {keys.LORA_FAULT}"
    if release.sleeps_only_under_zero3 and config.flag("ds.enable_sleep") and not config.flag("ds.adam_offload"):
        yield config.number("ds.zero_stage") == 3, f"{name('ds.enable_sleep')} needs {name('ds.zero_stage')} 3"
    if config.is_on("data.max_images_per_prompt"):
        yield not keys.has_critic(config), "a model that takes images cannot have a critic, which gae needs"
        for flag in ("ds.packing_samples", "ds.use_liger_kernel"):
            yield not config.flag(flag), f"a model that takes images does not allow {name(flag)}"


def batch_rules(config: Config, release: OpenRlhfRelease, model: str, devices: int, samples: int) -> Iterator[Rule]:
    """Yield the rules on how a step's samples are dealt out to one model's ranks."""
    dp, is_dynamic = max(1, devices // keys.replica_devices(config)), config.flag("train.dynamic_batch_enable")
    # The assertion came during 0.7.
    if release.is_supported and (model == "actor" or not is_dynamic):
        counts_tp = model == "actor" and release.counts_tp_ranks_as_replicas
        ranks = dp * config.count("ds.tensor_parallel_size") if counts_tp else dp
        micro = config.count("rollout.micro_batch_size")
        yield (
            samples // micro >= ranks,
            f"the batch has too few samples for the {model}'s {ranks} data-parallel ranks "
            f"x {config.name('rollout.micro_batch_size')} {micro}",
        )
    if model in ("actor", "critic"):
        batch, micro = config.count("train.batch_size"), config.count("train.micro_batch_size")
        stated = f"{config.name('train.batch_size')} {batch}"
        if is_dynamic:
            yield batch >= dp, f"{stated} has too few samples for the {model}'s {dp} data-parallel ranks"
            # `balance_experiences` makes one share for each of the actor's ranks, and every trained rank needs one.
            shares = max(1, math.prod(keys.pool_size(config, "actor")) // keys.replica_devices(config))
            under = f"under {config.name('train.dynamic_batch_enable')}"
            yield (
                release.deals_out_a_rest or samples % shares == 0,
                f"{under}, the actor's {shares} data-parallel ranks must divide a step's {samples} samples",
            )
            yield dp <= shares, f"{under}, the critic's {dp} data-parallel ranks must not exceed the actor's {shares}"
        else:
            yield (
                batch % (micro * dp) == 0,
                f"{stated} is no multiple of the {model}'s {dp} ranks x micro-batch {micro}",
            )
