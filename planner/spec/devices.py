"""Lists the datasheet figures of the devices that a job can name, and knows them by their drivers' names."""

import re
from dataclasses import dataclass

_LEAST_NVLINK_GBYTE_S = 100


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
    # Dense too, and None without FP8 tensor cores.
    fp8_tflops: float | None = None
    # The devices of the usual node, and the nodes of a rack whose devices all share one NVLink switch.
    node_devices: int = 8
    rack_nodes: int = 1
    # Without a switch, a device has one link to each peer, and a smaller group leaves the others idle.
    peer_gbyte_s: float | None = None

    @property
    def has_only_pcie(self) -> bool:
        return self.intra_node_gbyte_s < _LEAST_NVLINK_GBYTE_S


DATASHEETS = {
    "a100": Datasheet(312, 79.1, 2039, 300, 25, 32, 1024),
    "a100-40gb": Datasheet(312, 39.3, 1555, 300, 25, 32, 1024),
    "a800": Datasheet(312, 79.1, 2039, 200, 25, 32, 1024),
    "h100": Datasheet(989.5, 79.1, 3350, 450, 50, 64, 2048, fp8_tflops=1979),
    "h800": Datasheet(989.5, 79.1, 3350, 200, 50, 64, 2048, fp8_tflops=1979),
    "h20": Datasheet(148, 95.0, 4000, 450, 25, 64, 2048, fp8_tflops=296),
    "h200": Datasheet(989.5, 139.0, 4800, 450, 50, 64, 2048, fp8_tflops=1979),
    "b200": Datasheet(2250, 178.0, 8000, 900, 50, 64, 2048, fp8_tflops=4500),
    "b300": Datasheet(2250, 267.5, 7750, 900, 100, 64, 2048, fp8_tflops=4500),
    # Two GPUs share the 450 GB/s of NVLink-C2C to a Grace CPU, and its 480 GB.
    "gb200": Datasheet(2500, 184.0, 8000, 900, 50, 225, 880, fp8_tflops=5000, node_devices=4, rack_nodes=18),
    "gb300": Datasheet(2500, 276.5, 8000, 900, 100, 225, 880, fp8_tflops=5000, node_devices=4, rack_nodes=18),
    "mi300x": Datasheet(1307.4, 191.0, 5300, 448, 50, 64, 2048, fp8_tflops=2614.9, peer_gbyte_s=64),
    "l40s": Datasheet(362, 44.3, 864, 32, 12.5, 32, 512, fp8_tflops=733),
    "l4": Datasheet(121, 21.9, 300, 32, 1.5, 32, 384, fp8_tflops=242),
    "a6000": Datasheet(154.8, 47.4, 768, 32, 1.5, 32, 512),
    # The Server Edition. The others have the same memory.
    "rtx-pro-6000": Datasheet(467.8, 94.9, 1597, 64, 25, 64, 1024, fp8_tflops=935.6),
    # GeForce cards reach their advertised rates only if they sum in 16 bits. These are for sums in fp32.
    "rtx4090": Datasheet(165.2, 23.5, 1008, 32, 1.5, 32, 256, fp8_tflops=330.3),
    "rtx5090": Datasheet(209.5, 31.3, 1792, 64, 1.5, 64, 256, fp8_tflops=419),
    # No datasheet describes "a process on some CPU". These are round figures for one core, which a profile replaces.
    "cpu": Datasheet(0.1, 8.0, 15, 3, 1, 10, 32),
}

# Words of a driver's name that tell no two devices apart. `PCIe`, `NVL`, `Laptop` and `Max-Q` do.
_FILLER = re.compile(
    r"nvidia|geforce|amd|instinct|rtx|blackwell|server|workstation|edition|sxm\d?|hbm\de?|oam|vf|ac|nvl72"
)
_MEMORY = re.compile(r"(\d+)gb?")


def preset_called(name: str) -> str | None:
    """Return the preset that is exactly this device, however it is spelled, as in `NVIDIA GeForce RTX 4090`."""
    words = _words(name)
    sizes = [int(size[1]) for word in words if (size := _MEMORY.fullmatch(word))]
    for preset, sheet in DATASHEETS.items():
        has_its_memory = all(0.88 * size < sheet.memory_gib < 1.1 * size for size in sizes)
        if has_its_memory and _model(words) == _model(_words(preset)):
            return preset
    return None


def presets_named_in(hardware: str) -> list[str]:
    """Return the presets that a driver's name, such as `NVIDIA A100-SXM4-40GB`, can stand for, of any memory."""
    words = set(_words(hardware))
    return [preset for preset in DATASHEETS if _model(_words(preset)) <= words]


def _words(name: str) -> list[str]:
    """Split a name, whether or not it has spaces after `RTX` and `PRO`."""
    return re.findall(r"rtx|pro(?=\d)|[a-z0-9]+", name.lower())


def _model(words: list[str]) -> set[str]:
    return {word for word in words if not _FILLER.fullmatch(word) and not _MEMORY.fullmatch(word)}
