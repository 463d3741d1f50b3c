"""Checks what verl asserts of its arguments. Keys that take one of a few words have those in keys/verl.csv."""

import difflib

from realplan.planner.errors import is_mistyped
from realplan.planner.frameworks.config import Notes
from realplan.planner.frameworks.dialects.verl import releases
from realplan.planner.frameworks.dialects.verl.keys import (
    ACTOR,
    ASYNC,
    BUDGETS,
    MEGATRON,
    MODE,
    MODEL,
    REWARD,
    ROLLOUT,
    TRAINERS,
    WEIGHTS,
)
from realplan.planner.frameworks.dialects.verl.launch import Launch
from realplan.planner.spec.job import Job

_ESTIMATORS = (
    "gae", "grpo", "grpo_passk", "grpo_vectorized", "rloo", "rloo_vectorized", "remax", "opo", "gpg", "gdpo",
    "reinforce_plus_plus", "reinforce_plus_plus_baseline", "optimal_token_baseline", "tir_optimal_token_baseline",
)  # fmt: skip
_ENGINES = ("vllm", "sglang", "trtllm")


def check_arguments(launch: Launch, notes: Notes) -> None:
    """Check the rules that need neither the models' shapes nor their layouts."""
    _check_estimator(launch, notes)
    _check_trainer(launch, notes)
    _check_rollout(launch, notes)
    for model in TRAINERS if launch.has_critic else ["actor"]:
        _check_engine(launch, notes, model)


def _check_estimator(launch: Launch, notes: Notes) -> None:
    if (name := launch.config.text("algorithm.adv_estimator")) in _ESTIMATORS:
        return
    mistyped = [known for known in _ESTIMATORS if is_mistyped(name.lower(), known)]
    if nearest := mistyped or difflib.get_close_matches(name.lower(), _ESTIMATORS, 1, 0.88):
        notes.require(False, f"algorithm.adv_estimator {name} is none of verl's; did you mean {nearest[0]}?")
    else:
        notes.unmodelled[f"the estimator {name}, which is none of verl's own (algorithm.adv_estimator)"] = "time"


def _check_trainer(launch: Launch, notes: Notes) -> None:
    config, hybrid = launch.config, "actor_rollout_ref.hybrid_engine"
    if launch.is_experimental:
        notes.require(not config.flag(hybrid), f"this trainer needs {hybrid}=False")
    elif launch.is_main_ppo and not launch.is_v1:
        notes.require(config.flag(hybrid), f"main_ppo needs {hybrid}")
    if not launch.is_v1 and config.text(MODE) not in ("", "sync"):
        notes.assume(f"{MODE} has no effect without the V1 trainer.")
    has_reward_apart = not launch.has_reward_model or config.flag(f"{REWARD}.enable_resource_pool")
    if launch.mode == "separate_async":
        backend, updates = f"{ROLLOUT}.checkpoint_engine.backend", config.count(f"{ASYNC}.parameter_sync_step")
        notes.require(
            updates * config.count(f"{ACTOR}.ppo_mini_batch_size") == config.count("data.train_batch_size"),
            f"data.train_batch_size must be {ASYNC}.parameter_sync_step, {updates}, mini-batches",
        )
        notes.require(
            config.text(backend) != "naive", f"separate_async needs another {backend} than naive, such as nccl"
        )
        notes.require(has_reward_apart, f"separate_async needs {REWARD}.enable_resource_pool")
    if launch.recipe == "fully_async":
        for key, holds, wanted in (
            ("data.train_batch_size", not config.optional("data.train_batch_size"), "0"),
            ("data.gen_batch_size", config.optional("data.gen_batch_size") == 1, "1"),
            (
                "async_training.staleness_threshold",
                config.number("async_training.staleness_threshold") >= 0,
                "0 or more",
            ),
            (f"{ROLLOUT}.calculate_log_probs", config.flag(f"{ROLLOUT}.calculate_log_probs"), "on"),
            (f"{ROLLOUT}.mode", config.text(f"{ROLLOUT}.mode") == "async", "async"),
            (f"{REWARD}.enable_resource_pool", has_reward_apart or not launch.has(releases.ONLY_ENGINE_WORKERS), "on"),
        ):
            notes.require(holds, f"the fully asynchronous trainer needs {config.name(key)} to be {wanted}")


