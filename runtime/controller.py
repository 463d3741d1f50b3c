"""Walks a program: binds each instruction to samples from their lengths, and hands it to its devices."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from realplan.planner.cost.timeline import Event
from realplan.planner.program.instructions import Instruction, Move, Run, Score
from realplan.planner.spec.dataflow import Call
from realplan.runtime.launcher import LocalWorkers, Request
from realplan.runtime.messages import Order, Report, Setup
from realplan.runtime.packing import Assignment, Sample, assign
from realplan.runtime.prompts import positions_of_step

WORKER_MODULE = "realplan.runtime.worker"

# Steps under way at once. Each transfer holds up both its ends, so no device gets further ahead than this.
_WINDOW = 3


@dataclass
class StepRecord:
    """What the devices reported of one step. Step 0 is the prologue."""

    step: int
    unfinished: int = 0
    events: list[Event] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    samples: dict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    files: dict[str, str] = field(default_factory=dict)
    # For each key that holds tokens, the lengths of the responses that have ended.
    response_tokens: dict[str, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    assignments: dict[str, Assignment] = field(default_factory=dict)


class Controller:
    def __init__(self, workers: LocalWorkers, setup: Setup, prompt_tokens: dict[int, int]) -> None:
        """`prompt_tokens` has the length of each usable row of the data."""
        self._workers, self._setup, self._job = workers, setup, setup.job
        self._prompts = list(prompt_tokens.items())
        self._runs = {run.call: run for run in setup.program.runs}
        self._records: dict[int, StepRecord] = {}
        self._unsent: list[tuple[int, Instruction]] = []
        self._sent: list[deque[tuple[int, Instruction]]] = [deque() for _ in range(workers.devices)]

    def run(self, steps: int, saves_after: Callable[[int], bool]) -> Iterator[StepRecord]:
        """Open the program, yield the prologue and each step as it ends, and close the program."""
        program = self._setup.program
        self._workers.ask_all(Request(f"{WORKER_MODULE}:open_program", (self._setup,)))
        self._enqueue(0, program.prologue)
        enqueued = 0
        for step in range(steps + 1):
            # Steps wait for the prologue, so that loading is in no step's time, and for a save, which reuses a folder.
            while (
                step > 0
                and enqueued < min(steps, step + _WINDOW - 1)
                and (enqueued < step or not saves_after(enqueued))
            ):
                enqueued += 1
                self._enqueue(enqueued, program.body + (program.saving if saves_after(enqueued) else ()))
            self._dispatch()
            while self._records[step].unfinished:
                self._collect(*self._workers.receive())
                self._dispatch()
            yield self._records.pop(step)
        self._workers.ask_all(Request(f"{WORKER_MODULE}:close_program", label="while closing"))

    def _enqueue(self, step: int, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            own_step = step + getattr(instruction, "ahead", 0)
            self._records.setdefault(own_step, StepRecord(own_step)).unfinished += len(instruction.devices)
            self._unsent.append((own_step, instruction))

    def _dispatch(self) -> None:
        """Send all that can be bound. An instruction that cannot holds back later ones on its own devices only."""
        held_back: set[int] = set()
        unsent, self._unsent = self._unsent, []
        for position, (step, instruction) in enumerate(unsent):
            if len(held_back) == self._workers.devices:
                self._unsent += unsent[position:]
                return
            devices = instruction.devices
            assignments = self._bind(step, instruction) if held_back.isdisjoint(devices) else None
            if assignments is None:
                held_back |= devices
                self._unsent.append((step, instruction))
                continue
            label = f"in '{instruction}'" + (f" of step {step}" if step else "")
            self._workers.send(
                sorted(devices), Request(f"{WORKER_MODULE}:execute", (Order(instruction, step, assignments),), label)
            )
            for device in devices:
                self._sent[device].append((step, instruction))

    def _bind(self, step: int, instruction: Instruction) -> dict[str, Assignment] | None:
        """The samples of each call that the instruction names, or None while their lengths are unknown."""
        calls = []
        if isinstance(instruction, Move):
            calls = [instruction.producer, instruction.consumer]
        elif isinstance(instruction, Run | Score):
            calls = [instruction.call]
        known = self._records[step].assignments
        for call in (call for call in calls if call.name not in known):
            if (samples := self._samples(step, call)) is None:
                return None
            known[call.name] = assign(samples, self._runs[call], self._job.batch.minibatches)
        return {call.name: known[call.name] for call in calls}

    def _samples(self, step: int, call: Call) -> list[Sample] | None:
        responses = self._records[step].response_tokens[call.inputs[0].name] if call.inputs else {}
        if call.inputs and len(responses) < call.sequences:
            return None
        prompts = self._job.batch.prompts
        positions = positions_of_step(step, prompts, len(self._prompts), self._job.training.seed)
        return [
            Sample(index, *self._prompts[positions[index * prompts // call.sequences]], responses.get(index, 0))
            for index in range(call.sequences)
        ]

    def _collect(self, device: int, report: Report) -> None:
        step, instruction = self._sent[device].popleft()
        record = self._records[step]
        record.unfinished -= 1
        record.events.append(Event(step, instruction, range(device, device + 1), report.start_s, report.end_s))
        record.metrics |= report.metrics
        record.files |= report.files
        for index, facts in report.samples.items():
            record.samples[index] |= facts
            if isinstance(instruction, Run) and instruction.call.verb == "generate":
                record.response_tokens[instruction.call.outputs[0].name][index] = facts["response_tokens"]
