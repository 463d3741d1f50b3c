"""Divides a step's samples among replicas, minibatches and micro-batches, from their lengths alone."""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from operator import attrgetter, itemgetter
from typing import TypeVar

from realplan.planner.program.instructions import Run
from realplan.planner.spec.placement import Options
from realplan.runtime.samples.assignment import Assignment, MicroBatch
from realplan.runtime.samples.sample import FILLER, Sample

T = TypeVar("T")

# Samples that stay on one replica and in one micro-batch.
Unit = Sequence[Sample]
# A unit behind its count of tokens.
_Weighed = tuple[int, Unit]


def assign(samples: Sequence[Sample], run: Run, minibatches: int) -> Assignment:
    """Divide samples, which are in the order of their ids, among a run's minibatches, replicas and micro-batches.

    Minibatches are runs of consecutive samples, fixed before any split, so that no plan changes an update.
    """
    if run.call.verb == "generate":
        # Generation forms its own batches as sequences end.
        return Assignment([[[share] for share in _deal_rollouts(samples, run)]])
    parts = _even_parts(_runs_of(samples, run.call.together), minibatches if run.call.verb == "train" else 1)
    return Assignment([_pack_replicas(units, run) for units in parts])


def assign_sticky(samples: Sequence[Sample], dp: int, by_group: bool) -> Assignment:
    """Divide the samples of a round of generation so that each has the same replica in every round."""
    shares: list[list[Sample]] = [[] for _ in range(dp)]
    for sample in samples:
        shares[(sample.group if by_group else sample.id) % dp].append(sample)
    return Assignment([[[share] for share in shares]])


def micro_batches(units: Sequence[Unit], options: Options) -> list[MicroBatch]:
    """Return as few even micro-batches as keep each within the budget."""
    return _pack(_weighed(units), options)


def padded(batches: list[MicroBatch], at_least: int) -> list[MicroBatch]:
    return batches + [[FILLER]] * (at_least - len(batches))


def _deal_rollouts(samples: Sequence[Sample], run: Run) -> list[list[Sample]]:
    """Deal new samples by group. Those that go on are the remnants of groups, and the long ones, so they go singly."""
    remnants = [[sample] for sample in samples if run.resumes or sample.response_tokens]
    new = (sample for sample in samples if not (run.resumes or sample.response_tokens))
    groups = [list(group) for _, group in groupby(new, attrgetter("group"))]
    shares = zip(_deal_groups(remnants, run.layout.dp), _deal_groups(groups, run.layout.dp), strict=True)
    return [going_on + starting for going_on, starting in shares]


def _deal_groups(groups: Sequence[Unit], dp: int) -> list[list[Sample]]:
    """Give replicas equally many samples, and then even prompt tokens, since response lengths are unknown.

    A prompt's group stays whole, to be prefilled once, except for the shortest few that `dp` leaves over.
    """
    shares: list[list[Sample]] = [[] for _ in range(dp)]
    loads = [0] * dp
    ranked, whole = _longest_first(_weighed(groups)), len(groups) - len(groups) % dp
    for parts in [*_runs_of(ranked[:whole], dp), _weighed(_even_parts(_joined(ranked[whole:]), dp))]:
        lightest_first = sorted(range(dp), key=loads.__getitem__)
        for replica, (tokens, part) in zip(lightest_first, _longest_first(parts), strict=True):
            shares[replica] += part
            loads[replica] += tokens
    return shares


def _pack_replicas(units: Sequence[Unit], run: Run) -> list[list[MicroBatch]]:
    """Return each replica's micro-batches.

    A training replica runs at least one pass, and replicas that share experts run equally many.
    """
    packed = [_pack(share, run.options) for share in _balance(_longest_first(_weighed(units)), run.layout.dp)]
    passes = max(map(len, packed)) if run.layout.ep > 1 else int(run.call.verb == "train")
    return [padded(batches, passes) for batches in packed]


def _pack(units: Sequence[_Weighed], options: Options) -> list[MicroBatch]:
    if (budget := options.micro_batch_tokens) is None:
        fewest = -(-sum(len(unit) for _, unit in units) // (options.micro_batch_sequences or 1))
        return [_joined(units[part::fewest]) for part in range(fewest)]
    ranked = _longest_first(units)
    return [_joined(part) for part in _balance(ranked, _fewest_parts([tokens for tokens, _ in ranked], budget))]


def _fewest_parts(ranked_tokens: list[int], budget: int) -> int:
    """Return the fewest parts that `_balance` keeps within the budget, or to one unit each.

    With a part more, no unit lands on a fuller part than before, so bisection finds that number.
    """

    def fits(parts: int) -> bool:
        loads = ranked_tokens[:parts][::-1]
        for tokens in ranked_tokens[parts:]:
            if (load := loads[0] + tokens) > budget:
                return False
            heapq.heapreplace(loads, load)
        return True

    most = len(ranked_tokens)
    fewest = min(-(-sum(ranked_tokens) // budget), most)
    # It is mostly near, so the range to bisect is found by doubling.
    enough, stride = fewest, 1
    while enough < most and not fits(enough):
        fewest, enough, stride = enough + 1, min(enough + stride, most), 2 * stride
    return bisect_left(range(enough), True, lo=fewest, key=fits)


def _balance(ranked: Sequence[_Weighed], parts: int) -> list[list[_Weighed]]:
    """Deal units out, the longest first, each to the part with the fewest tokens."""
    shares: list[list[_Weighed]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for unit in ranked:
        load, part = loads[0]
        shares[part].append(unit)
        heapq.heapreplace(loads, (load + unit[0], part))
    return shares


def _weighed(units: Iterable[Unit]) -> list[_Weighed]:
    return [(unit[0].tokens if len(unit) == 1 else sum(sample.tokens for sample in unit), unit) for unit in units]


def _longest_first(units: Iterable[_Weighed]) -> list[_Weighed]:
    return sorted(units, key=itemgetter(0), reverse=True)


def _joined(units: Iterable[_Weighed]) -> list[Sample]:
    return [sample for _, unit in units for sample in unit]


def _runs_of(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _even_parts(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    return [items[start:stop] for start, stop in pairwise(len(items) * part // parts for part in range(parts + 1))]
