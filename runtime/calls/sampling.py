"""Gumbel-max sampling with noise that depends on what is sampled, and never on where."""

import hashlib

import torch
import torch.nn.functional as functional
from torch import Tensor

from realplan.planner.program.limits import SAMPLING_CHUNK_TOKENS
from realplan.planner.spec.job import Sampling
from realplan.runtime.model.vocabulary import VocabularyShard

# SplitMix64's constants, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))
# The last fp32 number before 1. A uniform draw that rounded to 1 would give its token noise of minus infinity.
_BELOW_ONE = 1 - 2.0**-24


def noise_key(seed: int, step: int, call: str, sample: int, position: int) -> int:
    digest = hashlib.blake2b(f"{seed} {step} {call} {sample} {position}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def gumbel_noise(keys: Tensor, tokens: range) -> Tensor:
    """[keys, tokens]: for each key, the SplitMix64 stream that it seeds, read at each token's id."""
    state = keys[:, None] + torch.arange(tokens.start + 1, tokens.stop + 1, device=keys.device) * _INCREMENT
    for shift, multiplier in _ROUNDS:
        state.bitwise_xor_(_shifted(state, shift)).mul_(multiplier)
    uniform = _shifted(state, 1).float().mul_(_BELOW_ONE * 2.0**-63)
    # The largest noise comes from numbers near 0, where fp32 is finest, so rare tokens keep their chance.
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _shifted(state: Tensor, bits: int) -> Tensor:
    return (state >> bits).bitwise_and_((1 << (64 - bits)) - 1)


def sample(vocabulary: VocabularyShard, rows: Tensor, keys: Tensor | None, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Draw a token for each row, or without `keys` take the likeliest.

    Its log-probability is at the sampling temperature and before truncation, as training computes it.
    """
    candidates = []
    for start in range(0, len(rows), SAMPLING_CHUNK_TOKENS):
        chunk = slice(start, start + SAMPLING_CHUNK_TOKENS)
        logits = scores = vocabulary.logits(rows[chunk], sampling.temperature)
        if keys is not None:
            scores = gumbel_noise(keys[chunk], vocabulary.tokens).add_(logits)
            if sampling.top_k or sampling.top_p < 1:
                scores.masked_fill_(logits < _least_kept(vocabulary, logits, sampling), -torch.inf)
        best, column = scores.max(dim=1)
        chosen = logits.gather(1, column[:, None])[:, 0]
        # Token ids are exact in fp32.
        candidates.append(torch.stack([best, column + vocabulary.tokens.start, chosen, logits.logsumexp(dim=1)]))
    best, tokens, chosen, log_sums = vocabulary.gather(torch.cat(candidates, dim=1)).unbind(dim=1)
    winner = best.argmax(dim=0, keepdim=True)
    return tokens.gather(0, winner)[0].long(), chosen.gather(0, winner)[0] - log_sums.logsumexp(dim=0)


def _least_kept(vocabulary: VocabularyShard, logits: Tensor, sampling: Sampling) -> Tensor:
    """The smallest logit that survives top-k and then top-p."""
    padded = functional.pad(logits, (0, len(vocabulary.weight) - logits.shape[1]), value=-torch.inf)
    ranked = vocabulary.gather(padded).transpose(0, 1).flatten(1).sort(descending=True).values[:, : sampling.top_k]
    if sampling.top_p == 1:
        return ranked[:, -1:]
    short_of_mass = (ranked.softmax(dim=1).cumsum(dim=1) < sampling.top_p).sum(dim=1, keepdim=True)
    return ranked.gather(1, short_of_mass.clamp(max=ranked.shape[1] - 1))
