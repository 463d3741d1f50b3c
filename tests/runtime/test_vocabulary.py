"""A vocabulary that is cut across TP ranks, in both kinds of kernels, against autograd on whole logits."""

from types import SimpleNamespace

import pytest
import torch

from realplan.planner.spec.layout import Layout
from realplan.runtime.device.memory_meter import MemoryMeter
from realplan.runtime.kernels.plain import PLAIN
from realplan.runtime.model.vocabulary import VocabularyShard
from tests.runtime import probes

ALONE = SimpleNamespace(size=lambda: 1)


@pytest.fixture(params=["plain", "fused"])
def workers(request, pool, fused_pool):
    return pool if request.param == "plain" else fused_pool


def head_inputs(count, tokens):
    """Rows, a head, labels, and the gradients of the log-probabilities and of the entropy."""
    generator = torch.Generator().manual_seed(0)
    rows, weight, slopes = (torch.randn(shape, generator=generator) for shape in ((count, 8), (tokens, 8), (2, count)))
    return rows.requires_grad_(), weight.requires_grad_(), torch.randint(tokens, (count,), generator=generator), slopes


def through_shard(shard, rows, labels, slopes, temperature):
    shard.weight.main_grad = torch.zeros_like(shard.weight)
    results = shard.logprobs(rows, labels, temperature, entropy_gradient=True)
    of_rows = torch.autograd.grad(results, rows, slopes.unbind())[0]
    return torch.stack(results).detach(), of_rows, shard.weight.main_grad


def through_autograd(rows, weight, labels, slopes, temperature):
    policy = torch.distributions.Categorical(logits=rows @ weight.T / temperature)
    results = policy.log_prob(labels), policy.entropy()
    return torch.stack(results).detach(), *torch.autograd.grad(results, (rows, weight), slopes.unbind())


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_log_probabilities_and_entropy_match_autograd(temperature):
    """There are two chunks of logits, and the first has several blocks."""
    rows, weight, labels, slopes = head_inputs(1030, 300)
    found = through_shard(VocabularyShard(weight, range(300), ALONE, PLAIN), rows, labels, slopes, temperature)
    torch.testing.assert_close(found, through_autograd(rows, weight, labels, slopes, temperature), atol=2e-4, rtol=1e-5)


def test_the_entropy_is_a_constant_unless_asked():
    rows, weight, labels, _ = head_inputs(3, 5)
    logprobs, entropy = VocabularyShard(weight, range(5), ALONE, PLAIN).logprobs(rows, labels, 1.0)
    assert logprobs.requires_grad
    assert not entropy.requires_grad


def part_of_four(process, tokens):
    rows, weight, labels, slopes = head_inputs(9, tokens)
    first, group = 13 * process.device.index, process.groups.of_layout(Layout(range(4), 4, (1,))).tp
    local = torch.nn.functional.pad(weight.detach(), (0, 0, 0, 52 - tokens))[first : first + 13].requires_grad_()
    shard = VocabularyShard(local, range(first, min(first + 13, tokens)), group, process.device.kernels(torch.float32))
    return [part.numpy() for part in through_shard(shard, rows, labels, slopes, 0.7)]


def test_the_entropys_gradient_under_tp_is_autograds(workers):
    answers = probes.ask(workers, part_of_four, 50)
    results, of_rows, of_weight = (torch.stack(list(map(torch.tensor, parts))) for parts in zip(*answers, strict=True))
    expected = through_autograd(*head_inputs(9, 50), 0.7)
    for result in results:
        torch.testing.assert_close((result, of_rows.sum(0), of_weight.flatten(0, 1)[:50]), expected, atol=2e-5, rtol=0)


def peak_bytes(process, entropy_gradient):
    if process.device.index:
        return None
    rows, weight, labels, _ = head_inputs(1024, 8000)
    weight.main_grad, meter = torch.zeros_like(weight), MemoryMeter(process.device)
    shard = VocabularyShard(weight, range(8000), ALONE, PLAIN)
    with meter.watch("head"):
        sum(shard.logprobs(rows, labels, 0.7, entropy_gradient)).sum().backward()
    return meter.readings[0].peak_bytes


def test_the_entropys_gradient_takes_no_more_memory(pool):
    """So the cost model need not know of it."""
    without, with_gradient = (probes.ask(pool, peak_bytes, asked)[0] for asked in (False, True))
    assert with_gradient < 1.02 * without
