"""Lists the datasheet figures of the devices that a job can name."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Datasheet:
    """Holds a device's figures, with its dense 16-bit throughput.

    Memory is what a process can allocate, and links are one device's, in one direction.
    """

    tflops: float
    memory_gib: float
    memory_gbyte_s: float
    intra_node_gbyte_s: float = 32.0
    inter_node_gbyte_s: float = 25.0
    host_gbyte_s: float = 32.0
    host_memory_gib: float = 1024.0


DATASHEETS = {
    "a100": Datasheet(312, 79.1, 2039, 300, 25, 32, 1024),
    "a100-40gb": Datasheet(312, 39.3, 1555, 300, 25, 32, 1024),
    "a800": Datasheet(312, 79.1, 2039, 200, 25, 32, 1024),
    "h100": Datasheet(989.5, 79.1, 3350, 450, 50, 64, 2048),
    "h800": Datasheet(989.5, 79.1, 3350, 200, 50, 64, 2048),
    "h20": Datasheet(148, 95.0, 4000, 450, 25, 64, 2048),
    "h200": Datasheet(989.5, 139.0, 4800, 450, 50, 64, 2048),
    "b200": Datasheet(2250, 178.0, 8000, 900, 50, 64, 2048),
    "l40s": Datasheet(362, 44.3, 864, 32, 12.5, 32, 512),
    # No datasheet describes "a process on some CPU". These are round figures for one core, which a profile replaces.
    "cpu": Datasheet(0.1, 8.0, 15, 3, 1, 10, 32),
}


def presets_named_in(hardware: str) -> list[str]:
    """Return the presets that a driver's name, such as `NVIDIA A100-SXM4-40GB`, can stand for, of any memory."""
    words = re.split(r"\W+", hardware.lower())
    return [preset for preset in DATASHEETS if preset.partition("-")[0] in words]
