"""Rehearses the searched plans and a model of each newer family, and prints each peak beside its prediction.

python -m benchmarks.rehearsal [PLAN or MODEL ...] [--calls]
"""

import argparse
import time
from pathlib import Path

import realplan

SEARCHED = Path(__file__).parents[1] / "plans" / "searched"
LEAST_SHARE = 0.9
# The nodes on which each model's GRPO job is searched. The plans already have Llama, Qwen and Qwen3.5 with experts.
NODES = {"gemma-3-27b": 2, "glm-4.5-air": 4, "qwen3.5-27b": 2, "qwen3-next-80b-a3b": 4}


def plan_of(name: str) -> realplan.Plan:
    if name not in NODES:
        return realplan.load_plan(name)
    job = {
        "algorithm": "grpo",
        "models": {"actor": name, "reward": "unused.py:reward"},
        "cluster": {"device": "h200", "nodes": NODES[name], "devices_per_node": 8},
        "batch": {"prompts": 128, "samples_per_prompt": 8, "minibatches": 2},
        "lengths": {"prompt": {"mean": 300, "max": 1024}, "response": {"mean": 3000, "max": 7168}},
    }
    return realplan.search(realplan.load_job(job), proposals=200_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plans", nargs="*", default=[*sorted(map(str, SEARCHED.glob("*.yaml"))), *NODES])
    parser.add_argument("--calls", action="store_true", help="also print each call's peak")
    arguments, misses = parser.parse_args(), []
    print("| plan | ranks played | rehearsed GiB | predicted GiB | share | seconds |\n|---|---|---|---|---|---|")
    for given in arguments.plans:
        name, plan = Path(given).name.removesuffix(".yaml"), plan_of(given)
        start_s = time.perf_counter()
        found = realplan.rehearse(plan).to_dict()
        share = print_row(name, len(found["ranks"]), found, f"{time.perf_counter() - start_s:.0f}")
        misses += [] if LEAST_SHARE <= share <= 1 else [name]
        for label, call in found["calls"].items() if arguments.calls else ():
            print_row(f"  {label}", "", call, "")
    if misses:
        raise SystemExit(f"not between {LEAST_SHARE:.0%} and 100% of the prediction: {', '.join(misses)}")


def print_row(name, ranks, peaks, seconds):
    rehearsed, predicted = peaks["peak_tensor_gib"], peaks["predicted_peak_tensor_gib"]
    share = rehearsed / predicted
    print(f"| {name} | {ranks} | {rehearsed:.2f} | {predicted:.2f} | {share:.1%} | {seconds} |", flush=True)
    return share


if __name__ == "__main__":
    main()
