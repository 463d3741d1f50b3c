"""Lowers each call's placement, and an order of calls, to a program.

Take GRPO with a reward function and no reference. The actor generates on devices 0-1 with tp 2, and trains on 0-3,
offloading its optimizer. The trainer's copy is the only one that is loaded, and the other is filled from it each step:

    prologue  load actor[0-3] for training
              offload optimizer of actor[0-3]
    body      start reallocating actor[0-3] to actor[0-1 tp2]    fill
              await actor[0-1 tp2]
              run actor_generate                                 work
              score the samples of actor_generate
              free actor[0-1 tp2]                                release
              move tokens, logprobs, reward to actor_train       deliver
              discard the outputs of actor_generate
              reload optimizer of actor[0-3]                     reload
              run actor_train                                    work
              offload optimizer of actor[0-3]                    release
    saving    save actor[0-3]

The words on the right name the methods below. The body leaves weights and data as it found them, so it can repeat.
A tail with a TP of its own is filled from the copy that paused, just before that one is released.

With LoRA the generator's copy is loaded too, is never freed, and is filled with adapters alone. If its last call
offloads it, it goes as above.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from realplan.planner.program.instructions import (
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
from realplan.planner.program.step_runs import ConcurrentRuns, Delivery, concurrent_runs, deliveries_of, instructions_of
from realplan.planner.spec.call_entry import PARTS, Part
from realplan.planner.spec.dataflow import Dataflow
from realplan.planner.spec.layout import contains, overlap
from realplan.planner.spec.placement import Placement

WEIGHTS: tuple[Part, ...] = ("weights",)

# The parts of each copy that are in host memory.
_Away = dict[Copy, tuple[Part, ...]]


def lower(dataflow: Dataflow, placements: Mapping[str, Placement], order: Sequence[str]) -> Program:
    lowering = _Lowering(dataflow, placements, concurrent_runs(dataflow, placements, order))
    return Program(tuple(lowering.prologue()), tuple(lowering.body()), tuple(lowering.saving()))


@dataclass
class _Lowering:
    dataflow: Dataflow
    placements: Mapping[str, Placement]
    positions: list[ConcurrentRuns]

    @cached_property
    def runs(self) -> list[Run]:
        return [run for runs in self.positions for run in runs]

    @cached_property
    def deliveries(self) -> list[Delivery]:
        return deliveries_of(self.dataflow, self.runs)

    @cached_property
    def users(self) -> dict[Copy, list[Run]]:
        users: dict[Copy, list[Run]] = {}
        for run in self.runs:
            users.setdefault(run.copy, []).append(run)
        return users

    def trained_copy(self, model: str) -> Copy | None:
        trainer = self.dataflow.trainer(model)
        return Copy(model, self.placements[trainer.name].layout) if trainer else None

    def source(self, copy: Copy) -> Copy | None:
        """Return the copy from which this one is filled in each step, if there is one.

        That is the trainer's, or for a copy that only tails use the one that paused, which is on their devices.
        """
        if all(run.paused_in for run in self.users[copy]):
            return Copy(copy.model, self.users[copy][0].call_layout)
        trained = self.trained_copy(copy.model)
        return trained if trained != copy and self.changes(copy) else None

    def changes(self, copy: Copy) -> bool:
        """Say whether a copy gets new values in each step."""
        reads_only_base = all(run.call.adapters_off for run in self.users[copy])
        return bool(self.dataflow.trainer(copy.model)) and not reads_only_base

    def is_temporary(self, copy: Copy) -> bool:
        """Say whether a copy is filled whole and freed in each step. Any other is loaded once."""
        calls = [run.call for run in self.users[copy] if not run.paused_in]
        if not (self.dataflow.keeps_bases and copy.model == "actor" and calls):
            return bool(self.source(copy))
        # A tail that borrows the reference's copy leaves it loaded, as validation expects it.
        leaves = "weights" in self.placements[calls[-1].name].offload and not all(call.adapters_off for call in calls)
        return bool(self.source(copy)) and leaves

    def tail_of(self, paused: Run) -> Run:
        return next(run for run in self.runs if run.resumes and run.call == paused.call)

    def offloaded_after(self, run: Run) -> tuple[Part, ...]:
        if run.pauses and self.tail_of(run).within:
            return ()
        if run.paused_in and not self.is_temporary(run.copy):
            # It borrows another call's copy. Validation moves no tail, and must find that copy as a step leaves it.
            users = self.users[run.copy]
            return WEIGHTS if "weights" in self.offloaded_after(users[users.index(run) - 1]) else ()
        return self.placements[run.call.name].offload

    def offloaded_between_steps(self, copy: Copy) -> tuple[Part, ...]:
        return self.offloaded_after(self.users[copy][-1])

    def prologue(self) -> Iterator[Instruction]:
        """Yield the loads. Whatever ever leaves the device does so at once, so loading needs no more room than a step.

        That also writes frozen weights to the host, which the body never does.
        """
        returning = []
        for copy in (copy for copy in self.users if not self.is_temporary(copy)):
            yield Load(copy, trained=copy == self.trained_copy(copy.model))
            offloads = [self.offloaded_after(run) for run in self.users[copy]]
            if leaving := tuple(part for part in PARTS if any(part in parts for parts in offloads)):
                yield Offload(copy, leaving, write_back=True)
            if staying := tuple(part for part in leaving if part not in self.offloaded_between_steps(copy)):
                returning.append(Reload(copy, staying))
        yield from returning
        for ahead in range(self.dataflow.staleness):
            yield from self.early_batch(ahead)

    def between_steps(self) -> _Away:
        return {copy: () if self.is_temporary(copy) else self.offloaded_between_steps(copy) for copy in self.users}

    def early_batch(self, ahead: int) -> Iterator[Instruction]:
        """Yield the work on a batch that is in flight when the first step starts.

        The weights end up where they were.
        """
        away, generators = self.between_steps(), [run for run in self.runs if run.ahead]
        for run in generators:
            yield from (*self.fill(run, away), *self.reload(run, away))
            yield from (*self.work(replace(run, ahead=ahead)), *self.release(run, away))
        for copy in dict.fromkeys(run.copy for run in generators):
            is_away, was_away = "weights" in away[copy], "weights" in self.between_steps()[copy]
            if self.is_temporary(copy):
                # Its last user, which would free it, is not part of this batch.
                if self.users[copy][-1] not in generators:
                    if is_away:
                        yield Reload(copy, WEIGHTS)
                    yield Free(copy)
            elif is_away != was_away:
                yield Reload(copy, WEIGHTS) if is_away else Offload(copy, WEIGHTS, write_back=bool(self.source(copy)))

    def body(self) -> Iterator[Instruction]:
        """Yield a step.

        Concurrent runs get all their data and weights before the first starts, which could otherwise hold up the rest.
        """
        away, unsent = self.between_steps(), list(self.deliveries)
        is_filled = False
        for position, (runs, following) in enumerate(zip(self.positions, [*self.positions[1:], ()], strict=True)):
            yield from self.deliver(unsent, position)
            if not is_filled:
                for run in (run for run in runs if not run.resumes):
                    yield from self.fill(run, away)
            for instruction in instructions_of(runs):
                for run in instruction.members:
                    yield from self.reload(run, away)
                is_filled = len(runs) == len(following) == 1 and self.can_fill_beside(runs[0], following[0], away)
                if is_filled:
                    start, wait = self.reallocation(following[0])
                    yield from (start, *self.work(instruction), wait)
                else:
                    yield from self.work(instruction)
                if instruction.pauses:
                    yield from self.fill(self.tail_of(instruction), away)
                for run in instruction.members:
                    yield from self.release(run, away)

    def deliver(self, unsent: list[Delivery], position: int) -> Iterator[Instruction]:
        """Yield the moves that are due before the runs at a position, and take them off the list."""
        for delivery in [delivery for delivery in unsent if self.is_due(delivery, position)]:
            unsent.remove(delivery)
            yield Move.between(*delivery)
            if all(other.producer is not delivery.producer for other in unsent):
                yield _following(Discard, delivery.producer, ahead=0)

    def work(self, run: Run) -> Iterator[Instruction]:
        yield run
        if run.call.scored:
            yield _following(Score, run, run.ahead)
        sends = run.pauses or any(edge.producer == run.call for edge in self.dataflow.edges)
        if run.call.outputs and not sends:
            yield _following(Discard, run, run.ahead)

    def reallocation(self, run: Run) -> list[Instruction]:
        """Return the instructions that fill a run's copy, if it is the first to use one that is filled in each step."""
        if run != self.users[run.copy][0] or not (source := self.source(run.copy)):
            return []
        start = StartReallocation(source, run.copy, adapters_only=not self.is_temporary(run.copy))
        return [start, start.awaited]

    def can_fill_beside(self, run: Run, following: Run, away: _Away) -> bool:
        """Say whether the next run's reallocation can go on during this run, and delay no device that would be free."""
        source, mesh = self.source(following.copy), run.layout.mesh
        if not (source and self.reallocation(following)) or "weights" in away[source] + away[following.copy]:
            return False
        # A trainer changes what would be sent, and only a Megatron worker is modelled as sending in the background.
        if run.uses_process_group or run.call.verb == "train" or run.pauses or run.layout.engine != "megatron":
            return False
        return contains(mesh, source.layout.mesh) and contains(mesh, following.layout.mesh)

    def is_due(self, delivery: Delivery, position: int) -> bool:
        """Say whether to move these keys before the runs at `position`.

        A move holds up both meshes, so it goes where that costs least: at once if the consumer's devices are all the
        producer's, and otherwise when the producer's devices turn to a call that the consumer need not wait for.
        """
        _, producer, consumer = delivery
        if producer.ahead:
            return True  # An earlier step made these keys, and their devices are about to turn to another batch.
        author = self.dataflow.author(consumer.call) if consumer.samples != "finished" else None
        if any(run is producer or run.call == author for runs in self.positions[position:] for run in runs):
            return False  # The keys do not exist yet, or nobody knows which replica will need which sample.
        source, target = producer.layout.mesh, consumer.layout.mesh

        def calls_for_it(run: Run) -> bool:
            mesh = run.layout.mesh
            waits_anyway = overlap(mesh, target) or run.call.name in self.dataflow.ancestors[consumer.call.name]
            return run is consumer or (bool(overlap(mesh, source)) and not waits_anyway)

        return contains(source, target) or any(map(calls_for_it, self.positions[position]))

    def fill(self, run: Run, away: _Away) -> Iterator[Instruction]:
        if (source := self.source(run.copy)) and (reallocation := self.reallocation(run)):
            yield from self.reload(run, away)
            yield from _with_weights(source, away[source], reallocation)

    def reload(self, run: Run, away: _Away) -> Iterator[Instruction]:
        copy = run.copy
        if needed := tuple(part for part in away[copy] if run.call.verb == "train" or part == "weights"):
            away[copy] = tuple(part for part in away[copy] if part not in needed)
            yield Reload(copy, needed)

    def release(self, run: Run, away: _Away) -> Iterator[Instruction]:
        copy = run.copy
        if self.is_temporary(copy) and run == self.users[copy][-1]:
            yield Free(copy)
        elif parts := self.offloaded_after(run):
            away[copy] = (*parts, *away[copy])
            yield Offload(copy, parts, write_back=self.changes(copy))

    def saving(self) -> Iterator[Instruction]:
        if copy := self.trained_copy("actor"):
            yield from _with_weights(copy, self.offloaded_between_steps(copy), [Save(copy)])


def _following(kind: type[Score | Discard], run: Run, ahead: int) -> Instruction:
    return kind(run.call, run.layout, ahead, samples=run.samples, tail=run.tail)


def _with_weights(copy: Copy, away: tuple[Part, ...], readers: Sequence[Instruction]) -> list[Instruction]:
    """Return instructions that only read a copy's weights, with those brought back for them if they are offloaded."""
    if "weights" not in away:
        return list(readers)
    return [Reload(copy, WEIGHTS), *readers, Offload(copy, WEIGHTS, write_back=False)]
