"""Makes the passes over a chunk of logits that log-probabilities and entropy need. Each overwrites the logits."""

import torch
from torch import Tensor

from realplan.planner.program.limits import HEAD_GRADIENT_ROWS

# So many logits stay in a core's cache between two passes.
_BLOCK_LOGITS = 2**17


def scaled(logits: Tensor, temperature: float) -> Tensor:
    """Return the logits in fp32, over the temperature."""
    return logits.float() if temperature == 1 else logits.float().div_(temperature)


def _block_rows(logits: Tensor) -> int:
    return max(1, _BLOCK_LOGITS // logits.shape[1])


def softmax_statistics(logits: Tensor, columns: Tensor, temperature: float) -> Tensor:
    """Return [3, rows]: the log of the softmax's denominator, the logit in the row's column, and the expected logit.

    A column of -1 has a logit of 0. All logits count after the temperature.
    """
    logits = scaled(logits, temperature)
    in_column = logits.gather(1, columns.clamp(min=0)[:, None])[:, 0] * (columns >= 0)
    largest, sums = logits.amax(dim=1), []
    for block in logits.sub_(largest[:, None]).split(_block_rows(logits)):
        weights = block.exp()
        sums.append(torch.stack([weights.sum(dim=1), weights.mul_(block).sum(dim=1)]))
        del weights
    total, weighted = torch.cat(sums, dim=1)
    return torch.stack([total.log() + largest, in_column, weighted / total + largest])


def logit_gradients(
    logits: Tensor,
    columns: Tensor,
    temperature: float,
    statistics: Tensor,
    logprob_gradient: Tensor,
    entropy_gradient: Tensor | None,
) -> Tensor:
    """Return the gradient of the logits, in their dtype.

    `statistics` is [2, rows]: over the whole vocabulary, the log of the denominator and the expected logit.
    """
    slope, (log_sum, expected) = scaled(logits, temperature), statistics[:, :, None]
    label, is_here = columns.clamp(min=0)[:, None], (columns >= 0)[:, None].float()
    of_logprob = logprob_gradient[:, None] / -temperature
    # A log-probability's derivative is one_hot(label) - softmax, and the entropy's is softmax x (expected - logit).
    if entropy_gradient is None:
        return slope.sub_(log_sum).exp_().scatter_add_(1, label, -is_here).mul_(of_logprob).to(logits.dtype)
    of_entropy = entropy_gradient[:, None] / temperature
    # In blocks, so that the entropy takes no second tensor of the logits' size.
    size = _block_rows(slope)
    for rows in (slice(start, start + size) for start in range(0, len(slope), size)):
        factor = (expected[rows] - slope[rows]).mul_(of_entropy[rows]).add_(of_logprob[rows])
        slope[rows].sub_(log_sum[rows]).exp_().mul_(factor)
        del factor
    return slope.scatter_add_(1, label, -is_here * of_logprob).to(logits.dtype)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add left @ right to an fp32 total, without building anything of the total's size."""
    for rows, left_rows in zip(total.split(HEAD_GRADIENT_ROWS), left.split(HEAD_GRADIENT_ROWS), strict=True):
        rows.add_(left_rows @ right)
