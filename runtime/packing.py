"""Dividing a step's samples among replicas, minibatches and micro-batches, from their lengths alone."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple

from realplan.planner.program.instructions import Run
from realplan.planner.spec.dataflow import Key
from realplan.planner.spec.placement import Options


class Sample(NamedTuple):
    """`id` counts within the step, and `row` within the data file."""

    id: int
    row: int
    prompt_tokens: int
    response_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.response_tokens

    def values_of(self, key: Key) -> int:
        return {"sequence": self.tokens, "response": self.response_tokens, "sample": 1}[key.extent]


MicroBatch = list[Sample]


@dataclass(frozen=True)
class Assignment:
    """For each minibatch, each replica's micro-batches. A call that does not train has one minibatch."""

    minibatches: list[list[list[MicroBatch]]]

    def samples(self, replica: int) -> list[Sample]:
        return [sample for minibatch in self.minibatches for batch in minibatch[replica] for sample in batch]

    def response_tokens(self, minibatch: int) -> int:
        return sum(s.response_tokens for share in self.minibatches[minibatch] for batch in share for s in batch)


def assign(samples: Sequence[Sample], run: Run, minibatches: int) -> Assignment:
    """Minibatches are runs of consecutive samples, fixed before any split, so that no plan changes an update."""
    dp = run.layout.dp
    if run.call.verb == "generate":
        # Response lengths are unknown, and generation forms its own batches as sequences end.
        return Assignment([[[list(samples[replica::dp])] for replica in range(dp)]])
    parts = minibatches if run.call.verb == "train" else 1
    borders = pairwise(len(samples) * part // parts for part in range(parts + 1))
    return Assignment(
        [[micro_batches(share, run.options) for share in balance(samples[start:stop], dp)] for start, stop in borders]
    )


def balance(samples: Sequence[Sample], parts: int) -> list[list[Sample]]:
    """The longest first, each to the part with the fewest tokens."""
    shares: list[list[Sample]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for sample in sorted(samples, key=lambda sample: -sample.tokens):
        tokens, part = loads[0]
        shares[part].append(sample)
        heapq.heapreplace(loads, (tokens + sample.tokens, part))
    return shares


def micro_batches(samples: Sequence[Sample], options: Options) -> list[MicroBatch]:
    """As few even micro-batches as keep each within the budget."""
    if options.micro_batch_tokens is None:
        parts = -(-len(samples) // (options.micro_batch_sequences or 1))
        return [list(samples[part::parts]) for part in range(parts)]
    fewest = -(-sum(sample.tokens for sample in samples) // options.micro_batch_tokens)
    attempts = (balance(samples, parts) for parts in count(fewest))
    return next(batches for batches in attempts if all(within_budget(batch, options) for batch in batches))


def within_budget(samples: Sequence[Sample], options: Options) -> bool:
    if options.micro_batch_tokens is None:
        return len(samples) <= (options.micro_batch_sequences or 1)
    return len(samples) == 1 or sum(sample.tokens for sample in samples) <= options.micro_batch_tokens
