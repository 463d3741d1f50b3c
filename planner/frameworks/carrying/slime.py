"""Carries slime's flags over, and those of Megatron's optimizer."""

from realplan.planner.frameworks.carrying.carrier import (
    KL_ESTIMATORS,
    OTHER_FILTER,
    OTHER_IMPORTANCE,
    OTHER_REWARD,
    Carrier,
    as_data,
    data_files,
    items_of,
)
from realplan.planner.frameworks.config import Settings
from realplan.planner.frameworks.dialects.slime.keys import EQUAL_REWARDS, FILTER, PARTIAL, STARTED

_PLAIN = {
    "algorithm.entropy_coef": "entropy-coef",
    "algorithm.clip_low": "eps-clip",
    "sampling.temperature": "rollout-temperature",
    "sampling.top_p": "rollout-top-p",
    "training.learning_rate": "lr",
    "training.weight_decay": "weight-decay",
    "training.max_grad_norm": "clip-grad",
    "training.adam_epsilon": "adam-eps",
    "training.seed": "rollout-seed",
    "data.prompt_key": "input-key",
    "data.answer_key": "label-key",
    "data.as_messages": "apply-chat-template",
}
_OF_PPO = {"algorithm.gamma": "gamma", "algorithm.gae_lambda": "lambd", "algorithm.value_clip": "value-clip"}


def carry(carrier: Carrier) -> None:
    _rollouts(carrier)
    carrier.take("data.path", "prompt-data", convert=data_files)
    for job_key, flag in _PLAIN.items():
        carrier.take(job_key, flag)
    carrier.take("algorithm.clip_high", "eps-clip-high", "eps-clip")
    carrier.take_count("sampling.top_k", "rollout-top-k")
    carrier.take("data.chat_template_kwargs", "apply-chat-template-kwargs", convert=lambda text: as_data(text) or None)
    carrier.take_length_of_run("num-rollout", "num-epoch")
    carrier.take_count("training.checkpoint_every", "save-interval")
    carrier.take_pair("training.adam_betas", "adam-beta1", "adam-beta2")
    if carrier.is_on("use-wandb") and carrier.get("wandb-mode") != "disabled":
        carrier.take_wandb("use-wandb", "wandb-project", entity="wandb-team", group="wandb-group", mode="wandb-mode")
    _stops(carrier)
    _validation(carrier)
    if carrier.is_on("custom-rm-path"):
        carrier.differs("custom-rm-path", OTHER_REWARD)
    _algorithm(carrier)
    _clips(carrier)
    _schedule(carrier)


def _rollouts(carrier: Carrier) -> None:
    carrier.note_partial_rollouts(PARTIAL)
    if carrier.number(STARTED) > carrier.job.batch.prompts:
        carrier.differs(STARTED, "realplan takes the oldest groups, and not the first to finish")
    if carrier.get(FILTER) not in (None, EQUAL_REWARDS):
        carrier.differs(FILTER, OTHER_FILTER)


def _stops(carrier: Carrier) -> None:
    ids, texts = "rollout-stop-token-ids", "rollout-stop"
    stops = {ids: [*map(as_data, items_of(carrier.get(ids)))]} if carrier.get(ids) is not None else {}
    # Several words after the flag are read as one text, in which a space may or may not part two of them.
    if isinstance(text := carrier.get(texts), str) and text.split() == [text]:
        stops[texts] = [text]
    if stops:
        carrier.set("sampling.stop", [stop for each in stops.values() for stop in each], *stops)


def _validation(carrier: Carrier) -> None:
    if carrier.number("eval-interval") > 0:
        # Each held-out set is a name and a path, unless there is only a path.
        words = items_of(carrier.get("eval-prompt-data"))
        carrier.take_validation(data_files(words[1::2] or words), "eval-interval", "eval-prompt-data")
        carrier.set("validation.before_training", not carrier.is_on("skip-eval-before-train"), "skip-eval-before-train")
        carrier.take_validation_sampling("n-samples-per-eval-prompt", "eval-temperature")


def _clips(carrier: Carrier) -> None:
    if carrier.get("advantage-estimator") == "cispo":
        carrier.take_cispo("advantage-estimator")
    elif carrier.is_since(0, 3, 2):
        carrier.take("algorithm.dual_clip", "eps-clip-c")
    elif carrier.is_on("eps-clip-c"):
        carrier.differs("eps-clip-c", "this version of slime does not pass it to its loss")
    if carrier.is_on("use-tis"):
        if carrier.is_on("tis-clip-low") or carrier.is_on("custom-tis-function-path"):
            carrier.differs("use-tis", OTHER_IMPORTANCE)
        else:
            carrier.set("algorithm.importance_cap", carrier.get("tis-clip"), "use-tis", "tis-clip", "tis-clip-low")


def _algorithm(carrier: Carrier) -> None:
    estimator, by_token = carrier.get("advantage-estimator"), "calculate-per-token-loss"
    carrier.set("algorithm.loss_aggregation", "token_mean" if carrier.is_on(by_token) else "sequence_mean", by_token)
    if estimator in ("grpo", "gspo", "cispo"):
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
        if carrier.get("kl-loss-type") == "low_var_kl":  # Its k3 is the same without the bound.
            carrier.take_kl_clamp()
        is_in_reward = carrier.is_on("kl-coef")
        carrier.note_place_of_kl("kl-coef" if is_in_reward else "use-kl-loss", not is_in_reward)


def _schedule(carrier: Carrier) -> None:
    carrier.take_schedule("lr-decay-style", not (carrier.is_on("min-lr") or carrier.is_on("lr-decay-iters")))
    # Megatron counts updates, of which a step has one for each minibatch.
    steps, rest = divmod(carrier.number("lr-warmup-iters"), carrier.job.batch.minibatches)
    if not (rest or carrier.is_on("lr-warmup-fraction")):
        carrier.take("training.warmup_steps", "lr-warmup-iters", convert=lambda _: int(steps))


def settings_for(carrier: Carrier) -> dict[str, Settings]:
    algorithm, training = carrier.job.algorithm, carrier.job.training
    return {
        "algorithm.policy_loss": {"advantage-estimator": "cispo"},
        "algorithm.scale_advantages": {"disable-grpo-std-normalization": True},
        "algorithm.loss_aggregation": {"calculate-per-token-loss": True},
        "algorithm.clip_low": {"eps-clip": algorithm.clip_low},
        "algorithm.clip_high": {"eps-clip-high": algorithm.clip_high},
        "algorithm.dual_clip": {"eps-clip-c": algorithm.dual_clip},
        "algorithm.kl_clamp": {"kl-loss-type": "low_var_kl"},
        "algorithm.entropy_coef": {"entropy-coef": algorithm.entropy_coef},
        "algorithm.importance_cap": {"use-tis": True, "tis-clip": algorithm.importance_cap},
        "training.adam_betas": dict(zip(("adam-beta1", "adam-beta2"), training.adam_betas, strict=True)),
        "training.adam_epsilon": {"adam-eps": training.adam_epsilon},
    }
