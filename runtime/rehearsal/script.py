"""Says what a rehearsal plays: which ranks, and a step's instructions with the samples that need the most memory."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from realplan.planner.cost.calls.fused_trainers import FusedTrainers
from realplan.planner.cost.model import CostModel
from realplan.planner.program.admission import Admission
from realplan.planner.program.instructions import Discard, Instruction, Program, Run, Score
from realplan.planner.program.limits import DECODE_BATCH_SEQUENCES
from realplan.planner.spec.job import Job
from realplan.runtime.control.binding import Binder
from realplan.runtime.control.rollout_buffer import RolloutBuffer
from realplan.runtime.data.model_source import ModelSource
from realplan.runtime.data.numerics import Numerics
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.protocol import BoundInstruction, Phase, Setup
from realplan.runtime.rehearsal.replay import PostedBatch
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.batch import Generated, RolloutBatch
from realplan.runtime.samples.packing import assign
from realplan.runtime.samples.sample import NoiseKey, Sample

STEP = Phase("body", 1)
# With these, a stage of inference holds its input, its result, and the result before.
_INFERENCE_MICRO_BATCHES = 2


@dataclass(frozen=True)
class RehearsalScript:
    setup: Setup
    prologue: list[BoundInstruction]
    body: list[BoundInstruction]


@dataclass
class Played:
    """Holds what one rank did with a script."""

    peak_bytes: dict[Instruction, int] = field(default_factory=dict)
    trace: list[PostedBatch] = field(default_factory=list)
    leaked_bytes: int = 0
    failure: str | None = None


@dataclass(frozen=True)
class _Excerpt(Assignment):
    """Holds the first passes of a call, whose loss may still look at all the step's samples."""

    whole: list[Sample]

    def everyone(self) -> list[Sample]:
        return self.whole


def ranks_to_play(program: Program) -> list[int]:
    """Return the first rank of each stage of each call, and a second rank of each mesh as a partner in collectives.

    Every other rank has the same stages as one of those, and so holds the same tensors. Of context-parallel ranks, the
    last is played too, since it has the most of a response.
    """
    layouts = [run.layout for run in program.runs]
    firsts = {layout.device(stage, 0, 0) for layout in layouts for stage in range(layout.pp)}
    beyond = {layout.mesh.stop for layout in layouts if any(layout.mesh.stop in other.mesh for other in layouts)}
    lasts = {layout.group(layout.leader(0), "cp")[-1] for layout in layouts}
    return sorted(firsts | lasts | beyond | {layout.mesh[:2][-1] for layout in layouts})


def script_of(costs: CostModel, program: Program) -> RehearsalScript:
    job = costs.job
    sources = {model: ModelSource(Path(), Numerics.of(shape)) for model, shape in job.shapes.items()}
    setup = Setup(job, program, sources, frozenset(), frozenset(), steps=1, actor_draft=Path())
    binder, record = Binder(costs, program.body, verifies=False), PhaseRecord(STEP, _longest_batch(job, program))

    def bind_all(instructions: Iterable[Instruction]) -> list[BoundInstruction]:
        # Scoring and discarding touch only host memory.
        on_devices = (item for item in instructions if not isinstance(item, Score | Discard))
        bound = (_bind_run(costs, item) if isinstance(item, Run) else binder.bind(item, record) for item in on_devices)
        return list(filter(None, bound))

    return RehearsalScript(setup, bind_all(program.prologue), bind_all(program.body))


def _longest_batch(job: Job, program: Program) -> RolloutBatch:
    """Return what the controller would know of a step in which every prompt and response reaches its cap."""
    cap = job.lengths.response.max
    rows = [(row, job.lengths.prompt.max, (cap,) * job.responses_in_data) for row in range(job.batch.prompts)]
    batch = RolloutBuffer(job, rows, []).next_of_the_data(STEP, version=0)
    for run in (run for run in program.runs if run.call.verb == "generate"):
        batch.generated[run.call.tokens.name] = dict.fromkeys(range(run.call.sequences), Generated("", "", cap))
        if run.tail:
            batch.paused[run.call.tokens.name] = dict.fromkeys(range(_tail_size(run)), cap - 1)
    return batch


def _tail_size(run: Run) -> int:
    return min(run.tail.samples, run.call.sequences) if run.tail else 0


def _bind_run(costs: CostModel, run: Run) -> BoundInstruction:
    assignments = {member.label: _fullest(costs.job, member, is_fused=bool(run.partner)) for member in run.members}
    if not run.partner:
        return BoundInstruction(run, STEP, assignments)
    counts = {label: [*map(len, assignment.minibatches[0])] for label, assignment in assignments.items()}
    return BoundInstruction(run, STEP, assignments, schedules=(FusedTrainers(costs, run).schedule(counts),))


def _fullest(job: Job, run: Run, is_fused: bool) -> Assignment:
    """Give every replica the busiest one's largest minibatch, cut off once more micro-batches add no memory."""
    group, minibatches = 1 if run.resumes else run.call.sequences // job.batch.prompts, job.batch.minibatches
    count = _tail_size(run) if run.samples == "tail" else _most_sequences(job, run)
    lengths = _lengths(job, run, count)
    samples = [
        Sample(index, index // group, *lengths, *divmod(index, group), NoiseKey(STEP.step, index))
        for index in range(count)
    ]
    replicas = assign(samples, run, minibatches).minibatches[-1]
    batches = max(replicas, key=lambda replica_batches: sum(map(len, replica_batches)))
    if run.call.verb != "generate":
        enough = (
            _INFERENCE_MICRO_BATCHES if run.call.verb == "infer" else len(batches) if is_fused else run.layout.pp + 1
        )
        batches = sorted(batches, key=len, reverse=True)[:enough]
    return _Excerpt([[batches] * run.layout.dp], samples)


def _most_sequences(job: Job, run: Run) -> int:
    """Return a run's sequences. A round may have more than a step, of which only those that run at once take memory."""
    if run.call.verb != "generate" or not (admission := Admission.of(job)):
        return run.call.sequences
    at_once = DECODE_BATCH_SEQUENCES * run.layout.pp * run.layout.dp
    return max(run.call.sequences, min(admission.most_running * job.batch.samples_per_prompt, at_once))


def _lengths(job: Job, run: Run, count: int) -> tuple[int, int]:
    """Return a sample's prompt and response tokens: the most, or just so many fewer that they fill a micro-batch."""
    lengths, budget, together = job.lengths, run.options.micro_batch_tokens, run.call.together
    if run.call.verb == "generate":
        return lengths.prompt.max, (lengths.response.max - 1) * run.resumes
    tokens = lengths.longest
    if budget:
        shares = run.layout.dp * (job.batch.minibatches if run.call.verb == "train" else 1)
        units = min(-(-budget // (together * tokens)), -(-count // (together * shares)))
        tokens = min(tokens, max(2, budget // (together * units)))
    response = min(lengths.response.max, tokens - 1)
    return tokens - response, response