def _check_rollout(launch: Launch, notes: Notes) -> None:
    config, name = launch.config, launch.config.text(f"{ROLLOUT}.name")
    if f"{ROLLOUT}.name" not in config.given and (name or launch.lacks_its_file):
        notes.assume(f"{ROLLOUT}.name is not set: taken as vllm, the default before verl 0.6.")
    else:
        notes.require(name, f"{ROLLOUT}.name must be set, as to vllm or sglang")
    if not name.startswith(_ENGINES) and (nearest := difflib.get_close_matches(name.lower(), _ENGINES, 1, 0.75)):
        notes.require(False, f"{ROLLOUT}.name {name} is none of verl's; did you mean {nearest[0]}?")
    notes.require(
        config.text(f"{ROLLOUT}.mode") != "sync" or launch.has(releases.IN_PROCESS_ROLLOUT),
        f"{ROLLOUT}.mode sync was removed in verl 0.7; leave the key out",
    )
    if launch.has(releases.ROLLOUT_ALWAYS_SLEEPS) and name != "hf":
        notes.require(
            config.flag(f"{ROLLOUT}.enforce_eager") or not config.flag(f"{ROLLOUT}.free_cache_engine"),
            f"{ROLLOUT}.enforce_eager=False needs {ROLLOUT}.free_cache_engine=False; the engine sleeps all the same",
        )
    if config.flag(f"{ROLLOUT}.val_kwargs.do_sample"):
        notes.require(config.number(f"{ROLLOUT}.temperature") > 0, "val_kwargs.do_sample needs a temperature above 0")
    if launch.has(releases.TURNS_NEED_GRPO) and config.flag(f"{ROLLOUT}.multi_turn.enable"):
        has_file = any(config.get(f"{ROLLOUT}.multi_turn.{kind}_config_path") for kind in ("tool", "interaction"))
        notes.require(has_file, f"multi_turn needs {ROLLOUT}.multi_turn.tool_config_path")
        notes.require(config.text("algorithm.adv_estimator") == "grpo", "multi_turn needs the estimator grpo")
    if config.flag(f"{ROLLOUT}.disaggregation.enabled"):
        engines = ("sglang", "vllm") if launch.has(releases.V1_TRAINER) else ("sglang",)
        notes.require(name in engines, f"{ROLLOUT}.disaggregation needs {' or '.join(engines)}")
    moe_tp = f"{ROLLOUT}.moe_tensor_parallel_size"
    notes.require((config.optional(moe_tp) or 1) == 1 or name == "trtllm", f"{moe_tp} is only for trtllm")
    notes.require(config.count(f"{ROLLOUT}.pipeline_model_parallel_size") == 1, "the rollout cannot be pipelined")
    if launch.has_reward_model and launch.serves_reward:
        key = f"{REWARD}.rollout.name"
        notes.require(config.get(key), f"{config.name(key)} must be set, as to vllm or sglang")
    if launch.has(releases.IN_PROCESS_ROLLOUT):
        _check_context(launch, notes, name)


def _check_context(launch: Launch, notes: Notes, engine: str) -> None:
    config, prefill = launch.config, f"{ROLLOUT}.max_num_batched_tokens"
    longest = config.count("data.max_prompt_length") + config.count("data.max_response_length")
    context = config.optional(f"{ROLLOUT}.max_model_len") or longest
    if engine.startswith("sglang"):
        notes.require(context >= longest, f"{ROLLOUT}.max_model_len {context} must hold {longest} tokens")
    elif engine == "vllm" and config.text(f"{ROLLOUT}.mode") != "async" and launch.release.is_supported:
        notes.require(
            config.count(prefill) >= context or not config.flag(f"{ROLLOUT}.enable_chunked_prefill"),
            f"{prefill} {config.count(prefill)} must hold the context of {context} tokens, under chunked prefill",
        )


def _check_engine(launch: Launch, notes: Notes, model: str) -> None:
    config, key = launch.config, f"{TRAINERS[model]}.strategy"
    if launch.engine in ("dp", "megatron"):
        allowed = ("megatron",) if launch.engine == "megatron" else ("fsdp", "fsdp2", "fsdp_turbo")
        notes.require(
            (strategy := config.text(key)) in allowed,
            f"{key} {strategy} does not suit the keys of the engine {launch.engine}; {way_to(launch, strategy)}",
        )
    elif not launch.has_engine_workers:
        notes.require(False, f"the engine {launch.engine} needs trainer.use_legacy_worker_impl=disable")
    if launch.is_megatron:
        if launch.has_engine_workers and launch.engine == "megatron":
            notes.require(config.flag(key := f"{MEGATRON[model]}.use_mbridge"), f"the engine workers need {key}")
        if config.flag(key := f"{MEGATRON[model]}.dynamic_context_parallel"):
            notes.require(config.get(cap := f"{MEGATRON[model]}.max_seqlen_per_dp_cp_rank"), f"{key} needs {cap}")
            notes.require(launch.packs(model), f"{key} needs use_remove_padding")
    elif not launch.has_engine_workers:
        tiled = f"{WEIGHTS[model]}.tiled_mlp.enabled"
        notes.require(not config.flag(tiled) or config.text(key) != "fsdp", f"{tiled} needs the strategy fsdp2")
        notes.require(not config.flag(f"{MODEL}.mtp.enable"), f"{MODEL}.mtp.enable needs Megatron")


def way_to(launch: Launch, engine: str) -> str:
    """Say how this release selects an engine."""
    if engine.startswith("fsdp") or engine == "dp":
        return "it belongs to FSDP, the default engine"
    if engine == "megatron" and not launch.has(releases.ONLY_ENGINE_WORKERS):
        return "Megatron is selected by --config-name=ppo_megatron_trainer, before the overrides"
    return f"add model_engine={engine}"


