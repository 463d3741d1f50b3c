"""Carries OpenRLHF's flags over. Each is given by its dotted name, and by the one that it had before."""

from realplan.planner.frameworks.carrying.carrier import KL_ESTIMATORS, Carrier, items_of, one_file

_PLAIN = {
    "sampling.temperature": ("rollout.temperature", "temperature"),
    "sampling.top_p": ("rollout.top_p", "top_p"),
    "training.epochs": ("train.num_episodes", "num_episodes"),
    "training.seed": ("train.seed", "seed"),
    "training.max_grad_norm": ("actor.max_norm", "max_norm"),
    "training.keep_checkpoints": ("ckpt.max_num", "max_ckpt_num"),
    "data.prompt_key": ("data.input_key", "input_key"),
    "data.answer_key": ("data.label_key", "label_key"),
    "data.as_messages": ("data.apply_chat_template", "apply_chat_template"),
}
_OF_ADAM = {
    "training.learning_rate": ("actor.adam.lr", "actor_learning_rate"),
    "training.weight_decay": ("actor.adam.weight_decay", "l2"),
}
_OF_PPO = {
    "algorithm.gamma": ("algo.advantage.gamma", "gamma"),
    "algorithm.gae_lambda": ("algo.advantage.lambd", "lambd"),
    "algorithm.value_clip": ("critic.value_clip", "value_clip"),
    "training.critic_learning_rate": ("critic.adam.lr", "critic_learning_rate"),
}


def carry(carrier: Carrier) -> None:
    key = carrier.key
    carrier.take("data.path", key("data.prompt_dataset", "prompt_data"), convert=one_file)
    has_adam, is_ppo = carrier.get("actor.optim") in (None, "adam"), carrier.job.algorithm.base == "ppo"
    for job_key, names in (_PLAIN | (_OF_ADAM if has_adam else {}) | (_OF_PPO if is_ppo else {})).items():
        carrier.take(job_key, key(*names))
    carrier.take_count("training.checkpoint_every", key("ckpt.save_steps", "save_steps"))
    carrier.take_validation(key("eval.dataset", "eval_dataset"), key("eval.steps", "eval_steps"))
    _advantages(carrier)
    _loss(carrier)
    schedules = {"constant": "constant", "constant_with_warmup": "constant", "linear": "linear", "cosine": "cosine"}
    carrier.take_choice("training.schedule", schedule := key("actor.lr_scheduler", "lr_scheduler"), schedules)
    if carrier.is_on(ratio := key("actor.lr_warmup_ratio", "lr_warmup_ratio")) and carrier.get(schedule) != "constant":
        carrier.differs(ratio, "realplan counts warm-up in steps")
    else:
        carrier.take("training.warmup_steps", ratio, convert=lambda _: 0)
    if carrier.is_on(reward := key("reward.remote_url", "remote_rm_url")):
        carrier.differs(reward, "realplan calls a reward function with other arguments")


def _advantages(carrier: Carrier) -> None:
    key = carrier.key("algo.advantage.estimator", "advantage_estimator")
    if (estimator := carrier.get(key)) in ("group_norm", "dr_grpo"):
        carrier.set("algorithm.scale_advantages", estimator == "group_norm", key)
    elif estimator not in ("gae", "rloo"):
        carrier.differs(key, f"{estimator} is only priced as {carrier.job.algorithm.base}")
    if carrier.job.algorithm.kl_coef:
        carrier.take_choice("algorithm.kl_estimator", carrier.key("algo.kl.estimator", "kl_estimator"), KL_ESTIMATORS)
        carrier.note_place_of_kl(in_loss := carrier.key("algo.kl.use_loss", "use_kl_loss"), carrier.is_on(in_loss))


def _loss(carrier: Carrier) -> None:
    pair = carrier.key("actor.eps_clip_low_high", "eps_clip_low_high")
    if pair not in carrier.config.given:
        for end in ("low", "high"):
            carrier.take(f"algorithm.clip_{end}", carrier.key("actor.eps_clip", "eps_clip"))
    elif len(ends := items_of(carrier.get(pair))) == 2:
        carrier.set("algorithm.clip_low", ends[0], pair)
        carrier.set("algorithm.clip_high", ends[1], pair)
    key = carrier.key("actor.policy_loss_type", "policy_loss_type")
    if carrier.get(key) in (None, "ppo"):
        carrier.set("algorithm.loss_aggregation", "token_mean", key)
    elif carrier.get(key) == "gspo" and carrier.job.algorithm.base == "grpo":
        carrier.set("algorithm.importance_ratio", "sequence", key)
        carrier.set("algorithm.loss_aggregation", "sequence_mean", key)
