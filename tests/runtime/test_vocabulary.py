"""A vocabulary that is cut across TP ranks, in both kinds of kernels, against autograd on whole logits."""

from types import SimpleNamespace

import pytest
import torch

from realplan.planner.spec.job import Sampling
from realplan.planner.spec.layout import Layout
from realplan.runtime.device.memory_meter import MemoryMeter
from realplan.runtime.generation.sampling import sample
from realplan.runtime.kernels.plain import PLAIN
from realplan.runtime.kernels.plain.sampling import gumbel_noise
from realplan.runtime.model.vocabulary import VocabularyShard
from tests.runtime import probes

ALONE = SimpleNamespace(size=lambda: 1)
# A gap, the end of the third rank's rows, and all of the fourth's.
PADDING = (5, *range(35, 50))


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


def quarter(process, weight, padding):
    """This rank's shard of a head of 50 rows, which four ranks do not divide."""
    first, group = 13 * process.device.index, process.groups.of_layout(Layout(range(4), 4, (1,))).tp
    local = torch.nn.functional.pad(weight.detach(), (0, 0, 0, 2))[first : first + 13].requires_grad_()
    tokens = range(first, min(first + 13, 50))
    masked = torch.tensor([token - first for token in padding if token in tokens], dtype=torch.long)
    return VocabularyShard(local, tokens, group, process.device.kernels(torch.float32), masked)


def tokens_beside(padding):
    return torch.tensor([token for token in range(50) if token not in padding])


def trained_by_four(process, padding):
    (rows, weight, labels, slopes), real = head_inputs(9, 50), tokens_beside(padding)
    found = through_shard(quarter(process, weight, padding), rows, real[labels % len(real)], slopes, 0.7)
    return [part.numpy() for part in found]


@pytest.mark.parametrize("padding", [(), PADDING], ids=["no padding", "padding"])
def test_log_probabilities_and_entropy_under_tp_match_autograd_on_the_real_tokens(workers, padding):
    answers = probes.ask(workers, trained_by_four, padding)
    results, of_rows, of_weight = (torch.stack(list(map(torch.tensor, parts))) for parts in zip(*answers, strict=True))
    (rows, weight, labels, slopes), real = head_inputs(9, 50), tokens_beside(padding)
    expected, of_weight = through_autograd(rows, weight[real], labels % len(real), slopes, 0.7), of_weight.flatten(0, 1)
    for result in results:
        torch.testing.assert_close((result, of_rows.sum(dim=0), of_weight[real]), expected, atol=2e-5, rtol=0)
    assert not of_weight[list(padding)].any()


@torch.no_grad()
def drawn_by_four(process, keys, sampling):
    rows, weight, _, _ = head_inputs(12, 50)
    return sample(quarter(process, weight, PADDING), rows, keys and torch.tensor(keys), sampling).numpy()


@pytest.mark.parametrize(("keys", "top_k"), [(None, None), (range(12), None), (range(12), 3), (range(12), 45)], ids=str)
def test_padding_is_never_drawn(workers, keys, top_k):
    (rows, weight, _, _), real = head_inputs(12, 50), tokens_beside(PADDING)
    whole = (rows @ weight.T / 2).detach()
    noise = gumbel_noise(torch.tensor(keys), range(50)) if keys else torch.zeros_like(whole)
    assert set((whole + noise).argmax(dim=1).tolist()) & set(PADDING)
    logits = whole[:, real]
    is_cut = logits < logits.topk(min(top_k or 50, len(real))).values[:, -1:]
    chosen = (logits + noise[:, real]).masked_fill(is_cut, -torch.inf).argmax(dim=1)
    for tokens, logprobs in probes.ask(workers, drawn_by_four, keys, Sampling(temperature=2, top_k=top_k)):
        assert tokens.tolist() == real[chosen].tolist()
        assert logprobs == pytest.approx(logits.log_softmax(dim=1)[range(12), chosen].numpy(), abs=1e-5)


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
