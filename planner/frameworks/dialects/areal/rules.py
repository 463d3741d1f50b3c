"""Ports the assertions that AReaL's trainer, engines, schedulers and launchers make on how roles are laid out."""

import math
from collections.abc import Iterator

from realplan.planner.frameworks.dialects.areal.allocation import Allocation
from realplan.planner.frameworks.dialects.areal.calls import fewest_micro_batches
from realplan.planner.frameworks.dialects.areal.job import minibatches_of
from realplan.planner.frameworks.dialects.areal.keys import SECTIONS, UPDATE_MODE
from realplan.planner.frameworks.dialects.base import PROGRAM
from realplan.planner.spec.job import Job

# Tree training pads a micro-batch to whole blocks of its attention mask.
_TREE_BLOCK_TOKENS = 128


def broken_rules(allocation: Allocation, job: Job) -> Iterator[str]:
    for model in (model for model in allocation.models if model in job.shapes):
        yield from _of_the_batch(allocation, job, model)
        yield from _of_the_engine(allocation, job, model)
        yield from _of_tree_training(allocation, model)
    if allocation.release.is_supported:
        yield from _of_colocation(allocation)
        yield from _of_weight_updates(allocation)
        yield from _of_the_rollout(allocation, job)
        yield from _of_the_launcher(allocation, job)


def _of_the_batch(allocation: Allocation, job: Job, model: str) -> Iterator[str]:
    config, name, backend = allocation.config, SECTIONS[model], allocation.backends[model]
    if (prompts := job.batch.prompts) % backend.d:
        yield f"the {model}'s {backend.d} data-parallel ranks do not divide train_dataset.batch_size {prompts}"
        return
    share, group = job.batch.samples // backend.d, config.optional(f"{name}.mb_spec.granularity") or 1
    updates = 1 if model == "reference" else minibatches_of(config, name)
    passes = fewest_micro_batches(config, name, backend)
    if share % group:
        yield f"{name}.mb_spec.granularity {group} does not divide the {share} samples of a data-parallel rank"
    elif share < updates * passes * group:
        cuts = f"{updates} minibatches ({name}.ppo_n_minibatches)" if updates > 1 else "one pass"
        yield f"a data-parallel rank of the {model} has {share} samples, too few for {cuts} of {passes} micro-batches"


def _of_the_engine(allocation: Allocation, job: Job, model: str) -> Iterator[str]:
    config, name, backend, shape = allocation.config, SECTIONS[model], allocation.backends[model], job.shapes[model]
    optimizer = config.text(f"{name}.optimizer.type")
    if backend.engine == "fsdp":
        if backend.p > 1 or backend.e > 1:
            yield f"{name}: FSDP takes d, t and c only"
        if shape.kv_heads % backend.t:
            yield f"{name}: FSDP's t {backend.t} does not divide the {shape.kv_heads} KV heads"
        if shape.heads % backend.c or (shape.kv_heads % backend.c and backend.c % shape.kv_heads):
            yield f"{name}: c {backend.c} does not suit {shape.heads} heads and {shape.kv_heads} KV heads"
        if config.flag(f"{name}.fsdp.per_layer_optim_step") and optimizer != "adam":
            yield f"{name}.fsdp.per_layer_optim_step needs {name}.optimizer.type=adam"
        if config.text(key := f"{name}.optimizer.lr_scheduler_type") not in ("constant", "linear", "cosine"):
            yield f"{key} takes constant, linear or cosine under FSDP"
        if config.flag(f"{name}.use_lora") and config.text(f"{name}.peft_type") != "lora":
            yield f"{name}.peft_type takes only lora"
    elif backend.engine == "megatron":
        bridge = config.text(key := f"{name}.megatron.bridge_type")
        if optimizer == "adam_bf16":
            yield f"{name}.optimizer.type takes adam or sgd under Megatron"
        if config.number(f"{name}.megatron.virtual_pipeline_parallel_size") > 1 and backend.p == 1:
            yield f"{name}.megatron.virtual_pipeline_parallel_size needs a pipeline, with p above 1"
        if backend.c > 1 and shape.recurrence:
            yield f"{name}: Megatron takes no c for a model with recurrent layers, whose sequences it does not pack"
        if config.flag(f"{name}.use_lora") and bridge == "mbridge":
            yield f"{name}.use_lora needs {key}=megatron-bridge"
        if bridge == "megatron-bridge" and config.flag(f"{name}.is_critic"):
            yield f"{key} megatron-bridge cannot load a critic"
    elif backend.e > 1 and backend.devices % (backend.p * backend.e * backend.expert_tp):
        yield f"{name}: expert TP {backend.expert_tp} x EP {backend.e} x PP {backend.p} does not divide its GPUs"


