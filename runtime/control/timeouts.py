"""Says how long an instruction may take before the run counts as hung."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from realplan.planner.errors import InputError
from realplan.planner.plan import Plan
from realplan.planner.program.admission import Admission
from realplan.planner.program.instructions import (
    AwaitReallocation,
    Instruction,
    Load,
    Run,
    Save,
    Score,
    StartReallocation,
)
from realplan.planner.spec.dataflow import Call
from realplan.planner.units import GIB
from realplan.runtime.checkpoints.folder import state_bytes
from realplan.runtime.checkpoints.instructions import Checkpoint, Restore

# No plan predicts reading and writing files. This is a slow shared disk, for all workers together.
_DISK_BYTE_S = GIB
# Importing torch from a shared disk, and making the first connections.
_START_S = 600.0
# vLLM also compiles the model and some kernels, and records its graphs.
_VLLM_START_S = 1800.0
# Importing a reward function again, after a time-out has ended its process.
_RESTART_S = 10.0
# So many turns may each take their whole time-out, in a job that does not limit them.
_MANY_TURNS = 32


@dataclass(frozen=True)
class HangTimeouts:
    after_s: float = 600.0
    factor: float = 20.0

    def __post_init__(self) -> None:
        if not (self.after_s > 0 and 0 <= self.factor < math.inf):
            raise InputError(
                f"--hang-after-s must be above 0 and --hang-factor at least 0, not {self.after_s:g} and {self.factor:g}"
            )

    @property
    def start_s(self) -> float:
        return max(self.after_s, _START_S)


class TimeLimits:
    def __init__(self, plan: Plan, hang_timeouts: HangTimeouts) -> None:
        self._job, self._timeouts = plan.job, hang_timeouts
        self._expected_s: dict[Hashable, float] = defaultdict(float)
        predicted_s = {event.instruction: event.end_s - event.start_s for event in plan.predict().timeline}
        for instruction, time_s in predicted_s.items():
            for work in _work_of(instruction):
                self._expected_s[work] += time_s
        has_vllm = any(placement.layout.engine == "vllm" for placement in plan.calls.values())
        self.start_s = max(hang_timeouts.start_s, _VLLM_START_S if has_vllm else 0)
        self.checking_s = self.start_s + hang_timeouts.factor * sum(map(self._disk_s, plan.job.shapes))

    def of(self, instruction: Instruction) -> float:
        after_s, expected_s = self._timeouts.after_s, max(self._expected_s[work] for work in _work_of(instruction))
        match instruction:
            case Load(copy) | Restore(copy):
                after_s, expected_s = self.start_s, self._disk_s(copy.model)
            case Save(copy) | Checkpoint(copy):
                expected_s = self._disk_s(copy.model)
            case AwaitReallocation(source, target):
                expected_s = max(expected_s, self._expected_s[StartReallocation(source, target)])
            case Score(call, layout):
                limits_s = [function.timeout_s for function in self._job.reward_functions if function.timeout_s]
                # Finding the coroutines that block may take two time-outs for each.
                sample_s = sum(2 * (limit_s + _RESTART_S) for limit_s in limits_s)
                after_s += sample_s * math.ceil(self._most_sequences(call) / layout.dp)
            case Run(call, layout) if call.verb == "generate" and (environment := self._job.environment):
                # A sample has a reset and its turns, twice if it starts again, and each may wait for a free place.
                calls = 2 * (1 + (environment.max_turns or _MANY_TURNS))
                waves = math.ceil(self._most_sequences(call) / layout.dp / environment.concurrency)
                after_s += calls * waves * environment.timeout_s
        return after_s + self._timeouts.factor * expected_s

    def observe(self, instruction: Instruction, time_s: float) -> None:
        """Expect from now on what was once measured, since responses grow in training."""
        for work in _work_of(instruction):
            self._expected_s[work] = max(self._expected_s[work], time_s)

    def _most_sequences(self, call: Call) -> int:
        admission = Admission.of(self._job)
        return admission.most_running * self._job.batch.samples_per_prompt if admission else call.sequences

    def _disk_s(self, model: str) -> float:
        return state_bytes(self._job, model) / _DISK_BYTE_S


def _work_of(instruction: Instruction) -> list[Hashable]:
    """Return the keys under which an instruction's time is expected.

    All runs of a call are alike: either part may get most of the work, and validation runs it in yet another way.
    """
    if isinstance(instruction, Run):
        return [(Run, run.call) for run in instruction.members]
    return [(Score, instruction.call) if isinstance(instruction, Score) else instruction]
