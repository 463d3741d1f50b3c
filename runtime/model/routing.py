"""Chooses each token's experts, and weighs them."""

from typing import Any

import torch
import torch.nn.functional as functional
from torch import Tensor

from realplan.runtime.data.numerics import RouterSettings


def by_softmax(tokens: Tensor, router: Tensor, top_k: int, settings: RouterSettings) -> tuple[Tensor, Tensor]:
    """Return the weights and the experts of each token, as [tokens, top_k]."""
    weights, chosen = functional.linear(tokens, router).float().softmax(dim=1).topk(top_k)
    return weights / weights.sum(dim=1, keepdim=True) if settings.normalises else weights, chosen


def by_sigmoid(
    tokens: Tensor, router: Tensor, top_k: int, settings: RouterSettings, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Route as DeepSeek-V3 does (arXiv:2412.19437): the bias helps to choose experts, but not to weigh them."""
    scores = _Fp32Logits.apply(tokens, router).sigmoid()  # type: ignore[no-untyped-call]
    merits = scores.detach() + bias
    if settings.top_groups < settings.groups:
        grouped = merits.view(len(tokens), settings.groups, -1)
        group_merits = grouped.topk(2).values.sum(dim=2)
        left_out = group_merits.topk(settings.groups - settings.top_groups, largest=False).indices
        grouped.scatter_(1, left_out[:, :, None].expand(-1, -1, grouped.shape[2]), -torch.inf)
    chosen = merits.topk(top_k).indices
    weights = scores.gather(1, chosen)
    if settings.normalises:
        # Unlike a softmax's largest values, all of a token's sigmoids can round to 0.
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return weights * settings.scale, chosen


class _Fp32Logits(torch.autograd.Function):
    """Multiplies in fp32, and keeps no fp32 copy of the tokens for the backward pass."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, router: Tensor) -> Tensor:
        context.save_for_backward(tokens, router)
        return functional.linear(tokens.float(), router.float())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        tokens, router = context.saved_tensors
        gradient = gradient.to(tokens.dtype)
        return gradient @ router, gradient.T @ tokens
