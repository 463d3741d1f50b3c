"""The cost model's error on public GPU measurements and on our own runtime, through the public `predict()`.

Run it as `python -m benchmarks.accuracy MEASUREMENTS`. It exits with 1 if a target is missed.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import realplan
from benchmarks import measurements

LARGEST_JUDGED_NEMO = ("LLAMA3.1_8B", "Qwen3-30B3A", "Qwen3-32B")


@dataclass(frozen=True)
class Comparison:
    title: str
    predicted: list[float]
    measured: list[float]
    median_target: float = np.inf
    p90_target: float = np.inf
    unit: str = "s"
    note: str = ""
    note_holds: bool = True

    def error(self, quantile: float) -> float:
        return float(np.quantile(np.abs(np.divide(self.predicted, self.measured) - 1), quantile))

    @property
    def is_met(self) -> bool:
        return self.error(0.5) <= self.median_target and self.error(0.9) <= self.p90_target and self.note_holds

    def __str__(self) -> str:
        targets = " / ".join(f"{target:.0%}" for target in (self.median_target, self.p90_target) if target < np.inf)
        verdict = f"{targets}: {'met' if self.is_met else 'MISSED'}" if targets else "none"
        cells = (self.title, len(self.measured), f"{self.error(0.5):.1%}", f"{self.error(0.9):.1%}", verdict, self.note)
        return "| " + " | ".join(map(str, cells)) + " |"


def steps(title: str, cases: list[measurements.Case], *targets: float) -> Comparison:
    predictions = [realplan.load_plan(case.plan).predict() for case in cases]
    refused = sum(not prediction.fits for prediction in predictions)
    note = f"{refused} that ran are predicted not to fit" if refused else ""
    return Comparison(title, [p.step_s for p in predictions], [case.step_s for case in cases], *targets, note=note)


def memory(cases: list[measurements.Case]) -> Comparison:
    predictions = [realplan.load_plan(case.plan).predict() for case in cases]
    allocated = [case.row["peak_allocated_gib"] for case in cases]
    margin = min(p.peak_memory_gib / gib for p, gib in zip(predictions, allocated, strict=True))
    note = f"`peak_memory_gib` is at least {margin:.2f}x the allocation"
    tensors = [prediction.peak_tensor_gib for prediction in predictions]
    return Comparison("Peak tensors, B200 (SimuMax)", tensors, allocated, 0.05, np.inf, "GiB", note, margin >= 1)


def public(folder: Path) -> list[Comparison]:
    simumax, nemo = list(measurements.simumax(folder)), list(measurements.nemo(folder))
    judged = [case for case in nemo if case.row["model"] in LARGEST_JUDGED_NEMO]
    return [
        steps("Megatron, B200 (SimuMax)", simumax, 0.08, 0.2),
        steps("Megatron, A100 (Korthikanti)", list(measurements.korthikanti(folder)), 0.08, 0.2),
        steps("nanotron, one node of H100", list(measurements.nanotron(folder)), 0.08, 0.2),
        memory(simumax),
        steps("FSDP, A100 and H100 (MosaicML)", list(measurements.mosaic(folder)), 0.1),
        steps("vLLM, H100 (Argonne)", list(measurements.argonne(folder)), 0.08, 0.2),
        steps("vLLM, A100 (Argonne), not fitted", list(measurements.argonne(folder, "A100"))),
        steps("GRPO to 32B (NeMo RL), not fitted", judged, 0.25),
        steps("GRPO above 32B (NeMo RL), not fitted", [case for case in nemo if case not in judged]),
    ]


def own_runtime(job: Path | None) -> list[Comparison]:
    from benchmarks.cpu_plans import measure_plans

    results = measure_plans(job)
    predicted_s, measured_s = [r.predicted.step_s for r in results], [r.step_s for r in results]
    regret = measured_s[int(np.argmin(predicted_s))] / min(measured_s) - 1
    note = f"the plan predicted best is {regret:.1%} above the measured best (target 5%)"
    tensors = [r.predicted.peak_tensor_gib for r in results], [r.peak_tensor_gib for r in results]
    return [
        Comparison(
            "Our runtime, 2 CPU devices: step", predicted_s, measured_s, 0.15, np.inf, "s", note, regret <= 0.05
        ),
        Comparison("Our runtime, 2 CPU devices: tensors", *tensors, 0.1, np.inf, "GiB"),
    ]


def draw(comparisons: list[Comparison], path: Path) -> None:
    rows = -(-len(comparisons) // 4)
    figure = Figure(figsize=(13, 3.2 * rows), layout="constrained")
    for index, comparison in enumerate(comparisons):
        axes, values = figure.add_subplot(rows, 4, index + 1), comparison.predicted + comparison.measured
        ends = np.array([min(values) / 1.3, max(values) * 1.3])
        axes.fill_between(ends, 0.8 * ends, 1.2 * ends, color="0.88", label="within 20%")
        axes.plot(ends, ends, color="0.5", linewidth=0.7)
        axes.loglog(comparison.measured, comparison.predicted, ".", color="#0072b2")
        axes.set(xlabel=f"measured ({comparison.unit})", ylabel=f"predicted ({comparison.unit})", xlim=ends, ylim=ends)
        axes.set_title(comparison.title, fontsize=10)
        for axis in (axes.xaxis, axes.yaxis):
            ticks = [float(f"{tick:.2g}") for tick in np.geomspace(min(values), max(values), 4)]
            axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
            axis.set_ticks([], minor=True)
    figure.axes[0].legend()
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, help="the folder of public measurements")
    parser.add_argument("--figure", type=Path, default=Path("docs/accuracy.png"))
    parser.add_argument("--no-cpu", action="store_true", help="skip our own runtime, which takes minutes on idle cores")
    parser.add_argument("--cpu-job", type=Path, help="a PPO job on two CPU devices, in place of a small random model's")
    arguments = parser.parse_args()
    comparisons = public(arguments.measurements) + ([] if arguments.no_cpu else own_runtime(arguments.cpu_job))
    print("| Data | Rows | Median error | 90th percentile | Targets | Also |\n|---|---|---|---|---|---|")
    print(*comparisons, sep="\n")
    draw(comparisons, arguments.figure)
    sys.exit(0 if all(comparison.is_met for comparison in comparisons) else 1)


if __name__ == "__main__":
    main()
