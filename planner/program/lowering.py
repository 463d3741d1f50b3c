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
from realplan.planner.spec.entry import Part
from realplan.planner.spec.layout import Layout, contains, overlap
from realplan.planner.spec.placement import Placement

WEIGHTS: tuple[Part, ...] = ("weights",)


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
        loaded = [copy for copy in self.users if not self.source(copy)]
        # Copies that leave the device go first, so that they load while it is emptiest.
        for copy in sorted(loaded, key=lambda copy: -len(self.offloaded_between_steps(copy))):
            yield Load(copy, trained=self.dataflow.trainer(copy.model) is not None)
            if parts := self.offloaded_between_steps(copy):
                yield Offload(copy, parts, write_back=True)
            elif not self.dataflow.trainer(copy.model) and any(
                self.placements[c.name].offload for c in self.users[copy]
            ):
                # The body never writes frozen weights back, so the host needs them before its first offload.
                yield from (Offload(copy, WEIGHTS, write_back=True), Reload(copy, WEIGHTS))

    def body(self) -> Iterator[Instruction]:
        away = {copy: () if self.source(copy) else self.offloaded_between_steps(copy) for copy in self.users}
        unsent = list(self.dataflow.edges)
        for position, call in enumerate(self.order):
            for edge in [edge for edge in unsent if self.is_due(edge, position)]:
                unsent.remove(edge)
                source, target = self.layout(edge.producer), self.layout(edge.consumer)
                yield Move(edge.keys, edge.producer, source, edge.consumer, target)
                if all(other.producer != edge.producer for other in unsent):
                    yield Discard(edge.producer, source)
            yield from self.bring_weights(call, away)
            yield Run(call, self.layout(call), options=self.placements[call.name].options)
            if call.scored:
                yield Score(call, self.layout(call))
            if call.outputs and all(edge.producer != call for edge in unsent):
                yield Discard(call, self.layout(call))
            yield from self.release_weights(call, away)

    def is_due(self, edge: Edge, position: int) -> bool:
        """Whether to move an edge's keys before the call at `position`.

        A move holds up both meshes, so it goes where that costs least: at once if the consumer's devices are all the
        producer's, and otherwise when the producer's devices turn to a call that the consumer need not wait for.
        """
        if edge.producer not in self.order[:position]:
            return False
        call = self.order[position]
        source, target, mesh = (self.layout(each).mesh for each in (edge.producer, edge.consumer, call))
        if call == edge.consumer or contains(source, target):
            return True
        waits_anyway = overlap(mesh, target) or call.name in self.dataflow.ancestors[edge.consumer.name]
        return bool(overlap(mesh, source)) and not waits_anyway

    def bring_weights(self, call: Call, away: dict[Copy, tuple[Part, ...]]) -> Iterator[Instruction]:
        copy = self.copy(call)
        source = self.source(copy)
        if source and call == self.users[copy][0]:
            reallocation = [StartReallocation(source, copy), AwaitReallocation(source, copy)]
            yield from _with_weights(source, away[source], reallocation)
        elif needed := tuple(part for part in away[copy] if call.verb == "train" or part == "weights"):
            away[copy] = tuple(part for part in away[copy] if part not in needed)
            yield Reload(copy, needed)

    def release_weights(self, call: Call, away: dict[Copy, tuple[Part, ...]]) -> Iterator[Instruction]:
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
