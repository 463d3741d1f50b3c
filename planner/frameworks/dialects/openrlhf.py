"""Reads and writes OpenRLHF's flags. Every model has DeepSpeed's ZeRO, on a pool of its own unless colocated."""

from collections.abc import Iterator
from itertools import permutations
from typing import Any

from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.base import Dialect, Meshes, Placements, Release
from realplan.planner.frameworks.dialects.helpers import among, entry, parts, section_of
from realplan.planner.frameworks.dialects.pools import MODELS, ROLES, Pool, nodes_and_devices
from realplan.planner.frameworks.dialects.rollout import GENERATE, fraction_of, rollout_entry
from realplan.planner.frameworks.effects import Effect
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job

_SECTIONS = {"actor": "actor", "critic": "critic", "reference": "ref", "reward": "reward"}
_FIRST_CALLS = {
    "actor": "actor_train",
    "critic": "critic_train",
    "reference": "reference_infer",
    "reward": "reward_infer",
}
_GROUP_ESTIMATORS = ("rloo", "reinforce_baseline", "group_norm", "dr_grpo")

# Each flag's default, and its name before flags were dotted.
_FLAGS: dict[str, tuple[Any, str]] = {
    **{f"{section}.num_nodes": (1, f"{section}_num_nodes") for section in _SECTIONS.values()},
    **{f"{section}.num_gpus_per_node": (8, f"{section}_num_gpus_per_node") for section in _SECTIONS.values()},
    "actor.model_name_or_path": (None, "pretrain"),
    "critic.model_name_or_path": (None, "critic_pretrain"),
    "reward.model_name_or_path": (None, "reward_pretrain"),
    "reward.remote_url": (None, "remote_rm_url"),
    "train.agent_func_path": (None, "agent_func_path"),
    "train.colocate_actor_ref": (False, "colocate_actor_ref"),
    "train.colocate_critic_reward": (False, "colocate_critic_reward"),
    "train.colocate_all": (False, "colocate_all_models"),
    "vllm.num_engines": (None, "vllm_num_engines"),
    "vllm.tensor_parallel_size": (1, "vllm_tensor_parallel_size"),
    "vllm.gpu_memory_utilization": (0.95, "vllm_gpu_memory_utilization"),
    "vllm.enable_sleep": (False, "vllm_enable_sleep"),
    "vllm.enforce_eager": (False, "enforce_eager"),
    "ds.zero_stage": (2, "zero_stage"),
    "ds.zpg": (1, "zpg"),
    "ds.adam_offload": (False, "adam_offload"),
    "ds.enable_sleep": (False, "deepspeed_enable_sleep"),
    "ds.tensor_parallel_size": (1, "ds_tensor_parallel_size"),
    "ds.ring_attn_size": (1, "ring_attn_size"),
    "ds.packing_samples": (False, "packing_samples"),
    "ds.lora.rank": (0, "lora_rank"),
    "ds.load_in_4bit": (False, "load_in_4bit"),
    "ds.use_liger_kernel": (False, "use_liger_kernel"),
    "ds.grad_accum_dtype": (None, "grad_accum_dtype"),
    "ref.offload": (False, "ref_reward_offload"),
    "actor.gradient_checkpointing_enable": (False, "gradient_checkpointing"),
    "train.batch_size": (128, "train_batch_size"),
    "train.micro_batch_size": (1, "micro_train_batch_size"),
    "train.max_epochs": (1, "max_epochs"),
    "train.dynamic_batch_enable": (False, "use_dynamic_batch"),
    "train.max_tokens_per_gpu": (16192, "train_max_tokens_per_gpu"),
    "train.async_enable": (False, "async_train"),
    "train.async_queue_size": (1, "async_queue_size"),
    "train.partial_rollout_enable": (False, "partial_rollout"),
    "train.enable_ema": (False, "enable_ema"),
    "rollout.batch_size": (1024, "rollout_batch_size"),
    "rollout.n_samples_per_prompt": (1, "n_samples_per_prompt"),
    "rollout.micro_batch_size": (1, "micro_rollout_batch_size"),
    "rollout.max_tokens_per_gpu": ("${train.max_tokens_per_gpu}", "rollout_max_tokens_per_gpu"),
    "rollout.max_new_tokens": (None, "generate_max_len"),
    "data.max_len": (2048, "max_len"),
    "algo.advantage.estimator": ("gae", "advantage_estimator"),
    "algo.kl.init_coef": (0.01, "init_kl_coef"),
    "algo.kl.use_loss": (False, "use_kl_loss"),
    "algo.kl.estimator": ("k1", "kl_estimator"),
    "algo.dynamic_filtering_enable": (False, "dynamic_filtering"),
}
_OLDER_NAMES = {older: flag for flag, (_, older) in _FLAGS.items()}
_UNMODELLED: dict[str, tuple[str, Effect]] = {
    r"ds\.lora\.rank": ("LoRA", "less state"),
    r"ds\.load_in_4bit": ("4-bit weights", "less memory"),
    r"ds\.use_liger_kernel": ("Liger's kernels", "less MLP activations"),
    r"ds\.grad_accum_dtype": ("gradients in another precision", "more memory"),
    r"train\.enable_ema": ("a moving average of the actor", "more memory"),
    r"data\.max_images_per_prompt": ("images and a vision tower", "more memory"),
    r"pretrain_data": ("a pretraining loss", "more memory"),
    r"train\.agent_func_path": ("multi-turn rollouts and tools", "time"),
    r"train\.partial_rollout_enable": ("partial rollouts", "time"),
    r"algo\.dynamic_filtering_enable": ("generating again for filtered groups", "time"),
}


