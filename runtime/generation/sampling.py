"""Draws tokens from a vocabulary that is cut across TP ranks, with noise that is keyed on what is sampled."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as functional
from torch import Tensor

from realplan.planner.program.limits import sampling_chunk_tokens
from realplan.planner.spec.job import Sampling
from realplan.runtime.device.device import Device
from realplan.runtime.kernels.interface import NoisePrefixes
from realplan.runtime.kernels.plain.logits import scaled
from realplan.runtime.model.vocabulary import VocabularyShard
from realplan.runtime.samples.sample import NoiseKey

_HASH_BLOCK_BYTES, _POSITION_DIGITS = 128, 8


def noise_prefixes(device: Device, seed: int, call: str, keys: Sequence[NoiseKey]) -> NoisePrefixes:
    """Return what names each sample's noise. A token's key is the hash of that and the token's position."""
    texts = [f"{seed} {step} {call} {slot} ".encode() for step, slot in keys]
    lengths = np.array([len(text) for text in texts], dtype=np.int32)
    width = -(-(int(lengths.max(initial=0)) + _POSITION_DIGITS) // _HASH_BLOCK_BYTES) * _HASH_BLOCK_BYTES
    padded = np.array(texts, dtype=f"S{width}").view(np.uint8).reshape(-1, width)
    return NoisePrefixes(device.upload(padded), device.upload(lengths))


def sample(vocabulary: VocabularyShard, rows: Tensor, keys: Tensor | None, sampling: Sampling) -> Tensor:
    """Draw a token for each row, or without `keys` take the likeliest. Returns [2, rows]: tokens and log-probabilities.

    A log-probability is at the sampling temperature and before truncation, as training computes it.
    """
    size, chunks = sampling_chunk_tokens(rows.is_cpu, sampling.truncates), []
    for chunk in (slice(start, start + size) for start in range(0, len(rows), size)):
        chunks.append(_best(_candidates(vocabulary, rows[chunk], None if keys is None else keys[chunk], sampling)))
    _, tokens, logits, log_sums = _best(vocabulary.gather(torch.cat(chunks, dim=1)))
    return torch.stack([tokens, logits - log_sums])


def _candidates(vocabulary: VocabularyShard, rows: Tensor, keys: Tensor | None, sampling: Sampling) -> Tensor:
    logits, temperature, least = vocabulary.logits(rows), sampling.temperature, None
    if keys is not None and sampling.truncates:
        logits, temperature = scaled(logits, temperature), 1.0
        least = _least_kept(vocabulary, logits, sampling).flatten().contiguous()
    return vocabulary.kernels.sampling_candidates(logits, vocabulary.tokens.start, temperature, keys, least)


def _best(candidates: Tensor) -> Tensor:
    """Merge the candidates of several parts of the vocabulary into those of their union."""
    if len(candidates) == 1:
        return candidates[0]
    winners = candidates[:, :1].argmax(dim=0, keepdim=True).expand(-1, 3, -1)
    return torch.cat([candidates.gather(0, winners)[0], candidates[:, 3:].logsumexp(dim=0)])


def _least_kept(vocabulary: VocabularyShard, logits: Tensor, sampling: Sampling) -> Tensor:
    """Return the smallest logit that survives top-k and then top-p."""
    padded = functional.pad(logits, (0, len(vocabulary.weight) - logits.shape[1]), value=-torch.inf)
    ranked = vocabulary.gather(padded).transpose(0, 1).flatten(1).sort(descending=True).values[:, : sampling.top_k]
    if sampling.top_p == 1:
        return ranked[:, -1:]
    short_of_mass = (ranked.softmax(dim=1).cumsum(dim=1) < sampling.top_p).sum(dim=1, keepdim=True)
    return ranked.gather(1, short_of_mass.clamp(max=ranked.shape[1] - 1))
