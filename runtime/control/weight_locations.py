"""Says where each model's weights are, from the instructions that each device has finished."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from realplan.planner.program.instructions import (
    AwaitReallocation,
    Copy,
    Instruction,
    Load,
    Run,
    StartReallocation,
)
from realplan.planner.program.weight_state import WeightState
from realplan.planner.spec.dataflow import Dataflow
from realplan.runtime.checkpoints.instructions import Restore
from realplan.runtime.launch.diagnosis import describe_devices
from realplan.runtime.protocol import Phase


class WeightLocations:
    """Keeps an account of the weights for each device, since devices are at different points of the program."""

    def __init__(self, dataflow: Dataflow) -> None:
        self._dataflow = dataflow
        self._states: dict[int, WeightState] = defaultdict(WeightState)

    def note(self, instruction: Instruction, device: int, phase: Phase) -> None:
        """Take in that a device has finished an instruction."""
        state = self._states[device]
        match instruction:
            case Restore(copy, step=step):
                if device in copy.layout.mesh:
                    state.apply(Load(copy, trained=True))
                    state.versions[copy] = step
            case StartReallocation(_, target) | AwaitReallocation(_, target):
                if device in target.layout.mesh:
                    state.apply(instruction)
                    # The source may be on other devices. In a step it has the weights that the step began with.
                    state.versions[target] = phase.step - (phase.part == "body")
            case Run() if phase.validates:
                pass  # A trainer only evaluates its loss.
            case _:
                state.apply(instruction)

    def describe(self, training: Mapping[int, Run]) -> Iterator[str]:
        """Yield a line for each model. `training` has the devices that are in the middle of a train call."""
        for model in self._dataflow.models:
            groups = defaultdict(list)
            for device, state in sorted(self._states.items()):
                for copy in (copy for copy in state.versions if copy.model == model):
                    version = state.versions[copy]
                    age = f"after step {version}" if version else "as loaded"
                    groups[copy.layout, f"{age}, {_place(state, copy, training.get(device))}"].append(device)
            places = [f"{place} {describe_devices(devices)} [{layout}]" for (layout, place), devices in groups.items()]
            yield f"Weights of the {model}: {'; '.join(places) or 'not loaded yet'}"


def _place(state: WeightState, copy: Copy, training: Run | None) -> str:
    if training and copy in training.copies:
        return "being updated on"
    if (copy, "weights") in state.offloaded:
        return "in the host memory of"
    return "arriving on" if state.is_arriving(copy) else "on"
