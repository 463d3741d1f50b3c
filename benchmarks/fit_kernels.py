"""Fits FP8 kernels, and GPUs of which only kernels are timed, and rewrites planner/cost/hardware/fitted_kernels.py."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from benchmarks import fit_presets
from benchmarks.aiconfigurator import Timings
from benchmarks.literals import write_module
from realplan.planner.cost.hardware import fitted, fitted_kernels
from realplan.planner.cost.hardware.constants import Fp8Kernels, Preset

# The version of vLLM, which is the B200's where there is a choice, and the GPU that lends what only a model shows.
GPUS = {
    "b300": ("0.19.0", "b200"),
    "gb200": ("0.19.0", "b200"),
    "gb300": ("0.19.0", "b200"),
    "rtx-pro-6000": ("0.19.0", "a100"),
    "l40s": ("0.24.0", "a100"),
}
FP8_GPUS, FP8_VLLM = ("h100", "h200", "b200", *GPUS), "0.24.0"
NCCL = "2.29.2"
WHOLE_MODEL = ("sustained_share", "training_attention_share")


def fit_gpus(checkout: Path) -> dict[str, Preset]:
    lent = {gpu: {name: getattr(fitted.PRESETS[like], name) for name in WHOLE_MODEL} for gpu, (_, like) in GPUS.items()}
    fit_presets.start(GPUS)
    tables = {gpu: Timings(checkout, gpu, vllm) for gpu, (vllm, _) in GPUS.items()}
    for gpu, timings in tables.items():
        fit_presets.fit_operators(gpu, timings.gemms(), timings.attention("context"), timings.attention("generation"))
        # The L40S's host passed 2 GB/s among 8 cards and 20 GB/s between 2, which says little of other hosts.
        if gpu != "l40s":
            fit_presets.fit_collectives(gpu, timings.collectives(NCCL))
    fit_presets.fit_experts([row for timings in tables.values() for row in timings.experts()])
    fitted.PRESETS["l40s"] = fitted.PRESETS["l40s"].with_links_of(fitted.PRESETS["rtx-pro-6000"])
    return {gpu: replace(fitted.PRESETS[gpu], **lent[gpu]) for gpu in GPUS}


def fp8_over_bf16(rows_of: Callable[[str], fit_presets.Rows], sizes: str) -> fit_presets.Table:
    """Return each shape's time in FP8 over that in bf16.

    Of scales for tensors and for blocks it takes the faster, since each has runs of shapes at many times bf16's time.
    """
    names = sizes.split()

    def times(dtype: str) -> dict[tuple[Any, ...], float]:
        return {tuple(row[name] for name in names): row["time_ms"] for row in rows_of(dtype)}

    bf16, by_tensor, by_block = map(times, ("bfloat16", "fp8", "fp8_block"))
    fastest = {
        shape: min(time_ms, by_block.get(shape, np.inf)) for shape, time_ms in by_tensor.items() if shape in bf16
    }
    return fit_presets.columns(
        dict(zip(names, shape, strict=True), ratio=time_ms / bf16[shape]) for shape, time_ms in fastest.items()
    )


def fit_fp8(checkout: Path, gpu: str) -> Fp8Kernels:
    """Fit the ratio to bf16 within one version of vLLM, which need not be that of the GPU's preset."""
    timings, bf16 = Timings(checkout, gpu, FP8_VLLM), fit_presets.kernels(gpu)
    bf16 = replace(bf16, preset=replace(bf16.preset, sustained_share=1))
    gemms = fp8_over_bf16(timings.gemms, "m n k")
    gemms = {name: each[2 * gemms["n"] * gemms["k"] >= fit_presets.BEYOND_CACHE_BYTES] for name, each in gemms.items()}
    experts = fp8_over_bf16(timings.experts, "tokens hidden expert_ffn experts top_k tp ep routing")

    def predicted_s(fp8: Fp8Kernels | None = None) -> Any:
        return np.concatenate(
            [bf16.matmul_s(gemms["m"], gemms["n"], gemms["k"], fp8), fit_presets.experts_s(bf16, experts, fp8)]
        )

    measured_s = predicted_s() * np.concatenate([gemms["ratio"], experts["ratio"]])

    def errors(logs: Any) -> Any:
        return np.log(predicted_s(Fp8Kernels(*np.exp(logs))) / measured_s)

    # FP8 is taken to be no slower than 16 bits, and the datasheets say that it is at most twice as fast.
    bounds = np.log([(1e-7, 1, 1), (1e-4, 2, 2)])
    logs = least_squares(errors, np.log([2e-6, 1.5, 1.5]), bounds=bounds, loss="soft_l1", f_scale=0.05).x
    fit_presets.report(f"{gpu} FP8 over bf16", errors(logs))
    return Fp8Kernels(*np.exp(logs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of ai-dynamo/aiconfigurator")
    checkout = parser.parse_args().checkout
    stored, common = fitted.PRESETS, fitted.COMMON
    presets = fit_gpus(checkout)
    fitted.PRESETS, fitted.COMMON = stored | presets, common
    constants = {"PRESETS": presets, "FP8": {gpu: fit_fp8(checkout, gpu) for gpu in FP8_GPUS}}
    write_module(fitted_kernels, "benchmarks/fit_kernels.py", "Fp8Kernels, Preset", constants)


if __name__ == "__main__":
    main()
