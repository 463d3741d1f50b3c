"""Does SmolLM2-135M-Instruct learn the sums of `learning.py` as well with partial rollouts as without?

Run it as `python -m benchmarks.learning_partial`. Each run takes one core, and leaves its result in the folder, so a
second call makes only the runs that are missing. It exits with 1 unless all of these hold with partial rollouts:

- the mean held-out reward of the seeds is at most `MOST_SHORTFALL` below the one without;
- every seed gains at least `TARGET_GAIN` over the untrained model;
- at least `LEAST_SPANNING` of the trained responses were drawn by more than one version of the weights.
"""

import argparse
import json
import logging
import os
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import realplan
from benchmarks.comparison import markdown
from benchmarks.learning import TARGET_GAIN, plan_of, write_data

SEEDS, STEPS, LEARNING_RATE = (0, 1, 2), 20, 2e-5
# Of at most 16. The shortest usual answer, "7 plus 3 equals 10.", takes 10 with its end.
PARTIAL_ROLLOUT_TOKENS = 8
MOST_SHORTFALL, LEAST_SPANNING = 0.05, 0.5

Result = dict[str, float]


def result_of(folder: Path, name: str, **training: Any) -> Result:
    """Return what a run on one device ends with, and make the run if the folder lacks it."""
    if not (file := folder / f"{name}.json").exists():
        job = plan_of(folder, STEPS, LEARNING_RATE)["job"]
        job["cluster"]["devices_per_node"] = 1
        job["training"] |= training
        job["validation"] = {"data": job["validation"]["data"], "samples_per_prompt": 2}
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            run = Path(scratch, "run")
            history = realplan.run({"job": job, "calls": {"default": {"devices": 0}}}, out=run)
            rollouts = [json.loads(line) for line in (run / "rollouts.jsonl").read_text().splitlines()]
        file.write_text(json.dumps({"history": history, "rollouts": rollouts}))
    saved = json.loads(file.read_text())
    return {
        "reward": saved["history"][-1]["val/score/mean"],
        "spanning": fmean(len(set(line.get("versions", ()))) > 1 for line in saved["rollouts"]),
        "stale": fmean(line.get("rollout/stale_token_share", 0) for line in saved["history"]),
        "oldest": max(line.get("rollout/age/max", 0) for line in saved["history"]),
    }


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("realplan").setLevel(logging.INFO)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default="runs/learning-partial")
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    write_data(folder)
    # A worker has a thread for each core that it may use, and the count of threads changes the rounding.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    whole = [result_of(folder, f"whole-{seed}", seed=seed) for seed in SEEDS]
    partial = [
        result_of(folder, f"partial-{seed}", seed=seed, partial_rollout_tokens=PARTIAL_ROLLOUT_TOKENS) for seed in SEEDS
    ]
    before = result_of(folder, "untrained", steps=1, learning_rate=0)["reward"]

    header = "Seed", "Without", "With", "Responses that span versions", "Stale tokens", "Oldest age"
    rows = [
        (seed, f"{a['reward']:.2f}", f"{b['reward']:.2f}", f"{b['spanning']:.0%}", f"{b['stale']:.0%}", b["oldest"])
        for seed, a, b in zip(SEEDS, whole, partial, strict=True)
    ]
    print(markdown(header, rows))
    without, with_them = (fmean(result["reward"] for result in results) for results in (whole, partial))
    met = (
        with_them >= without - MOST_SHORTFALL
        and all(result["reward"] >= before + TARGET_GAIN for result in partial)
        and fmean(result["spanning"] for result in partial) >= LEAST_SPANNING
    )
    verdict = "met" if met else "MISSED"
    print(f"Held-out reward: {before:.3f} untrained, {without:.3f} without, {with_them:.3f} with; target {verdict}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