def _of_tree_training(allocation: Allocation, model: str) -> Iterator[str]:
    config, name, backend = allocation.config, SECTIONS[model], allocation.backends[model]
    if not config.flag(tree := f"{name}.enable_tree_training"):
        return
    is_megatron, block = backend.engine == "megatron", math.lcm(_TREE_BLOCK_TOKENS, backend.t)
    obstacles = {
        "context parallelism": backend.c > 1,
        "a critic": config.flag(f"{name}.is_critic"),
        "megatron-bridge": is_megatron and config.text(f"{name}.megatron.bridge_type") == "megatron-bridge",
        "enable_chunked_logits": is_megatron and config.flag(f"{name}.megatron.enable_chunked_logits"),
    }
    yield from (f"{tree} cannot go with {obstacle}" for obstacle, is_there in obstacles.items() if is_there)
    if not config.flag(f"{name}.pad_to_maximum"):
        yield f"{tree} needs {name}.pad_to_maximum"
    if (config.optional(key := f"{name}.mb_spec.max_tokens_per_mb") or 1) % block:
        yield f"{tree} needs a {key} that is a multiple of {block}"


def _of_colocation(allocation: Allocation) -> Iterator[str]:
    config, release, roles = allocation.config, allocation.release, allocation.roles
    is_asked = allocation.target("rollout") == "actor" or allocation.target("actor") == "rollout"
    if release.offloads:
        # With awex, the actor and the rollout free their memory by its means.
        others = any(config.flag(f"{name}.offload") for name in ("critic", "ref", "teacher"))
        sleeps = others or (not allocation.uses_awex and (is_asked or config.flag("actor.offload")))
        if sleeps and not config.flag("enable_offload"):
            yield "offloading and colocation need enable_offload"
        if is_asked and config.text(UPDATE_MODE) not in release.colocated_updates:
            yield f"a colocated rollout needs {UPDATE_MODE}={' or '.join(release.colocated_updates)}"
    if allocation.is_spmd:
        return
    for index, role in enumerate(roles):
        earlier = [SECTIONS[other] for other in roles[:index]]
        if allocation.target(role) not in (None, *earlier):
            yield (
                f"{SECTIONS[role]}.scheduling_strategy.target must be a role that has started by then: "
                f"{', '.join(earlier) or 'none has, so colocate the others with the actor'}"
            )
    rollout = allocation.backends["rollout"]
    may_group = release.groups_colocated_gpus and config.text("scheduler.type") != "local"
    if allocation.target("rollout") and rollout.d < rollout.devices and not may_group:
        way_out = ", or scheduler.type=ray or slurm" * release.groups_colocated_gpus
        yield f"a colocated rollout needs one replica for each GPU, with t and p of 1{way_out}"


