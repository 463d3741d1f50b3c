"""Carries verl's settings over to a job, and a job's loss and optimizer back."""

from realplan.planner.frameworks.carrying.carrier import KL_ESTIMATORS, OTHER_WARMUP, Carrier, data_files, items_of
from realplan.planner.frameworks.config import Settings
from realplan.planner.frameworks.dialects.verl.keys import ACTOR, ROLLOUT
from realplan.planner.frameworks.dialects.verl.launch import Launch

_OPTIMIZER = f"{ACTOR}.optim"
_CORRECTION, _VALIDATION = "algorithm.rollout_correction", f"{ROLLOUT}.val_kwargs"
_AGGREGATIONS = {"token-mean": "token_mean", "seq-mean-token-mean": "sequence_mean"}
_ESTIMATORS = {"ppo": ("gae",), "grpo": ("grpo", "grpo_vectorized"), "rloo": ("rloo", "rloo_vectorized")}


def carry(carrier: Carrier) -> None:
    for part in (_advantages, _loss, _importance, _rollouts, _optimizer, _schedule, _run, _data, _validation, _reward):
        part(carrier)


def _advantages(carrier: Carrier) -> None:
    name, estimator = carrier.job.algorithm.base, carrier.get("algorithm.adv_estimator")
    if estimator not in _ESTIMATORS.get(name, (name,)):
        carrier.differs("algorithm.adv_estimator", f"{estimator} is only priced as {name}")
    elif name == "grpo":
        carrier.take("algorithm.scale_advantages", "algorithm.norm_adv_by_std_in_grpo")
    elif name == "ppo":
        carrier.take("algorithm.gamma", "algorithm.gamma")
        carrier.take("algorithm.gae_lambda", "algorithm.lam")
        carrier.take("algorithm.value_clip", "critic.cliprange_value")
        carrier.take("training.critic_learning_rate", "critic.optim.lr")
    in_loss, in_reward = carrier.is_on(f"{ACTOR}.use_kl_loss"), carrier.is_on("algorithm.use_kl_in_reward")
    if in_loss or in_reward:
        estimator_key = f"{ACTOR}.kl_loss_type" if in_loss else "algorithm.kl_penalty"
        carrier.take_choice("algorithm.kl_estimator", estimator_key, KL_ESTIMATORS)
        carrier.take_kl_clamp()
        carrier.note_place_of_kl(f"{ACTOR}.use_kl_loss" if in_loss else "algorithm.use_kl_in_reward", in_loss)
    if in_loss and in_reward:
        carrier.differs("algorithm.use_kl_in_reward", "realplan has one KL term")


def _loss(carrier: Carrier) -> None:
    mode_key, scale = f"{ACTOR}.policy_loss.loss_mode", f"{ACTOR}.loss_scale_factor"
    mode = carrier.get(mode_key) or "vanilla"
    carrier.take("algorithm.entropy_coef", f"{ACTOR}.entropy_coeff")
    # The other losses clip other things.
    if mode in ("vanilla", "gspo", "cispo"):
        for end in ("low", "high"):
            carrier.take(f"algorithm.clip_{end}", f"{ACTOR}.clip_ratio_{end}", f"{ACTOR}.clip_ratio")
    if mode == "gspo" and carrier.job.algorithm.base == "grpo":
        carrier.set("algorithm.importance_ratio", "sequence", mode_key)
        # GSPO's loss aggregates so, whatever loss_agg_mode says.
        carrier.set("algorithm.loss_aggregation", "sequence_mean", mode_key)
        return
    if mode == "vanilla":
        carrier.take("algorithm.dual_clip", f"{ACTOR}.clip_ratio_c")
    elif mode == "cispo":
        carrier.take_cispo(mode_key)
    else:
        carrier.differs(mode_key, f"realplan has no {mode}")
    key = f"{ACTOR}.loss_agg_mode"
    if carrier.get(key) != "seq-mean-token-sum-norm":
        carrier.take_choice("algorithm.loss_aggregation", key, _AGGREGATIONS)
    elif carrier.is_since(0, 7, 1) and carrier.number(scale) == carrier.job.lengths.response.max:
        carrier.set("algorithm.loss_aggregation", "sequence_sum", key, scale)
    else:
        carrier.differs(key, "realplan's sequence_sum divides by the count of responses and by their cap")


