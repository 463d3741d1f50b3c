"""Predicts a text's next token from the longest of its suffixes that has occurred before.

After `a b c`, `x b d` and `y b e`, the text `a b` gets `c`. The text `z b` gets `e`, which followed `b` last.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

# The lengths of suffix that are told apart, the longest first. More of them raise the acceptance by about 0.01.
SUFFIX_TOKENS = (16, 12, 8, 6, 4, 3, 2, 1)

_LONGEST = SUFFIX_TOKENS[0]
# An entry has the next token in these bits, and the rest of its suffix's hash in the others.
_TOKEN_BITS = 2**24 - 1
_BEFORE_THE_TEXT = [_TOKEN_BITS] * _LONGEST
# It bounds the temporary memory of learning, but for one text that is longer.
_TOKENS_AT_ONCE = 8192

_TOPIC_FACTOR, *_FACTORS = np.random.default_rng(0).integers(2**64, size=_LONGEST + 1, dtype=np.uint64) | 1
# The last tokens of a text, times this matrix, give a hash of each suffix.
_HASHING = np.array(_FACTORS)[:, None] * (np.arange(_LONGEST, 0, -1)[:, None] <= SUFFIX_TOKENS)


class Text(NamedTuple):
    """Holds tokens, which are matched only against texts of the same `topic`."""

    topic: int
    tokens: Sequence[int]


class NgramTable:
    """Maps suffixes to the token that last followed them, in a hash table whose new entries overwrite old ones."""

    def __init__(self, size_bytes: int) -> None:
        bits = (size_bytes // 8).bit_length() - 1
        self._entries, self._shift = np.zeros(2**bits, dtype=np.uint64), 64 - bits

    def learn(self, texts: Iterable[tuple[Text, int]]) -> None:
        """Take in each text's tokens from the given place on."""
        tokens: list[int] = []
        places: list[int] = []
        topics: list[int] = []
        for text, start in texts:
            count = len(text.tokens) - start
            places += range(len(tokens), len(tokens) + count)
            topics += [text.topic] * count
            tokens += _last(text.tokens, _LONGEST + count)
            if len(places) >= _TOKENS_AT_ONCE:
                self._store(tokens, places, topics)
                tokens, places, topics = [], [], []
        if places:
            self._store(tokens, places, topics)

    def extend(self, texts: Sequence[Text], count: int) -> list[list[int]]:
        """Return `count` more tokens for each text. Where nothing matches, they are 0."""
        rows, topics = np.arange(len(texts)), np.array([text.topic for text in texts], dtype=np.uint64)
        tokens = np.zeros((len(texts), _LONGEST + count), dtype=np.uint64)
        tokens[:, :_LONGEST] = [_last(text.tokens, _LONGEST) for text in texts]
        for done in range(count):
            hashes = _hashes(tokens[:, done : done + _LONGEST], topics)
            following = self._entries[hashes >> self._shift] ^ (hashes | _TOKEN_BITS) ^ _TOKEN_BITS
            is_known = following <= _TOKEN_BITS
            tokens[:, _LONGEST + done] = (following * is_known)[rows, is_known.argmax(axis=1)]
        drafts: list[list[int]] = tokens[:, _LONGEST:].tolist()
        return drafts

    def _store(self, tokens: list[int], places: list[int], topics: list[int]) -> None:
        windows = sliding_window_view(np.array(tokens, dtype=np.uint64), _LONGEST + 1)[places]
        hashes = _hashes(windows[:, :-1], np.array(topics, dtype=np.uint64))
        # `put` writes in order, so that all ranks keep the same one of two entries that collide.
        self._entries.put(
            (hashes >> self._shift).view(np.int64), (hashes | _TOKEN_BITS) ^ _TOKEN_BITS | windows[:, -1:]
        )


def _last(tokens: Sequence[int], count: int) -> Sequence[int]:
    return tokens[-count:] if count <= len(tokens) else [*_BEFORE_THE_TEXT[: count - len(tokens)], *tokens]


def _hashes(suffixes: NDArray[np.uint64], topics: NDArray[np.uint64]) -> NDArray[np.uint64]:
    # Counting from 1 keeps a token 0 from vanishing, which would give two lengths of suffix one hash.
    hashes: NDArray[np.uint64] = (suffixes + 1) @ _HASHING + topics[:, None] * _TOPIC_FACTOR
    return hashes
