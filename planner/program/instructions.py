"""Defines instructions and programs, the immutable data that the simulator and the runtime both consume.

Steps are relative. In the pass of the body that trains on batch s, `ahead` 0 means that batch, and every run reads
the weights after s - 1 steps of training.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar, Literal

from realplan.planner.program.pipeline.schedules import Task, forward_only, one_forward_one_backward
from realplan.planner.rules import can_overlap_transfer
from realplan.planner.spec.call_entry import Part, Tail
from realplan.planner.spec.dataflow import Call, Key
from realplan.planner.spec.layout import Layout, describe_mesh
from realplan.planner.spec.placement import Options

# Which of a step's samples an instruction covers. The controller binds the name to sample ids.
# Where generation pauses, `tail` are those that were still decoding, and `finished` the others.
Samples = Literal["all", "finished", "tail"]


def label_of(call: Call, samples: Samples) -> str:
    return call.name if samples == "all" else f"{call.name} ({samples})"


@dataclass(frozen=True)
class Copy:
    """Names a model's weights in one layout. Calls with the same model and layout share it."""

    model: str
    layout: Layout

    def __str__(self) -> str:
        return f"{self.model}[{self.layout}]"


class Instruction(ABC):
    """Stands for one thing that some devices do together."""

    # What `trace.json` calls this kind of instruction. Stored traces are read back, so it outlives the class's name.
    category: ClassVar[str]
    # How many steps later than its own it works for.
    ahead: int = 0

    @property
    @abstractmethod
    def meshes(self) -> tuple[range, ...]:
        """Return the meshes on which the instruction executes. It starts when all these devices have reached it."""

    @property
    def devices(self) -> set[int]:
        return set().union(*self.meshes)

    @property
    def copies(self) -> tuple[Copy, ...]:
        """Return the copies of weights that the instruction reads, changes or moves."""
        return ()

    @property
    def calls(self) -> tuple[Call, ...]:
        """Return the calls whose samples the instruction handles."""
        return ()

    @property
    def uses_process_group(self) -> bool:
        """Say whether the instruction uses a process group, which NCCL forbids beside a transfer in flight."""
        return True


@dataclass(frozen=True)
class _OnCopy(Instruction):
    copy: Copy

    @property
    def meshes(self) -> tuple[range, ...]:
        return (self.copy.layout.mesh,)

    @property
    def copies(self) -> tuple[Copy, ...]:
        return (self.copy,)

    def __str__(self) -> str:
        return f"{self.category.lower()} {self.copy}"


@dataclass(frozen=True)
class Load(_OnCopy):
    """Read the weights from the model's files. A trained copy also gets gradients and an optimizer."""

    category = "Load"

    trained: bool

    def __str__(self) -> str:
        return super().__str__() + (" for training" if self.trained else "")


@dataclass(frozen=True)
class Save(_OnCopy):
    """Write the weights in Hugging Face's format."""

    category = "Save"


@dataclass(frozen=True)
class Free(_OnCopy):
    """Release a reallocated copy."""

    category = "Free"
    uses_process_group = False


@dataclass(frozen=True)
class Offload(_OnCopy):
    """Release device memory. Without `write_back`, host memory still holds these parts from an earlier offload.

    The frozen base of a model with adapters is written only the first time.
    """

    category = "Offload"
    uses_process_group = False

    parts: tuple[Part, ...]
    write_back: bool

    def __str__(self) -> str:
        return f"offload {', '.join(self.parts)} of {self.copy}" + ("" if self.write_back else " (unchanged)")


@dataclass(frozen=True)
class Reload(_OnCopy):
    """Bring offloaded parts back to the device."""

    category = "Reload"
    uses_process_group = False

    parts: tuple[Part, ...]

    def __str__(self) -> str:
        return f"reload {', '.join(self.parts)} of {self.copy}"


@dataclass(frozen=True)
class _Reallocation(Instruction):
    source: Copy
    target: Copy
    # The target was loaded once and keeps its frozen base, so only its LoRA adapters are filled.
    adapters_only: bool = False

    @property
    def meshes(self) -> tuple[range, ...]:
        return self.source.layout.mesh, self.target.layout.mesh

    @property
    def copies(self) -> tuple[Copy, ...]:
        return self.source, self.target


@dataclass(frozen=True)
class StartReallocation(_Reallocation):
    """Begin to fill the target copy from the source, in the background."""

    category = "StartReallocation"

    @property
    def awaited(self) -> "AwaitReallocation":
        return AwaitReallocation(self.source, self.target, self.adapters_only)

    def __str__(self) -> str:
        return f"start reallocating {'the adapters of ' * self.adapters_only}{self.source} to {self.target}"


@dataclass(frozen=True)
class AwaitReallocation(_Reallocation):
    """Wait until the target copy is full."""

    category = "AwaitReallocation"

    def __str__(self) -> str:
        return f"await {self.target}"


@dataclass(frozen=True)
class OnCall(Instruction):
    call: Call
    layout: Layout
    ahead: int = 0
    _: KW_ONLY
    samples: Samples = "all"
    # What divides the samples, unless they are all.
    tail: Tail | None = None

    @property
    def meshes(self) -> tuple[range, ...]:
        return (self.layout.mesh,)

    @property
    def calls(self) -> tuple[Call, ...]:
        return (self.call,)

    @property
    def label(self) -> str:
        return label_of(self.call, self.samples)