def _importance(carrier: Carrier) -> None:
    level, cap = f"{_CORRECTION}.rollout_is", f"{_CORRECTION}.rollout_is_threshold"
    if not carrier.is_on(level):
        return
    reshaping = (f"{_CORRECTION}.{name}" for name in ("bypass_mode", "rollout_is_batch_normalize"))
    # A threshold such as 0.5_5.0 is a range outside which tokens are dropped.
    if carrier.get(level) == "token" and "_" not in str(carrier.get(cap)) and not any(map(carrier.is_on, reshaping)):
        carrier.set("algorithm.importance_cap", carrier.get(cap), level, cap)
    else:
        carrier.differs(level, "realplan only caps each token's weight")


def _rollouts(carrier: Carrier) -> None:
    partial, threshold = "async_training.partial_rollout", "async_training.staleness_threshold"
    carrier.note_partial_rollouts(partial if carrier.is_on(partial) else "trainer.v1.trainer_mode")
    if carrier.get(threshold) is not None and carrier.number(threshold) != carrier.job.training.staleness:
        carrier.differs(threshold, "realplan's staleness counts whole steps")
    metric = "algorithm.filter_groups.metric"
    if carrier.job.algorithm.dynamic_sampling and carrier.get(metric) != "seq_reward":
        carrier.differs(metric, "realplan compares the rewards that it trains on")


def _is_megatron(carrier: Carrier) -> bool:
    return Launch(carrier.config, carrier.dialect.release).is_megatron


def _adam_keys(carrier: Carrier) -> tuple[list[str], str]:
    """Return the keys of Adam's betas, and that of its epsilon. verl does not pass `betas` on to Megatron."""
    passed = f"{_OPTIMIZER}.override_optimizer_config"
    if _is_megatron(carrier):
        return [f"{passed}.adam_beta1", f"{passed}.adam_beta2"], f"{passed}.adam_eps"
    return [f"{_OPTIMIZER}.betas"], f"{passed}.eps"


def _optimizer(carrier: Carrier) -> None:
    carrier.take("training.learning_rate", f"{_OPTIMIZER}.lr")
    carrier.take("training.weight_decay", f"{_OPTIMIZER}.weight_decay")
    betas, epsilon = _adam_keys(carrier)
    carrier.take_pair("training.adam_betas", *betas)
    carrier.take("training.adam_epsilon", epsilon)
    # The workers that verl had up to 0.7 read another key under FSDP.
    is_legacy = not carrier.is_since(0, 8) and carrier.get("trainer.use_legacy_worker_impl") != "disable"
    clip = f"{ACTOR}.grad_clip" if is_legacy and not _is_megatron(carrier) else f"{_OPTIMIZER}.clip_grad"
    carrier.take("training.max_grad_norm", clip)


def _schedule(carrier: Carrier) -> None:
    steps, ratio = f"{_OPTIMIZER}.lr_warmup_steps", f"{_OPTIMIZER}.lr_warmup_steps_ratio"
    total = carrier.number("trainer.total_training_steps")
    if carrier.number(steps) > 0:
        carrier.take("training.warmup_steps", steps)
    elif carrier.number(ratio) and total <= 0:
        carrier.differs(ratio, OTHER_WARMUP)
    else:
        carrier.take("training.warmup_steps", ratio, convert=lambda _: int(carrier.number(ratio) * total))

    names = ("lr_decay_style",) if _is_megatron(carrier) else ("warmup_style", "lr_scheduler_type")
    keys = [f"{_OPTIMIZER}.{name}" for name in names]
    key = next((key for key in keys if carrier.get(key)), keys[-1])
    reshaping = ("min_lr", "min_lr_ratio", "lr_decay_steps")
    is_plain = carrier.number(f"{_OPTIMIZER}.num_cycles") in (0, 0.5) and not any(
        carrier.is_on(f"{_OPTIMIZER}.{name}") for name in reshaping
    )
    carrier.take_schedule(key, is_plain)


