"""Says which constants price a cluster's device."""

from dataclasses import replace
from typing import Literal

from realplan.planner.cost.hardware import fitted, fitted_kernels
from realplan.planner.cost.hardware.constants import Fp8Kernels, Preset
from realplan.planner.spec.cluster import Cluster

Basis = Literal["profiled", "calibrated", "datasheet"]

_CALIBRATED = {name: name for name in (*fitted.PRESETS, *fitted_kernels.PRESETS, "h20")} | {"a100-40gb": "a100"}
# The others take the shares of a like chip, or else the A100's, which its power limit holds back least. That suits the
# GeForce cards, whose tensor cores run at half the rate of their chips' other cards.
_LIKE_CHIP = {"h800": "h100", "mi300x": "h100", "l4": "l40s"}

# The best GEMM in mag-/gpu_benchmark reaches 58% of the MI300X's datasheet, and 80% of the H100's.
_MI300X_OVER_H100 = 0.72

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
    presets = fitted.PRESETS | fitted_kernels.PRESETS
    # A job's own device is only its figures, even under a preset's name.
    if not isinstance(name := cluster.device, str):
        return presets["a100"]
    if name == "h20":
        # Nothing public times a trainer's attention on it. The A100, too, is held back by its tensor cores alone.
        trainers = presets["a100"].training_attention_share
        return replace(presets["h200"], **_H20_ARITHMETIC, training_attention_share=trainers)
    preset = presets[(_CALIBRATED | _LIKE_CHIP).get(name, "a100")]
    if name == "mi300x":
        return replace(preset, sustained_share=preset.sustained_share * _MI300X_OVER_H100)
    return preset.with_links_of(presets["rtx-pro-6000"]) if cluster.is_pcie_card else preset


def fp8_kernels_of(cluster: Cluster) -> Fp8Kernels:
    """Return how FP8 weights are multiplied on this device, which must have tensor cores for them."""
    sheet = cluster.datasheet
    assert sheet.fp8_tflops
    name = _LIKE_CHIP.get(cluster.device, cluster.device) if isinstance(cluster.device, str) else "h100"
    # Only their tensor cores hold back the remaining GPUs, as they do the RTX PRO 6000.
    fit = fitted_kernels.FP8.get(name, fitted_kernels.FP8["rtx-pro-6000"])
    most = sheet.fp8_tflops / sheet.tflops
    return replace(fit, matmul_speedup=min(fit.matmul_speedup, most), experts_speedup=min(fit.experts_speedup, most))


def preset_basis(cluster: Cluster) -> Basis:
    return "calibrated" if isinstance(cluster.device, str) and cluster.device in _CALIBRATED else "datasheet"