def _of_weight_updates(allocation: Allocation) -> Iterator[str]:
    config, release, mode = allocation.config, allocation.release, allocation.config.text(UPDATE_MODE)
    actor, rollout = allocation.backends["actor"], allocation.backends["rollout"]
    versions = {config.text(f"{name}._version") for name in ("actor", "rollout")}
    is_megatron_to_sglang = (actor.engine, rollout.engine) == ("megatron", "sglang")
    # The controllers of v2 came with optimizer_dtype, and choose the way for the weights themselves.
    has_v2 = "actor.optimizer_dtype" in config.defaults
    if has_v2 and len(versions) > 1:
        yield "actor._version and rollout._version must be the same"
    if is_megatron_to_sglang and config.flag("actor.use_lora"):
        yield "LoRA under Megatron needs a vLLM rollout"
    if config.flag(delta := "actor.enable_delta_weight_update"):
        needs = {
            "actor.ppo_n_minibatches=1": minibatches_of(config, "actor") == 1,
            "a rollout on GPUs of its own": not allocation.target("rollout"),
            "Megatron and SGLang": is_megatron_to_sglang,
            "actor._version=v2": "v2" in versions,
            f"{UPDATE_MODE}=awex": mode == "awex",
            "actor.use_lora=false": not config.flag("actor.use_lora"),
            "actor.weight_update_delta_method=adamw": config.text("actor.weight_update_delta_method") == "adamw",
            "an actor.weight_update_anchor_interval of at least 0": config.number("actor.weight_update_anchor_interval")
            >= 0,
        }
        yield from (f"{delta} needs {need}" for need, is_met in needs.items() if not is_met)
    if has_v2 and "v2" in versions:
        return
    if mode not in (modes := dict.fromkeys(("xccl", "disk", *release.colocated_updates))):
        yield f"{UPDATE_MODE} takes one of {', '.join(modes)}, not '{mode:.60}'"
    if allocation.uses_awex and not is_megatron_to_sglang:
        yield f"{UPDATE_MODE} awex needs a Megatron actor and an SGLang rollout"
    if mode != "xccl":
        return
    if rollout.engine == "sglang" and config.flag("actor.use_lora"):
        yield f"LoRA with SGLang needs {UPDATE_MODE}=disk"
    if rollout.engine == "sglang" and rollout.p > 1 and not release.pipelines_sglang:
        yield "SGLang cannot be pipelined in this version, so its p must be 1"
    if actor.engine == "megatron" and rollout.engine in release.matches_stages and rollout.p not in (1, actor.p):
        yield f"a pipelined rollout needs Megatron's {actor.p} stages, not {rollout.p}"


def _of_the_rollout(allocation: Allocation, job: Job) -> Iterator[str]:
    config, engine, prompts = allocation.config, allocation.backends["rollout"].engine, job.batch.prompts
    if engine == "vllm" and config.flag("rollout.return_routed_experts"):
        yield "rollout.return_routed_experts needs SGLang"
    if engine == "sglang" and config.flag("gconfig.use_beam_search"):
        yield "gconfig.use_beam_search needs vLLM"
    # Under a launcher, each data-parallel rank has a queue of its own.
    share = prompts // allocation.backends["actor"].d if allocation.is_spmd else prompts
    queue = config.optional("rollout.queue_size") or 16 * (config.optional("rollout.max_concurrent_rollouts") or share)
    if queue < share:
        yield f"rollout.queue_size, or else 16 times max_concurrent_rollouts, is {queue}, and must hold {share} prompts"
    admitted = (config.optional(key := "rollout.consumer_batch_size") or 1) * (1 + job.training.staleness)
    if key in config.given and admitted < share:
        yield f"{key} admits {admitted} prompts before the first update, so a batch of {share} is never complete"


def _of_the_launcher(allocation: Allocation, job: Job) -> Iterator[str]:
    config, actor, rollout = allocation.config, allocation.backends["actor"], allocation.backends["rollout"]
    if PROGRAM not in config.given:
        return
    if config.flag("actor.use_lora"):
        yield "LoRA needs the single controller: run the entry script itself, with scheduler.type"
    if config.text(PROGRAM).endswith(".local"):
        return
    if not allocation.is_colocated and (used := actor.devices + rollout.devices) != job.cluster.devices:
        yield f"the launchers for Ray and Slurm need all {job.cluster.devices} GPUs to be allocated, not {used}"
    if rollout.p > 1:
        yield "the launchers for Ray and Slurm cannot pipeline the rollout"
    if rollout.engine == "vllm" and rollout.t > job.cluster.devices_per_node:
        yield "the launchers for Ray and Slurm keep vLLM's t within a node"
