"""Carries AReaL's settings over. Its data and reward are in the user's program, and so are not among them."""

from realplan.planner.frameworks.carrying.carrier import KL_ESTIMATORS, Carrier, as_data

_OPTIMIZER = "actor.optimizer"
_PLAIN = {
    "algorithm.clip_low": "actor.eps_clip",
    "sampling.temperature": "gconfig.temperature",
    "sampling.top_p": "gconfig.top_p",
    "training.learning_rate": f"{_OPTIMIZER}.lr",
    "training.weight_decay": f"{_OPTIMIZER}.weight_decay",
    "training.max_grad_norm": f"{_OPTIMIZER}.gradient_clipping",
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
    carrier.take("sampling.stop", "gconfig.stop_token_ids", convert=lambda ids: as_data(ids) or None)
    carrier.take_length_of_run("total_train_steps", "total_train_epochs")
    if carrier.job.algorithm.kl_coef:
        carrier.take_choice("algorithm.kl_estimator", "actor.kl_estimator", KL_ESTIMATORS)
        carrier.note_place_of_kl("actor.kl_ctl", is_in_loss=False)
    if carrier.job.algorithm.base == "grpo":
        carrier.take("algorithm.importance_ratio", "actor.importance_sampling_level")
        _groups(carrier)
    _schedule(carrier)


def _groups(carrier: Carrier) -> None:
    mean, spread, size = (f"actor.reward_norm.{key}" for key in ("mean_level", "std_level", "group_size"))
    is_centred = carrier.get(mean) == "group" and not carrier.is_on("actor.reward_norm.mean_leave1out")
    if is_centred and spread in carrier.config.given and carrier.get(spread) in ("group", None):
        carrier.set("algorithm.scale_advantages", carrier.get(spread) == "group", mean, spread, size)
    else:
        carrier.differs("actor.reward_norm", "realplan's grpo compares each reward with its group's")


def _schedule(carrier: Carrier) -> None:
    key, share = f"{_OPTIMIZER}.lr_scheduler_type", f"{_OPTIMIZER}.warmup_steps_proportion"
    if carrier.get(key) == "constant" or not carrier.is_on(f"{_OPTIMIZER}.min_lr_ratio"):
        carrier.take_choice("training.schedule", key, {name: name for name in ("constant", "linear", "cosine")})
    else:
        carrier.differs(key, "realplan's rate decays to 0, over the whole run")
    if carrier.get(f"{_OPTIMIZER}.warmup_steps") is not None:
        carrier.take("training.warmup_steps", f"{_OPTIMIZER}.warmup_steps")
    elif carrier.is_on(share):
        carrier.differs(share, "realplan counts warm-up in steps")
