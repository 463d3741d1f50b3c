"""Says which constants price a cluster's device."""

from dataclasses import replace
from typing import Literal

from realplan.planner.cost.hardware import fitted
from realplan.planner.cost.hardware.constants import Preset
from realplan.planner.spec.cluster import Cluster

Basis = Literal["profiled", "calibrated", "datasheet"]

_CALIBRATED = {name: name for name in (*fitted.PRESETS, "h20")} | {"a100-40gb": "a100"}
# The others take the shares of the same chip, or else the A100's, which its power limit holds back least.
_SAME_CHIP = {"h800": "h100"}

# The H20 has the H200's memory and links around far slower tensor cores, which its kernels keep busy and its power
# limit never slows. These are read from the kernel tables of alibaba/InferSim.
_H20_ARITHMETIC = {
    "matmul_share": 0.945,
    "wave_outputs": 60_000,
    "epilogue_depth": 30,
    "attention_share": 0.88,
    "attention_ramp_tokens": 200,
    "decode_matmul_share": 0.15,
    "experts_share": 0.86,
    "sustained_share": 1.0,
}

# Round figures that only give the curves their shape. A profile sets their height.
_CPU = Preset(
    **dict.fromkeys(("kernel_s", "attention_kernel_s", "decode_kernel_s", "experts_kernel_s"), 20e-6),
    **dict.fromkeys(("matmul_share", "memory_share", "experts_share", "link_share", "all_reduce_share"), 0.8),
    **dict.fromkeys(("attention_share", "decode_memory_share", "decode_matmul_share"), 0.5),
    **dict.fromkeys(("link_latency_s", "link_hop_s", "one_shot_latency_s"), 100e-6),
    **dict.fromkeys(("wave_outputs", "epilogue_depth", "attention_ramp_tokens", "expert_padding_tokens"), 8.0),
    **dict.fromkeys(("sustained_share", "training_attention_share"), 1.0),
)


def preset_of(cluster: Cluster) -> Preset:
    if cluster.is_cpu:
        return _CPU
    name = cluster.device if isinstance(cluster.device, str) else ""
    if name == "h20":
        # Nothing public times a trainer's attention on it. The A100, too, is held back by its tensor cores alone.
        trainers = fitted.PRESETS["a100"].training_attention_share
        return replace(fitted.PRESETS["h200"], **_H20_ARITHMETIC, training_attention_share=trainers)
    return fitted.PRESETS[(_CALIBRATED | _SAME_CHIP).get(name, "a100")]


def preset_basis(cluster: Cluster) -> Basis:
    return "calibrated" if isinstance(cluster.device, str) and cluster.device in _CALIBRATED else "datasheet"
