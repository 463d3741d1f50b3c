"""How far the search's plans lie above its bound on random jobs, and whether a plan edited by hand ever passes it.

Run it as `python -m benchmarks.bound`. It exits with 1 if one does. With `--levers`, the jobs have long tails, and
partial rollouts, dynamic sampling or drafts.
"""

import argparse
import logging
import sys
from contextlib import suppress
from typing import Any

import numpy as np

import realplan
from tests.planner.search.random_jobs import improved_by_hand

MODELS = ("qwen2.5-1.5b", "llama-3-8b", "qwen2.5-14b", "qwen2.5-32b", "qwen3-30b-a3b", "llama-3-70b")
HAND_EDITS = 60
ROWS = ("The margin's cost", "Gap of whole calls, without the margin", "Gap of whole calls", "Gap with fusion")


def random_job(rng: np.random.Generator, has_levers: bool) -> dict[str, Any]:
    def pick(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    algorithm, cap = pick("ppo", "ppo", "grpo", "remax"), pick(1024, 4096, 16_384)
    job = {
        "algorithm": algorithm,
        "models": {"actor": pick(*MODELS)},
        "cluster": {"device": pick("a100", "h100", "h200"), "nodes": pick(1, 2, 4, 8), "devices_per_node": 8},
        "batch": {"prompts": pick(64, 256, 1024), "minibatches": pick(1, 4)}
        | ({"samples_per_prompt": 8} if algorithm == "grpo" else {}),
        "lengths": {"prompt": pick(256, 1024), "response": pick(cap, {"mean": cap // 4, "max": cap})},
    }
    if not has_levers:
        return job
    limit, filters = pick(None, cap // 8, cap // 2), pick(False, True)
    return job | {
        "algorithm": {"name": "grpo", "dynamic_sampling": True} if filters else pick("ppo", "grpo"),
        "batch": job["batch"] | {"samples_per_prompt": 4},
        "lengths": job["lengths"] | {"response": {"mean": cap // 8, "max": cap}},
        "training": {"partial_rollout_tokens": limit},
        "speculation": {"acceptance": pick(0.3, 0.7)} if pick(False, True) or not (limit or filters) else None,
    }


def gaps_of(plan: realplan.Plan, rng: np.random.Generator) -> tuple[float, ...]:
    """Return a value for each of the `ROWS`, and how far above the bound the plan's best edit lies."""
    assert plan.search, "a searched plan has one"
    assert plan.search.margin, "a job has one by default"
    step_s, bound_s = plan.predict().step_s, plan.search.lower_bound_s
    (whole_s, whole_bound_s), filled_s = plan.search.unfused or (step_s, bound_s), plan.search.margin.step_without_s
    edited_s = min([step_s, *(each.predict().step_s for each in improved_by_hand(plan, rng, HAND_EDITS))])
    ratios = whole_s / filled_s, filled_s / whole_bound_s, whole_s / whole_bound_s, step_s / bound_s, edited_s / bound_s
    return tuple(ratio - 1 for ratio in ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=60, help="how many to draw; those that do not fit are left out")
    parser.add_argument("--levers", action="store_true", help="give each job a lever against the long tail")
    logging.getLogger("realplan").setLevel(logging.ERROR)
    arguments, gaps = parser.parse_args(), []
    for seed in range(arguments.jobs):
        rng = np.random.default_rng(seed)
        with suppress(realplan.DoesNotFitError):
            gaps.append(gaps_of(realplan.search(random_job(rng, arguments.levers)), rng))
    *rows, edited = np.array(gaps).T
    print(f"| Of {len(gaps)} jobs | Median | Nine in ten | Largest |\n|---|---|---|---|")
    for name, values in zip(ROWS, rows, strict=True):
        print(f"| {name} | {' | '.join(f'{gap:.1%}' for gap in np.quantile(values, [0.5, 0.9, 1]))} |")
    gains = (1 + rows[-1]) / (1 + edited) - 1
    print(f"\n{HAND_EDITS} random edits beat the plan of {np.sum(gains > 1e-9)} jobs, by {gains.max():.1%} at most.")
    print(f"They passed the bound on {np.sum(edited < -1e-9)}.")
    sys.exit(int(np.any(edited < -1e-9)))


if __name__ == "__main__":
    main()
