"""Divides a step's samples among replicas, minibatches and micro-batches, from their lengths alone."""

import heapq
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, count, groupby, pairwise
from typing import TypeVar

from realplan.planner.program.instructions import Run
from realplan.planner.spec.placement import Options
from realplan.runtime.samples.sample import FILLER, Sample

T = TypeVar("T")


MicroBatch = list[Sample]
# Samples that stay on one replica and in one micro-batch.
Unit = Sequence[Sample]


@dataclass(frozen=True)
class Assignment:
    """Holds, for each minibatch, each replica's micro-batches. A call that does not train has one minibatch."""

    minibatches: list[list[list[MicroBatch]]]

    def samples(self, replica: int) -> list[Sample]:
        return _real(batch for minibatch in self.minibatches for batch in minibatch[replica])

    def minibatch(self, index: int) -> list[Sample]:
        return _real(chain.from_iterable(self.minibatches[index]))

    def without(self, ids: Container[int]) -> "Assignment":
        return Assignment(
            [
                [[[sample for sample in batch if sample.id not in ids] for batch in batches] for batches in minibatch]
                for minibatch in self.minibatches
            ]
        )

    def everyone(self) -> list[Sample]:
        """Return all samples, in the order of their ids."""
        return sorted(sample for index in range(len(self.minibatches)) for sample in self.minibatch(index))


def assign(samples: Sequence[Sample], run: Run, minibatches: int) -> Assignment:
    """Divide samples, which are in the order of their ids, among a run's minibatches, replicas and micro-batches.

    Minibatches are runs of consecutive samples, fixed before any split, so that no plan changes an update.
    """
    if run.call.verb == "generate":
        # Generation forms its own batches as sequences end. Of a tail's groups only remnants are left.
        groups = groupby(samples, lambda sample: sample.id if run.resumes else sample.group)
        return Assignment([[[share] for share in _deal_groups([list(group) for _, group in groups], run.layout.dp)]])
    parts = _even_parts(_runs_of(samples, run.call.together), minibatches if run.call.verb == "train" else 1)
    return Assignment([_pack_replicas(units, run) for units in parts])


def _deal_groups(groups: Sequence[Unit], dp: int) -> list[list[Sample]]:
    """Give replicas equally many samples, and then even prompt tokens, since response lengths are unknown.

    A prompt's group stays whole, to be prefilled once, except for the shortest few that `dp` leaves over.
    """
    shares: list[list[Sample]] = [[] for _ in range(dp)]
    loads = [0] * dp
    ranked, whole = sorted(groups, key=_tokens, reverse=True), len(groups) - len(groups) % dp
    for parts in [*_runs_of(ranked[:whole], dp), _even_parts(_real(ranked[whole:]), dp)]:
        lightest_first = sorted(range(dp), key=loads.__getitem__)
        for replica, part in zip(lightest_first, sorted(parts, key=_tokens, reverse=True), strict=True):
            shares[replica] += part
            loads[replica] += _tokens(part)
    return shares


def _pack_replicas(units: Sequence[Unit], run: Run) -> list[list[MicroBatch]]:
    """Return each replica's micro-batches.

    A training replica runs at least one pass, and replicas that share experts run equally many.
    """
    packed = [micro_batches(share, run.options) for share in _balance(units, run.layout.dp)]
    passes = max(map(len, packed)) if run.layout.ep > 1 else int(run.call.verb == "train")
    return [padded(batches, passes) for batches in packed]


def micro_batches(units: Sequence[Unit], options: Options) -> list[MicroBatch]:
    """Return as few even micro-batches as keep each within the budget."""
    if options.micro_batch_tokens is None:
        fewest = -(-sum(map(len, units)) // (options.micro_batch_sequences or 1))
        return [_real(units[part::fewest]) for part in range(fewest)]
    fewest = -(-sum(map(_tokens, units)) // options.micro_batch_tokens)
    attempts = (_balance(units, parts) for parts in count(min(fewest, len(units))))
    fitting = (parts for parts in attempts if all(_fits(part, options.micro_batch_tokens) for part in parts))
    return [_real(part) for part in next(fitting)]


def padded(batches: list[MicroBatch], at_least: int) -> list[MicroBatch]:
    return batches + [[FILLER]] * (at_least - len(batches))


def _fits(units: Sequence[Unit], budget: int) -> bool:
    return len(units) == 1 or sum(map(_tokens, units)) <= budget


def _balance(units: Sequence[Unit], parts: int) -> list[list[Unit]]:
    """Deal units out, the longest first, each to the part with the fewest tokens."""
    shares: list[list[Unit]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for unit in sorted(units, key=_tokens, reverse=True):
        tokens, part = loads[0]
        shares[part].append(unit)
        heapq.heapreplace(loads, (tokens + _tokens(unit), part))
    return shares


def _tokens(samples: Unit) -> int:
    return sum(sample.tokens for sample in samples)


def _real(parts: Iterable[Unit]) -> list[Sample]:
    return [sample for part in parts for sample in part if sample != FILLER]


def _runs_of(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _even_parts(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    return [items[start:stop] for start, stop in pairwise(len(items) * part // parts for part in range(parts + 1))]
