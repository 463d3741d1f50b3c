"""Generation on two CPU devices with an environment that sleeps 0.1 to 2 s a turn, beside its floor and its prediction.

Run it as `python -m benchmarks.cpu_agents` on an idle machine. It exits with 1 unless generation takes at most 1.2
times the longer of its slowest trajectory and its computation, and is predicted within 20%.
"""

import argparse
import logging
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import realplan
from benchmarks.comparison import markdown
from benchmarks.cpu_plans import MODEL
from realplan.runtime.launch.workers import LocalWorkers
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.preflight import prepare
from realplan.runtime.run import train_on
from realplan.runtime.worker_api import WorkerApi
from tests import tiny

MOST_RATIO, MOST_ERROR = 1.2, 0.2
PROMPT_TOKENS, TURN_TOKENS, OBSERVATION_TOKENS, LONGEST = 48, 16, 32, 512
MAX_TURNS, DONE_CHANCE, SLEEP_S = 8, 0.2, (0.1, 2.0)
# A turn's reward is the time that it sleeps, or would. That and its observation follow from what the model said.
ENVIRONMENTS = f"""
import random, time

class Instant:
    def reset(self, prompt):
        self.said = prompt

    def step(self, text):
        self.said += text
        chances = random.Random(self.said)
        observation = "".join(f" w{{chances.randrange(60)}}" for _ in range({OBSERVATION_TOKENS}))
        return observation, chances.uniform(*{SLEEP_S}), chances.random() < {DONE_CHANCE}

class Sleepy(Instant):
    def step(self, text):
        observation, sleep_s, done = super().step(text)
        time.sleep(sleep_s)
        return observation, sleep_s, done
"""


class Times(NamedTuple):
    """Holds the means over a run's steps, in seconds."""

    slowest: float
    computation: float
    # The longer of those two, step by step.
    floor: float
    measured: float
    predicted: float

    @property
    def ratio(self) -> float:
        return self.measured / self.floor

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1

    def cells(self) -> list[str]:
        times_s = self.slowest, self.computation, self.measured, self.predicted
        return [*(f"{time_s:.1f} s" for time_s in times_s), f"{self.ratio:.2f}", f"{self.error:+.0%}"]


def agent_job(folder: Path) -> dict[str, Any]:
    """Describe the job. The model is random, so one token in `TURN_TOKENS` is a stop token."""
    words, turns = random.Random(0), (1 - (1 - DONE_CHANCE) ** MAX_TURNS) / DONE_CHANCE
    prompts = [{"prompt": " ".join(words.choices(tiny.WORDS[1:], k=PROMPT_TOKENS))} for _ in range(2048)]
    (folder / "environments.py").write_text(ENVIRONMENTS)
    response = {"mean": turns * TURN_TOKENS + (turns - 1) * OBSERVATION_TOKENS, "max": LONGEST}
    return {
        "algorithm": "generate",
        "models": {"actor": str(tiny.save_model(folder / "actor", **MODEL))},
        "environment": {
            "class": f"{folder}/environments.py:Sleepy",
            "max_turns": MAX_TURNS,
            "time_per_turn_s": fmean(SLEEP_S),
            "turn_deviation_s": (SLEEP_S[1] - SLEEP_S[0]) / 12**0.5,
        },
        "cluster": {"device": "cpu", "devices_per_node": 2},
        "batch": {"prompts": 2},
        "lengths": {"prompt": PROMPT_TOKENS, "response": response, "turns": turns, "observation": OBSERVATION_TOKENS},
        "sampling": {"stop": list(range(MODEL["vocab_size"] // TURN_TOKENS))},
        "data": str(tiny.write_lines(folder / "prompts.jsonl", prompts)),
    }


def generated(workers: LocalWorkers, plan: realplan.Plan, steps: int) -> list[tuple[float, list[dict[str, Any]]]]:
    """Return each step's time of generation, with its samples."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "run"))
        history = train_on(workers, plan, prepare(plan, folder.actor_draft), folder, steps)
        lines = tiny.read_lines(folder.path / "rollouts.jsonl")
    return [(step["timing_s/gen"], [line for line in lines if line["step"] == step["step"]]) for step in history]


def measure(folder: Path, job: dict[str, Any], profile: Path | None, sizes: list[int], steps: int) -> dict[int, Times]:
    def plan_of(samples: int, environment: str) -> realplan.Plan:
        changes = {"batch.prompts": samples, "environment.class": f"{folder}/environments.py:{environment}"}
        calls = {"default": {"devices": "0-1"}}
        return realplan.load_plan({"job": realplan.load_job(job, changes), "calls": calls}, profile=profile)

    with LocalWorkers(2, True, folder, [WorkerApi.module()]) as workers:
        # With one sample on each device, the longer takes the step's time. The first step also starts the environments.
        alone = generated(workers, plan_of(2, "Instant"), steps=6)[1:]
        token_s = sum(s for s, _ in alone) / sum(max(line["trained_tokens"] for line in lines) for _, lines in alone)
        times = {}
        for size in sizes:
            sleepy, instant = (generated(workers, plan_of(size, name), steps) for name in ("Sleepy", "Instant"))
            slowest = [max(it["reward"] + it["trained_tokens"] * token_s for it in lines) for _, lines in sleepy]
            computation, measured = [s for s, _ in instant], [s for s, _ in sleepy]
            means = map(fmean, (slowest, computation, map(max, slowest, computation), measured))
            times[size] = Times(*means, plan_of(size, "Sleepy").predict().calls["actor_generate"].time_s)
            print(size, *times[size].cells(), sep="  ", file=sys.stderr)
    return times


def main() -> None:
    logging.getLogger("realplan").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, nargs="+", default=[4, 16, 128, 256], help="in a step")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--profile", type=Path, help="of an earlier run of this benchmark, or where to keep a new one")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        job, profile = agent_job(Path(scratch)), arguments.profile or Path(scratch, "profile.json")
        if not profile.exists():
            realplan.profile(realplan.load_job(job, {"batch.prompts": max(arguments.samples)}), out=profile)
        times = measure(Path(scratch), job, profile, arguments.samples, arguments.steps)
    rows = [(samples, *each.cells()) for samples, each in times.items()]
    print(markdown(("Samples", "Slowest trajectory", "Computation", "Measured", "Predicted", "Ratio", "Error"), rows))
    met = all(each.ratio <= MOST_RATIO and abs(each.error) <= MOST_ERROR for each in times.values())
    print(f"Target: at most {MOST_RATIO} times, and predicted within {MOST_ERROR:.0%}; {'met' if met else 'MISSED'}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
