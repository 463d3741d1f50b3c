"""A use of each kernel, to compare the fused ones with the plain ones. `gpu-check` runs the same cases on a GPU."""

import random
from array import array
from dataclasses import dataclass, replace

import torch

from realplan.runtime.data.rope_settings import Rope
from realplan.runtime.generation.sampling import _best, noise_prefixes
from realplan.runtime.kernels.interface import DeltaWeights, HeadNorms, Heads, Routing, StateBatch, StateSpan
from realplan.runtime.kernels.plain import PLAIN
from realplan.runtime.model.kv_cache import KvCache, Span
from realplan.runtime.model.recurrence import DeltaCore, WholeRecurrence
from realplan.runtime.model.rope import RotaryEmbedding
from realplan.runtime.model.state_cache import StateCache, state_table


@dataclass(frozen=True)
class Sizes:
    """None of the defaults is a power of two, so that every mask matters."""

    sequences: int = 3
    longest: int = 700
    kv_heads: int = 2
    group: int = 3
    head_dim: int = 24
    hidden: int = 72
    vocab: int = 5003
    page_tokens: int = 16


class Inputs:
    """Makes the same values each time, rounded to `rounding` whatever they are computed in."""

    def __init__(self, device, sizes, dtype, rounding):
        self.device, self.sizes, self._dtypes = device, sizes, (rounding, dtype)
        self._source = device.place if device.is_cuda else "cpu"
        self._generator, self.random = torch.Generator(self._source).manual_seed(0), random.Random(sizes.sequences)
        others = (self.random.randint(1, sizes.longest) for _ in range(sizes.sequences - 1))
        self.lengths = [*others, sizes.longest]

    def rounded(self, values):
        return values.to(self.device.place, self._dtypes[0]).to(self._dtypes[1])

    def normal(self, *shape, scale=1.0):
        return self.rounded(torch.randn(shape, generator=self._generator, device=self._source) * scale)

    def integers(self, low, high, count):
        return torch.randint(low, high, (count,), generator=self._generator, device=self._source).to(self.device.place)

    def heads(self, tokens):
        """As Megatron's projection interleaves them."""
        mixed = self.normal(tokens, self.sizes.kv_heads, self.sizes.group + 2, self.sizes.head_dim).requires_grad_()
        return mixed, Heads(mixed[:, :, :-2], mixed[:, :, -2], mixed[:, :, -1])

    def gated_heads(self, tokens):
        """With a gate after each query."""
        rows = 2 * self.sizes.group + 2
        mixed = self.normal(tokens, self.sizes.kv_heads, rows, self.sizes.head_dim).requires_grad_()
        return mixed, Heads(mixed[:, :, :-2:2], mixed[:, :, -2], mixed[:, :, -1])

    def rotation(self, positions, **rope):
        rotation = RotaryEmbedding(Rope(**rope), self.sizes.head_dim, positions.device).at(positions, torch.float32)
        return type(rotation)(*map(self.rounded, rotation))

    def delta_weights(self):
        """Return a gated delta layer's weights, and the width of its rows. Its heads forget slowly enough to matter."""
        key_dim, heads = self.sizes.head_dim, self.sizes.kv_heads * self.sizes.group
        value_dim = key_dim if self.device.is_cuda else key_dim + 16
        channels = 2 * self.sizes.kv_heads * key_dim + heads * value_dim
        rates, biases = self.rounded(torch.linspace(-4, 1, heads)), self.normal(heads)
        weights = DeltaWeights(key_dim, self.normal(channels, 4, scale=0.5), rates, biases, self.normal(value_dim))
        return weights, channels + heads * (value_dim + 2)

    def paged(self, fed, padding=0):
        """A full cache with scattered pages, and a pass over each sequence's last `fed` tokens."""
        size, counts = self.sizes.page_tokens, [-(-length // self.sizes.page_tokens) for length in self.lengths]
        cache = KvCache(1, sum(counts), size, self.sizes.kv_heads, self.sizes.head_dim, self.normal(0))
        cache.store.copy_(self.normal(*cache.store.shape))
        free, spans = self.random.sample(range(sum(counts)), sum(counts)), []
        for length, count, tokens in zip(self.lengths, counts, map(min, fed, self.lengths), strict=True):
            spans.append(Span([0] * tokens, length - tokens, array("i", [free.pop() for _ in range(count)])))
        rows = sum(len(span.tokens) for span in spans) + padding
        sizes = [(len(span.tokens), length) for span, length in zip(spans, self.lengths, strict=True)]
        return cache.store[0], cache.decode(self.device.upload(cache.encode(spans, rows)), rows, sizes)


def with_gradients(given, outputs, inputs):
    return *outputs, *torch.autograd.grad(outputs, inputs, [given.normal(*output.shape) for output in outputs])


def attend(kernels, given, fed, padding=0):
    (cache, batch), sizes = given.paged(fed, padding), given.sizes
    query = given.normal(len(batch.tokens), sizes.kv_heads * sizes.group, sizes.head_dim, scale=2)
    attention = kernels.paged_attention(batch)
    return [attention(query, cache, window)[: len(query) - padding] for window in (None, 5, sizes.longest // 2)]


def decoding_attention(kernels, given):
    return attend(kernels, given, [1] * given.sizes.sequences, padding=1)


def short_span_attention(kernels, given):
    return attend(kernels, given, [1 + (index + 3) % 4 for index in range(given.sizes.sequences)])


def prefill_attention(kernels, given):
    return attend(kernels, given, [(50, 1, 23)[index % 3] for index in range(given.sizes.sequences)])


def sequence_attention(kernels, given):
    sizes, lengths = given.sizes, given.lengths[-9:]
    counts = sizes.kv_heads * sizes.group, sizes.kv_heads, sizes.kv_heads
    inputs = [given.normal(sum(lengths), count, sizes.head_dim).requires_grad_() for count in counts]
    attention = kernels.sequence_attention(lengths, given.device.place)
    return with_gradients(given, [attention(*inputs, window) for window in (None, 5)], inputs)


def convolution(kernels, given):
    """The first sequence began before the rows, of which the first two are only looked back on."""
    positions = torch.cat([torch.arange(2, 9), *map(torch.arange, (1, 2, 70))]).to(given.device.place)
    channels = 2 * given.sizes.hidden
    inputs = [given.normal(*shape).requires_grad_() for shape in ([2 + len(positions), channels + 6], [channels, 4])]
    return with_gradients(given, [kernels.causal_conv(inputs[0][:, :channels], inputs[1], positions)], inputs)


def delta_sequences(kernels, given):
    """Tiles end within sequences, and hold several. A value head's gradients are compared as one row."""
    lengths = [1, *given.lengths[-3:]] if given.device.is_cuda else [1, 150, 9]
    (weights, width), positions = given.delta_weights(), torch.cat([*map(torch.arange, lengths)])
    inputs = [tensor.requires_grad_() for tensor in (given.normal(sum(lengths), width), *weights.tensors)]
    recurrence = WholeRecurrence(lengths, positions.to(given.device.place), 1024 if given.device.is_cuda else 128)
    results = with_gradients(given, [recurrence(DeltaCore(kernels, weights, 1e-6), 0, inputs[0])], inputs)
    return [*results[:2], *(gradient.view(1, -1) for gradient in results[2:])]


def delta_steps(kernels, given):
    """Spans decode, start, replay drafts, verify drafts, and are too long. Then comes padding."""
    kinds = [(1, 40, 0, 0), (3, 2, 1, 2), (5, 0, 0, 0), (1, 9, 2, 0), (9, 3, 0, 0)]
    (weights, width), count = given.delta_weights(), given.sizes.sequences + 2
    cache, spans, row = StateCache(1, count + 1, 2, weights), [], 0
    for pool in (cache.states, cache.recent):
        pool.copy_(given.normal(*pool.shape))
    for index, slot in enumerate(given.random.sample(range(count + 1), count)):
        tokens, start, replayed, drafted = kinds[index % len(kinds)]
        spans.append(StateSpan(row, tokens, start, slot, replayed, drafted))
        row += tokens
    batch = StateBatch(given.device.upload(state_table(spans, count + 1)), spans, most_stepped=8)
    rows = given.normal(row + 1, width)
    output = kernels.delta_step(rows, weights, cache.states[0], cache.recent[0], batch)
    kernels.store_recent(rows, cache.recent[0], batch)
    return output, cache.states[0], cache.recent[0]


def rotation(kernels, given):
    mixed, heads = given.heads(given.sizes.sequences)
    outputs = kernels.rotate(heads, given.rotation(given.integers(0, 30_000, len(mixed))))
    return with_gradients(given, outputs, [mixed])


@torch.no_grad()
def rotation_into_cache(kernels, given):
    results, head_dim = [], given.sizes.head_dim
    for norms in (None, HeadNorms(given.normal(head_dim), given.normal(head_dim), 1e-6)):
        cache, batch = given.paged([2] * given.sizes.sequences)
        heads, turned = given.heads(len(batch.slots))[1], given.rotation(batch.positions)
        results += [kernels.rotate_into_cache(heads, turned, norms, cache, batch.slots), cache.flatten(0, 1)]
    return results


def partial_rotation(kernels, given):
    """A quarter of each head turns, and YaRN lengthens that part."""
    rope = {"partial_rotary_factor": 0.25, "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512}
    cache, batch = given.paged([2] * given.sizes.sequences)
    (mixed, heads), turned = given.gated_heads(len(batch.slots)), given.rotation(batch.positions, **rope)
    norms = HeadNorms(*given.normal(2, given.sizes.head_dim), 1e-6, is_zero_centred=True)
    with torch.no_grad():
        query = kernels.rotate_into_cache(heads, turned, norms, cache, batch.slots)
    return query, cache.flatten(0, 1), *with_gradients(given, kernels.rotate(heads, turned), [mixed])


def zero_centred_rms_norm(kernels, given):
    inputs = [given.normal(*rows, given.sizes.hidden).requires_grad_() for rows in ([given.sizes.sequences, 1], [])]
    return with_gradients(given, [kernels.zero_centred_rms_norm(*inputs, 1e-6)], inputs)


def geglu(kernels, given):
    """A row is longer than one block of the kernel."""
    values = given.normal(given.sizes.sequences, 1, 2 * (1024 + given.sizes.hidden), scale=2).requires_grad_()
    return with_gradients(given, [kernels.geglu(values)], [values])


def rms_norm(kernels, given):
    inputs = [given.normal(*rows, given.sizes.hidden).requires_grad_() for rows in ([given.sizes.sequences], [])]
    return with_gradients(given, [kernels.rms_norm(*inputs, 1e-6)], inputs)


def swiglu(kernels, given):
    values = given.normal(given.sizes.sequences, 1, 2 * given.sizes.hidden).requires_grad_()
    scales = given.normal(given.sizes.sequences, 1).float().requires_grad_()
    outputs = [kernels.swiglu(values, None), kernels.swiglu(values[:, 0], scales)]
    return with_gradients(given, outputs, [values, scales])


def grouped_experts(kernels, given):
    """One expert has no rows, and then none has."""
    results, hidden = [], given.sizes.hidden
    for counts in ([given.sizes.sequences, 0, 5], [0, 0, 0]):
        inputs = [given.normal(*shape, hidden).requires_grad_() for shape in ([sum(counts)], [3, 40])]
        output = kernels.grouped_linear(*inputs, torch.tensor(counts).to(given.device.place))
        results += with_gradients(given, [output], inputs)
    return results


def routed_experts(kernels, given):
    """This rank has experts 2 to 5 of 8, and each token visits three."""
    tokens, hidden = 8 * given.sizes.sequences, given.sizes.hidden
    ranked, order = given.integers(0, 8, 3 * tokens).sort(stable=True)
    routing = Routing(order, torch.searchsorted(ranked, torch.arange(2, 7, device=order.device)))
    weights, scales = given.normal(4, 100, hidden), given.normal(3 * tokens).float()
    return [
        kernels.routed_linear(given.normal(tokens, hidden), weights, routing, None),
        kernels.routed_linear(given.normal(3 * tokens, hidden), weights, routing, scales),
    ]


def noise_keys(kernels, given):
    """With the longer name, some messages end in the hash's first block and some in its second."""
    count, keys = given.sizes.sequences, []
    positions = torch.tensor([0, 7, 10, 999, 1000, 65_536, 99_999_999] * count, dtype=torch.int32)
    for call in ("actor_generate", "é" * 58):
        prefixes = noise_prefixes(given.device, 3, call, [(-1, 11**power % 10**5) for power in range(count)])
        keys.append(
            kernels.noise_keys(prefixes, given.integers(0, count, 7 * count).int(), positions.to(given.device.place))
        )
    return keys


def sampling(kernels, given):
    rows, results = given.sizes.sequences, []
    logits, keys = given.normal(rows, given.sizes.vocab, scale=2), given.integers(-(2**63), 2**63 - 1, rows)
    for temperature, noise, least in ((1.0, None, None), (0.7, keys, None), (1.0, keys, logits.new_full([rows], 5.0))):
        parts = kernels.sampling_candidates(logits.clone(), 1000, temperature, noise, least)
        score, token, logit, log_sum = _best(parts)
        results += [score, token.long(), logit, log_sum]
    return results


def log_probabilities(kernels, given):
    rows, results = given.sizes.sequences, []
    logits, columns = given.normal(rows, given.sizes.vocab, scale=2), given.integers(0, given.sizes.vocab, rows)
    columns[1::4] = -1
    for temperature, of_entropy in ((1.0, None), (0.7, given.normal(rows).float())):
        statistics = kernels.softmax_statistics(logits.clone(), columns, temperature)
        slopes = given.normal(rows).float(), of_entropy
        results += [
            *statistics,
            kernels.logit_gradients(logits.clone(), columns, temperature, statistics[::2], *slopes),
        ]
    return results


def head_gradient(kernels, given):
    rows, total = given.sizes.sequences, given.normal(given.sizes.vocab, 64).float()
    kernels.add_product(total, given.normal(rows, len(total)).T, given.normal(rows, 64))
    return [total]


CASES = {
    case.__name__: case
    for case in (
        decoding_attention,
        short_span_attention,
        prefill_attention,
        sequence_attention,
        convolution,
        delta_sequences,
        delta_steps,
        rotation,
        rotation_into_cache,
        partial_rotation,
        rms_norm,
        zero_centred_rms_norm,
        swiglu,
        geglu,
        grouped_experts,
        routed_experts,
        noise_keys,
        sampling,
        log_probabilities,
        head_gradient,
    )
}


def error_of(process, name, sizes, dtype, **replaced):
    """Return the worst row's error against the plain kernels in fp32, as a share of a typical row or a larger one."""
    device = process.device
    if device.index:
        return None
    kernels = replace(device.kernels(dtype), **replaced)
    assert kernels.can_record, "these are the plain kernels"
    results = CASES[name](kernels, Inputs(device, sizes, dtype, dtype))
    expected = CASES[name](PLAIN, Inputs(device, sizes, torch.float32, dtype))
    return max(_error(result.detach(), wanted.detach()) for result, wanted in zip(results, expected, strict=True))


def _error(result, expected):
    assert result.shape == expected.shape
    if not expected.is_floating_point() or not expected.any():
        return 0.0 if torch.equal(result.to(expected), expected) else torch.inf
    rows, wanted = (tensor.float().reshape(len(tensor), -1) for tensor in (result, expected))
    sizes = wanted.norm(dim=1)
    errors = (rows - wanted).norm(dim=1) / sizes.clamp(min=sizes.square().mean().sqrt())
    return float(errors.nan_to_num(torch.inf).max())
