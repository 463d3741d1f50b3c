"""Prices what context parallelism adds to a block: ranks trade tokens for heads before mixing, and back after it.

`tokens` are those of one rank.
"""

import math

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.layers.block import BlockSizes
from realplan.planner.cost.layers.mixer_kernels import chunks_in_turn_s
from realplan.planner.cost.layers.mixers import RecurrentMixer
from realplan.planner.cost.values import Values


def trades(layouts: LayoutBatch, block: BlockSizes) -> list[float]:
    """Return one token's values in each of a block's all-to-alls in one direction."""
    if layouts.cp == 1 or block.kind.mixer == "none":
        return []
    mixer, attention = block.mixer, layouts.shape.attention(block.kind)
    if not (layouts.engine.trades_heads and attention and not attention.latent):
        return [mixer.input_values, mixer.output_values]
    keys = math.lcm(attention.local_kv_heads(layouts.tp), layouts.cp) * attention.head_dim
    return [mixer.output_values, keys, keys, mixer.output_values]


def trading_s(layouts: LayoutBatch, block: BlockSizes, tokens: Values) -> Values:
    """Return the time of a block's all-to-alls in one direction, and of the copies that sort their values by rank."""

    def sending_s(size_bytes: Values) -> Values:
        return layouts.collective_s("all_to_all", size_bytes, layouts.cp, layouts.tp)

    sizes = [tokens * (values * layouts.costs.job.value_bytes) for values in trades(layouts, block)]
    if not layouts.engine.trades_heads:
        return sending_s(sum(sizes)) if sizes else 0.0
    return sum(sending_s(size_bytes) + layouts.costs.network.local.time_s(size_bytes) for size_bytes in sizes)


def traded_kept(layouts: LayoutBatch, block: BlockSizes) -> float:
    """Count the further values that a token keeps for backward: repeated KV heads, and the output a second time."""
    if not (values := trades(layouts, block)):
        return 0.0
    return sum(values) - block.mixer.input_values + _statistics_values(layouts, block)


def _statistics_values(layouts: LayoutBatch, block: BlockSizes) -> float:
    """Count the fp32 number that a token keeps for each norm and each softmax, as values of the job's type.

    They are a thousandth of a block's, which shows where `cp` lets all blocks keep their activations.
    """
    shape, attention = layouts.shape, layouts.shape.attention(block.kind)
    if not (attention and layouts.engine.trades_heads):
        return 0.0
    heads = attention.heads / layouts.tp
    normed = shape.qk_norm * (heads + attention.local_kv_heads(layouts.tp))
    return (heads + normed + shape.norms_in(block.kind)) * 4 / layouts.costs.job.value_bytes


def trading_values(layouts: LayoutBatch, block: BlockSizes, is_backward: bool) -> float:
    """Count the values that a token has for a moment, while the mixer's inputs or their gradients are traded."""
    mixer, values = block.mixer, trades(layouts, block)
    if not (values and layouts.engine.trades_heads):
        return 0.0
    if is_backward:
        # The gradients of all that is traded lie beside the scratch of attention's backward kernel.
        return sum(values) + 3 * mixer.output_values
    # The projection's output outlives the copy that is sent, and the one that arrives.
    return mixer.sharded_kept + mixer.input_values + sum(values[:-1])


def longer_scan_s(
    layouts: LayoutBatch, block: BlockSizes, tokens: Values, context: Values, is_backward: bool
) -> Values:
    """Return the further time in which a recurrence's chunks wait for each other, since a rank has all the tokens."""
    if not (layouts.engine.trades_heads and isinstance(mixer := block.mixer, RecurrentMixer)):
        return 0.0
    scans = mixer.backward_scans if is_backward else 1
    return scans * (chunks_in_turn_s(tokens * layouts.cp, context) - chunks_in_turn_s(tokens, context))
