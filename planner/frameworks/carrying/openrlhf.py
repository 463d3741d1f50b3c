"""Carries OpenRLHF's flags over. Each is given by its dotted name, and by the one that it had before."""

import os
import re
from typing import Any

from realplan.planner.frameworks.carrying.carrier import (
    KL_ESTIMATORS,
    OTHER_FILTER,
    OTHER_IMPORTANCE,
    OTHER_REWARD,
    OTHER_WARMUP,
    Carrier,
    as_data,
    data_files,
    items_of,
)
from realplan.planner.frameworks.config import Settings
from realplan.planner.frameworks.dialects.openrlhf.keys import FILTER, PARTIAL

_PLAIN = {
    "algorithm.dual_clip": ("actor.dual_clip", "dual_clip"),
    "algorithm.entropy_coef": ("actor.entropy_coef", "entropy_loss_coef"),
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
    "training.adam_epsilon": ("actor.adam.eps",),
}
_OF_PPO = {
    "algorithm.gamma": ("algo.advantage.gamma", "gamma"),
    "algorithm.gae_lambda": ("algo.advantage.lambd", "lambd"),
    "algorithm.value_clip": ("critic.value_clip", "value_clip"),
    "training.critic_learning_rate": ("critic.adam.lr", "critic_learning_rate"),
}


def carry(carrier: Carrier) -> None:
    carrier.note_partial_rollouts(PARTIAL)
    if carrier.is_on(FILTER):
        carrier.differs("algo.dynamic_filtering_range", OTHER_FILTER)
    key = carrier.key
    source, split = key("data.prompt_dataset", "prompt_data"), key("data.prompt_split", "prompt_split")
    if carrier.is_on(shares := key("data.prompt_probs", "prompt_data_probs")):
        carrier.differs(shares, "realplan joins data sets, and does not draw from them by shares")
    for name, value in _data(carrier, source, split).items():
        carrier.set(f"data.{name}", value, source, *[split] * (name == "split"))
    has_adam, is_ppo = carrier.get("actor.optim") in (None, "adam"), carrier.job.algorithm.base == "ppo"
    for job_key, names in (_PLAIN | (_OF_ADAM if has_adam else {}) | (_OF_PPO if is_ppo else {})).items():
        carrier.take(job_key, key(*names))
    carrier.take_count("training.checkpoint_every", key("ckpt.save_steps", "save_steps"))
    if has_adam:
        carrier.take_pair("training.adam_betas", key("actor.adam.betas", "adam_betas"))
    if carrier.is_on(switch := key("logger.wandb.key", "use_wandb")):
        theirs = {"project": "project", "entity": "org", "name": "run_name", "group": "group"}
        flags = {ours: key(f"logger.wandb.{name}", f"wandb_{name}") for ours, name in theirs.items()}
        carrier.take_wandb(switch, **flags)
    _validation(carrier)
    _advantages(carrier)
    _loss(carrier)
    _importance(carrier)
    schedules = {"constant": "constant", "constant_with_warmup": "constant", "linear": "linear", "cosine": "cosine"}
    carrier.take_choice("training.schedule", schedule := key("actor.lr_scheduler", "lr_scheduler"), schedules)
    if carrier.is_on(ratio := key("actor.lr_warmup_ratio", "lr_warmup_ratio")) and carrier.get(schedule) != "constant":
        carrier.differs(ratio, OTHER_WARMUP)
    else:
        carrier.take("training.warmup_steps", ratio, convert=lambda _: 0)
    if carrier.is_on(reward := key("reward.remote_url", "remote_rm_url")):
        carrier.differs(reward, OTHER_REWARD)


def _data(carrier: Carrier, source: str, split: str) -> dict[str, Any]:
    """Return the keys that say where a data set is: in files, or on the hub."""
    named = carrier.get(source)
    if files := data_files(named):
        return {"path": files}
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(named)) and not os.path.exists(named)  # noqa: PTH110
    return {"hub": named, "split": carrier.get(split) or "train"} if is_hub_id else {}


def _validation(carrier: Carrier) -> None:
    source, split, every, samples, temperature = (
        carrier.key(f"eval.{name}", f"eval_{name}")
        for name in ("dataset", "split", "steps", "n_samples_per_prompt", "temperature")
    )
    if carrier.number(every) > 0:
        carrier.take_validation(_data(carrier, source, split), every, source, split)
        carrier.take_validation_sampling(samples, temperature)


def _importance(carrier: Carrier) -> None:
    switch = carrier.key("algo.advantage.is_correction_enable", "enable_vllm_is_correction")
    kind = carrier.key("algo.advantage.is_correction_type", "vllm_is_correction_type")
    bounds = carrier.key("algo.advantage.is_correction_threshold", "vllm_is_truncated_threshold")
    if not carrier.is_on(switch):
        return
    *lower, upper = map(as_data, items_of(carrier.get(bounds)))
    if carrier.get(kind) in (None, "tis") and not any(lower) and "algorithm.importance_ratio" not in carrier.values:
        carrier.set("algorithm.importance_cap", upper, switch, kind, bounds)
    else:
        carrier.differs(switch, OTHER_IMPORTANCE)


def _advantages(carrier: Carrier) -> None:
    key = carrier.key("algo.advantage.estimator", "advantage_estimator")
    if (estimator := carrier.get(key)) in ("group_norm", "dr_grpo"):
        carrier.set("algorithm.scale_advantages", estimator == "group_norm", key)
    elif estimator not in ("gae", "rloo"):
        carrier.differs(key, f"{estimator} is only priced as {carrier.job.algorithm.base}")
    if carrier.job.algorithm.kl_coef:
        carrier.take_choice("algorithm.kl_estimator", carrier.key("algo.kl.estimator", "kl_estimator"), KL_ESTIMATORS)
        if carrier.is_since(0, 8, 6):
            carrier.take_kl_clamp()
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


def settings_for(carrier: Carrier) -> dict[str, Settings]:
    algorithm, training = carrier.job.algorithm, carrier.job.training
    clips: Settings = {"actor.eps_clip_low_high": [algorithm.clip_low, algorithm.clip_high]}
    return {
        "algorithm.importance_ratio": {"actor.policy_loss_type": "gspo"},
        "algorithm.scale_advantages": {"algo.advantage.estimator": "dr_grpo"},
        "algorithm.clip_low": clips,
        "algorithm.clip_high": clips,
        "algorithm.dual_clip": {"actor.dual_clip": algorithm.dual_clip},
        "algorithm.entropy_coef": {"actor.entropy_coef": algorithm.entropy_coef},
        "algorithm.importance_cap": {
            "algo.advantage.is_correction_enable": True,
            "algo.advantage.is_correction_threshold": [0, algorithm.importance_cap],
        },
        "training.adam_betas": {"actor.adam.betas": [*training.adam_betas]},
        "training.adam_epsilon": {"actor.adam.eps": training.adam_epsilon},
    }
