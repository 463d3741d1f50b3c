"""Builds a loss made of the user's own functions.

They see whole samples and the whole step, so no plan shows through. Observations are left out of the predictions and of
the inputs of each response token. `tokens` stays whole, and `loss_mask` then marks those that have a prediction.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from realplan.planner.errors import InputError, RunError
from realplan.planner.spec.algorithm import Algorithm
from realplan.runtime.algorithms.loss import Fields, Loss, Packed, ReplicaSamples, Terms
from realplan.runtime.samples.sample import Sample
from realplan.runtime.samples.tensors import trained_part
from realplan.runtime.user.imports import import_function
from realplan.runtime.user.torch_settings import TorchSettings


def custom_loss(loss: str, prepare: str | None) -> Loss:
    """Return the loss that two of the user's functions make. Both are given as FILE.py:NAME."""
    user_loss = _UserFunction(loss, ("predictions", "sample"), optional="entropy")
    if prepare is None:
        return Loss(partial(_evaluate, user_loss), _inputs, uses_entropy=user_loss.takes_optional)
    user_prepare = _UserFunction(prepare, ("samples",), optional="left_out")
    return Loss(
        partial(_evaluate, user_loss),
        partial(_targets, user_prepare),
        uses_entropy=user_loss.takes_optional,
        prepares_unscored=True,
    )


class _UserFunction:
    """Calls a function with its parameters by position, and with the `optional` one by name if it asks for that."""

    def __init__(self, reference: str, parameters: Sequence[str], optional: str) -> None:
        self.reference, self._optional = reference, optional
        self._function: Callable[..., Any] = import_function(reference)
        # A default other than None is a setting of the function's own.
        asked = inspect.signature(self._function).parameters.get(optional)
        self.takes_optional = not self._accepts(*parameters) or (asked is not None and asked.default is None)
        if self.takes_optional and not self._accepts(*parameters, **{optional: None}):
            usual = ", ".join(parameters)
            raise InputError(f"{reference}: must take ({usual}), or ({usual}, {optional})")

    def __call__(self, *arguments: Any, optional: Any) -> Any:
        try:
            with TorchSettings().applied():
                return self._function(*arguments, **{self._optional: optional} if self.takes_optional else {})
        except Exception as error:
            raise RunError(f"{self.reference} raised {type(error).__name__}: {error}") from error

    def _accepts(self, *arguments: Any, **keywords: Any) -> bool:
        try:
            inspect.signature(self._function).bind(*arguments, **keywords)
        except TypeError:
            return False
        return True


def _inputs(algorithm: Algorithm, replica: ReplicaSamples) -> tuple[Sequence[Fields], dict[str, float]]:
    return [_loss_mask(sample) | inputs for sample, inputs in zip(replica.samples, replica.inputs, strict=True)], {}


def _loss_mask(sample: Sample) -> Fields:
    if not sample.turns:
        return {}
    mask = torch.zeros(sample.tokens, dtype=torch.bool)
    mask[trained_part(sample, torch.arange(sample.prompt_tokens, sample.tokens))] = True
    return {"loss_mask": mask}


def _targets(
    prepare: _UserFunction, algorithm: Algorithm, replica: ReplicaSamples
) -> tuple[Sequence[Fields], dict[str, float]]:
    """Give `prepare` the samples that are left out too, so that it can find a prompt's by their positions."""
    left_out = [sample.id in replica.unscored for sample in replica.everyone]
    if any(left_out) and not prepare.takes_optional:
        raise RunError(
            f"a reward of None left a sample out, and {prepare.reference} would not know; let it take "
            "(samples, left_out), and keep those samples out of its baselines"
        )
    samples = [_loss_mask(sample) for sample in replica.everyone]
    for key in replica.keys:
        parts = replica.gather([inputs[key.name] for inputs in replica.inputs], key)
        for sample, part in zip(samples, parts, strict=True):
            sample[key.name] = part.long() if key.extent == "sequence" else part.float()
    prepared = prepare(samples, optional=list(left_out))
    if not isinstance(prepared, list) or len(prepared) != len(samples) or not all(map(_is_fields, prepared)):
        raise RunError(f"{prepare.reference} must return a list with a dict of tensors for each of its samples")
    if any(left_out):
        kept = (fields for fields, is_out in zip(prepared, left_out, strict=True) if not is_out)
        if spoilt := [name for fields in kept for name, part in fields.items() if part.isnan().any()]:
            raise RunError(
                f"{prepare.reference} returned NaN as '{spoilt[0]}' of a sample that has its rewards; "
                "keep the samples that are left out from its baselines"
            )
    return replica.select(prepared), {}


def _evaluate(loss: _UserFunction, algorithm: Algorithm, packed: Packed) -> Terms:
    lengths = list(packed.lengths)
    entropies = [None] * len(lengths) if packed.entropy is None else packed.entropy.split(lengths)
    samples = zip(packed.predictions.split(lengths), packed.targets, entropies, strict=True)
    terms = [_terms(loss, *sample) for sample in samples]
    if any(sample_terms.keys() != terms[0].keys() for sample_terms in terms):
        raise RunError(f"{loss.reference} must return the same keys for every sample")
    return {name: torch.cat([sample_terms[name] for sample_terms in terms]) for name in terms[0]}


def _terms(loss: _UserFunction, predictions: Tensor, targets: Fields, entropy: Tensor | None) -> Terms:
    # Copies, so that a loss which writes to its sample does not change the next epoch's.
    sample = {
        name: part.to(predictions.device, torch.long if part.dtype == torch.int32 else None, copy=True)
        for name, part in targets.items()
    }
    result = loss(predictions, sample, optional=entropy)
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
