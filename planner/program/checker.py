"""Proves, without starting a process, that a program cannot deadlock and that each run finds what it needs.

Every device executes a subsequence of one global order, so the earliest unfinished instruction is next on all of its
devices. That leaves three ways to wait forever: beside a transfer in flight, between the stages of a pipeline,
and for the lengths of responses that a later instruction generates.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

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
    Samples,
    Save,
    Score,
    StartReallocation,
)
from realplan.planner.program.pipeline.deadlock import ProgramError, check_pipeline
from realplan.planner.program.weight_state import WeightState
from realplan.planner.spec.call_entry import PARTS, Part
from realplan.planner.spec.dataflow import Call, Dataflow, Key
from realplan.planner.spec.fusion_rules import pair_obstacle
from realplan.planner.spec.layout import Layout, overlap

# One pass shows the prologue's state at work, and a second the state that the body leaves to itself.
_PASSES = 2

_Holder = tuple[Call, Layout, Samples, int]  # The last is the step.
_HALVES: dict[Samples, tuple[Samples, ...]] = {
    "all": ("finished", "tail"),
    "finished": ("finished",),
    "tail": ("tail",),
}


def check_program(program: Program, dataflow: Dataflow) -> None:
    """Raise ProgramError if the program cannot execute, naming the first instruction that cannot."""
    covered = sorted((run.call.name, half) for run in program.runs for half in _HALVES[run.samples])
    _require(
        covered == sorted(product(dataflow.names, _HALVES["all"])), "each call must run once a step on each sample"
    )
    state = _State(dataflow)
    state.execute("prologue", program.prologue, step=0)
    start = state.summary(step=0)
    for step in range(_PASSES):
        state.execute("body", program.body, step)
        state.execute("saving", program.saving, step + 1)
        _require(state.summary(step + 1) == start, "the body does not leave weights and data as it found them")

    saves_actor = any(isinstance(item, Save) and item.copy.model == "actor" for item in program.saving)
    _require(saves_actor or not dataflow.trainer("actor"), "the trained actor is never saved")
    for run in {(run.call.verb == "train", run.layout.pp): run for run in program.runs}.values():
        pp = run.layout.pp
        # Around pp the warm-up stops being cut short, and more micro-batches only repeat the steady state.
        for micro_batches in {1, max(1, pp - 1), pp, pp + 2}:
            check_pipeline([run.tasks(stage, micro_batches) for stage in range(pp)])


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ProgramError(problem)


@dataclass
class _State:
    dataflow: Dataflow
    weights: WeightState = field(default_factory=WeightState)
    outputs: dict[_Holder, set[Key]] = field(default_factory=dict)
    inputs: dict[_Holder, set[tuple[Key, Samples]]] = field(default_factory=dict)
    # The calls whose responses have ended, with the step and the samples.
    generated: set[tuple[Call, int, Samples]] = field(default_factory=set)

    def summary(self, step: int) -> object:
        """Return the state, with steps counted from `step`."""
        data = [
            {(*holder[:-1], holder[-1] - step): set(keys) for holder, keys in store.items()}
            for store in (self.inputs, self.outputs)
        ]
        return set(self.weights.versions), set(self.weights.on_device), data, list(self.weights.in_flight)

    def execute(self, title: str, instructions: Sequence[Instruction], step: int) -> None:
        for index, instruction in enumerate(instructions):
            try:
                self._check_overlap(instruction)
                self._apply(instruction, step)
                self.weights.apply(instruction)
            except ProgramError as error:
                raise ProgramError(f"{title} {index}, '{instruction}': {error}") from None

    def _check_overlap(self, instruction: Instruction) -> None:
        """Hold an instruction to NCCL's rule: beside a transfer in flight, a device uses no process group."""
        for flight in self.weights.in_flight:
            if instruction == flight.awaited:
                continue
            reads_only = isinstance(instruction, Run) and instruction.call.verb != "train"
            _require(flight.target not in instruction.copies, f"{flight.target} is still being filled")
            _require(
                flight.source not in instruction.copies or reads_only,
                f"{flight.source} is being sent, and must not change",
            )
            if any(overlap(mine, theirs) for mine in instruction.meshes for theirs in flight.meshes):
                _require(not instruction.uses_process_group, "it uses a process group while a transfer is in flight")

    def _require_on_device(self, copy: Copy, parts: Sequence[Part] = ("weights",)) -> None:
        _require(copy in self.weights.versions, f"{copy} does not exist here")
        missing = [part for part in parts if (copy, part) not in self.weights.on_device]
        _require(not missing, f"the {' and '.join(missing)} of {copy} are not on the device")

    def _apply(self, instruction: Instruction, step: int) -> None:
        """Check what an instruction needs, and follow what it does to the samples."""
        weights = self.weights
        match instruction:
            case Load(copy):
                _require(copy not in weights.versions, f"{copy} exists already")
            case Save(copy):
                self._require_on_device(copy)
                _require(weights.versions[copy] == step, f"{copy} does not hold the latest weights")
            case Free(copy):
                self._require_on_device(copy)
            case Offload(copy, parts, write_back):
                self._require_on_device(copy, parts)
                is_current = weights.current_on_host.issuperset(product([copy], parts))
                _require(write_back or is_current, "host memory holds older values")
            case Reload(copy, parts):
                self._require_on_device(copy, ())
                _require(weights.offloaded.issuperset(product([copy], parts)), "that was not offloaded")
            case StartReallocation(source, target, adapters_only):
                _require(source.model == target.model, "the copies are of different models")
                if adapters_only:
                    has_adapters = self.dataflow.keeps_bases and target.model == "actor"
                    _require(has_adapters, f"{target} has no base that it could keep")
                    self._require_on_device(target)
                else:
                    _require(target not in weights.versions, f"{target} exists already")
                self._require_on_device(source)
            case AwaitReallocation():
                _require(
                    any(instruction == flight.awaited for flight in weights.in_flight),
                    "that reallocation was not started",
                )
            case Run(partner=partner):
                _require(not (partner and pair_obstacle(instruction.layout, partner.layout)), "these cannot be fused")
                for run in instruction.members:
                    self._run(run, step)
            case Score(call):
                _require(_holder(instruction, step) in self.outputs, "there is nothing to score")
                self.outputs[_holder(instruction, step)].update([call.scored] if call.scored else [])
            case Move(keys, producer, source, consumer, target, ahead, made, needed):
                held_keys = self.outputs.get((producer, source, made, step + ahead), set())
                _require(held_keys.issuperset(keys), f"{producer.name} does not hold those keys here")
                _require(producer == consumer or needed in (made, "all"), f"{producer.name} holds other samples here")
                if author := self.dataflow.author(consumer):
                    known = self.generated.issuperset(product([author], [step + ahead], _HALVES[needed]))
                    _require(known, f"{consumer.name} cannot divide its samples before {author.name} has ended them")
                arriving = product(keys, _HALVES[instruction.samples])
                self.inputs.setdefault((consumer, target, needed, step + ahead), set()).update(arriving)
            case Discard(call):
                held_keys = self.outputs.pop(_holder(instruction, step), set())
                _require(held_keys, "there is nothing to discard")
                _require(held_keys == set(call.outputs), "those samples were never scored")
            case _:
                raise ProgramError("the checker does not know this instruction")

    def _run(self, run: Run, step: int) -> None:
        call, holder = run.call, _holder(run, step)
        self._require_on_device(run.copy, PARTS if call.verb == "train" else PARTS[:1])
        version = self.weights.versions[run.copy]
        wanted = step if self.dataflow.trainer(call.model) else 0
        _require(
            version == wanted or call.adapters_off, f"{run.copy} is at version {version}, and the run needs {wanted}"
        )
        keys = {key for edge in self.dataflow.edges if edge.consumer == call for key in edge.keys}
        needed = set(product(call.drawn if run.resumes else keys, _HALVES[run.samples]))
        missing = sorted({key.name for key, _ in needed - self.inputs.pop(holder, set())})
        _require(not missing, f"{', '.join(missing)} did not arrive")
        if call.verb == "generate":
            self.generated.update(product([call], [step + run.ahead], _HALVES[run.samples]))
        if call.outputs:
            self.outputs[holder] = set(call.drawn)


def _holder(instruction: Run | Score | Discard, step: int) -> _Holder:
    return instruction.call, instruction.layout, instruction.samples, step + instruction.ahead
