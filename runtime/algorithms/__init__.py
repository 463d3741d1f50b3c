"""Computes advantages and losses, as pure functions of tensors."""

from realplan.planner.errors import InputError
from realplan.planner.spec.dataflow import Dataflow
from realplan.planner.spec.models import role_of
from realplan.runtime.algorithms import group_baselines, offline, ppo
from realplan.runtime.algorithms.custom import custom_loss
from realplan.runtime.algorithms.loss import Loss

_BUILT_IN = {
    "ppo_policy": ppo.POLICY,
    "ppo_value": ppo.VALUE,
    "grpo": group_baselines.GRPO,
    "rloo": group_baselines.RLOO,
    "remax": group_baselines.REMAX,
    "dpo": offline.DPO,
    "sft": offline.SFT,
}


def losses_of(dataflow: Dataflow) -> dict[str, Loss]:
    """Return the loss of each train call. This imports the user's files."""
    losses = {}
    for call in dataflow.trainers:
        assert call.loss
        loss = losses[call.name] = _BUILT_IN.get(call.loss) or custom_loss(call.loss, call.prepare)
        if loss.uses_entropy and role_of(call.model) == "critic":
            raise InputError(f"{call.loss}: takes entropy, and the {call.model} has none; remove that parameter")
    return losses
