"""The search on reference jobs: the whole command's time and memory, its plan, its proof, and its rate on one core.

Run it as `python -m benchmarks.search JOBS`, where JOBS is a folder such as plans/. It exits with 1 on a miss.
"""

import argparse
import json
import logging
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import realplan
from realplan.planner.report.search_summary import LEAST_FUSION_GAIN
from realplan.planner.search.baselines import BASELINES

SEEDS = range(5)
# For up to this many devices: seconds of the whole command, the proved gap, and GiB.
TARGETS = {256: (5, 0.02, 1), 1024: (15, 0.05, 1), 10_240: (120, float("inf"), 4)}
# Further cases: the largest cluster, and the keys that make generation dearest to price.
VARIANTS = {
    "ppo-405b-1024": ["cluster.nodes=1280"],
    "grpo-7b-64-reasoning": ["training.partial_rollout_tokens=4096", "speculation.acceptance=0.5"],
}
RATE_PROPOSALS, LEAST_RATE = 2_000_000, 1_000_000
FIRST_SEARCH_S = 30
PEER_JOBS, LEAST_RATIO = ("ppo-32b-64", "ppo-70b-128"), 100


@dataclass(frozen=True)
class Outcome:
    report: dict[str, Any]
    wall_s: float
    cpu_s: float
    peak_gib: float


def search(*arguments: object, cores: int = 2, cache: str | None = None) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "out").open("w+") as out:
        command = [sys.executable, "-m", "realplan", "search", "--json", "--out", f"{scratch}/plan.yaml", *arguments]
        allowed, started = sorted(os.sched_getaffinity(0))[:cores], time.monotonic()
        process = subprocess.Popen(
            [*map(str, command)],
            stdout=out,
            stderr=subprocess.DEVNULL,
            env=os.environ | ({"NUMBA_CACHE_DIR": cache} if cache else {}),
            preexec_fn=lambda: os.sched_setaffinity(0, allowed),
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"failed: {' '.join(map(str, command))}")
        out.seek(0)
        wall_s, cpu_s = time.monotonic() - started, usage.ru_utime + usage.ru_stime
        return Outcome(json.load(out), wall_s, cpu_s, usage.ru_maxrss / 2**20)


def _whole(report: dict[str, Any]) -> dict[str, Any]:
    return report["unfused"] or report


def best_of_all_pairs_s(path: Path, overrides: list[str]) -> float:
    """Find the best fused plan, with the two trainers in every pair of layouts whose degrees are powers of two."""
    if len(realplan.load_job(path, overrides).dataflow.trainers) < 2:
        return math.inf
    plan = realplan.search(realplan.load_job(path, [*overrides, "pin.critic_train.fuse_with=actor_train"]))
    apart, times_s = plan.with_call("critic_train", fuse_with=None), [plan.predict().step_s]
    for first, second in product([{"tp": 2**tp, "pp": 2**pp} for tp in range(4) for pp in range(1, 7)], repeat=2):
        with suppress(realplan.InputError):
            pair = apart.with_call("actor_train", **first).with_call("critic_train", fuse_with="actor_train", **second)
            times_s += [pair.predict().step_s] * pair.predict().leaves_margin
    return min(times_s)


