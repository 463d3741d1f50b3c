"""Log-probabilities over a vocabulary that is cut across TP ranks, a chunk of tokens at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as functional
from torch import Tensor

from realplan.planner.program.limits import LOGITS_CHUNK_TOKENS


@dataclass(frozen=True)
class VocabularyShard:
    """The output weights of `tokens`. Rows beyond them are padding."""

    weight: Tensor
    tokens: range
    group: dist.ProcessGroup

    def logits(self, rows: Tensor, temperature: float) -> Tensor:
        """[rows, this rank's tokens], in fp32."""
        return functional.linear(rows, self.weight[: len(self.tokens)]).float().div_(temperature)

    def gather(self, own: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        if self.group.size() == 1:
            return own[None]
        everyone = own.new_empty(self.group.size() * own.numel())
        dist.all_gather_into_tensor(everyone, own.flatten(), group=self.group)
        return everyone.view(-1, *own.shape)

    def logprobs(self, rows: Tensor, labels: Tensor, temperature: float) -> Tensor:
        """`rows` is [tokens, hidden]. Its gradient is this rank's share of the whole."""
        result: Tensor = _LogProbs.apply(rows, self.weight, labels, self, temperature)  # type: ignore[no-untyped-call]
        return result


def _chunks(tokens: int) -> Iterator[slice]:
    return (slice(start, start + LOGITS_CHUNK_TOKENS) for start in range(0, tokens, LOGITS_CHUNK_TOKENS))


class _LogProbs(torch.autograd.Function):
    """Keeps no logits: the backward pass computes them again."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, weight: Tensor, labels: Tensor, shard: VocabularyShard, temperature: float
    ) -> Tensor:
        columns = (labels - shard.tokens.start).clamp(0, len(shard.tokens) - 1)[:, None]
        is_here = (labels >= shard.tokens.start) & (labels < shard.tokens.stop)
        own = rows.new_empty(2, len(rows), dtype=torch.float32)
        for chunk in _chunks(len(rows)):
            logits = shard.logits(rows[chunk], temperature)
            own[0, chunk], own[1, chunk] = logits.logsumexp(dim=1), logits.gather(1, columns[chunk])[:, 0]
            del logits
        own[1] *= is_here
        log_sums, label_logits = shard.gather(own).unbind(dim=1)
        log_sum = log_sums.logsumexp(dim=0)
        context.save_for_backward(rows, columns, is_here, log_sum)
        context.shard, context.temperature = shard, temperature
        return label_logits.sum(dim=0) - log_sum

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, columns, is_here, log_sum = context.saved_tensors
        shard, width = context.shard, len(context.shard.tokens)
        rows_gradient, weight_gradient = torch.empty_like(rows), torch.zeros_like(shard.weight, dtype=torch.float32)
        for chunk in _chunks(len(rows)):
            # The derivative by the logits is one_hot(label) - softmax.
            slope = shard.logits(rows[chunk], context.temperature).sub_(log_sum[chunk, None]).exp_()
            slope.scatter_add_(1, columns[chunk], -is_here[chunk, None].float())
            slope = slope.mul_(gradient[chunk, None] / -context.temperature).to(rows.dtype)
            rows_gradient[chunk] = slope @ shard.weight[:width]
            weight_gradient[:width] += slope.T @ rows[chunk]
            del slope
        return rows_gradient, weight_gradient.to(rows.dtype), None, None, None
