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
# The share of responses that fall into a loop and run to the cap, however short the others are. In nine of ten
# published runs of 5,120 responses one did, and this share gives those odds.
RUNAWAY_SHARE = 1 / 2200
STRETCHES = 8


def minibatch_sequences(layouts: LayoutBatch, call: Call) -> float:
    return call.sequences / (layouts.costs.job.batch.minibatches if call.verb == "train" else 1)


def replica_sequences(layouts: LayoutBatch, call: Call) -> Values:
    """Return the busiest replica's sequences between two optimizer steps, or in the whole of another call."""
    return call.together * np.ceil(minibatch_sequences(layouts, call) / call.together / layouts.dp)


def dispatch_s(layouts: LayoutBatch, call: Call) -> float:
    """Return the time in which a framework's controller hands a call its batch, and takes the result back."""
    driver = layouts.engine.driver
    return driver.call_s + driver.padded_token_s * call.sequences * layouts.costs.job.lengths.longest


def rarest_share(count: Values) -> Values:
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


def padded_length(lengths: Lengths, sequences: Values) -> Values:
    """Return the expected length of the longest of so many sequences, to which padding brings them all."""
    counts, longest = _expected_longest(lengths.response)
    return lengths.prompt.moment(1) + np.interp(np.log(np.maximum(1, sequences)), np.log(counts), longest)


@lru_cache(maxsize=64)
def _expected_longest(response: Length) -> tuple[Values, Values]:
    """Return some counts of responses, and the mean length of the longest of each."""
    counts, borders = 2 ** np.arange(0, 14, 0.5), 1 - np.geomspace(1, 1e-6, 400)
    lengths = np.array([response.quantile(fraction) for fraction in (borders[:-1] + borders[1:]) / 2])
    return counts, np.average(lengths * np.ones((len(counts), 1)), weights=np.diff(borders ** counts[:, None]), axis=1)


def padded_tokens(lengths: Lengths, budgets: Values, counts: Values, is_counted: bool) -> Values:
    """Return the tokens of a micro-batch in which one sequence at the cap pads all the others.

    A budget in tokens counts them before padding.
    """
    return lengths.longest * (
        counts if is_counted else 1 + np.floor(np.maximum(0, budgets - lengths.longest) / lengths.mean)
    )


def unlucky_tokens(lengths: Lengths, sequences: Values) -> Values:
    """Return the most tokens that so many packed sequences are expected to hold, with one of them at the cap."""
    others, deviation = sequences - 1, np.sqrt(max(0.0, lengths.mean_square - lengths.mean**2))
    rest = others * lengths.mean + UNLUCKY_DEVIATIONS * deviation * np.sqrt(others)
    return lengths.longest + np.minimum(rest, others * lengths.longest)


class Drain(NamedTuple):
    """Divides decoding into stretches, along a first axis: the share still running, its steps, and their age."""

    alive: Values
    steps: Values
    age: Values


@lru_cache(maxsize=64)
def drain(response: Length, sequences: float) -> Drain:
    """Return how a batch empties, up to its longest expected response. The prefill has given each its first token."""
    rarest = rarest_share(sequences)
    shares = np.unique(np.concatenate([np.linspace(1 - 1e-4, rarest, 200), np.geomspace(1 - 1e-4, rarest, 200)]))[::-1]
    ends = np.array([response.quantile(1 - share) for share in shares])
    # Evenly spaced borders follow the growing cache, and those at quantiles the shrinking batch.
    quantiles = np.interp(-np.linspace(1, rarest, STRETCHES)[1:], -shares, ends)
    borders = np.unique(np.concatenate([np.linspace(1, ends[-1], STRETCHES + 1), quantiles]))
    within = borders[:-1, None] + np.diff(borders)[:, None] * np.linspace(0, 1, 33)[1::2]
    alive = np.interp(within, ends, shares, left=1.0).mean(axis=1)
    stretches = np.column_stack([alive, np.diff(borders), within.mean(axis=1)])
    if (response.mean or response.median) and (left := response.max - ends[-1]) > 0:
        # Lengths that were seen have their own runaways, whereas a lognormal has none.
        stretches = np.vstack([stretches, [rarest, left * -np.expm1(-RUNAWAY_SHARE * sequences), ends[-1] + left / 2]])
    return Drain(*stretches.T[:, :, None, None])