def measure(path: Path, overrides: list[str], long_proposals: int) -> tuple[str, str, bool]:
    """Return a row of each table, and whether the targets are met."""
    arguments = [path, *(word for override in overrides for word in ("--set", override))]
    devices = realplan.load_job(path, overrides).cluster.devices
    most_s, most_gap, most_gib = next(targets for size, targets in TARGETS.items() if devices <= size)
    search(*arguments, "--proposals", 1)  # Warms numba's cache for this dataflow.
    runs = [search(*arguments, "--seed", seed) for seed in SEEDS]
    one_core = search(*arguments, "--proposals", RATE_PROPOSALS, cores=1).report
    reports = [*(run.report for run in runs), one_core]
    worst_s = max(run.report["step_s"] for run in runs)
    # Whole calls are judged by their bound. That for fused plans is too loose to judge by, so those are enumerated.
    best_s, basis = max(_whole(report)["lower_bound_s"] for report in reports), "bound"
    if max(_whole(run.report)["step_s"] for run in runs) > 1.01 * best_s:
        long = search(*arguments, "--proposals", long_proposals, "--seed", 99).report
        best_s, basis = min(_whole(report)["step_s"] for report in (*reports, long)), "long search"
    # In a process of its own, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1) as apart:
        fused_s = apart.submit(best_of_all_pairs_s, path, overrides).result()
    fused_s = min(fused_s, *(report["step_s"] for report in reports))
    if fused_s < (1 - LEAST_FUSION_GAIN) * min(_whole(report)["step_s"] for report in reports):
        best_s, basis = min((best_s, basis), (fused_s, "best known"))
    whole_gap, gap = (
        max(own["step_s"] / own["lower_bound_s"] - 1 for own in (kind(run.report) for run in runs))
        for kind in (_whole, dict)
    )
    wall_s, peak_gib = max(run.wall_s for run in runs), max(run.peak_gib for run in runs)
    rate = one_core["plans_evaluated"] / one_core["search_s"]
    beats = all(
        run.report["step_s"] <= (run.report["baselines"][name] or float("inf")) * (1 + 1e-8)
        for run in runs
        for name in ("symmetric", "realhf", "hybridflow")
    )
    checks = {"time": wall_s <= most_s, "plan": worst_s <= 1.01 * best_s, "gap": gap <= most_gap}
    checks |= {"memory": peak_gib <= most_gib, "rate": rate >= LEAST_RATE, "baselines": beats}
    missed = ", ".join(name for name, holds in checks.items() if not holds)
    name, first = " ".join([path.stem, *overrides]), runs[0].report
    margin_cost = first["margin"]["step_s"] / first["margin"]["step_without_s"] - 1 if first["margin"] else 0
    gains = [f"{time_s / first['step_s']:.2f}" if time_s else "no fit" for time_s in first["baselines"].values()]
    return (
        f"| {name} | {devices:,} | {wall_s:.1f} s | {max(run.cpu_s for run in runs):.1f} s | "
        f"{worst_s / best_s - 1:.2%} ({basis}) | {margin_cost:.2%} | {whole_gap:.2%} | {gap:.2%} | "
        f"{peak_gib:.2f} GiB | {rate / 1e6:.2f} M | {f'MISSED: {missed}' if missed else 'met'} |",
        f"| {name} | {first['step_s']:.1f} s | {' | '.join(gains)} |",
        not missed,
    )


def beside_peer(path: Path, peer: str) -> bool:
    """`peer` takes a job's path, searches it on one core, and prints its plans a second."""
    ours = search(path, "--proposals", RATE_PROPOSALS, cores=1).report
    rate, theirs = (
        ours["plans_evaluated"] / ours["search_s"],
        float(subprocess.check_output([*shlex.split(peer), path])),
    )
    print(f"{path.stem}: {rate:,.0f} plans a second against the peer's {theirs:,.0f}: {rate / theirs:,.0f}x")
    return rate >= LEAST_RATIO * theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=Path, help="a folder of jobs")
    parser.add_argument("--only", default="*", help="a pattern for the jobs' names")
    parser.add_argument("--long-proposals", type=int, default=40_000_000, help="for the best known plan, if unproved")
    parser.add_argument("--peer", help="a command that times another search, built elsewhere; see docs/benchmarks.md")
    arguments = parser.parse_args()
    logging.getLogger("realplan").setLevel(logging.ERROR)
    cases: list[tuple[Path, list[str]]] = [(path, []) for path in sorted(arguments.jobs.glob(f"{arguments.only}.yaml"))]
    if not cases:
        sys.exit(f"{arguments.jobs} holds no such jobs")
    cases += [(path, VARIANTS[path.stem]) for path, _ in cases if path.stem in VARIANTS]

    print(
        "| Job | Devices | Slowest command | CPU time | Worst plan, above best | The margin's cost "
        "| Proved gap, whole calls | With fusion | Memory | Plans a second | Targets |"
    )
    results = []
    for path, overrides in cases:
        results.append(measure(path, overrides, arguments.long_proposals))
        print(results[-1][0], flush=True)
    print(f"\n| Job | Predicted step | {' | '.join(BASELINES)} |", *(row for _, row, _ in results), sep="\n")
    ahead = [beside_peer(path, arguments.peer) for path, _ in cases if arguments.peer and path.stem in PEER_JOBS]
    first = next((path for path, _ in cases if path.stem == PEER_JOBS[-1]), cases[0][0])
    with tempfile.TemporaryDirectory() as empty_cache:
        first_s = search(first, cache=empty_cache).wall_s
    print(f"\nThe first search after installing, of {first.stem}: {first_s:.1f} s (target {FIRST_SEARCH_S} s)")
    sys.exit(0 if first_s < FIRST_SEARCH_S and all(ahead) and all(met for *_, met in results) else 1)


if __name__ == "__main__":
    main()
