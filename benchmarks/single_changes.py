"""Whether a single change that `check` accepts beats the plan of `search --for`, on random jobs.

Run it as `python -m benchmarks.single_changes`. It exits with 1 if one gains over 1%.
"""

import argparse
import logging
import sys
import time

import realplan
from realplan.planner.frameworks.dialects.registry import DIALECTS
from tests.planner.frameworks.single_changes import accepted_changes, random_job

MOST_GAIN = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", default=list(DIALECTS))
    parser.add_argument("--jobs", type=int, default=12, help="how many to draw for each framework")
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("realplan").setLevel(logging.ERROR)
    print("| Framework | Seed | Search | Plans tried | Changes accepted | Best gain | By |\n" + "|---" * 7 + "|")
    gains = []
    for framework in arguments.frameworks:
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.jobs):
            started = time.monotonic()
            try:
                plan = realplan.search(random_job(framework, seed), framework=framework)
            except realplan.InputError as error:
                print(f"| {framework} | {seed} | refused: {error} |", flush=True)
                continue
            assert plan.search, "a searched plan has one"
            search_s, steps_s = time.monotonic() - started, dict(accepted_changes(plan, framework))
            best = min(steps_s, key=steps_s.__getitem__)
            gains.append(plan.predict().step_s / steps_s[best] - 1)
            figures = f"{search_s:.1f} s | {plan.search.plans_evaluated} | {len(steps_s)} | {gains[-1]:.2%}"
            print(f"| {framework} | {seed} | {figures} | {best if gains[-1] else ''} |", flush=True)
    print(f"\nOn {len(gains)} jobs, the best single change gains {max(gains):.2%}.")
    sys.exit(int(max(gains) > MOST_GAIN))


if __name__ == "__main__":
    main()
