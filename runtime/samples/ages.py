"""Counts tokens by their age, which is how many steps have trained the weights since they drew the token."""

from collections import Counter
from collections.abc import Iterable

from realplan.runtime.samples.sample import Sample


def tokens_by_age(samples: Iterable[Sample], version: int) -> Counter[int]:
    """Return how many of the generated tokens within the loss masks have each age, at this version of the weights."""
    counts: Counter[int] = Counter()
    for sample in samples:
        stop = sample.response_tokens
        for start, drawn_by in reversed(sample.versions):
            masked = sum(len(range(max(start, span.start), min(stop, span.stop))) for span in sample.untrained)
            counts[version - drawn_by] += stop - start - masked
            stop = start
    return +counts