def check_budget(launch: Launch, job: Job, call: str, dp: int, notes: Notes) -> None:
    """Check a call's batch and its micro-batches against its `dp` data-parallel ranks."""
    config, budget = launch.config, BUDGETS[call]
    if launch.is_dynamic(call):
        key, cp = launch.budget(call).tokens, launch.context_degree(job.dataflow[call].model)
        notes.require(
            config.count(key) * cp >= job.lengths.longest,
            f"{key} {config.count(key)} x {cp} does not hold a longest sequence, {job.lengths.longest} tokens",
        )
    if not launch.is_v1:
        # The V1 trainer pads the batch.
        samples = job.batch.samples
        notes.require(samples % dp == 0, f"{call}: {dp} data-parallel ranks do not divide the {samples} sequences")
    each, total = config.optional(budget.sequences), config.optional(budget.sequences_of_all)
    if not config.flag(budget.is_dynamic) and call != "critic_infer":
        notes.require(
            bool(each) != bool(total),
            f"set one of {budget.sequences} and {budget.sequences_of_all}, or else {budget.is_dynamic}",
        )
        if launch.has_engine_workers and call.startswith(("actor", "reference")):
            notes.require(each or not total, f"the engine workers read only {budget.sequences}")
            ranks_samples, key = job.batch.samples // dp, launch.budget(call).sequences
            notes.require(
                call == "actor_train" or ranks_samples % (config.optional(key) or 1) == 0 or _is_ragged(launch, job),
                f"{key} {config.optional(key)} does not divide a rank's {ranks_samples} sequences",
            )
    if call.endswith("train"):
        _check_update(launch, job, call, dp, notes)
    if call == "actor_train":
        _check_smallest_batch(launch, job, dp, notes)
    elif call == "actor_infer" and launch.has_engine_workers:
        training = BUDGETS["actor_train"].is_dynamic
        notes.require(config.flag(training) == launch.is_dynamic(call), f"{budget.is_dynamic} must equal {training}")
    elif call == "reference_infer" and launch.is_megatron and not launch.has_engine_workers:
        notes.require(each or total, f"Megatron's reference needs {budget.sequences}, even under a budget of tokens")


def _is_ragged(launch: Launch, job: Job) -> bool:
    return bool(job.batch.prompts % launch.config.count(f"{ACTOR}.ppo_mini_batch_size"))


def _check_update(launch: Launch, job: Job, call: str, dp: int, notes: Notes) -> None:
    config, budget, model = launch.config, BUDGETS[call], job.dataflow[call].model
    key, prompts = f"{TRAINERS[model]}.ppo_mini_batch_size", job.batch.prompts
    minibatch = config.count(key)
    samples = minibatch * job.batch.samples_per_prompt
    is_older_fsdp = not (launch.is_megatron or launch.has_engine_workers)
    if prompts % minibatch and (launch.is_v1 or is_older_fsdp):
        notes.assume(f"{key} {minibatch} does not divide the batch, whose updates are priced as equal ones.")
    else:
        notes.require(prompts % minibatch == 0, f"{key} {minibatch} does not divide data.train_batch_size {prompts}")
    notes.require(
        samples % dp == 0 if launch.has_engine_workers else samples >= dp,
        f"{call}: {dp} data-parallel ranks do not divide a mini-batch of {samples} sequences",
    )
    each, total = config.optional(budget.sequences), config.optional(budget.sequences_of_all)
    if not config.flag(budget.is_dynamic):
        notes.require(prompts >= minibatch, f"{key} {minibatch} exceeds data.train_batch_size {prompts}")
        if total:
            notes.require(
                minibatch % total == 0, f"{budget.sequences_of_all} {total} does not divide {key} {minibatch}"
            )
            notes.require(
                total >= dp, f"{budget.sequences_of_all} {total} leaves some of {dp} ranks without a sequence"
            )
    if each and (is_older_fsdp or (launch.has_engine_workers and not launch.is_dynamic(call))):
        notes.require(
            samples // dp % each == 0,
            f"{budget.sequences} {each} does not divide a rank's {samples // dp} sequences of a mini-batch",
        )


def _check_smallest_batch(launch: Launch, job: Job, dp: int, notes: Notes) -> None:
    config, key = launch.config, BUDGETS["actor_train"].sequences
    if launch.recipe or (launch.is_dynamic("actor_train") and not launch.has(releases.ALWAYS_CHECKS_BATCH)):
        return
    least = config.count("trainer.nnodes") * config.count("trainer.n_gpus_per_node")
    if launch.is_megatron:
        least = dp * (config.optional(key) or 1)
        if not config.optional(key) and launch.is_dynamic("actor_train"):
            notes.assume(
                f"{key} is taken as 1: this version multiplies by it even under a budget of tokens, so set it."
            )
    samples = job.batch.samples
    notes.require(samples % least == 0, f"the batch's {samples} sequences must be a multiple of {least}")
