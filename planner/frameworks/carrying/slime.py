"""Carries slime's flags over, and those of Megatron's optimizer."""

from realplan.planner.frameworks.carrying.carrier import KL_ESTIMATORS, Carrier, as_data, items_of, one_file

_PLAIN = {
    "algorithm.clip_low": "eps-clip",
    "sampling.temperature": "rollout-temperature",
    "sampling.top_p": "rollout-top-p",
    "training.learning_rate": "lr",
    "training.weight_decay": "weight-decay",
    "training.max_grad_norm": "clip-grad",
    "training.seed": "rollout-seed",
    "data.prompt_key": "input-key",
    "data.answer_key": "label-key",
    "data.as_messages": "apply-chat-template",
}
_OF_PPO = {"algorithm.gamma": "gamma", "algorithm.gae_lambda": "lambd", "algorithm.value_clip": "value-clip"}


def carry(carrier: Carrier) -> None:
    carrier.take("data.path", "prompt-data", convert=one_file)
    for job_key, flag in _PLAIN.items():
        carrier.take(job_key, flag)
    carrier.take("algorithm.clip_high", "eps-clip-high", "eps-clip")
    carrier.take_count("sampling.top_k", "rollout-top-k")
    carrier.take("sampling.stop", "rollout-stop-token-ids", convert=lambda ids: [*map(as_data, items_of(ids))])
    carrier.take("data.chat_template_kwargs", "apply-chat-template-kwargs", convert=lambda text: as_data(text) or None)
    carrier.take_length_of_run("num-rollout", "num-epoch")
    carrier.take_count("training.checkpoint_every", "save-interval")
    # A held-out set is a name and a path.
    held_out = items_of(carrier.get("eval-prompt-data"))
    if carrier.number("eval-interval") > 0 and len(held_out) <= 2 and (file := one_file(held_out[-1])):
        validation = {"data": file, "every": carrier.get("eval-interval")}
        carrier.set("validation", validation, "eval-prompt-data", "eval-interval")
    if carrier.is_on("custom-rm-path"):
        carrier.differs("custom-rm-path", "realplan calls a reward function with other arguments")
    _algorithm(carrier)
    _schedule(carrier)


def _algorithm(carrier: Carrier) -> None:
    estimator, by_token = carrier.get("advantage-estimator"), "calculate-per-token-loss"
    carrier.set("algorithm.loss_aggregation", "token_mean" if carrier.is_on(by_token) else "sequence_mean", by_token)
    if estimator in ("grpo", "gspo"):
        unscaled = "disable-grpo-std-normalization"
        carrier.set("algorithm.scale_advantages", not carrier.is_on(unscaled), unscaled)
        carrier.set("algorithm.importance_ratio", "sequence" if estimator == "gspo" else "token", "advantage-estimator")
    elif estimator == "ppo":
        for job_key, flag in _OF_PPO.items():
            carrier.take(job_key, flag)
        carrier.take("training.critic_learning_rate", "critic-lr", "lr")
        if not carrier.is_on("normalize-advantages"):
            carrier.differs("normalize-advantages", "it is off, and realplan's ppo always whitens advantages")
    else:
        carrier.differs("advantage-estimator", f"{estimator} is only priced as grpo")
    if carrier.job.algorithm.kl_coef:
        carrier.take_choice("algorithm.kl_estimator", "kl-loss-type", KL_ESTIMATORS)
        is_in_reward = carrier.is_on("kl-coef")
        carrier.note_place_of_kl("kl-coef" if is_in_reward else "use-kl-loss", not is_in_reward)


def _schedule(carrier: Carrier) -> None:
    is_plain = not (carrier.is_on("min-lr") or carrier.is_on("lr-decay-iters"))
    if is_plain or carrier.get("lr-decay-style") == "constant":
        styles = {name: name for name in ("constant", "linear", "cosine")}
        carrier.take_choice("training.schedule", "lr-decay-style", styles)
    else:
        carrier.differs("lr-decay-style", "realplan's rate decays to 0, over the whole run")
    # Megatron counts updates, of which a step has one for each minibatch.
    steps, rest = divmod(carrier.number("lr-warmup-iters"), carrier.job.batch.minibatches)
    if not (rest or carrier.is_on("lr-warmup-fraction")):
        carrier.take("training.warmup_steps", "lr-warmup-iters", convert=lambda _: int(steps))
