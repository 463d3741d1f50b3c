"""Works out what the busiest replica of a call has to do, given the distribution of lengths."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.values import Values
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.lengths import Length, Lengths

# A micro-batch of a fixed count is sized for this many standard deviations above its mean tokens.
UNLUCKY_DEVIATIONS = 4
_STRETCHES = 8


def minibatch_sequences(layouts: LayoutBatch, call: Call) -> float:
    return call.sequences / (layouts.costs.job.batch.minibatches if call.verb == "train" else 1)


def replica_sequences(layouts: LayoutBatch, call: Call) -> Values:
    """Return the busiest replica's sequences between two optimizer steps, or in the whole of another call."""
    return call.together * np.ceil(minibatch_sequences(layouts, call) / call.together / layouts.dp)


def rarest_share(count: float) -> float:
    """Return Blom's estimate of the share of a distribution that lies beyond the largest of `count` draws."""
    return 0.625 / (count + 0.25)


def replica_tokens(layouts: LayoutBatch, call: Call) -> tuple[Values, Values]:
    """Return the busiest replica's tokens, and the length of the sequence that a random one of them is in.

    Replicas are balanced by tokens, but one of them has the longest sequence, and no balance cuts that.
    """
    lengths = layouts.costs.job.lengths
    longest = lengths.prompt.moment(1) + lengths.response.quantile(1 - rarest_share(minibatch_sequences(layouts, call)))
    tokens = np.maximum(replica_sequences(layouts, call) * lengths.mean, longest)
    usual = lengths.mean_square / lengths.mean
    return tokens, usual + max(0.0, longest - usual) * longest / tokens


def unlucky_tokens(lengths: Lengths, sequences: Values) -> Values:
    """Return the most tokens that so many packed sequences are expected to hold, with one of them at the cap."""
    others, deviation = sequences - 1, np.sqrt(max(0.0, lengths.mean_square - lengths.mean**2))
    rest = others * lengths.mean + UNLUCKY_DEVIATIONS * deviation * np.sqrt(others)
    return lengths.longest + np.minimum(rest, others * lengths.longest)


def slowest_replica_load(layouts: LayoutBatch, call: Call) -> Values:
    """Return the factor by which one replica draws more tokens than the mean, as lengths are not known before."""
    response = layouts.costs.job.lengths.response
    spread = np.sqrt(max(0.0, response.moment(2) / response.moment(1) ** 2 - 1) / replica_sequences(layouts, call))
    return 1 + spread * np.sqrt(np.log(np.minimum(layouts.dp, call.sequences)))


class Drain(NamedTuple):
    """Divides decoding into stretches, along a first axis: the share still running, its steps, and their age."""

    alive: Values
    steps: Values
    age: Values


@lru_cache(maxsize=64)
def drain(response: Length, sequences: int) -> Drain:
    """Return how a batch empties, up to its longest expected response. The prefill has given each its first token."""
    rarest = rarest_share(sequences)
    shares = np.unique(np.concatenate([np.linspace(1 - 1e-4, rarest, 200), np.geomspace(1 - 1e-4, rarest, 200)]))[::-1]
    ends = np.array([response.quantile(1 - share) for share in shares])
    # Evenly spaced borders follow the growing cache, and those at quantiles the shrinking batch.
    quantiles = np.interp(-np.linspace(1, rarest, _STRETCHES)[1:], -shares, ends)
    borders = np.unique(np.concatenate([np.linspace(1, ends[-1], _STRETCHES + 1), quantiles]))
    within = borders[:-1, None] + np.diff(borders)[:, None] * np.linspace(0, 1, 33)[1::2]
    alive = np.interp(within, ends, shares, left=1.0).mean(axis=1)
    return Drain(*(column[:, None, None] for column in (alive, np.diff(borders), within.mean(axis=1))))