class OpenRlhf(Dialect):
    name, title, syntax = "openrlhf", "OpenRLHF", "flags"
    releases = (Release("0.11", "3c3be623"),)
    program = r"(.*[./])?train_ppo_ray(\.py)?"
    signature = r"pretrain|actor\.model_name_or_path|vllm[._]num_engines"
    defaults = {flag: default for flag, (default, _) in _FLAGS.items()} | {"reward.offload": False}
    older_names, unmodelled = _OLDER_NAMES, _UNMODELLED
    training_engines, rollout_engines = ("fsdp",), ("vllm",)
    variants = tuple({"zero_stage": stage, "host_optimizer": host} for host in (False, True) for stage in (3, 2))

    def job(self, config: Config, notes: Notes) -> Document:
        estimator = config.choice("algo.advantage.estimator", "gae", "reinforce", *_GROUP_ESTIMATORS)
        prompts, samples = config.count("rollout.batch_size"), config.count("rollout.n_samples_per_prompt")
        notes.require(samples > 1 or estimator not in _GROUP_ESTIMATORS, f"{estimator} needs several samples a prompt")
        minibatches = prompts * samples // config.count("train.batch_size")
        notes.require(
            minibatches, f"{config.name('train.batch_size')} is more than a step's {prompts * samples} samples"
        )
        actor = config.get("actor.model_name_or_path")
        reward = helpers.SOME_REWARD_FUNCTION if _has_function(config) else config.get("reward.model_name_or_path")
        models = {"actor": actor, "reward": reward}
        if estimator == "gae":
            models["critic"] = config.get("critic.model_name_or_path") or (actor if _has_function(config) else reward)
        for key, meaning in (
            ("ds.tensor_parallel_size", "DeepSpeed's TP, priced as ring attention"),
            ("ds.zpg", "ZeRO++"),
        ):
            if config.count(key) > 1:
                notes.unmodelled[f"{meaning} ({config.name(key)})"] = "memory"
        name = {"gae": "ppo", "rloo": "rloo"}.get(estimator, "grpo")
        kl_coef, is_async = config.number("algo.kl.init_coef"), config.flag("train.async_enable")
        return {
            "algorithm": helpers.algorithm_of(name, kl_coef or None, config.count("train.max_epochs")),
            "models": models,
            "batch": {"prompts": prompts, "samples_per_prompt": samples, "minibatches": max(1, minibatches)},
            "lengths": _lengths(config, notes),
            "training": {"staleness": config.count("train.async_queue_size") if is_async else 0},
            "framework": {
                "zero_stage": int(config.choice("ds.zero_stage", "0", "1", "2", "3")),
                "host_optimizer": config.flag("ds.adam_offload"),
                "padded_micro_batches": not _packs(config),
                **helpers.cuda_graphs(config, notes, "vllm.enforce_eager"),
                "rollout_sleeps": config.flag("vllm.enable_sleep") or not _shares_with_rollout(config),
            },
        }

    def pools(self, config: Config, notes: Notes) -> list[Pool]:
        present = {
            "actor": True,
            "reference": config.number("algo.kl.init_coef") > 0,
            "critic": config.text("algo.advantage.estimator") == "gae",
            "reward": not _has_function(config),
        }
        pairs = {
            "reference": ("actor", "train.colocate_actor_ref"),
            "reward": ("critic", "train.colocate_critic_reward"),
        }
        groups: dict[str, list[str]] = {}
        for model in (model for model, is_present in present.items() if is_present):
            partner, flag = pairs.get(model, (model, ""))
            leader = partner if config.flag(flag) and present[partner] else model
            leader = "actor" if config.flag("train.colocate_all") else leader
            groups.setdefault(leader, []).append(model)
            notes.require(
                _size(config, model) == _size(config, leader),
                f"the {model} is colocated with the {leader}, so they need the same nodes and GPUs per node",
            )
        engines = config.count("vllm.num_engines") * config.count("vllm.tensor_parallel_size")
        sizes = {leader: _size(config, leader) for leader in groups}
        if _shares_with_rollout(config):
            groups["actor"].append("rollout")
            devices = sizes["actor"][0] * sizes["actor"][1]
            notes.require(engines == devices, f"colocated vLLM engines have {engines} GPUs, and the actor {devices}")
        pools = [Pool(tuple(groups[leader]), nodes * each, nodes) for leader, (nodes, each) in sizes.items()]
        return pools if _shares_with_rollout(config) else [*pools, Pool(("rollout",), engines)]

    def calls(self, config: Config, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
        is_async = config.flag("train.async_enable")
        notes.require(
            not (is_async and config.flag("vllm.enable_sleep") and config.flag("train.colocate_all")),
            f"asynchronous training does not allow {config.name('vllm.enable_sleep')}",
        )
        notes.require(
            is_async or not config.flag("train.partial_rollout_enable"), "partial rollouts need async training"
        )
        rollout = CallEntry(devices=meshes["rollout"], tp=config.count("vllm.tensor_parallel_size"), engine="vllm")
        calls = {GENERATE: rollout_entry(config, job, notes, "vllm.gpu_memory_utilization", rollout)}
        cp = config.count("ds.ring_attn_size") * config.count("ds.tensor_parallel_size")
        sleeps = config.flag("ds.enable_sleep") and not config.flag("ds.adam_offload")
        for model in job.shapes:
            layout, dp = CallEntry(devices=meshes[model], cp=cp, engine="fsdp"), max(1, len(meshes[model]) // cp)
            is_trained = job.dataflow.trainer(model) is not None
            older = config.name("ref.offload") == "--ref_reward_offload"
            offloads = not is_trained and config.flag("ref.offload" if older else f"{_SECTIONS[model]}.offload")
            calls[f"{model}_infer"] = entry(layout, offload=parts(offloads), **_budget(config, job, "rollout"))
            if is_trained:
                _check_batches(config, job, model, dp, notes)
                calls[f"{model}_train"] = entry(
                    layout,
                    recompute="full" if config.flag("actor.gradient_checkpointing_enable") else "none",
                    offload=parts(gradients=sleeps, optimizer=sleeps),
                    **_budget(config, job, "train"),
                )
        return calls

    def experiment(self, job: Job) -> Settings:
        algorithm, batch, staleness = job.algorithm, job.batch, job.training.staleness
        return {
            "algo.advantage.estimator": {"ppo": "gae", "rloo": "rloo"}.get(algorithm.name, "group_norm"),
            "algo.kl.init_coef": algorithm.kl_coef,
            "algo.kl.use_loss": algorithm.name == "grpo" and bool(algorithm.kl_coef),
            "algo.kl.estimator": algorithm.kl_estimator,
            "reward.remote_url": str(job.reward_function.file) if job.reward_function else None,
            "train.agent_func_path": None,
            "rollout.batch_size": batch.prompts,
            "rollout.n_samples_per_prompt": batch.samples_per_prompt,
            "train.batch_size": batch.samples // batch.minibatches,
            "train.max_epochs": algorithm.update_epochs,
            "train.async_enable": bool(staleness),
            **({"train.async_queue_size": staleness} if staleness else {}),
        }

    def settings(self, job: Job, placements: Placements) -> Settings:
        section, actor, rollout = section_of(job), placements["actor_train"], placements[GENERATE]
        meshes = {model: placements[call].layout.mesh for model, call in _FIRST_CALLS.items() if call in placements}
        shares_rollout = rollout.layout.mesh == actor.layout.mesh
        together = len(set(meshes.values())) == 1 and (shares_rollout or bool(job.training.staleness))
        trainers = among(placements, "actor_train", "critic_train")
        passes = among(placements, *(f"{model}_infer" for model in MODELS)) or trainers
        settings: Settings = {
            "data.max_len": job.lengths.longest,
            "rollout.max_new_tokens": job.lengths.response.max,
            "train.colocate_all": together,
            "train.colocate_actor_ref": not together and meshes.get("reference") == meshes["actor"],
            "train.colocate_critic_reward": not together and meshes.get("reward", 0) == meshes.get("critic"),
            "vllm.num_engines": len(rollout.layout.mesh) // rollout.layout.tp,
            "vllm.tensor_parallel_size": rollout.layout.tp,
            "vllm.gpu_memory_utilization": fraction_of(job, rollout),
            "vllm.enable_sleep": shares_rollout and section.rollout_sleeps,
            "vllm.enforce_eager": not section.cuda_graphs,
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
            keys = (f"{_SECTIONS[model]}.num_nodes", f"{_SECTIONS[model]}.num_gpus_per_node")
            settings |= dict(zip(keys, nodes_and_devices(job, model, mesh), strict=True))
            if model != "reference":
                settings[f"{model}.model_name_or_path"] = helpers.model_name(job, model)
            if model in ("reference", "reward"):
                settings[f"{_SECTIONS[model]}.offload"] = bool(placements[_FIRST_CALLS[model]].offload)
        return settings

    def moves(self, config: Config, job: Job) -> Iterator[Settings]:
        yield from self._transfers(config)
        is_dynamic = config.flag("train.dynamic_batch_enable")
        budget = "max_tokens_per_gpu" if is_dynamic else "micro_batch_size"
        yield from helpers.halved_or_doubled(config, f"train.{budget}", f"rollout.{budget}", "ds.ring_attn_size")
        yield from helpers.toggled(config, "actor.gradient_checkpointing_enable", "ds.adam_offload", "ds.enable_sleep")
        yield from ({flag: True} for flag in ("train.dynamic_batch_enable", "ref.offload", "vllm.enable_sleep"))
        yield from ({"ds.packing_samples": True}, {"vllm.enforce_eager": False})
        yield from ({"ds.zero_stage": stage} for stage in (2, 3))
        yield from helpers.other_fractions(config, "vllm.gpu_memory_utilization")
        tp, engines = config.count("vllm.tensor_parallel_size"), config.count("vllm.num_engines")
        for other in (other for other in (tp // 2, 2 * tp) if other and tp * engines % other == 0):
            yield {"vllm.tensor_parallel_size": other, "vllm.num_engines": tp * engines // other}

    def _transfers(self, config: Config) -> Iterator[Settings]:
        """Yield moves of GPUs from one pool to another, the same number on each node, or else whole nodes."""
        tp = config.count("vllm.tensor_parallel_size")

        def resized(pool: Pool, change: int) -> Settings | None:
            devices = pool.devices + change
            if not pool.nodes:
                return {"vllm.num_engines": devices // tp} if devices > 0 and devices % tp == 0 else None
            each = pool.devices // pool.nodes
            if devices > 0 and devices % pool.nodes == 0 and devices <= 8 * pool.nodes:
                return {f"{_SECTIONS[model]}.num_gpus_per_node": devices // pool.nodes for model in pool.roles}
            if devices > 0 and devices % each == 0:
                return {f"{_SECTIONS[model]}.num_nodes": devices // each for model in pool.roles}
            return None

        for giver, taker in permutations(self.pools(config, Notes()), 2):
            unit = max(giver.nodes or 1, taker.nodes or 1)
            for count in (*range(unit, 8 * unit, unit), 8 * unit):
                if (less := resized(giver, -count)) and (more := resized(taker, count)):
                    yield less | more

    def doubled(self, config: Config) -> Settings:
        sections = [_SECTIONS[role] for pool in self.pools(config, Notes()) for role in pool.roles if role in _SECTIONS]
        return {key: 2 * config.count(key) for key in ("vllm.num_engines", *(f"{s}.num_nodes" for s in sections))}

    def groupings(self, job: Job) -> list[list[tuple[str, ...]]]:
        actors: list[list[tuple[str, ...]]] = [[("actor", "reference")], [("actor",), ("reference",)]]
        apart = [[*pools, ("critic", "reward"), ("rollout",)] for pools in actors]
        return [[MODELS, ("rollout",)] if job.training.staleness else [ROLES], *apart]


def _has_function(config: Config) -> bool:
    return config.is_on("reward.remote_url") or config.is_on("train.agent_func_path")


def _packs(config: Config) -> bool:
    """Say whether micro-batches are packed, which ring attention and dynamic batches turn on by themselves."""
    asked = config.flag("ds.packing_samples") or config.flag("train.dynamic_batch_enable")
    return asked or config.count("ds.ring_attn_size") > 1


def _shares_with_rollout(config: Config) -> bool:
    return config.flag("train.colocate_all") and not config.flag("train.async_enable")


def _size(config: Config, model: str) -> tuple[int, int]:
    return config.count(f"{_SECTIONS[model]}.num_nodes"), config.count(f"{_SECTIONS[model]}.num_gpus_per_node")


def _lengths(config: Config, notes: Notes) -> Document:
    """Return a job's `lengths`. Older versions cap prompts and responses, and newer ones their sum."""
    response = config.optional("rollout.max_new_tokens")
    if config.name("data.max_len") == "--max_len" and "data.max_len" not in config.given:
        return {"prompt": config.optional("prompt_max_len") or 1024, "response": response or 1024}
    total = max(2, config.count("data.max_len"))
    if response and response < total:
        return {"prompt": min(total - response, config.optional("prompt_max_len") or total), "response": response}
    prompt = min(config.optional("prompt_max_len") or helpers.ASSUMED_PROMPT_TOKENS, total // 2)
    notes.assume(f"Of the {total} tokens of {config.name('data.max_len')}, {prompt} are taken to be the prompt.")
    return {"prompt": prompt, "response": total - prompt}


def _budget(config: Config, job: Job, stage: str) -> Document:
    cp = config.count("ds.ring_attn_size") * config.count("ds.tensor_parallel_size")
    if config.flag("train.dynamic_batch_enable"):
        return helpers.token_budget(job, config.count(f"{stage}.max_tokens_per_gpu") * cp)
    return {"micro_batch_sequences": config.count(f"{stage}.micro_batch_size")}


def _check_batches(config: Config, job: Job, model: str, dp: int, notes: Notes) -> None:
    batch, micro = config.count("train.batch_size"), config.count("train.micro_batch_size")
    notes.require(
        job.batch.samples // config.count("rollout.micro_batch_size") >= dp and batch >= dp,
        f"the batch has too few samples for the {model}'s {dp} data-parallel ranks",
    )
    if config.flag("train.dynamic_batch_enable"):
        if batch % dp:
            notes.assume(f"The {model}'s {dp} ranks do not divide {batch} sequences, so an update takes fewer.")
        return
    notes.require(
        batch % (micro * dp) == 0,
        f"{config.name('train.batch_size')} {batch} is no multiple of the {model}'s {dp} ranks x micro-batch {micro}",
    )
