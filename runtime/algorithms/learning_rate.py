"""Computes the learning rate of each step."""

import math

from realplan.planner.spec.models import role_of
from realplan.planner.spec.training import Training


def learning_rate(training: Training, model: str, step: int, steps: int) -> float:
    """Return a step's learning rate.

    Steps count from 1. Warm-up ends at the full rate, and a decay would reach 0 one step after the last.
    """
    peak = training.critic_learning_rate if role_of(model) == "critic" else training.learning_rate
    if step <= training.warmup_steps:
        return peak * step / training.warmup_steps
    done = (step - training.warmup_steps - 1) / (steps - training.warmup_steps)
    return peak * {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[training.schedule]
