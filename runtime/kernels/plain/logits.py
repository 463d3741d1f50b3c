"""Makes the passes over a chunk of logits that log-probabilities and entropy need. Each overwrites the logits."""

import torch
from torch import Tensor

from realplan.planner.program.limits import HEAD_GRADIENT_ROWS

# So many logits stay in a core's cache between two passes.
_BLOCK_LOGITS = 2**17


def scaled(logits: Tensor, temperature: float) -> Tensor:
    """Return the logits in fp32, over the temperature."""
    return logits.float() if temperature == 1 else logits.float().div_(temperature)


def softmax_statistics(logits: Tensor, columns: Tensor, temperature: float) -> Tensor:
    """Return [3, rows]: the log of the softmax's denominator, the logit in the row's column, and the expected logit.

    A column of -1 has a logit of 0. All logits count after the temperature.
    """
    logits = scaled(logits, temperature)
    in_column = logits.gather(1, columns.clamp(min=0)[:, None])[:, 0] * (columns >= 0)
    largest, sums = logits.amax(dim=1), []
    for block in logits.sub_(largest[:, None]).split(max(1, _BLOCK_LOGITS // logits.shape[1])):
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
    dtype, logits, (log_sum, expected) = logits.dtype, scaled(logits, temperature), statistics[:, :, None]
    above_mean = None if entropy_gradient is None else (logits - expected).mul_(entropy_gradient[:, None])
    slope = logits.sub_(log_sum).exp_()
    of_entropy = None if above_mean is None else above_mean.mul_(slope).div_(temperature)
    # A log-probability's derivative is one_hot(label) - softmax, and the entropy's is softmax x (expected - logit).
    slope.scatter_add_(1, columns.clamp(min=0)[:, None], -(columns >= 0)[:, None].float())
    slope.mul_(logprob_gradient[:, None] / -temperature)
    return (slope if of_entropy is None else slope.sub_(of_entropy)).to(dtype)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add left @ right to an fp32 total, without building anything of the total's size."""
    for rows, left_rows in zip(total.split(HEAD_GRADIENT_ROWS), left.split(HEAD_GRADIENT_ROWS), strict=True):
        rows.add_(left_rows @ right)
