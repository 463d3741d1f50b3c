"""Bounds what a setting that is not modelled can do to memory, and so whether it can turn a verdict."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

from realplan.planner.cost.step.memory_timeline import Peak
from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.units import GIB

Effect = Literal[
    "time",
    "less state",
    "less weights",
    "less activations",
    "less MLP activations",
    "less rollout memory",
    "less memory",
    "more activations",
    "more state",
    "more memory",
    "memory",
]


class Factors(NamedTuple):
    """Holds a factor on each part of a device's tensors. State is gradients and the optimizer's."""

    weights: float = 1.0
    state: float = 1.0
    activations: float = 1.0
    # What a rollout engine needs before it starts: its weights, and the KV cache of one sequence.
    rollout: float = 1.0


class Bounds(NamedTuple):
    meaning: str
    least: Factors = Factors()
    most: Factors = Factors()


_NOTHING, _ANYTHING = Factors(0, 0, 0, 0), Factors(math.inf, math.inf, math.inf, math.inf)
EFFECTS: dict[Effect, Bounds] = {
    "time": Bounds("another step time"),
    # Weights may then be held in 16 bits, and without an fp32 copy.
    "less state": Bounds("less memory for gradients and the optimizer", Factors(weights=1 / 3, state=0)),
    "less weights": Bounds("less memory for weights", Factors(weights=1 / 8, state=0, rollout=1 / 4)),
    "less activations": Bounds("less memory for activations", Factors(activations=0)),
    # Attention's tensors and the logits remain.
    "less MLP activations": Bounds("less memory for activations", Factors(activations=0.3)),
    "less rollout memory": Bounds("less memory for the rollout engine", Factors(rollout=1 / 8)),
    "less memory": Bounds("less memory", _NOTHING),
    # At most the logits' tensors exist once more.
    "more activations": Bounds("more memory for activations", most=Factors(activations=2)),
    "more state": Bounds("more memory for weights or the optimizer", most=Factors(weights=2, state=2)),
    "more memory": Bounds("more memory", most=_ANYTHING),
    "memory": Bounds("more memory or less", _NOTHING, _ANYTHING),
}


def could_fit(prediction: Prediction, starved_by: float, effects: Iterable[Effect]) -> bool:
    """Say whether these effects could close every gap. A rollout engine needs `starved_by` times what it is given."""
    least = _together(EFFECTS[effect].least for effect in effects)
    host_gib = prediction.peak_host_memory_gib * min(least.weights, least.state)
    fits_host = host_gib <= prediction.host_memory_limit_gib
    return fits_host and starved_by * least.rollout <= 1 and _fits_device(prediction, least)


def may_need_more(effects: Iterable[Effect]) -> bool:
    return any(EFFECTS[effect].most != Factors() for effect in effects)


def could_overflow(prediction: Prediction, effects: Iterable[Effect]) -> bool:
    """Say whether these effects could take more than a plan that fits leaves free."""
    most = _together(EFFECTS[effect].most for effect in effects)
    if math.inf in most:
        return True
    host_gib = prediction.peak_host_memory_gib * max(most.weights, most.state)
    return host_gib > prediction.host_memory_limit_gib or not _fits_device(prediction, most)


def _together(each: Iterable[Factors]) -> Factors:
    return Factors(*map(math.prod, zip(Factors(), *each, strict=True)))


def _fits_device(prediction: Prediction, factors: Factors) -> bool:
    peaks = (prediction.peak, *prediction.run_peaks.values())
    return all(_scaled(peak, factors).total_bytes <= prediction.memory_limit_gib * GIB for peak in peaks)


def _scaled(peak: Peak, factors: Factors) -> Peak:
    """Scale a peak's tensors. A rollout engine fills its fraction of the device, whatever it holds."""

    def factor(label: str) -> float:
        if label == "activations":
            return factors.activations
        by_part = {"weights": factors.weights, "gradients": factors.state, "optimizer": factors.state}
        return by_part.get(label.rpartition(" ")[2], float(factors != _NOTHING))

    return replace(peak, tensors={label: size * factor(label) for label, size in peak.tensors.items()})
