"""When flash-linear-attention is used, and what it is given. Its kernels need a GPU, so gpu-check tests those."""

import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from realplan.runtime.kernels import choose_kernels
from realplan.runtime.kernels.interface import DeltaInputs, Tile
from realplan.runtime.kernels.plain import PLAIN
from tests.runtime.test_recurrence import assert_close, by_definition, layer_and_rows, packed

pytest.importorskip("triton", reason="Triton exists only for Linux")


@pytest.fixture
def linear_attention():
    from realplan.runtime.kernels.fused import linear_attention

    return linear_attention


@pytest.mark.parametrize(
    ("installed", "gpu", "triton", "dtype", "is_used"),
    [
        ([], (8, 0), "3.7.1", torch.bfloat16, False),
        (["0.5.1"], (9, 0), "3.7.1", torch.bfloat16, False),
        (["0.5.2"], (9, 0), "3.7.1", torch.bfloat16, True),
        (["0.6.2"], (9, 0), "3.6.0", torch.bfloat16, False),
        (["0.6.2"], (8, 0), "3.6.0", torch.bfloat16, True),
        (["0.6.2"], (8, 0), "3.6.0", torch.float32, False),
    ],
    ids=str,
)
def test_it_is_used_where_it_can_train(linear_attention, monkeypatch, installed, gpu, triton, dtype, is_used):
    monkeypatch.setattr(linear_attention, "distributions", lambda name: [SimpleNamespace(version=v) for v in installed])
    monkeypatch.setattr(linear_attention, "find_spec", lambda name: None)
    monkeypatch.setattr(linear_attention.triton, "__version__", triton)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: gpu)
    assert choose_kernels(False, dtype).delta_rule is (linear_attention.delta_rule if is_used else PLAIN.delta_rule)


def as_documented(
    q, k, v, *, g, beta, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu
):
    """Stands for `chunk_gated_delta_rule` of 0.5.2 to 0.6.2: a batch of one, and a state for each sequence."""
    borders = [0, q.shape[1]] if cu_seqlens is None else cu_seqlens_cpu.tolist()
    assert (len(q), output_final_state, use_qk_l2norm_in_kernel) == (1, True, True)
    states, results = [None] * (len(borders) - 1) if initial_state is None else initial_state, []
    for (first, end), state in zip(pairwise(borders), states, strict=True):
        inputs = DeltaInputs(*(values[0, first:end] for values in (q, k, v, g, beta)))
        results.append(PLAIN.delta_rule(inputs, Tile(torch.ones(end - first), (0, end - first)), state))
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs)[None], torch.stack(states)


def test_it_gets_each_sequences_borders_and_state(linear_attention, monkeypatch):
    """Of the three tiles, the second continues a sequence and begins two more."""
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=as_documented))
    lengths = [200, 3, 100]
    core, rows = layer_and_rows(sum(lengths))
    core = core._replace(kernels=replace(PLAIN, delta_rule=linear_attention.delta_rule))
    result = packed(core, rows.requires_grad_(), lengths, 192)
    expected = torch.cat([by_definition(core.weights, own) for own in rows.split(lengths)])
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(output.square().sum(), rows)[0] for output in (result, expected)))
