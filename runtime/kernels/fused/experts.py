"""Computes the experts' GEMMs for decoding, in shapes that do not depend on the routing.

Liger's kernel reads a size back to the host, and so does torch's on most GPUs, which no CUDA graph can hold.
"""

import triton
import triton.language as tl
from torch import Tensor

from realplan.runtime.kernels.interface import Routing

_OUTPUTS = 64
_INPUT_BLOCK_BYTES = 256


def routed_linear(rows: Tensor, weights: Tensor, routing: Routing, scales: Tensor | None) -> Tensor:
    (experts, outputs, inputs), visits = weights.shape, len(routing.order)
    result = rows.new_zeros(visits, outputs)
    _routed_kernel[triton.cdiv(outputs, _OUTPUTS), experts](
        rows.contiguous(),
        weights,
        result,
        *routing,
        scales,
        VISITS_PER_ROW=visits // len(rows),
        ALL_OUTPUTS=outputs,
        ALL_INPUTS=inputs,
        VISITS=16 if visits <= 16 * experts else 64,
        OUTPUTS=_OUTPUTS,
        INPUTS=_INPUT_BLOCK_BYTES // rows.itemsize,
    )
    return result


@triton.jit
def _routed_kernel(
    rows, weights, result, order, borders, scales,
    VISITS_PER_ROW: tl.constexpr, ALL_OUTPUTS: tl.constexpr, ALL_INPUTS: tl.constexpr,
    VISITS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """Compute some outputs of one expert for all its visits, so that an expert without any is never read."""
    outputs, expert = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS), tl.program_id(1)
    is_output = outputs[None, :] < ALL_OUTPUTS
    own_weights = weights + (expert.to(tl.int64) * ALL_OUTPUTS + outputs[None, :]) * ALL_INPUTS
    begin, end = tl.load(borders + expert), tl.load(borders + expert + 1)
    for start in range(begin, end, VISITS):
        places = start + tl.arange(0, VISITS)[:, None]
        is_visit = places < end
        visits = tl.load(order + places, is_visit, 0)
        total = tl.zeros([VISITS, OUTPUTS], tl.float32)
        for first_input in range(0, ALL_INPUTS, INPUTS):
            inputs = first_input + tl.arange(0, INPUTS)
            is_input = inputs < ALL_INPUTS
            left = tl.load(
                rows + visits // VISITS_PER_ROW * ALL_INPUTS + inputs[None, :], is_visit & is_input[None, :], 0
            )
            right = tl.load(own_weights + inputs[:, None], is_output & is_input[:, None], 0)
            total = tl.dot(left, right, total, input_precision="ieee")
        if scales is not None:
            total *= tl.load(scales + visits, is_visit, 0)
        tl.store(result + visits * ALL_OUTPUTS + outputs[None, :], total, is_visit & is_output)
