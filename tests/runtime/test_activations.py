"""What training keeps for the backward pass, and what it builds in passing."""

from unittest import mock

import pytest
import torch

from realplan.planner.models.parts import Experts
from realplan.planner.models.shape import Shape
from realplan.planner.spec.layout import Layout
from realplan.runtime.device.memory_meter import MemoryMeter
from realplan.runtime.kernels.plain import attention
from tests.runtime import probes

SHAPE = Shape(family="llama", layers=1, hidden=64, heads=6, kv_heads=2, head_dim=16, ffn=160, vocab=8)
QUERY, KEY = 6 * 16, 2 * 16


def on_bench(process, shape, dtype, activity, tokens, context):
    """The activity's readings, and the most memory that it took."""
    from realplan.profiler.layer_bench import Bench
    from realplan.runtime.model import megatron_compat

    groups, meter = process.groups.of_layout(Layout(range(1), 1, (1,))), MemoryMeter(process.device)
    if groups is None:
        return None
    bench = Bench(shape, dtype, process.device, groups)
    with megatron_compat.as_global_groups(groups), meter.watch(activity):
        readings = getattr(bench, activity)(tokens, context)
    bench.close()
    return readings, meter.readings[0].peak_bytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("family", "normed_values", "norms"),
    [
        ("llama", 0, 2),
        ("qwen2", 0, 2),
        ("qwen3", QUERY + KEY, 2 + 6 + 2),
        ("gemma3_text", QUERY + KEY + 2 * SHAPE.hidden, 4 + 6 + 2),
    ],
)
def test_a_block_keeps_what_a_fused_one_does(pool, dtype, family, normed_values, norms):
    ((readings, _),) = probes.ask(
        pool, on_bench, SHAPE.model_copy(update={"family": family}), dtype, "train_block", 30, 10
    )
    values = 4 * SHAPE.hidden + 2 * QUERY + 2 * KEY + 3 * SHAPE.ffn + normed_values
    assert readings["block_activation_bytes"] == 30 * (values * dtype.itemsize + 4 * norms)


def test_experts_keep_one_input_and_three_activations_for_each_choice(pool):
    shape = SHAPE.model_copy(update={"family": "mixtral", "experts": Experts(count=8, top_k=2, ffn=48)})
    ((readings, _),) = probes.ask(pool, on_bench, shape, torch.float32, "train_block", 30, 10)
    values = 4 * shape.hidden + 2 * QUERY + 2 * KEY + 2 * (shape.hidden + 3 * 48)
    routing_bytes = readings["block_activation_bytes"] / 30 - 4 * values - 8
    assert 0 < routing_bytes <= 4 * 8 + 48 * 2


def test_the_embedding_and_the_head_build_nothing_of_their_size(pool):
    shape = SHAPE.model_copy(update={"vocab": 100_000, "tied_embeddings": True})
    ((_, peak_bytes),) = probes.ask(pool, on_bench, shape, torch.float32, "train_ends", 4, 1)
    assert peak_bytes < shape.vocab * shape.hidden * 4 / 5


@pytest.mark.parametrize("window", [None, 1, 3, 9])
def test_tiles_match_one_masked_product(window):
    torch.manual_seed(0)
    lengths = [11, 1, 4]
    inputs = [torch.randn(16, heads, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    with mock.patch.object(attention, "TILE_TOKENS", 4):
        output = attention.TiledAttention(lengths, torch.device("cpu"))(*inputs, window)

    query, key, value = (tensor.repeat_interleave(4 // tensor.shape[1], dim=1).transpose(0, 1) for tensor in inputs)
    sequence, behind = (
        torch.arange(3).repeat_interleave(torch.tensor(lengths)),
        torch.arange(16)[:, None] - torch.arange(16),
    )
    seen = (sequence[:, None] == sequence) & (behind >= 0) & (behind < (window or 16))
    expected = ((query @ key.mT / 8**0.5).masked_fill(~seen, -torch.inf).softmax(dim=-1) @ value).transpose(0, 1)
    torch.testing.assert_close(output, expected)
    slope = torch.randn_like(output)
    torch.testing.assert_close(torch.autograd.grad(output, inputs, slope), torch.autograd.grad(expected, inputs, slope))
