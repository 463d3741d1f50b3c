"""Lowering: from each call's placement and an order of calls to a program."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from realplan.planner.program.instructions import (
    AwaitReallocation,
    Copy,
    Discard,
    Free,
    Instruction,
    Load,
    Move,
    Offload,
    Program,
    Reload,
    Run,
    Save,
    Score,
    StartReallocation,
)
from realplan.planner.spec.dataflow import Call, Dataflow, Edge
from realplan.planner.spec.entry import PARTS, Part
from realplan.planner.spec.layout import Layout, contains, overlap
from realplan.planner.spec.placement import Placement

WEIGHTS: tuple[Part, ...] = ("weights",)

# The parts of each copy that are in host memory.
_Away = dict[Copy, tuple[Part, ...]]


def lower(dataflow: Dataflow, placements: Mapping[str, Placement], order: Sequence[str]) -> Program:
    lowering = _Lowering(dataflow, placements, [dataflow[name] for name in order])
    return Program(tuple(lowering.prologue()), tuple(lowering.body()), tuple(lowering.saving()))


@dataclass
class _Lowering:
    dataflow: Dataflow
    placements: Mapping[str, Placement]
    order: list[Call]

    def layout(self, call: Call) -> Layout:
        return self.placements[call.name].layout

    def copy(self, call: Call) -> Copy:
        return Copy(call.model, self.layout(call))

    @cached_property
    def users(self) -> dict[Copy, list[Call]]:
        users: dict[Copy, list[Call]] = {}
        for call in self.order:
            users.setdefault(self.copy(call), []).append(call)
        return users

    def source(self, copy: Copy) -> Copy | None:
        """The trainer's copy, when `copy` is filled from it in each step. Any other copy is loaded once."""
        trainer = self.dataflow.trainer(copy.model)
        return self.copy(trainer) if trainer and self.copy(trainer) != copy else None

    def offloaded_between_steps(self, copy: Copy) -> tuple[Part, ...]:
        return self.placements[self.users[copy][-1].name].offload

    def prologue(self) -> Iterator[Instruction]:
        """Whatever ever leaves the device does so once it is loaded, so loading needs no more room than a step.

        That also writes frozen weights to the host, which the body never does.
        """
        returning = []
        for copy in (copy for copy in self.users if not self.source(copy)):
            yield Load(copy, trained=self.dataflow.trainer(copy.model) is not None)
            offloads = [self.placements[call.name].offload for call in self.users[copy]]
            if leaving := tuple(part for part in PARTS if any(part in parts for parts in offloads)):
                yield Offload(copy, leaving, write_back=True)
            if staying := tuple(part for part in leaving if part not in self.offloaded_between_steps(copy)):
                returning.append(Reload(copy, staying))
        yield from returning
        for ahead in range(self.dataflow.staleness):
            yield from self.early_batch(ahead)

    def between_steps(self) -> _Away:
        return {copy: () if self.source(copy) else self.offloaded_between_steps(copy) for copy in self.users}

    def early_batch(self, ahead: int) -> Iterator[Instruction]:
        """A batch that is in flight when the first step starts. The weights end up where they were."""
        away, generators = self.between_steps(), [call for call in self.order if self.dataflow.ahead(call)]
        for call in generators:
            yield from (*self.bring_weights(call, away), *self.work(call, ahead), *self.release_weights(call, away))
        for copy in dict.fromkeys(map(self.copy, generators)):
            is_away, was_away = "weights" in away[copy], "weights" in self.between_steps()[copy]
            if self.source(copy):
                yield from (
                    [] if self.users[copy][-1] in generators else [Reload(copy, WEIGHTS)] * is_away + [Free(copy)]
                )
            elif is_away != was_away:
                yield Reload(copy, WEIGHTS) if is_away else Offload(copy, WEIGHTS, write_back=False)

    def body(self) -> Iterator[Instruction]:
        away, unsent, is_filled = self.between_steps(), list(self.dataflow.edges), False
        for position, (call, following) in enumerate(zip(self.order, [*self.order[1:], None], strict=True)):
            for edge in [edge for edge in unsent if self.is_due(edge, position)]:
                unsent.remove(edge)
                source, target = self.layout(edge.producer), self.layout(edge.consumer)
                yield Move(edge.keys, edge.producer, source, edge.consumer, target)
                if all(other.producer != edge.producer for other in unsent):
                    yield Discard(edge.producer, source)
            if not is_filled:
                yield from self.bring_weights(call, away)
            beside = self.reallocation_beside(call, following, away) if following else []
            yield from (*beside[:1], *self.work(call, self.dataflow.ahead(call)), *beside[1:])
            is_filled = bool(beside)
            yield from self.release_weights(call, away)

    def work(self, call: Call, ahead: int) -> Iterator[Instruction]:
        yield Run(call, self.layout(call), ahead, self.placements[call.name].options)
        if call.scored:
            yield Score(call, self.layout(call), ahead)
        if call.outputs and all(edge.producer != call for edge in self.dataflow.edges):
            yield Discard(call, self.layout(call), ahead)

    def reallocation(self, call: Call) -> list[Instruction]:
        """What fills the call's copy, if it is the first to use one that is filled in each step."""
        copy = self.copy(call)
        source = self.source(copy) if call == self.users[copy][0] else None
        return [StartReallocation(source, copy), AwaitReallocation(source, copy)] if source else []

    def reallocation_beside(self, call: Call, following: Call, away: _Away) -> list[Instruction]:
        """The next call's reallocation, if it can go on during this call and delay no device that would be free.

        NCCL allows that only beside work that uses no process group.
        """
        layout, source = self.layout(call), self.source(self.copy(following))
        is_solitary = call.verb != "train" and layout.dp == len(layout.mesh) and layout.ep == 1
        if not (source and is_solitary and layout.engine == "megatron") or "weights" in away[source]:
            return []
        within = contains(layout.mesh, source.layout.mesh) and contains(layout.mesh, self.layout(following).mesh)
        return self.reallocation(following) if within else []

    def is_due(self, edge: Edge, position: int) -> bool:
        """Whether to move an edge's keys before the call at `position`.

        A move holds up both meshes, so it goes where that costs least: at once if the consumer's devices are all the
        producer's, and otherwise when the producer's devices turn to a call that the consumer need not wait for.
        """
        if self.dataflow.ahead(edge.producer):
            return True  # An earlier step made these keys, and their devices are about to turn to another batch.
        if edge.producer not in self.order[:position]:
            return False
        call = self.order[position]
        source, target, mesh = (self.layout(each).mesh for each in (edge.producer, edge.consumer, call))
        if call == edge.consumer or contains(source, target):
            return True
        waits_anyway = overlap(mesh, target) or call.name in self.dataflow.ancestors[edge.consumer.name]
        return bool(overlap(mesh, source)) and not waits_anyway

    def bring_weights(self, call: Call, away: _Away) -> Iterator[Instruction]:
        copy = self.copy(call)
        source = self.source(copy)
        if source and (reallocation := self.reallocation(call)):
            yield from _with_weights(source, away[source], reallocation)
        elif needed := tuple(part for part in away[copy] if call.verb == "train" or part == "weights"):
            away[copy] = tuple(part for part in away[copy] if part not in needed)
            yield Reload(copy, needed)

    def release_weights(self, call: Call, away: _Away) -> Iterator[Instruction]:
        copy = self.copy(call)
        if self.source(copy) and call == self.users[copy][-1]:
            yield Free(copy)
        elif parts := self.placements[call.name].offload:
            away[copy] = (*parts, *away[copy])
            yield Offload(copy, parts, write_back=self.dataflow.trainer(call.model) is not None)

    def saving(self) -> Iterator[Instruction]:
        if trainer := self.dataflow.trainer("actor"):
            copy = self.copy(trainer)
            yield from _with_weights(copy, self.offloaded_between_steps(copy), [Save(copy)])


def _with_weights(copy: Copy, away: tuple[Part, ...], readers: Sequence[Instruction]) -> list[Instruction]:
    """Instructions that only read a copy's weights, with those brought back for them if they are offloaded."""
    if "weights" not in away:
        return list(readers)
    return [Reload(copy, WEIGHTS), *readers, Offload(copy, WEIGHTS, write_back=False)]
