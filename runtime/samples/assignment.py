"""Says which samples each replica of a run has, in which micro-batches."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain, islice
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn

import numpy as np

from realplan.planner.spec.dataflow import Key
from realplan.runtime.samples.columns import Integers, compress_samples, expand_samples
from realplan.runtime.samples.sample import FILLER, Sample

MicroBatch = list[Sample]


class SampleTable(NamedTuple):
    """Holds what a move must know of a run's samples, in the order of their ids."""

    id: Integers
    group: Integers
    slot: Integers
    prompt_tokens: Integers
    response_tokens: Integers
    replica: Integers

    def values_of(self, key: Key) -> Integers:
        """Return how many numbers each sample has under a key."""
        if key.extent == "sample":
            return np.ones_like(self.id)
        return self.response_tokens if key.extent == "response" else self.prompt_tokens + self.response_tokens


@dataclass(frozen=True)
class Assignment:
    """Holds, for each minibatch, each replica's micro-batches. A call that does not train has one minibatch."""

    minibatches: list[list[list[MicroBatch]]]

    def samples(self, replica: int) -> list[Sample]:
        return without_filler(batch for minibatch in self.minibatches for batch in minibatch[replica])

    def minibatch(self, index: int) -> list[Sample]:
        return without_filler(chain.from_iterable(self.minibatches[index]))

    def everyone(self) -> list[Sample]:
        """Return all samples, in the order of their ids."""
        return sorted(sample for index in range(len(self.minibatches)) for sample in self.minibatch(index))

    @property
    def sample_count(self) -> int:
        """Return how many samples all replicas have together."""
        return len(self.table.id)

    def without(self, ids: Container[int]) -> "Assignment":
        return Assignment(
            [
                [[[sample for sample in batch if sample.id not in ids] for batch in batches] for batches in minibatch]
                for minibatch in self.minibatches
            ]
        )

    def share_of(self, replica: int) -> "Share":
        minibatches = [
            [batches if other == replica else [] for other, batches in enumerate(minibatch)]
            for minibatch in self.minibatches
        ]
        return Share(minibatches, self.sample_count)

    @cached_property
    def table(self) -> SampleTable:
        shares = [self.samples(replica) for replica in range(len(self.minibatches[0]))]
        rows = map(attrgetter("id", "group", "noise_key.slot", "prompt_tokens", "response_tokens"), chain(*shares))
        columns = np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, 5).T
        replicas, order = np.repeat(range(len(shares)), [*map(len, shares)]), np.argsort(columns[0])
        return SampleTable._make([*columns[:, order], replicas[order]])

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the samples as compressed columns, which take a tenth of the bytes."""
        sizes = [[[*map(len, batches)] for batches in minibatch] for minibatch in self.minibatches]
        samples = [sample for minibatch in self.minibatches for batch in chain(*minibatch) for sample in batch]
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {"minibatches": (sizes, compress_samples(samples))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        sizes, content = state["minibatches"]
        samples = iter(expand_samples(*content))
        minibatches = [[[[*islice(samples, size)] for size in batches] for batches in minibatch] for minibatch in sizes]
        vars(self).update(state, minibatches=minibatches)


@dataclass(frozen=True)
class Share(Assignment):
    """Holds one replica's micro-batches. Of the other replicas' samples it knows only how many there are."""

    count: int

    @property
    def sample_count(self) -> int:
        return self.count

    def minibatch(self, index: int) -> NoReturn:
        raise LookupError("only a trainer is sent the samples of other replicas")


def without_filler(batches: Iterable[Sequence[Sample]]) -> list[Sample]:
    filler = FILLER.id
    return [sample for batch in batches for sample in batch if sample.id != filler]
