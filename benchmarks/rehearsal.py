"""Rehearses the searched plans, and prints each one's peak of tensors beside the prediction.

python -m benchmarks.rehearsal [PLAN ...] [--calls]
"""

import argparse
import time
from pathlib import Path

import realplan

SEARCHED = Path(__file__).parents[1] / "plans" / "searched"
LEAST_SHARE = 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plans", nargs="*", type=Path, default=sorted(SEARCHED.glob("*.yaml")))
    parser.add_argument("--calls", action="store_true", help="also print each call's peak")
    arguments, misses = parser.parse_args(), []
    print("| plan | ranks played | rehearsed GiB | predicted GiB | share | seconds |\n|---|---|---|---|---|---|")
    for path in arguments.plans:
        start_s = time.perf_counter()
        found = realplan.rehearse(realplan.load_plan(path)).to_dict()
        share = print_row(path.stem, len(found["ranks"]), found, f"{time.perf_counter() - start_s:.0f}")
        misses += [] if LEAST_SHARE <= share <= 1 else [path.stem]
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
