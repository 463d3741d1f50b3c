"""Carries AReaL's settings over. Its data and reward are in the user's program, and so are not among them."""

from realplan.planner.frameworks.carrying.carrier import KL_ESTIMATORS, OTHER_WARMUP, Carrier, as_data
from realplan.planner.frameworks.config import Settings

_OPTIMIZER = "actor.optimizer"
_REJECTION, _WANDB = "actor.rejection_sampling", "stats_logger.wandb"
_PLAIN = {
    "algorithm.clip_low": "actor.eps_clip",
    "sampling.temperature": "gconfig.temperature",
    "sampling.top_p": "gconfig.top_p",
    "training.learning_rate": f"{_OPTIMIZER}.lr",
    "training.weight_decay": f"{_OPTIMIZER}.weight_decay",
    "training.max_grad_norm": f"{_OPTIMIZER}.gradient_clipping",
    "training.adam_epsilon": f"{_OPTIMIZER}.eps",
    "training.seed": "seed",
    "training.save_actor_every": "saver.freq_steps",
}
_OF_PPO = {
    "algorithm.gamma": "actor.discount",
    "algorithm.gae_lambda": "actor.gae_lambda",
    "algorithm.value_clip": "critic.eps_clip",
    "training.critic_learning_rate": "critic.optimizer.lr",
}


def carry(carrier: Carrier) -> None:
    for job_key, key in (_PLAIN | (_OF_PPO if carrier.job.algorithm.base == "ppo" else {})).items():
        carrier.take(job_key, key)
    carrier.take("algorithm.clip_high", "actor.eps_clip_higher", "actor.eps_clip")
    carrier.set("algorithm.loss_aggregation", "token_mean")
    # AReaL's way of saying that there is no limit is a huge one.
    if carrier.number("gconfig.top_k") < carrier.job.shapes["actor"].vocab:
        carrier.take_count("sampling.top_k", "gconfig.top_k")
    stops = {key: as_data(carrier.get(key)) for key in ("gconfig.stop_token_ids", "gconfig.stop")}
    if lists := {key: each for key, each in stops.items() if each and isinstance(each, list)}:
        carrier.set("sampling.stop", [stop for each in lists.values() for stop in each], *lists)
    carrier.take_pair("training.adam_betas", f"{_OPTIMIZER}.beta1", f"{_OPTIMIZER}.beta2")
    if carrier.get("recover.mode") in ("on", "auto", True) and (every_s := carrier.number("recover.freq_secs")):
        carrier.set("training.checkpoint_every_minutes", every_s / 60, "recover.mode", "recover.freq_secs")
    if carrier.get(f"{_WANDB}.mode") in ("online", "offline"):
        names = {name: f"{_WANDB}.{name}" for name in ("project", "entity", "name", "group", "tags", "mode")}
        carrier.take_wandb(f"{_WANDB}.mode", **names)
    carrier.take_length_of_run("total_train_steps", "total_train_epochs")
    if carrier.job.algorithm.kl_coef:
        carrier.take_choice("algorithm.kl_estimator", "actor.kl_estimator", KL_ESTIMATORS)
        carrier.take_kl_clamp()
        carrier.note_place_of_kl("actor.kl_ctl", is_in_loss=False)
    if carrier.job.algorithm.base == "grpo":
        carrier.take("algorithm.importance_ratio", "actor.importance_sampling_level")
        _groups(carrier)
    carrier.note_partial_rollouts("rollout.max_head_offpolicyness")
    _clips(carrier)
    _schedule(carrier)


def _clips(carrier: Carrier) -> None:
    if carrier.is_on("actor.use_cispo_loss"):
        carrier.take_cispo("actor.use_cispo_loss")
    else:
        carrier.take("algorithm.dual_clip", "actor.c_clip")
    if carrier.is_on("actor.mask_no_eos_with_zero"):
        carrier.differs("actor.mask_no_eos_with_zero", "it zeroes a reward, and mask_truncated leaves a loss out")
    if not carrier.is_on("actor.use_decoupled_loss"):
        return
    action, level, lower, upper = (f"{_REJECTION}.{name}" for name in ("action", "level", "lower", "upper"))
    if carrier.get(action) == "clamp" and carrier.get(level) == "token" and not carrier.is_on(lower):
        carrier.set("algorithm.importance_cap", carrier.get(upper), action, level, lower, upper)
    elif carrier.get(mode := "actor.behave_imp_weight_mode") == "token_truncate":
        carrier.set("algorithm.importance_cap", carrier.get(cap := "actor.behave_imp_weight_cap"), mode, cap)


def _groups(carrier: Carrier) -> None:
    mean, spread, size = (f"actor.reward_norm.{key}" for key in ("mean_level", "std_level", "group_size"))
    is_centred = carrier.get(mean) == "group" and not carrier.is_on("actor.reward_norm.mean_leave1out")
    if is_centred and spread in carrier.config.given and carrier.get(spread) in ("group", None):
        carrier.set("algorithm.scale_advantages", carrier.get(spread) == "group", mean, spread, size)
    else:
        carrier.differs("actor.reward_norm", "realplan's grpo compares each reward with its group's")


def _schedule(carrier: Carrier) -> None:
    key, share = f"{_OPTIMIZER}.lr_scheduler_type", f"{_OPTIMIZER}.warmup_steps_proportion"
    carrier.take_schedule(key, not carrier.is_on(f"{_OPTIMIZER}.min_lr_ratio"))
    if carrier.get(f"{_OPTIMIZER}.warmup_steps") is not None:
        carrier.take("training.warmup_steps", f"{_OPTIMIZER}.warmup_steps")
    elif carrier.is_on(share):
        carrier.differs(share, OTHER_WARMUP)


def settings_for(carrier: Carrier) -> dict[str, Settings]:
    algorithm, training = carrier.job.algorithm, carrier.job.training
    return {
        "algorithm.importance_ratio": {"actor.importance_sampling_level": "sequence"},
        "algorithm.policy_loss": {"actor.use_cispo_loss": True, "actor.eps_clip_higher": algorithm.clip_high},
        "algorithm.clip_low": {"actor.eps_clip": algorithm.clip_low},
        "algorithm.clip_high": {"actor.eps_clip_higher": algorithm.clip_high},
        "algorithm.dual_clip": {"actor.c_clip": algorithm.dual_clip},
        "algorithm.kl_clamp": {"actor.kl_estimator": "k3"},
        "algorithm.importance_cap": {
            "actor.use_decoupled_loss": True,
            f"{_REJECTION}.action": "clamp",
            f"{_REJECTION}.upper": algorithm.importance_cap,
        },
        "training.adam_betas": {f"{_OPTIMIZER}.beta{index}": beta for index, beta in enumerate(training.adam_betas, 1)},
        "training.adam_epsilon": {f"{_OPTIMIZER}.eps": training.adam_epsilon},
    }
