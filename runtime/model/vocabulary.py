"""Embeddings and log-probabilities over a vocabulary that is cut across TP ranks.

Their weight gradients go straight into DDP's fp32 `main_grad`, so nothing of the table's size is ever built.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from realplan.planner.program.limits import HEAD_GRADIENT_ROWS, LOGITS_CHUNK_TOKENS
from realplan.runtime.device import linear


@dataclass(frozen=True)
class VocabularyShard:
    """The weights of `tokens`. Rows beyond them are padding."""

    weight: Tensor
    tokens: range
    group: dist.ProcessGroup

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row, and whether it is on this rank. One that is not gets some other row."""
        rows = ids - self.tokens.start
        nearest = rows.clamp(0, len(self.tokens) - 1)
        return nearest, nearest == rows

    def look_up(self, ids: Tensor) -> Tensor:
        """Zeros for other ranks' tokens."""
        result: Tensor = _LookUp.apply(self.weight, *self.locate(ids))  # type: ignore[no-untyped-call]
        return result

    def logits(self, rows: Tensor, temperature: float) -> Tensor:
        """[rows, this rank's tokens], in fp32."""
        logits = linear(rows, self.weight[: len(self.tokens)]).float()
        return logits if temperature == 1 else logits.div_(temperature)

    def gather(self, own: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        if self.group.size() == 1:
            return own[None]
        everyone = own.new_empty(self.group.size() * own.numel())
        dist.all_gather_into_tensor(everyone, own.flatten(), group=self.group)
        return everyone.view(-1, *own.shape)

    def logprobs(self, rows: Tensor, labels: Tensor, temperature: float) -> Tensor:
        """`rows` is [tokens, hidden]. Its gradient is this rank's share of the whole."""
        result: Tensor = _LogProbs.apply(rows, labels, self, temperature)  # type: ignore[no-untyped-call]
        return result


def log_sum_exp_(logits: Tensor) -> Tensor:
    """Of each row. It overwrites the logits, where torch's would copy them."""
    largest = logits.amax(dim=1)
    return logits.sub_(largest[:, None]).exp_().sum(dim=1).log_().add_(largest)


def _chunks(length: int, size: int = LOGITS_CHUNK_TOKENS) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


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
    def forward(context: Any, rows: Tensor, labels: Tensor, shard: VocabularyShard, temperature: float) -> Tensor:
        columns, is_here = shard.locate(labels)
        columns = columns[:, None]
        own = rows.new_empty(2, len(rows), dtype=torch.float32)
        for chunk in _chunks(len(rows)):
            logits = shard.logits(rows[chunk], temperature)
            own[1, chunk] = logits.gather(1, columns[chunk])[:, 0]
            own[0, chunk] = log_sum_exp_(logits)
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
        rows_gradient = torch.empty_like(rows)
        for chunk in _chunks(len(rows)):
            # The derivative by the logits is one_hot(label) - softmax.
            slope = shard.logits(rows[chunk], context.temperature).sub_(log_sum[chunk, None]).exp_()
            slope.scatter_add_(1, columns[chunk], -is_here[chunk, None].float())
            slope = slope.mul_(gradient[chunk, None] / -context.temperature).to(rows.dtype)
            rows_gradient[chunk] = slope @ shard.weight[:width]
            for part in _chunks(width, HEAD_GRADIENT_ROWS):
                shard.weight.main_grad[part] += slope[:, part].T @ rows[chunk]
            del slope
        return rows_gradient, None, None, None
