"""Samples by Gumbel-max, with noise that depends on what is sampled and never on where."""

import hashlib

import torch
from torch import Tensor

from realplan.runtime.kernels.interface import NoisePrefixes
from realplan.runtime.kernels.plain.logits import scaled

# SplitMix64's constants, as signed integers: the step between states, and the shift and factor of each mixing round.
INCREMENT = 0x9E3779B97F4A7C15 - 2**64
ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
# From 63 bits to at most the last fp32 number before 1. A draw of 1 would give its token noise of minus infinity.
TO_UNIFORM = (1 - 2.0**-24) * 2.0**-63


def noise_keys(prefixes: NoisePrefixes, sequences: Tensor, positions: Tensor) -> Tensor:
    """Return for each sequence the 64-bit BLAKE2b hash of its prefix and its position in decimal."""
    texts, lengths = prefixes.texts[sequences].cpu().numpy(), prefixes.lengths[sequences].tolist()
    messages = (
        text[:length].tobytes() + b"%d" % position
        for text, length, position in zip(texts, lengths, positions.tolist(), strict=True)
    )
    digests = (hashlib.blake2b(message, digest_size=8).digest() for message in messages)
    return torch.tensor([int.from_bytes(digest, "little", signed=True) for digest in digests], device=positions.device)


def gumbel_noise(keys: Tensor, tokens: range) -> Tensor:
    """Return [keys, tokens]: for each key, the SplitMix64 stream that it seeds, read at each token's id."""
    state = keys[:, None] + torch.arange(tokens.start + 1, tokens.stop + 1, device=keys.device) * INCREMENT
    for shift, multiplier in ROUNDS:
        state.bitwise_xor_(_shifted(state, shift)).mul_(multiplier)
    uniform = _shifted(state, 1).float().mul_(TO_UNIFORM)
    # The largest noise comes from numbers near 0, where fp32 is finest, so rare tokens keep their chance.
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _shifted(state: Tensor, bits: int) -> Tensor:
    return (state >> bits).bitwise_and_((1 << (64 - bits)) - 1)


def sampling_candidates(
    logits: Tensor, first_token: int, temperature: float, keys: Tensor | None, least: Tensor | None
) -> Tensor:
    """Draw from each of some parts of the vocabulary, or without `keys` take the likeliest. It overwrites the logits.

    Returns [parts, 4, rows]: the best score, its token, its logit, and the log of the part's softmax denominator.
    A token whose logit is below its row's `least` is not drawn. All logits count after the temperature.
    """
    logits = scores = scaled(logits, temperature)
    if keys is not None:
        scores = gumbel_noise(keys, range(first_token, first_token + logits.shape[1])).add_(logits)
        if least is not None:
            scores.masked_fill_(logits < least[:, None], -torch.inf)
    best, column = scores.max(dim=1)
    chosen = logits.gather(1, column[:, None])[:, 0]
    # Token ids are exact in fp32.
    return torch.stack([best, column + first_token, chosen, logits.logsumexp(dim=1)])[None]
