"""Follows where each copy's parts are, instruction by instruction.

The checker, the memory timeline and the reports of failed runs all read this one account.
"""

from dataclasses import dataclass, field

from realplan.planner.program.instructions import (
    AwaitReallocation,
    Copy,
    Free,
    Instruction,
    Load,
    Offload,
    Reload,
    Run,
    StartReallocation,
)
from realplan.planner.spec.call_entry import PARTS, Part

Held = tuple[Copy, Part]


@dataclass
class WeightState:
    """Says which copies exist, and where their parts are.

    It trusts its instructions. The checker is what tests that each may be applied.
    """

    # For each copy that exists, how many steps have trained its weights.
    versions: dict[Copy, int] = field(default_factory=dict)
    # In the order in which they came.
    on_device: list[Held] = field(default_factory=list)
    offloaded: set[Held] = field(default_factory=set)
    # Host memory has the present values of these, whether or not the device has them too.
    current_on_host: set[Held] = field(default_factory=set)
    in_flight: list[StartReallocation] = field(default_factory=list)

    def apply(self, instruction: Instruction) -> None:
        match instruction:
            case Load(copy, trained):
                self.versions[copy] = 0
                self.on_device += [(copy, part) for part in (PARTS if trained else PARTS[:1])]
            case Free(copy):
                del self.versions[copy]
                self.on_device.remove((copy, "weights"))
                self.current_on_host.discard((copy, "weights"))
            case Offload(copy, parts):
                leaving = {(copy, part) for part in parts}
                self.on_device = [held for held in self.on_device if held not in leaving]
                self.offloaded |= leaving
                self.current_on_host |= leaving
            case Reload(copy, parts):
                self.on_device += [(copy, part) for part in parts]
                self.offloaded -= {(copy, part) for part in parts}
            case StartReallocation(source, target, adapters_only):
                # An account of one device may not have the source.
                self.versions[target] = self.versions.get(source, 0)
                if not adapters_only:
                    self.on_device.append((target, "weights"))
                self.current_on_host.discard((target, "weights"))
                self.in_flight.append(instruction)
            case AwaitReallocation(source, target, adapters_only):
                self.in_flight.remove(StartReallocation(source, target, adapters_only))
            case Run(call) if call.verb == "train":
                for copy in instruction.copies:
                    self.versions[copy] += 1
                    self.current_on_host -= {(copy, part) for part in PARTS}

    def is_arriving(self, copy: Copy) -> bool:
        return any(flight.target == copy for flight in self.in_flight)
