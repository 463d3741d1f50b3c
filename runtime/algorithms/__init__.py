"""Advantages and losses, as pure functions of tensors. A train call names its entry of `LOSSES`."""

from realplan.runtime.algorithms import ppo

LOSSES = {"ppo_policy": ppo.POLICY, "ppo_value": ppo.VALUE}
