"""SmolLM2-135M's generation on GSM8K, on two CPU devices, with and without drafts. Exits with 1 on a miss.

Run it as `python -m benchmarks.speculation GSM8K.jsonl` on an idle machine. Each device has one prompt's four samples,
and no prompt comes twice, so no draft is from an earlier epoch.
"""

import argparse
import json
import logging
import sys
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import realplan
from realplan.runtime.launch.workers import LocalWorkers
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.preflight import prepare
from realplan.runtime.run import train_on
from realplan.runtime.worker_api import WorkerApi
from tests import tiny

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES, GROUP, DRAFT_TOKENS = 2, 4, 4
MOST_ERROR = 0.2


class Case(NamedTuple):
    temperature: float
    longest_response: int
    least_gain: float
    # How often the two plans take turns. A small difference takes more to show.
    rounds: int


# At such a temperature every token is about as likely as any other.
CASES = {"Temperature 0.6": Case(0.6, 256, 1.25, 1), "Nothing accepted": Case(100, 48, 1 / 1.03, 4)}


class Result(NamedTuple):
    """Holds a run's steps and samples, but for the first step, in which the workers first touch their memory."""

    steps: list[dict[str, Any]]
    samples: list[dict[str, Any]]


def job_of(case: Case, data: Path, steps: int) -> dict[str, Any]:
    return {
        "algorithm": "generate",
        "models": {"actor": MODEL},
        "cluster": {"device": "cpu", "devices_per_node": DEVICES},
        "batch": {"prompts": DEVICES, "samples_per_prompt": GROUP},
        "lengths": {"prompt": 256, "response": case.longest_response},
        "data": str(data),
        "sampling": {"temperature": case.temperature},
        "training": {"steps": steps + 1, "dtype": "fp32"},
    }


def plan_of(job: dict[str, Any], draft_tokens: int, profile: Path) -> realplan.Plan:
    calls = {"actor_generate": {"devices": f"0-{DEVICES - 1}", "draft_tokens": draft_tokens}}
    return realplan.load_plan({"job": job, "calls": calls}, profile=profile)


def generate(workers: LocalWorkers, plan: realplan.Plan) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "run"))
        train_on(workers, plan, prepare(plan, folder.actor_draft), folder, None)
        folder.release()
        files = (tiny.read_lines(folder.path / name) for name in ("metrics.jsonl", "rollouts.jsonl"))
        return Result(*([line for line in lines if line["step"] > 1] for lines in files))


def step_s(results: list[Result]) -> float:
    """Return a step's mean time. Every round does the same work, so a step counts with its fastest."""
    steps = list(zip(*(result.steps for result in results), strict=True))
    return sum(min(line["timing_s/gen"] for line in rounds) for rounds in steps) / len(steps)


def as_measured(job: dict[str, Any], result: Result, folder: Path) -> dict[str, Any]:
    """Return the job with the run's lengths and acceptance. The prediction learns nothing of its times."""
    lengths = {}
    for name, key in (("prompt", "prompt_tokens"), ("response", "response_tokens")):
        (folder / f"{name}.txt").write_text("".join(f"{sample[key]}\n" for sample in result.samples))
        lengths[name] = {"file": str(folder / f"{name}.txt"), "max": job["lengths"][name]}
    acceptance = sum(line["speculation/acceptance"] for line in result.steps) / len(result.steps)
    return job | {"lengths": lengths, "speculation": {"acceptance": acceptance}}


def compare(workers: LocalWorkers, name: str, job: dict[str, Any], profile: Path) -> bool:
    results: dict[int, list[Result]] = {0: [], DRAFT_TOKENS: []}
    for _ in range(CASES[name].rounds):
        for tokens, own in results.items():
            own.append(generate(workers, plan_of(job, tokens, profile)))
    measured_s, job = [*map(step_s, results.values())], as_measured(job, results[DRAFT_TOKENS][0], profile.parent)
    predicted_s = [plan_of(job, tokens, profile).predict().step_s for tokens in results]
    errors = [predicted / measured - 1 for predicted, measured in zip(predicted_s, measured_s, strict=True)]
    gain, predicted_gain = (without_s / with_s for without_s, with_s in (measured_s, predicted_s))
    is_exact = results[0][0].samples == results[DRAFT_TOKENS][0].samples
    is_predicted = max(map(abs, [*errors, predicted_gain / gain - 1])) <= MOST_ERROR
    met = is_exact and is_predicted and gain >= CASES[name].least_gain
    cells = [name, f"{job['speculation']['acceptance']:.2f}"]
    cells += [f"{measured:.2f} s ({error:+.0%})" for measured, error in zip(measured_s, errors, strict=True)]
    cells += [f"{gain:.3f}x", f"{predicted_gain:.2f}x", "yes" if is_exact else "NO", "met" if met else "MISSED"]
    print("|", " | ".join(cells), "|", flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="a file with a `question` in each line")
    parser.add_argument("--steps", type=int, default=4, help="how many are timed")
    arguments = parser.parse_args()
    logging.getLogger("realplan").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch, arguments.gsm8k.open() as lines:
        data, profile, logs = (Path(scratch, name) for name in ("prompts.jsonl", "profile.json", "logs"))
        questions = (json.loads(line)["question"] for line in islice(lines, DEVICES * (arguments.steps + 1)))
        tiny.write_lines(data, [{"prompt": [{"role": "user", "content": question}]} for question in questions])
        jobs = {name: job_of(case, data, arguments.steps) for name, case in CASES.items()}
        realplan.profile(jobs["Temperature 0.6"], out=profile)
        print(
            "| Case | Acceptance | Without (error of the prediction) | With | Gain | Predicted | Same tokens | Target |"
        )
        logs.mkdir()
        with LocalWorkers(DEVICES, True, logs, [WorkerApi.module()]) as workers:
            results = [compare(workers, name, job, profile) for name, job in jobs.items()]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
