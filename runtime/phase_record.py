"""What the devices reported of a phase, and how that of batches in flight goes through a checkpoint."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from realplan.planner.cost.step.events import Event
from realplan.planner.program.instructions import FusedTask, Instruction, Run
from realplan.runtime.checkpoints.manifest import StateFile
from realplan.runtime.protocol import Generated, Mean, Phase, Report
from realplan.runtime.samples.packing import Assignment

_IN_FLIGHT = "in-flight.json"


@dataclass
class PhaseRecord:
    """What the devices reported of one phase. Samples go by their ids."""

    phase: Phase
    unfinished: int = 0
    # How many steps had trained the weights that generated its samples.
    version: int = 0
    events: list[Event] = field(default_factory=list)
    assignments: dict[str, Assignment] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    means: dict[str, Mean] = field(default_factory=dict)
    # By the key that holds their tokens.
    generated: dict[str, dict[int, Generated]] = field(default_factory=lambda: defaultdict(dict))
    paused: dict[str, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    scores: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    reward_extras: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    files: dict[str, str] = field(default_factory=dict)
    state_files: list[StateFile] = field(default_factory=list)

    def add(self, instruction: Instruction, device: int, report: Report) -> None:
        self.unfinished -= 1
        step, mesh = self.phase.step, range(device, device + 1)
        self.events.append(Event(step, instruction, mesh, report.start_s, report.end_s))
        self.events += [Event(step, FusedTask(task, mesh), mesh, *times_s) for task, *times_s in report.tasks]
        self.metrics |= report.metrics
        self.files |= report.files
        self.state_files += report.state_files
        for name, mean in report.means.items():
            self.means[name] = Mean(self.means.get(name, Mean(0, 0)).total + mean.total, mean.count)
        for name, scores in report.scores.items():
            self.scores[name] |= scores
        for name, values in report.reward_extras.items():
            self.reward_extras[name] += values
        if isinstance(instruction, Run) and instruction.call.verb == "generate":
            self.generated[instruction.call.tokens.name] |= report.generated
            self.paused[instruction.call.tokens.name] |= report.paused


def write_in_flight(records: Iterable[PhaseRecord], folder: Path) -> StateFile:
    """The workers save the tensors."""
    content = [
        {
            "step": record.phase.step,
            "version": record.version,
            "generated": {key: list(own.items()) for key, own in record.generated.items() if own},
            "scores": {key: list(own.items()) for key, own in record.scores.items()},
            "reward_extras": record.reward_extras,
        }
        for record in records
    ]
    return StateFile.write(folder / _IN_FLIGHT, json.dumps(content).encode(), "controller")


def read_in_flight(folder: Path) -> dict[Phase, PhaseRecord]:
    records = {}
    for saved in json.loads((folder / _IN_FLIGHT).read_bytes()):
        phase = Phase("body", saved["step"])
        record = records[phase] = PhaseRecord(phase, version=saved["version"])
        for key, own in saved["generated"].items():
            record.generated[key] = {sample: Generated(*fields) for sample, fields in own}
        record.scores |= {key: dict(own) for key, own in saved["scores"].items()}
        record.reward_extras |= saved["reward_extras"]
    return records