def _run(carrier: Carrier) -> None:
    carrier.take("sampling.temperature", f"{ROLLOUT}.temperature")
    carrier.take("sampling.top_p", f"{ROLLOUT}.top_p")
    carrier.take_count("sampling.top_k", f"{ROLLOUT}.top_k")
    carrier.take_length_of_run("trainer.total_training_steps", "trainer.total_epochs")
    carrier.take("training.seed", "data.seed")
    carrier.take_count("training.checkpoint_every", "trainer.save_freq")
    carrier.take("training.keep_checkpoints", "trainer.max_actor_ckpt_to_keep")
    # By default verl logs to a project of its own examples, which a run of ours should not.
    is_chosen = {"trainer.logger", "trainer.project_name"} & carrier.config.given.keys()
    if is_chosen and "wandb" in items_of(carrier.get("trainer.logger")):
        carrier.take_wandb("trainer.logger", "trainer.project_name", name="trainer.experiment_name")


def _data(carrier: Carrier) -> None:
    carrier.take("data.path", "data.train_files", convert=data_files)
    carrier.take("data.prompt_key", "data.prompt_key")
    carrier.take_section("data.chat_template_kwargs", "data.apply_chat_template_kwargs")
    if carrier.is_on("data.filter_overlong_prompts"):
        carrier.set("data.overlong", "drop", "data.filter_overlong_prompts", "data.truncation")
    else:
        carrier.take_choice("data.overlong", "data.truncation", {"error": "error", "left": "cut"})


def _validation(carrier: Carrier) -> None:
    files, every, before = "data.val_files", "trainer.test_freq", "trainer.val_before_train"
    if carrier.number(every) > 0 or (files in carrier.config.given and carrier.is_on(before)):
        carrier.take_validation(data_files(carrier.get(files)), every, files)
        carrier.take("validation.before_training", before)
        carrier.take_validation_sampling(f"{_VALIDATION}.n", f"{_VALIDATION}.temperature")


def _reward(carrier: Carrier) -> None:
    sections = ("reward.custom_reward_function", "custom_reward_function")
    path, name = (carrier.key(*(f"{section}.{key}" for section in sections)) for key in ("path", "name"))
    if carrier.job.reward_function and carrier.get(path) and carrier.get(name):
        source = str(carrier.get(path)).removeprefix("file://")
        if source.startswith("pkg://"):
            source = source.removeprefix("pkg://").replace("/", ".")
        carrier.set("models.reward.function", f"{source}:{carrier.get(name)}", path, name)
        for section in sections:
            carrier.take_section("models.reward.kwargs", f"{section}.reward_kwargs")


def settings_for(carrier: Carrier) -> dict[str, Settings]:
    algorithm, training = carrier.job.algorithm, carrier.job.training
    modes = {ours: mode for mode, ours in _AGGREGATIONS.items()} | {"sequence_sum": "seq-mean-token-sum-norm"}
    aggregation: Settings = {f"{ACTOR}.loss_agg_mode": modes[algorithm.loss_aggregation]}
    if algorithm.loss_aggregation == "sequence_sum":
        aggregation[f"{ACTOR}.loss_scale_factor"] = carrier.job.lengths.response.max
    betas, epsilon = _adam_keys(carrier)
    values = training.adam_betas if len(betas) == 2 else [[*training.adam_betas]]
    return {
        "algorithm.kl_clamp": {"algorithm.kl_penalty": "low_var_kl"},
        "algorithm.importance_ratio": {f"{ACTOR}.policy_loss.loss_mode": "gspo"},
        "algorithm.policy_loss": {f"{ACTOR}.policy_loss.loss_mode": "cispo"},
        "algorithm.scale_advantages": {"algorithm.norm_adv_by_std_in_grpo": algorithm.scale_advantages},
        "algorithm.loss_aggregation": aggregation,
        "algorithm.clip_low": {f"{ACTOR}.clip_ratio_low": algorithm.clip_low},
        "algorithm.clip_high": {f"{ACTOR}.clip_ratio_high": algorithm.clip_high},
        "algorithm.dual_clip": {f"{ACTOR}.clip_ratio_c": algorithm.dual_clip},
        "algorithm.entropy_coef": {f"{ACTOR}.entropy_coeff": algorithm.entropy_coef},
        "algorithm.importance_cap": {
            f"{_CORRECTION}.rollout_is": "token",
            f"{_CORRECTION}.rollout_is_threshold": algorithm.importance_cap,
            f"{ROLLOUT}.calculate_log_probs": True,
        },
        "training.adam_betas": dict(zip(betas, values, strict=True)),
        "training.adam_epsilon": {epsilon: training.adam_epsilon},
    }
