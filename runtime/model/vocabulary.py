"""Computes embeddings, log-probabilities and entropy over a vocabulary that is cut across TP ranks.

Their weight gradients go straight into DDP's fp32 `main_grad`, so nothing of the table's size is ever built.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.program.limits import LOGITS_CHUNK_TOKENS
from realplan.runtime.kernels.interface import Kernels

# Its probability is exactly 0. Minus infinity would make the entropy's 0 x logit a NaN.
_MASKED_LOGIT = -1e9


@dataclass(frozen=True)
class VocabularyShard:
    """Holds the weights of `tokens`. Rows beyond them only make the ranks' shards equally large."""

    weight: Tensor
    tokens: range
    group: dist.ProcessGroup
    kernels: Kernels
    # The rows whose ids the tokenizer lacks. They are masked and not cut off, so that the GEMMs stay aligned.
    padding: Tensor | None = None

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return each token's row, and whether it is on this rank. One that is not gets some other row."""
        rows = ids - self.tokens.start
        nearest = rows.clamp(0, len(self.tokens) - 1)
        return nearest, nearest == rows

    def look_up(self, ids: Tensor) -> Tensor:
        """Return each token's embedding, with zeros for other ranks' tokens."""
        result: Tensor = _LookUp.apply(self.weight, *self.locate(ids))  # type: ignore[no-untyped-call]
        return result

    def logits(self, rows: Tensor) -> Tensor:
        """Return [rows, this rank's tokens], in the model's precision. Padding has no chance in their softmax."""
        return self.masked(self.kernels.linear(rows, self.weight[: len(self.tokens)], None))

    def masked(self, logits: Tensor) -> Tensor:
        return logits if self.padding is None else logits.index_fill_(1, self.padding, _MASKED_LOGIT)

    def gather(self, local: Tensor) -> Tensor:
        """Return every rank's tensor, along a new first axis."""
        if self.group.size() == 1:
            return local[None]
        everyone = local.new_empty(self.group.size() * local.numel())
        dist.all_gather_into_tensor(everyone, local.flatten(), group=self.group)
        return everyone.view(self.group.size(), *local.shape)

    def logprobs(
        self, rows: Tensor, labels: Tensor, temperature: float, entropy_gradient: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return each label's log-probability, and each row's entropy, which is a constant unless `entropy_gradient`.

        The rows get this rank's share of a gradient.
        """
        logprobs, entropy = _LogProbs.apply(rows, labels, self, temperature)  # type: ignore[no-untyped-call]
        return logprobs, entropy if entropy_gradient else entropy.detach()


def _chunks(length: int) -> Iterator[slice]:
    return (slice(start, start + LOGITS_CHUNK_TOKENS) for start in range(0, length, LOGITS_CHUNK_TOKENS))


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, rows: Tensor, is_here: Tensor) -> Tensor:
        context.save_for_backward(rows, is_here)
        context.weight = weight
        return weight.index_select(0, rows).mul_(is_here[:, None])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        rows, is_here = context.saved_tensors
        context.weight.main_grad.index_add_(0, rows, gradient * is_here[:, None].float())
        return None, None, None


class _LogProbs(torch.autograd.Function):
    """Keeps no logits: the backward pass computes them again."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, labels: Tensor, shard: VocabularyShard, temperature: float
    ) -> tuple[Tensor, Tensor]:
        columns, is_here = shard.locate(labels)
        columns.masked_fill_(~is_here, -1)
        of_shard = rows.new_empty(3, len(rows), dtype=torch.float32)
        for chunk in _chunks(len(rows)):
            of_shard[:, chunk] = shard.kernels.softmax_statistics(
                shard.logits(rows[chunk]), columns[chunk], temperature
            )
        log_sums, label_logits, expected_logits = shard.gather(of_shard).unbind(dim=1)
        log_sum = log_sums.logsumexp(dim=0)
        expected = ((log_sums - log_sum).exp_() * expected_logits).sum(dim=0)
        context.save_for_backward(rows, columns, torch.stack([log_sum, expected]))
        context.shard, context.temperature = shard, temperature
        context.set_materialize_grads(False)
        return label_logits.sum(dim=0) - log_sum, log_sum - expected

    @staticmethod
    def backward(context: Any, of_logprobs: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        rows, columns, statistics = context.saved_tensors
        shard, width = context.shard, len(context.shard.tokens)
        of_logprobs = statistics.new_zeros(len(rows)) if of_logprobs is None else of_logprobs
        of_rows = torch.empty_like(rows)
        for chunk in _chunks(len(rows)):
            of_logits = shard.kernels.logit_gradients(
                shard.logits(rows[chunk]),
                columns[chunk],
                context.temperature,
                statistics[:, chunk],
                of_logprobs[chunk],
                None if of_entropy is None else of_entropy[chunk],
            )
            torch.mm(of_logits, shard.weight[:width], out=of_rows[chunk])
            if shard.weight.requires_grad:
                shard.kernels.add_product(shard.weight.main_grad[:width], of_logits.T, rows[chunk])
            del of_logits
        return of_rows, None, None, None
