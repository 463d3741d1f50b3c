"""Builds a loss made of the user's own functions.

They see whole samples and the whole step, so no plan shows through. A loss mask would shorten the predictions and the
inputs of each response token, and leave `tokens` whole.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from realplan.planner.errors import RunError
from realplan.planner.spec.algorithm import Algorithm
from realplan.runtime.algorithms.loss import Fields, Loss, Packed, ReplicaSamples, Terms
from realplan.runtime.user.imports import import_function


def custom_loss(loss: str, prepare: str | None) -> Loss:
    """Return the loss that two of the user's functions make. Both are given as FILE.py:NAME."""
    user_loss = _UserFunction(loss, "predictions", "sample")
    user_prepare = _UserFunction(prepare, "samples") if prepare else None

    def evaluate(algorithm: Algorithm, packed: Packed) -> Terms:
        samples = zip(packed.predictions.split(list(packed.lengths)), packed.targets, strict=True)
        terms = [_terms(user_loss, predictions, targets) for predictions, targets in samples]
        if any(sample_terms.keys() != terms[0].keys() for sample_terms in terms):
            raise RunError(f"{loss} must return the same keys for every sample")
        return {name: torch.cat([sample_terms[name] for sample_terms in terms]) for name in terms[0]}

    def targets(algorithm: Algorithm, replica: ReplicaSamples) -> tuple[Sequence[Fields], dict[str, float]]:
        if user_prepare is None:
            return replica.inputs, {}
        samples: list[Fields] = [{} for _ in replica.everyone]
        for key in replica.keys:
            parts = replica.gather([inputs[key.name] for inputs in replica.inputs], key)
            for sample, part in zip(samples, parts, strict=True):
                sample[key.name] = part.long() if key.extent == "sequence" else part.float()
        prepared = user_prepare(samples)
        if not isinstance(prepared, list) or len(prepared) != len(samples) or not all(map(_is_fields, prepared)):
            raise RunError(f"{prepare} must return a list with a dict of tensors for each of its samples")
        return replica.select(prepared), {}

    return Loss(evaluate, targets)


class _UserFunction:
    def __init__(self, reference: str, *parameters: str) -> None:
        self.reference = reference
        self._function: Callable[..., Any] = import_function(reference, parameters)

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._function(*arguments)
        except Exception as error:
            raise RunError(f"{self.reference} raised {type(error).__name__}: {error}") from error


def _terms(loss: _UserFunction, predictions: Tensor, targets: Fields) -> Terms:
    # Copies, so that a loss which writes to its sample does not change the next epoch's.
    sample = {
        name: part.to(predictions.device, torch.long if part.dtype == torch.int32 else None, copy=True)
        for name, part in targets.items()
    }
    result = loss(predictions, sample)
    terms = result if isinstance(result, dict) else {"loss": result}
    if "loss" not in terms or not _is_fields(terms) or any(term.shape != predictions.shape for term in terms.values()):
        raise RunError(
            f"{loss.reference} must return a tensor with one number for each response token, like its predictions, "
            "or a dict of such tensors that includes 'loss'"
        )
    if predictions.requires_grad and not terms["loss"].requires_grad:
        raise RunError(f"{loss.reference} returned a loss that does not depend on its predictions")
    return terms


def _is_fields(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(part, Tensor) for part in value.values())
