"""Implements SFT and DPO, whose responses come from the data."""

import torch.nn.functional as functional

from realplan.planner.spec.algorithm import Algorithm
from realplan.planner.spec.builtin_dataflows import REFERENCE_LOGPROBS
from realplan.runtime.algorithms.loss import Loss, Packed, Terms


def _sft_loss(algorithm: Algorithm, packed: Packed) -> Terms:
    return {"loss": -packed.predictions}


def _dpo_loss(algorithm: Algorithm, packed: Packed) -> Terms:
    """Return DPO's terms.

    Sequences alternate, chosen and rejected. A pair's terms stand on all its tokens, so means are over pairs.
    """
    rewards = algorithm.beta * packed.sums(packed.predictions - packed[REFERENCE_LOGPROBS.name])
    chosen, rejected = rewards[0::2], rewards[1::2]
    of_pairs = {
        "loss": -functional.logsigmoid(chosen - rejected),
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/margins": chosen - rejected,
        "rewards/accuracies": chosen > rejected,
    }
    return {name: packed.spread(term.repeat_interleave(2)) for name, term in of_pairs.items()}


SFT = Loss(_sft_loss)
DPO = Loss(_dpo_loss, aggregation="sequence_mean")
