"""Each fusion, and asynchrony, measured on two CPU devices against the same placement without it.

Run it as `python -m benchmarks.cpu_options` on an idle machine. It exits with 1 if an option is not faster, or if a
step is not predicted within 20%.
"""

import logging
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import realplan
from benchmarks.cpu_plans import BOTH, FIRST, MODEL, SECOND, small_job, train
from realplan.runtime.launch.workers import LocalWorkers
from realplan.runtime.worker_api import WorkerApi

MOST_ERROR = 0.2
# The two plans of a case take turns, with a new seed in each round. A run's first step includes loading, and its last
# has no later batch to generate.
ROUNDS, STEPS, TIMED = 3, 6, slice(1, -1)
# A random model draws its tokens about evenly, so one stop token in this many gives geometric lengths of that mean.
MEAN_RESPONSE, LONGEST_RESPONSE = 24, 160


class Case(NamedTuple):
    job: dict[str, Any]
    calls: dict[str, Any]
    job_with: dict[str, Any]
    calls_with: dict[str, Any]


def cases(folder: Path) -> dict[str, Case]:
    job = small_job(folder) | {"training": {"steps": STEPS, "learning_rate": 0.0}}
    staying = 1 - 1 / MEAN_RESPONSE
    lengths = (min(LONGEST_RESPONSE, length) for length in range(1, 400) for _ in range(round(1e4 * staying**length)))
    (folder / "lengths.txt").write_text("".join(f"{length}\n" for length in lengths))
    long_tailed = job | {
        "lengths": job["lengths"] | {"response": {"file": str(folder / "lengths.txt"), "max": LONGEST_RESPONSE}},
        "sampling": {"stop": list(range(0, MODEL["vocab_size"], MEAN_RESPONSE))},
    }
    beside = {"default": SECOND, "actor_generate": BOTH, "actor_train": FIRST}
    pipeline = BOTH | {"pp": 2, "micro_batch_sequences": 4}
    pipelines = {"default": BOTH, "actor_train": pipeline, "critic_train": pipeline}
    grpo = job | {"algorithm": {"name": "grpo", "kl_coef": 0}, "batch": {"prompts": 4, "samples_per_prompt": 4}}
    grpo["lengths"] = job["lengths"] | {"response": 40}
    return {
        "The tail moved": Case(long_tailed, beside, {}, {"actor_generate": BOTH | {"tail": FIRST | {"samples": 4}}}),
        "Trainers fused": Case(job, pipelines, {}, {"critic_train": pipeline | {"fuse_with": "actor_train"}}),
        "One step stale": Case(
            grpo, {"default": SECOND, "actor_generate": FIRST}, {"training": job["training"] | {"staleness": 1}}, {}
        ),
    }


def compare(workers: LocalWorkers, name: str, case: Case, profile: Path) -> bool:
    steps_s: list[list[float]] = [[], []]
    sources = [
        {"job": case.job, "calls": case.calls},
        {"job": case.job | case.job_with, "calls": case.calls | case.calls_with},
    ]
    for seed in range(ROUNDS):
        plans = [realplan.load_plan(source, [f"training.seed={seed}"], profile) for source in sources]
        for plan, own in zip(plans, steps_s, strict=True):
            own += [line["timing_s/step"] for line in train(workers, plan, STEPS)[TIMED]]
    measured_s, predicted_s = [fmean(own) for own in steps_s], [plan.predict().step_s for plan in plans]
    errors = [predicted / measured - 1 for predicted, measured in zip(predicted_s, measured_s, strict=True)]
    met = measured_s[1] < measured_s[0] and max(map(abs, errors)) <= MOST_ERROR
    times = (f"{measured:.2f} s ({error:+.0%})" for measured, error in zip(measured_s, errors, strict=True))
    gains = (f"{before_s / after_s:.2f}x" for before_s, after_s in (measured_s, predicted_s))
    print("|", " | ".join([name, *times, *gains, "met" if met else "MISSED"]), "|", flush=True)
    return met


def main() -> None:
    logging.getLogger("realplan").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        all_cases, profile = cases(folder), folder / "profile.json"
        realplan.profile(all_cases["The tail moved"].job, out=profile)  # That job has the longest sequences.
        print(
            "| Option | Measured without (error of the prediction) | With | Measured gain | Predicted gain | Target |"
        )
        (folder / "logs").mkdir()
        with LocalWorkers(2, True, folder / "logs", [WorkerApi.module()]) as workers:
            results = [compare(workers, name, case, profile) for name, case in all_cases.items()]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
