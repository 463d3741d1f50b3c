"""A gated delta layer's inner part, against its definition followed token by token in float64."""

import random
from array import array

import pytest
import torch
import torch.nn.functional as functional

from realplan.runtime.device.device import Device
from realplan.runtime.kernels.interface import StateBatch
from realplan.runtime.kernels.plain import PLAIN
from realplan.runtime.model.kv_cache import Span
from realplan.runtime.model.recurrence import CachedRecurrence, DeltaCore, WholeRecurrence
from realplan.runtime.model.state_cache import StateCache, state_spans
from tests.runtime.kernel_cases import Inputs, Sizes

EPSILON = 1e-6


def layer_and_rows(tokens):
    given = Inputs(Device(0, 1, True), Sizes(head_dim=8), torch.float32, torch.float32)
    weights, width = given.delta_weights()
    return DeltaCore(PLAIN, weights, EPSILON), given.normal(tokens, width)


def by_definition(weights, rows):
    conv, log_rate, bias, norm, rows = (tensor.double() for tensor in (*weights.tensors, rows))
    heads = len(log_rate)
    mixed, gate, writing, forgetting = rows.split([len(conv), weights.value_width, heads, heads], dim=1)
    mixed = functional.silu(functional.conv1d(mixed.T, conv[:, None], padding=3, groups=len(conv)).T[: len(rows)])
    state, outputs = rows.new_zeros(heads, weights.key_dim, len(norm)), []
    for token, row in enumerate(mixed):
        both = row[: 2 * weights.key_width].view(2, -1, weights.key_dim)
        both = both / (both.square().sum(dim=2, keepdim=True) + 1e-6).sqrt()
        query, key = both.repeat_interleave(heads // both.shape[1], dim=1)
        state = state * torch.exp(-log_rate.exp() * functional.softplus(forgetting[token] + bias))[:, None, None]
        miss = row[2 * weights.key_width :].view(heads, -1) - torch.einsum("hk,hkv->hv", key, state)
        state = state + torch.einsum("h,hk,hv->hkv", writing[token].sigmoid(), key, miss)
        outputs.append(torch.einsum("hk,hkv->hv", query, state) / weights.key_dim**0.5)
    return functional.rms_norm(torch.stack(outputs), norm.shape, norm, EPSILON).flatten(1) * functional.silu(gate)


def packed(core, rows, lengths, tile_tokens):
    return WholeRecurrence(lengths, torch.cat([*map(torch.arange, lengths)]), tile_tokens)(core, 0, rows)


def assert_close(result, expected):
    assert (result - expected).abs().max() < 5e-5 * expected.abs().max()


@pytest.mark.parametrize("tile_tokens", [2, 64, 256, 4096])
def test_packed_sequences_get_their_own_results_and_gradients(tile_tokens):
    lengths = [1, 130, 2, 64, 3, 70]
    core, rows = layer_and_rows(sum(lengths))
    inputs = [tensor.requires_grad_() for tensor in (rows, *core.weights.tensors)]
    result = packed(core, rows, lengths, tile_tokens)
    expected = torch.cat([by_definition(core.weights, own) for own in rows.split(lengths)])
    assert_close(result, expected)
    slope = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
    gradients = (torch.autograd.grad((output * slope).sum(), inputs) for output in (result, expected))
    for gradient, wanted in zip(*gradients, strict=True):
        assert_close(gradient, wanted)


def test_not_a_bit_passes_between_neighbours():
    lengths = [5, 70, 9]
    core, rows = layer_and_rows(sum(lengths))
    result = packed(core, rows.requires_grad_(), lengths, 4096)[5:75]
    (gradient,) = torch.autograd.grad(result.square().sum(), rows)
    assert gradient[5:75].any(dim=1).all()
    assert not torch.cat([gradient[:5], gradient[75:]]).any()
    others = torch.cat([rows[:5] * -30, rows[5:75], rows[75:] + 9])
    assert torch.equal(packed(core, others, lengths, 4096)[5:75], result)


def test_the_backward_pass_keeps_only_the_rows_and_a_state_between_tiles():
    core, rows = layer_and_rows(300)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape), lambda _: None):
        packed(core, rows.requires_grad_(), [300], 128)
    assert kept == [rows.shape, (6, 8, 24), (6, 8, 24)]


@pytest.mark.parametrize("seed", range(3))
def test_spans_continue_their_states_whichever_drafts_are_rejected(seed):
    """Three sequences each prefill in two pieces of any length, and then verify drafts of which some are noise."""
    core, rows = layer_and_rows(3 * 120)
    sequences, chance, cache = rows.view(3, 120, -1), random.Random(seed), StateCache(1, 4, 3, core.weights)
    cache.states.normal_()
    cache.recent.normal_()
    outputs, replayed = [[], [], []], [0, 0, 0]
    for step in range(12):
        spans, fed, right = [], [], []
        for index, sequence in enumerate(sequences):
            start, drafted = len(outputs[index]), chance.randint(0, 3) * (step > 1)
            accepted = chance.randint(0, drafted)
            right.append(1 + accepted if step > 1 else chance.choice([1, 2, 5, 40]))
            fed += [sequence[start : start + right[-1]], torch.ones(drafted - accepted, rows.shape[1])]
            tokens = [0] * (right[-1] + drafted - accepted)
            spans.append(Span(tokens, start, array("i"), 3 - index, replayed[index], drafted))
            replayed[index] = accepted
        positions = torch.cat([span.start + torch.arange(len(span.tokens)) for span in spans])
        batch = StateBatch(None, state_spans(spans), most_stepped=4)
        result = CachedRecurrence(cache, batch, positions, tile_tokens=16)(core, 0, torch.cat(fed))
        for own, span, count in zip(outputs, batch.spans, right, strict=True):
            own.extend(result[span.row : span.row + count])
    for own, sequence in zip(outputs, sequences, strict=True):
        assert_close(torch.stack(own), by_definition(core.weights, sequence[: len(own)]))
