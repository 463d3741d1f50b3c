"""The cost model's error on public GPU measurements and on our own runtime, through the public `predict()`.

Run it as `python -m benchmarks.accuracy MEASUREMENTS`. It exits with 1 if a target is missed.
"""

import argparse
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import realplan
from benchmarks import measurements
from benchmarks.comparison import HEADER, Comparison, draw, markdown
from benchmarks.lora_ratios import lora_ratios
from benchmarks.real_steps.nemo import nemo_steps
from benchmarks.real_steps.scores import real_steps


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
    simumax = list(measurements.simumax(folder))
    return [
        steps("Megatron, B200 (SimuMax)", simumax, 0.08, 0.2),
        steps("Megatron, A100 (Korthikanti)", list(measurements.korthikanti(folder)), 0.08, 0.2),
        steps("nanotron, one node of H100", list(measurements.nanotron(folder)), 0.08, 0.2),
        memory(simumax),
        steps("FSDP, A100 and H100 (MosaicML)", list(measurements.mosaic(folder)), 0.1),
        steps("vLLM, H100 (Argonne)", list(measurements.argonne(folder)), 0.08, 0.2),
        steps("vLLM, A100 (Argonne), not fitted", list(measurements.argonne(folder, "A100"))),
    ]


def prime_rl(folder: Path) -> tuple[list[Comparison], str]:
    """Return the errors of prime-rl's trainer, and a table of mixtures beside dense models with the same kernel."""
    kinds: dict[str, list[measurements.Case]] = {"dense": [], "experts": []}
    for case in measurements.prime_rl(folder):
        kinds["experts" if realplan.load_plan(case.plan).job.shapes["actor"].experts else "dense"].append(case)
    comparisons = {kind: steps(f"FSDP, {kind} (prime-rl), not fitted", cases) for kind, cases in kinds.items()}
    ratios: dict[tuple[str, ...], dict[str, list[float]]] = defaultdict(lambda: {kind: [] for kind in kinds})
    for kind, cases in kinds.items():
        for case, predicted_s in zip(cases, comparisons[kind].predicted, strict=True):
            setting = case.plan["job"]["cluster"]["device"], case.row["attention"], case.row["seq_len"]
            ratios[setting][kind].append(predicted_s / case.step_s)
    rows = (
        [*setting, *(f"{np.median(own):.2f} ({len(own)})" if own else "" for own in by_kind.values())]
        for setting, by_kind in sorted(ratios.items())
    )
    return list(comparisons.values()), markdown(["Predicted / measured (rows)", "Attention", "Tokens", *kinds], rows)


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, help="the folder of public measurements")
    parser.add_argument("--figure", type=Path, default=Path("docs/accuracy.png"))
    parser.add_argument("--no-cpu", action="store_true", help="skip our own runtime, which takes minutes on idle cores")
    parser.add_argument("--cpu-job", type=Path, help="a PPO job on two CPU devices, in place of a small random model's")
    arguments = parser.parse_args()
    scores = real_steps(arguments.measurements)
    (nemo, nemo_stages), (prime, prime_ratios) = nemo_steps(arguments.measurements), prime_rl(arguments.measurements)
    others = public(arguments.measurements) + prime + ([] if arguments.no_cpu else own_runtime(arguments.cpu_job))
    tables = [markdown(HEADER, (each.cells() for each in group)) for group in (scores.comparisons, nemo, others)]
    lora, is_lora_met = lora_ratios(arguments.measurements)
    print(tables[0], *scores.tables, tables[1], nemo_stages, tables[2], prime_ratios, lora, sep="\n\n")
    comparisons = scores.comparisons + nemo + others
    draw([comparison for comparison in comparisons if len(comparison.measured) > 1], arguments.figure)
    sys.exit(0 if scores.are_rankings_met and is_lora_met and all(each.is_met for each in comparisons) else 1)


if __name__ == "__main__":
    main()