@dataclass(frozen=True)
class Run(OnCall):
    """Execute a call. It consumes its inputs, and leaves its outputs on each replica's leader.

    Generating the `finished` samples starts on all, and pauses with the tail unfinished among its outputs.
    """

    category = "Run"

    options: Options = field(default_factory=Options)
    # The layout of the weights, where only some of its replicas take part.
    within: Layout | None = None
    # Another trainer, which runs in this one's bubbles.
    partner: "Run | None" = None
    # The layout that paused, for a tail that has a TP and so a copy of its own.
    paused_in: Layout | None = None

    @property
    def call_layout(self) -> Layout:
        """Return the layout that the plan gives the call, of which a tail has a part or a reallocation."""
        return self.within or self.paused_in or self.layout

    @property
    def copy(self) -> Copy:
        return Copy(self.call.model, self.within or self.layout)

    @property
    def members(self) -> tuple["Run", ...]:
        """Return a run for each call that this one executes."""
        return (replace(self, partner=None), self.partner) if self.partner else (self,)

    @property
    def copies(self) -> tuple[Copy, ...]:
        return tuple(run.copy for run in self.members)

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(run.call for run in self.members)

    @property
    def uses_process_group(self) -> bool:
        layout = self.layout
        needs_all_replicas = self.call.verb == "train" or layout.engine == "fsdp" or self.pauses
        return not can_overlap_transfer(
            layout.tp * layout.pp * layout.ep * layout.cp, needs_all_replicas and layout.dp > 1
        )

    @property
    def label(self) -> str:
        return super().label + (f" + {self.partner.label}" if self.partner else "")

    @property
    def pauses(self) -> bool:
        return self.call.verb == "generate" and self.samples == "finished"

    @property
    def resumes(self) -> bool:
        return self.call.verb == "generate" and self.samples == "tail"

    def tasks(self, stage: int, micro_batches: int) -> list[Task]:
        if self.call.verb == "train":
            return one_forward_one_backward(self.call.name, micro_batches, stage, self.layout.pp)
        return forward_only(self.call.name, micro_batches)

    def __str__(self) -> str:
        where = f"devices {describe_mesh(self.layout.mesh)} of {self.copy}" if self.within else self.copy
        fused = f", fused with {self.partner.call.name} on {self.partner.copy}" if self.partner else ""
        return f"run {self.call.name} on {where} for {self.samples} samples{_offset(self.ahead)}{fused}"


@dataclass(frozen=True)
class Score(OnCall):
    """Apply the job's reward function to what a call generated, on the hosts that hold it."""

    category = "Score"
    uses_process_group = False

    def __str__(self) -> str:
        return f"score the samples of {self.label} on {describe_mesh(self.layout.mesh)}{_offset(self.ahead)}"


@dataclass(frozen=True)
class Discard(OnCall):
    """Forget a call's outputs."""

    category = "Discard"
    uses_process_group = False

    def __str__(self) -> str:
        return f"discard the outputs of {self.label}{_offset(self.ahead)}"


@dataclass(frozen=True)
class Move(Instruction):
    """Send each sample's keys from the replica that made them to every device of the replica that needs them."""

    category = "Move"

    keys: tuple[Key, ...]
    producer: Call
    source: Layout
    consumer: Call
    target: Layout
    ahead: int = 0
    # The samples of the producer's run, and of the consumer's.
    made: Samples = "all"
    needed: Samples = "all"
    tail: Tail | None = None

    @classmethod
    def between(cls, keys: tuple[Key, ...], producer: Run, consumer: Run) -> "Move":
        ends = producer.call, producer.layout, consumer.call, consumer.layout
        return cls(keys, *ends, made=producer.samples, needed=consumer.samples, tail=producer.tail)

    @property
    def meshes(self) -> tuple[range, ...]:
        return self.source.mesh, self.target.mesh

    @property
    def calls(self) -> tuple[Call, ...]:
        return self.producer, self.consumer

    @property
    def samples(self) -> Samples:
        return self.made if self.needed == "all" else self.needed

    @property
    def fan_out(self) -> int:
        """Return how many of the consumer's samples get each number, which may have been made once for a prompt."""
        return self.consumer.sequences // self.producer.sequences

    @property
    def labels(self) -> tuple[str, str]:
        return label_of(self.producer, self.made), label_of(self.consumer, self.needed)

    def __str__(self) -> str:
        keys = ", ".join(key.name for key in self.keys)
        return f"move {keys} from {' to '.join(self.labels)}{_offset(self.ahead)}"


def _offset(ahead: int) -> str:
    return f" of step {ahead:+}" if ahead else ""


@dataclass(frozen=True)
class Program:
    """Holds the instructions of a run.

    Each part is in one global order, and a device executes the instructions that name it.
    """

    prologue: tuple[Instruction, ...]
    body: tuple[Instruction, ...]
    # Writes the trained actor. It can follow any pass of the body, and leaves memory as it found it.
    saving: tuple[Instruction, ...]

    @property
    def runs(self) -> list[Run]:
        """Return the body's runs, with those of a fused pair listed apart."""
        return [run for instruction in self.body if isinstance(instruction, Run) for run in instruction.members]

    @property
    def copies(self) -> list[Copy]:
        return list(dict.fromkeys(run.copy for run in self.runs))

    @property
    def loads(self) -> list[Load]:
        return [instruction for instruction in self.prologue if isinstance(instruction, Load)]

    @property
    def device_count(self) -> int:
        """Return how many devices, counted from 0, cover the program."""
        return max(run.layout.mesh.stop for run in self.runs)

    def __str__(self) -> str:
        def listing(title: str, instructions: Sequence[Instruction]) -> list[str]:
            return [f"{title}:", *(f"  {index:3}  {item}" for index, item in enumerate(instructions))]

        parts = {"prologue": self.prologue, "body": self.body, "saving": self.saving}
        return "\n".join(line for title, part in parts.items() if part for line in listing(title, part))
