"""verl: Hydra overrides. All models share one pool, and under Megatron one layout."""

from collections.abc import Iterator
from typing import Any

from realplan.planner.frameworks import common
from realplan.planner.frameworks.common import entry, parts, section_of
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialect import Dialect, Meshes, Placements
from realplan.planner.frameworks.pools import MODELS, ROLES, Pool, nodes_and_devices
from realplan.planner.frameworks.rollout import GENERATE, fraction_of, rollout_entry
from realplan.planner.frameworks.verl_keys import (
    ACTOR,
    ASYNC,
    BUDGETS,
    DEFAULTS,
    DEGREES,
    FSDP,
    MEGATRON,
    MODE,
    MODEL,
    NOT_IN_SCHEMA,
    OLDER_NAMES,
    OPTIMIZER,
    REF,
    REWARD,
    ROLLOUT,
    TRANSFORMER,
    UNMODELLED,
)
from realplan.planner.spec.documents import Document
from realplan.planner.spec.entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.placement import Placement

_ALGORITHMS = {"gae": "ppo", "rloo": "rloo", "rloo_vectorized": "rloo", "remax": "remax"}
_TRAINERS = {"actor": ACTOR, "critic": "critic"}


class Verl(Dialect):
    name, title, version, syntax = "verl", "verl", "0.10.0.dev (1dda039b)", "overrides"
    program = r"(.*[./])?(verl|recipe)[./].*main\w*(\.py)?"
    signature = r"actor_rollout_ref\..*"
    defaults, older_names, unmodelled = DEFAULTS, OLDER_NAMES, UNMODELLED
    training_engines, rollout_engines = ("fsdp", "megatron"), ("vllm", "sglang")
    served_roles = ("rollout", "reward")
    variants = ({"host_optimizer": False}, {"host_optimizer": True})

    def job(self, config: Config, notes: Notes) -> Document:
        estimator = config.text("algorithm.adv_estimator")
        name = "ppo" if _has_critic(config) else _ALGORITHMS.get(estimator, "grpo").replace("ppo", "grpo")
        kl_coef = config.number("algorithm.kl_ctrl.kl_coef") if config.flag("algorithm.use_kl_in_reward") else None
        if config.flag(f"{ACTOR}.use_kl_loss"):
            kl_coef = config.number(f"{ACTOR}.kl_loss_coef")
        prompts, minibatch = config.count("data.train_batch_size"), config.count(f"{ACTOR}.ppo_mini_batch_size")
        notes.require(
            prompts % minibatch == 0,
            f"{ACTOR}.ppo_mini_batch_size {minibatch} does not divide data.train_batch_size {prompts}",
        )
        models = {"actor": config.get(f"{MODEL}.path"), "reward": common.SOME_REWARD_FUNCTION}
        if name == "ppo":
            models["critic"] = config.get("critic.model.path")
            for key in ("ppo_mini_batch_size", "ppo_epochs"):
                if config.count(f"critic.{key}") != config.count(f"{ACTOR}.{key}"):
                    notes.unmodelled[f"a critic with other updates than the actor (critic.{key})"] = "time"
            if len({config.flag(f"{name}.{OPTIMIZER}.optimizer_cpu_offload") for name in _TRAINERS.values()}) > 1:
                notes.unmodelled["only one of the actor's and the critic's optimizers on the host"] = "memory"
        for model, section in FSDP.items():
            if model != "reference" and config.text(f"{section}.model_dtype") in ("bf16", "bfloat16", "fp16"):
                notes.unmodelled[f"16-bit weights and optimizer state ({section}.model_dtype)"] = "less memory"
        if config.number(f"{ACTOR}.entropy_coeff") and not config.flag(f"{MODEL}.use_fused_kernels"):
            notes.unmodelled[f"the logits that an entropy loss keeps ({ACTOR}.entropy_coeff)"] = "more memory"
        if config.flag(f"{REWARD}.enable"):
            models["reward"] = config.get(f"{REWARD}.model_path")
        is_megatron = _engine(config, notes) == "megatron"
        _note_larger_state(config, notes, is_megatron, [model for model in _TRAINERS if model in models])
        return {
            "algorithm": common.algorithm_of(name, kl_coef, config.count(f"{ACTOR}.ppo_epochs")),
            "models": models,
            "batch": {
                "prompts": prompts,
                "samples_per_prompt": config.count(f"{ROLLOUT}.n"),
                "minibatches": max(1, prompts // minibatch),
            },
            "lengths": {part: config.count(f"data.max_{part}_length") for part in ("prompt", "response")},
            "training": {"staleness": _staleness(config)},
            "framework": {
                "recompute_logprobs": not config.flag("algorithm.rollout_correction.bypass_mode"),
                "chunked_logits": config.flag(f"{MODEL}.use_fused_kernels"),
                "host_optimizer": config.flag(
                    f"{ACTOR}.{OPTIMIZER}.optimizer_cpu_offload" if is_megatron else f"{FSDP['actor']}.offload_policy"
                ),
                "shard_devices": None if is_megatron else config.optional(f"{FSDP['actor']}.fsdp_size"),
                "expert_tp": config.optional(f"{MEGATRON['actor']}.expert_tensor_parallel_size"),
                "rollout_sleeps": config.flag(f"{ROLLOUT}.free_cache_engine"),
                "running_sequences": common.running_sequences(config.optional(f"{ROLLOUT}.max_num_seqs")),
            },
        }

    def pools(self, config: Config, notes: Notes) -> list[Pool]:
        def pool(section: str, *roles: str) -> Pool:
            nodes = config.count(f"{section}.nnodes")
            return Pool(roles, nodes * config.count(f"{section}.n_gpus_per_node"), nodes)

        own = []
        if config.text(MODE) == "separate_async" or config.optional(f"{ROLLOUT}.nnodes"):
            own.append(pool(ROLLOUT, "rollout"))
        if config.flag(f"{REWARD}.enable") and config.flag(f"{REWARD}.enable_resource_pool"):
            own.append(pool(REWARD, "reward"))
        return [pool("trainer", *(role for role in ROLES if all(role not in other.roles for other in own))), *own]

    def calls(self, config: Config, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
        if config.text(MODE) == "separate_async":
            _check_separate(config, job, meshes, notes)
        calls = {GENERATE: _rollout(config, job, meshes["rollout"], notes)}
        for model in (model for model in ("actor", "critic", "reference") if model in job.shapes):
            calls |= _model_calls(config, job, model, meshes[model], notes)
        if "reward" in job.shapes:
            notes.assume("The reward model's server is priced as a plain pass, whose weights sleep on the host.")
            calls["reward_infer"] = CallEntry(
                devices=meshes["reward"],
                tp=config.count(f"{REWARD}.rollout.tensor_model_parallel_size"),
                offload=parts(weights=meshes["reward"] == meshes["actor"]),
                **common.token_budget(job, config.count(f"{REWARD}.rollout.max_num_batched_tokens")),
            )
            calls["reward_infer_greedy"] = calls["reward_infer"]
        return calls | {"actor_generate_greedy": calls[GENERATE]}

    def experiment(self, job: Job) -> Settings:
        algorithm, batch, staleness = job.algorithm, job.batch, job.training.staleness
        in_loss = algorithm.name == "grpo"
        settings: Settings = {
            "algorithm.adv_estimator": "gae" if algorithm.name == "ppo" else algorithm.name,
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
            MODE: "separate_async" if staleness else "sync",
        }
        if staleness:
            settings |= {f"{ASYNC}.num_warmup_batches": staleness, f"{ASYNC}.parameter_sync_step": batch.minibatches}
        return settings

    def settings(self, job: Job, placements: Placements) -> Settings:
        section, actor, rollout = section_of(job), placements["actor_train"], placements[GENERATE]
        is_megatron = actor.layout.engine == "megatron"
        settings: Settings = {
            "model_engine": "megatron" if is_megatron else "dp",
            f"{MODEL}.path": common.model_name(job, "actor"),
            **_pool_settings(job, "trainer", "actor", actor),
            f"{MODEL}.use_remove_padding": True,
            f"{MODEL}.use_fused_kernels": section.chunked_logits,
            "algorithm.rollout_correction.bypass_mode": not section.recompute_logprobs,
            f"{ROLLOUT}.name": rollout.layout.engine,
            f"{ROLLOUT}.tensor_model_parallel_size": rollout.layout.tp,
            f"{ROLLOUT}.data_parallel_size": max(1, rollout.layout.ep // rollout.layout.tp),
            f"{ROLLOUT}.expert_parallel_size": rollout.layout.ep,
            f"{ROLLOUT}.gpu_memory_utilization": fraction_of(job, rollout),
            f"{ROLLOUT}.max_num_batched_tokens": rollout.options.micro_batch_tokens or job.lengths.longest,
            f"{ROLLOUT}.max_num_seqs": common.most_running(job),
            f"{ROLLOUT}.max_model_len": job.lengths.longest,
            f"{ROLLOUT}.free_cache_engine": section.rollout_sleeps,
        }
        if job.training.staleness and rollout.layout.mesh != actor.layout.mesh:
            settings |= _pool_settings(job, ROLLOUT, "rollout", rollout) | {
                f"{ROLLOUT}.checkpoint_engine.backend": "nccl"
            }
        if section.host_optimizer and is_megatron:
            settings |= _host_optimizer_settings(job)
        if "critic" in job.shapes:
            settings["critic.model.path"] = common.model_name(job, "critic")
        for model, call in (("actor", "actor_train"), ("critic", "critic_train"), ("reference", "reference_infer")):
            if call in placements:
                write = _megatron_settings if is_megatron else _fsdp_settings
                settings |= write(job, model, placements[call], actor)
        for call in (call for call in BUDGETS if call in placements):
            settings |= _budget_settings(job, call, placements[call])
        return settings | _reward_settings(job, placements)

    def moves(self, config: Config, job: Job) -> Iterator[Settings]:
        is_megatron = _engine(config, Notes()) == "megatron"
        for call in (call for call in job.dataflow.calls if call.name in BUDGETS):
            is_dynamic, tokens, sequences = _budget_keys(config, call.name)
            yield from common.halved_or_doubled(config, tokens if config.flag(is_dynamic) else sequences)
            longest = -(-job.lengths.longest // _context_degree(config, call.model))
            if not config.flag(is_dynamic):
                yield {is_dynamic: True, tokens: max(longest, config.count(tokens))}
            else:
                yield {tokens: longest}
        for model in (model for model in _TRAINERS if model in job.shapes):
            engine = (MEGATRON if is_megatron else FSDP)[model]
            yield from common.toggled(config, f"{engine}.param_offload", f"{engine}.optimizer_offload")
            if is_megatron:
                recomputes = config.text(f"{engine}.{TRANSFORMER}.recompute_granularity") == "full"
                yield _recompute_settings(model, "none" if recomputes else "full")
            else:
                yield from common.toggled(config, _checkpointing_key(model))
                yield from common.halved_or_doubled(config, _ulysses_key(config, model))
        if is_megatron:
            yield from common.halved_or_doubled(config, *(f"{MEGATRON['actor']}.{key}" for key in DEGREES.values()))
            yield _host_optimizer_settings(job)
            yield {f"{MEGATRON['reference']}.param_offload": True}
        yield {f"{MODEL}.use_fused_kernels": True}
        yield {f"{ROLLOUT}.free_cache_engine": True}
        yield {f"{ROLLOUT}.max_num_seqs": 1024}
        yield from common.halved_or_doubled(config, f"{ROLLOUT}.tensor_model_parallel_size")
        yield from common.other_fractions(config, f"{ROLLOUT}.gpu_memory_utilization")

    def doubled(self, config: Config) -> Settings:
        key = "trainer.n_gpus_per_node" if config.count("trainer.n_gpus_per_node") <= 4 else "trainer.nnodes"
        return {key: 2 * config.count(key)}

    def groupings(self, job: Job) -> list[list[tuple[str, ...]]]:
        if job.training.staleness:
            return [[MODELS[:3], ("rollout",), ("reward",)]]
        return [[ROLES], [ROLES[:4], ("reward",)]]

    def word(self, key: str) -> str:
        return f"++{key}" if key.startswith(NOT_IN_SCHEMA) or key.endswith("pipeline_stage") else key


def _has_critic(config: Config) -> bool:
    if config.get("critic.enable") is None:
        return config.text("algorithm.adv_estimator") == "gae"
    return config.flag("critic.enable")


def _engine(config: Config, notes: Notes) -> str:
    named = (config.text("model_engine"), config.text(f"{ACTOR}.strategy"), config.text("config-name"))
    if any("megatron" in name for name in named):
        return "megatron"
    for name in set(named[:2]) - {"dp", "fsdp", "fsdp2"}:
        notes.unmodelled[f"the training engine {name}, which is priced as FSDP"] = "memory"
    return "fsdp"


def _note_larger_state(config: Config, notes: Notes, is_megatron: bool, trained: list[str]) -> None:
    if config.text(f"{ROLLOUT}.dtype") in ("float32", "float"):
        notes.unmodelled[f"a rollout in fp32 ({ROLLOUT}.dtype)"] = "more memory"
    for model in trained:
        optimizer = f"{_TRAINERS[model]}.{OPTIMIZER}"
        if is_megatron and config.flag(f"{optimizer}.optimizer_cpu_offload"):
            # Megatron's OptimizerConfig has a default of 0, unlike its flag.
            common.note_partial_offload(config, notes, f"{optimizer}.optimizer_offload_fraction")
        key = f"{MEGATRON[model]}.use_distributed_optimizer" if is_megatron else f"{FSDP[model]}.reshard_after_forward"
        if config.get(key) is not None and not config.flag(key):
            notes.unmodelled[f"state that each replica holds whole ({key} is off)"] = "more memory"
        if (name := config.text(key := f"{_TRAINERS[model]}.optim.optimizer")).lower() not in ("", "adam", "adamw"):
            notes.unmodelled[f"the optimizer {name}, which is priced as Adam ({key})"] = "less memory"


def _staleness(config: Config) -> int:
    mode = config.choice(MODE, "sync", "colocate_async", "separate_async")
    if mode == "sync":
        # The experimental trainers have no mode, and give the rollout a pool.
        return int(bool(config.optional(f"{ROLLOUT}.nnodes")))
    return config.count(f"trainer.v1.{mode}.num_warmup_batches")


def _check_separate(config: Config, job: Job, meshes: Meshes, notes: Notes) -> None:
    notes.require(
        config.count(f"{ASYNC}.parameter_sync_step") == job.batch.minibatches,
        f"{ASYNC}.parameter_sync_step must be the {job.batch.minibatches} mini-batches of data.train_batch_size",
    )
    backend = f"{ROLLOUT}.checkpoint_engine.backend"
    notes.require(config.text(backend) != "naive", f"separate_async needs another {backend} than naive, such as nccl")
    notes.require(
        "reward" not in job.shapes or meshes["reward"] != meshes["actor"],
        f"separate_async needs {REWARD}.enable_resource_pool",
    )


def _rollout(config: Config, job: Job, mesh: range, notes: Notes) -> CallEntry:
    name = config.text(f"{ROLLOUT}.name")
    if name not in ("vllm", "sglang"):
        notes.unmodelled |= {f"the rollout engine {name}, which is priced as vLLM": "time"} if name else {}
        notes.assumptions += [f"{ROLLOUT}.name is not set: taken as vllm, the default of older versions."] * (not name)
    tp, dp = config.count(f"{ROLLOUT}.tensor_model_parallel_size"), config.count(f"{ROLLOUT}.data_parallel_size")
    ep = config.optional(f"{ROLLOUT}.expert_parallel_size") or 1
    notes.require(config.count(f"{ROLLOUT}.pipeline_model_parallel_size") == 1, "the rollout cannot be pipelined")
    notes.require(len(mesh) % (tp * dp) == 0, f"rollout engines of {tp * dp} GPUs do not divide the {len(mesh)} GPUs")
    notes.require(
        ep in (1, tp * dp) or name == "trtllm",
        f"{ROLLOUT}.expert_parallel_size {ep} must be 1, or its tensor x data parallel size, {tp * dp}",
    )
    ep = tp * dp if ep > 1 and job.shapes["actor"].experts else 1
    layout = CallEntry(devices=mesh, tp=tp, ep=ep, engine="sglang" if name == "sglang" else "vllm")
    prefill_tokens = config.optional(f"{ROLLOUT}.max_num_batched_tokens")
    return rollout_entry(config, job, notes, f"{ROLLOUT}.gpu_memory_utilization", layout, prefill_tokens)


def _ulysses_key(config: Config, model: str) -> str:
    """The older key, beside the engine's section, wins where it is above 1."""
    older = f"{_TRAINERS.get(model, REF)}.ulysses_sequence_parallel_size"
    return older if config.count(older) > 1 else f"{FSDP[model]}.ulysses_sequence_parallel_size"


def _checkpointing_key(model: str) -> str:
    return f"{MODEL if model == 'actor' else 'critic.model'}.enable_gradient_checkpointing"


def _context_degree(config: Config, model: str) -> int:
    is_megatron = _engine(config, Notes()) == "megatron"
    return config.count(f"{MEGATRON['actor']}.{DEGREES['cp']}" if is_megatron else _ulysses_key(config, model))


def _layout(config: Config, job: Job, model: str, mesh: range, notes: Notes) -> CallEntry:
    shape, cp = job.shapes[model], _context_degree(config, model)
    if _engine(config, notes) == "fsdp":
        notes.require(
            shape.heads % cp == 0 and not (shape.kv_heads % cp and cp % shape.kv_heads),
            f"{_ulysses_key(config, model)} {cp} does not suit {shape.heads} heads and {shape.kv_heads} KV heads",
        )
        notes.require(cp == 1 or config.flag(f"{MODEL}.use_remove_padding"), "Ulysses needs use_remove_padding")
        return CallEntry(devices=mesh, cp=cp, engine="fsdp")
    actor = MEGATRON["actor"]
    tp, pp, _, ep = (config.count(f"{actor}.{key}") for key in DEGREES.values())
    for key in DEGREES.values():
        if config.optional(f"{MEGATRON[model]}.{key}") not in (None, config.count(f"{actor}.{key}")):
            notes.assume(f"{MEGATRON[model]}.{key} has no effect: every model takes the actor's degrees.")
    first, last = (
        config.optional(f"{actor}.{TRANSFORMER}.num_layers_in_{end}_pipeline_stage") for end in ("first", "last")
    )
    # Counted as layers, the embedding and the loss each take the place of one.
    counted = [
        config.flag(f"{actor}.{TRANSFORMER}.account_for_{end}_in_pipeline_split") for end in ("embedding", "loss")
    ]
    if any(counted):
        first, last = ((shape.layers + sum(counted)) // pp - is_counted for is_counted in counted)
    stages = common.megatron_stages(shape.layers, pp, first, last)
    layout = CallEntry(
        devices=mesh, tp=tp, cp=cp, ep=ep if shape.experts else 1, stage_layers=stages, engine="megatron"
    )
    common.check_experts(job, layout)
    return entry(layout, sequence_parallel=config.flag(f"{MEGATRON[model]}.sequence_parallel"))


def _model_calls(config: Config, job: Job, model: str, mesh: range, notes: Notes) -> dict[str, CallEntry]:
    layout = _layout(config, job, model, mesh, notes)
    is_fsdp = layout.engine == "fsdp"
    engine = (FSDP if is_fsdp else MEGATRON)[model]
    # Under FSDP a frozen model always lives on the host.
    on_host = is_fsdp and (model == "reference" or config.flag(f"{engine}.offload_policy"))
    weights = on_host or config.flag(f"{engine}.param_offload")
    calls = {}
    if (infer := f"{model}_infer") in job.dataflow.names:
        budget = _budget(config, job, "critic_train" if model == "critic" else infer, layout, notes)
        calls[infer] = entry(layout, offload=parts(weights), **budget)
    if model in _TRAINERS:
        if is_fsdp:
            recompute = "full" if config.flag(_checkpointing_key(model)) else "none"
        else:
            recompute = common.megatron_recompute(config, notes, f"{engine}.{TRANSFORMER}.")
            if recompute == "none":
                notes.assume(f"Megatron ignores enable_gradient_checkpointing: the {model} recomputes nothing.")
        # FSDP frees gradients after an update, and Megatron's leave with the weights.
        offload = parts(weights, is_fsdp or weights, config.flag(f"{engine}.optimizer_offload"))
        budget = _budget(config, job, f"{model}_train", layout, notes)
        calls[f"{model}_train"] = entry(layout, recompute=recompute, offload=offload, **budget)
    return calls


def _budget_keys(config: Config, call: str) -> tuple[str, str, str]:
    is_dynamic, tokens, sequences = BUDGETS[call]
    if call == "critic_train" and config.flag("trainer.use_v1"):
        tokens = "critic.ppo_infer_max_token_len_per_gpu"
    return is_dynamic, tokens, sequences


def _budget(config: Config, job: Job, call: str, layout: CallEntry, notes: Notes) -> Document:
    assert layout.devices
    is_dynamic, tokens, sequences = _budget_keys(config, call)
    cp = layout.cp or 1
    dp = max(1, len(layout.devices) // ((layout.tp or 1) * (layout.stages or 1) * cp))
    samples = job.batch.samples // (job.batch.minibatches if call.endswith("train") else 1)
    notes.require(samples % dp == 0, f"{call}: {dp} data-parallel ranks do not divide its batch of {samples} sequences")
    if config.flag(is_dynamic):
        if config.count(tokens) != config.count(BUDGETS[call][1]):
            notes.assume(f"{BUDGETS[call][1]} has no effect: the V1 trainer takes {tokens}, {config.count(tokens)}.")
        notes.require(
            config.count(tokens) * cp >= job.lengths.longest,
            f"{tokens} {config.count(tokens)} x {cp} does not hold a longest sequence, {job.lengths.longest} tokens",
        )
        return common.token_budget(job, config.count(tokens) * cp)
    for_all = sequences.removesuffix("_per_gpu")
    each, total = config.optional(sequences), config.optional(for_all)
    notes.require(bool(each) != bool(total), f"set one of {sequences} and {for_all}, or else {is_dynamic}")
    each = each or max(1, (total or 1) // dp)
    notes.require(
        samples // dp % each == 0 or not call.endswith("train"),
        f"{sequences} {each} does not divide a rank's {samples // dp} sequences of a mini-batch",
    )
    if each > 1 and not config.flag(f"{MODEL}.use_remove_padding"):
        notes.unmodelled[f"padding ({MODEL}.use_remove_padding is off)"] = "more memory"
    return {"micro_batch_sequences": each}


def _pool_settings(job: Job, section: str, role: str, placement: Placement) -> Settings:
    nodes, devices = nodes_and_devices(job, role, placement.layout.mesh)
    return {f"{section}.nnodes": nodes, f"{section}.n_gpus_per_node": devices}


def _budget_settings(job: Job, call: str, placement: Placement) -> Settings:
    is_dynamic, tokens, sequences = BUDGETS[call]
    if placement.options.micro_batch_sequences:
        return {is_dynamic: False, sequences: placement.options.micro_batch_sequences}
    keys = [tokens, "critic.ppo_infer_max_token_len_per_gpu"] if call == "critic_train" else [tokens]
    return {is_dynamic: True} | dict.fromkeys(keys, common.tokens_per_device(job, placement))


def _offload_settings(engine: str, model: str, placement: Placement) -> Settings:
    flags = {"param_offload": "weights"} | ({"optimizer_offload": "optimizer"} if model in _TRAINERS else {})
    return {f"{engine}.{key}": part in placement.offload for key, part in flags.items()}


def _fsdp_settings(job: Job, model: str, placement: Placement, actor: Placement) -> Settings:
    settings = _offload_settings(FSDP[model], model, placement)
    for section in (_TRAINERS.get(model, REF), FSDP[model]):
        settings[f"{section}.ulysses_sequence_parallel_size"] = placement.layout.cp
    settings[f"{FSDP[model]}.fsdp_size"] = section_of(job).shard_devices or -1
    return settings | ({_checkpointing_key(model): placement.options.recompute == "full"} if model in _TRAINERS else {})


def _host_optimizer_settings(job: Job) -> Settings:
    keys = {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1, "use_precision_aware_optimizer": True}
    sections = [section for model, section in _TRAINERS.items() if model in job.shapes]
    return {f"{section}.{OPTIMIZER}.{key}": value for section in sections for key, value in keys.items()}


def _recompute_settings(model: str, recompute: str) -> Settings:
    values: tuple[Any, ...] = ("full", "uniform", 1) if recompute == "full" else (recompute, "null", "null")
    keys = (f"{MEGATRON[model]}.{TRANSFORMER}.recompute_{key}" for key in ("granularity", "method", "num_layers"))
    return {key: "null" if value == "none" else value for key, value in zip(keys, values, strict=True)}


def _megatron_settings(job: Job, model: str, placement: Placement, actor: Placement) -> Settings:
    engine, layout = MEGATRON[model], actor.layout
    settings = {f"{engine}.{key}": getattr(layout, degree) for degree, key in DEGREES.items()}
    settings[f"{engine}.expert_tensor_parallel_size"] = section_of(job).expert_tp or "null"
    settings[f"{engine}.sequence_parallel"] = actor.options.sequence_parallel
    settings |= _offload_settings(engine, model, placement)
    if model in _TRAINERS:
        settings[f"{engine}.grad_offload"] = "weights" in placement.offload
        settings |= _recompute_settings(model, placement.options.recompute)
        for end, layers in zip(("first", "last"), common.stage_ends(layout.stage_layers), strict=True):
            settings[f"{engine}.{TRANSFORMER}.num_layers_in_{end}_pipeline_stage"] = layers
    return settings


def _reward_settings(job: Job, placements: Placements) -> Settings:
    if not (reward := placements.get("reward_infer")):
        return {f"{REWARD}.enable": False}
    has_pool = reward.layout.mesh != placements["actor_train"].layout.mesh
    return {
        f"{REWARD}.enable": True,
        f"{REWARD}.model_path": common.model_name(job, "reward"),
        f"{REWARD}.enable_resource_pool": has_pool,
        f"{REWARD}.rollout.name": placements[GENERATE].layout.engine,
        f"{REWARD}.rollout.tensor_model_parallel_size": reward.layout.tp,
        f"{REWARD}.rollout.max_num_batched_tokens": common.tokens_per_device(job, reward),
        **(_pool_settings(job, REWARD, "reward", reward) if has_pool else {}),
    }
