"""How other trainers spend memory where they differ from ours. The figures are read from their source, not measured."""

from dataclasses import dataclass

from realplan.planner.spec.call_entry import Part
from realplan.planner.spec.framework import FrameworkName


@dataclass(frozen=True)
class Habits:
    """Bytes for each trained parameter under FSDP or ZeRO, and for each logit of a whole micro-batch."""

    sharded_bytes: dict[Part, int]
    sharded_logit_bytes: dict[str, int]
    megatron_logit_bytes: dict[str, int]


# Megatron's last stage casts bf16 logits to fp32. Entropy, or a backward pass, takes a second fp32 tensor.
_MEGATRON_LOGITS = {"infer": 8, "train": 8}

HABITS: dict[FrameworkName, Habits] = {
    # FSDP stores fp32 weights. Logits stay bf16: they, their copy over the temperature, and entropy or a gradient.
    "verl": Habits({"weights": 4, "gradients": 4, "optimizer": 8}, {"infer": 6, "train": 6}, _MEGATRON_LOGITS),
    # Logits are cast to fp32 and kept through the backward pass, which makes a gradient in each precision.
    "openrlhf": Habits({"weights": 2, "gradients": 2, "optimizer": 12}, {"infer": 6, "train": 10}, _MEGATRON_LOGITS),
    # FSDP stores bf16 weights, and so Adam's moments are bf16 too. Log-probabilities keep an fp32 softmax.
    "areal": Habits({"weights": 2, "gradients": 2, "optimizer": 4}, {"infer": 6, "train": 8}, _MEGATRON_LOGITS),
    # It trains with Megatron alone, so its first two only price a plan that `export` refuses.
    "slime": Habits({"weights": 4, "gradients": 4, "optimizer": 8}, {"infer": 6, "train": 6}, _MEGATRON_LOGITS),
}

# The first ZeRO stage that shares a part out.
SHARDED_FROM_STAGE: dict[Part, int] = {"optimizer": 1, "gradients": 2, "weights": 3}

# An optimizer on the host keeps a master weight, two moments and a gradient, all fp32. Its step reads all four and
# writes three, at a rate for the whole node that is a round assumption.
HOST_OPTIMIZER_BYTES = 16
HOST_STEP_TRAFFIC_BYTES = 28
HOST_MEMORY_BYTE_S = 100e9

# A micro-batch of a fixed count is sized for this many standard deviations above its mean tokens.
UNLUCKY_DEVIATIONS = 4
