"""Profiles this machine, then predicts and runs one PPO job under many plans on two CPU devices."""

import random
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import realplan
from benchmarks.runtime_memory import peak_of
from realplan.planner.cost.step.prediction import Prediction
from realplan.planner.units import GIB
from realplan.runtime.control.controller import Controller
from realplan.runtime.control.rollout_buffer import RolloutBuffer
from realplan.runtime.control.timeouts import TimeLimits
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import LocalWorkers
from realplan.runtime.output.health import HealthWatch
from realplan.runtime.output.recorder import Recorder
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.preflight import prepare
from realplan.runtime.run import RunSettings
from realplan.runtime.worker_api import WorkerApi
from tests import tiny

PROMPT_TOKENS, RESPONSE_TOKENS = 48, 24
# The first step of each run is left out.
STEPS = 3
# Near ties decide which plan is best, so the fastest few, measured or predicted, get more rounds.
CONTENDERS, FURTHER_ROUNDS = 3, 2
MODEL = {
    "num_hidden_layers": 6,
    "hidden_size": 384,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 1024,
    "initializer_range": 0.02,
    "vocab_size": 8192,
    "eos_token_id": None,
}

BOTH, FIRST, SECOND = {"devices": "0-1"}, {"devices": 0}, {"devices": 1}
PLANS: dict[str, dict[str, Any]] = {
    "one device": {"default": FIRST},
    "dp": {"default": BOTH},
    "dp, small micro-batches": {"default": BOTH | {"micro_batch_sequences": 1}},
    "dp, full recomputation": {"default": BOTH | {"recompute": "full"}},
    "dp, offloaded": {"default": BOTH | {"offload": True}},
    "tp": {"default": BOTH | {"tp": 2}},
    "pp": {"default": BOTH | {"pp": 2}},
    "dp, pp to train": {"default": BOTH, "actor_train": BOTH | {"pp": 2}, "critic_train": BOTH | {"pp": 2}},
    "tp to generate": {"default": BOTH, "actor_generate": BOTH | {"tp": 2}},
    "actor and critic apart": {"default": FIRST, "critic_infer": SECOND, "critic_train": SECOND},
    "generation on both, then apart": {
        "default": FIRST,
        "actor_generate": BOTH,
        "critic_infer": SECOND,
        "critic_train": SECOND,
    },
}


@dataclass(frozen=True)
class Result:
    predicted: Prediction
    step_s: float
    peak_tensor_gib: float


def small_job(folder: Path) -> dict[str, Any]:
    """Describe the job. A random model seldom stops early, so every sequence has the length that it states."""
    words = random.Random(0)
    prompts = [{"prompt": " ".join(words.choices(tiny.WORDS[1:], k=PROMPT_TOKENS))} for _ in range(64)]
    (folder / "rewards.py").write_text(tiny.REWARD_SOURCE)
    return {
        "algorithm": "ppo",
        "models": {
            "actor": str(tiny.save_model(folder / "actor", **MODEL)),
            "reward": f"{folder}/rewards.py:even_share",
        },
        "cluster": {"device": "cpu", "devices_per_node": 2},
        "batch": {"prompts": 16, "minibatches": 2},
        "lengths": {"prompt": PROMPT_TOKENS, "response": RESPONSE_TOKENS},
        "data": str(tiny.write_lines(folder / "prompts.jsonl", prompts)),
        "training": {"steps": STEPS},
    }


def measure_plans(job_file: Path | None) -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        job = realplan.load_job(job_file or small_job(Path(scratch)))
        profile = realplan.profile(job, out=Path(scratch, "profile.json"))
        plans = {"searched": realplan.search(job, profile=profile)}
        for name, calls in PLANS.items():
            if not any(job.shapes["actor"].tp_obstacle(entry.get("tp", 1)) for entry in calls.values()):
                plans[name] = realplan.load_plan({"job": job, "calls": calls}, profile=profile)
        Path(scratch, "logs").mkdir()
        with LocalWorkers(2, True, Path(scratch, "logs"), [WorkerApi.module()]) as workers:
            return _measure(workers, plans)


def train(workers: LocalWorkers, plan: realplan.Plan, steps: int) -> list[dict[str, Any]]:
    """Run without the saving and the checkpoint at the end, which would take longer than the steps."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "run"))
        prepared = prepare(plan, folder.actor_draft)
        folder.create(plan, 0)
        limits = TimeLimits(plan, RunSettings().hang_timeouts)
        recorder = Recorder(plan, prepared, folder, steps, HealthWatch(plan.job))

        def on_end(record: PhaseRecord) -> None:
            recorder.add(record)
            if record.phase.step:
                recorder.end_step()

        controller = Controller(workers, prepared, limits, RolloutBuffer(plan.job, prepared.rows, []), on_end)
        with controller.opened():
            for step in range(steps):
                controller.start_step(step + 1)
        recorder.close(controller.open_records(), controller.unfinished_events())
        return recorder.history


def _measure(workers: LocalWorkers, plans: dict[str, realplan.Plan]) -> list[Result]:
    run = partial(train, workers)
    steps: dict[str, list[dict[str, Any]]] = {name: [] for name in plans}
    run(plans["searched"], 1)  # The workers touch their memory for the first time.
    for name in plans:
        steps[name] += run(plans[name], STEPS)[1:]
    measured = sorted(plans, key=lambda name: median(line["timing_s/step"] for line in steps[name]))
    predicted_best = min(plans, key=lambda name: plans[name].predict().step_s)
    for name in [*dict.fromkeys([predicted_best, *measured[:CONTENDERS]])] * FURTHER_ROUNDS:
        steps[name] += run(plans[name], STEPS)[1:]
    results = []
    for name, plan in plans.items():
        workers.ask_all(Request(remote(WorkerApi.start_meter)))
        run(plan, 1)
        readings = workers.ask_all(Request(remote(WorkerApi.stop_meter)))
        peak_gib = peak_of(readings) / GIB
        timings = {key: median(line[key] for line in steps[name]) for key in steps[name][0] if "timing_s" in key}
        results.append(Result(predicted := plan.predict(), timings["timing_s/step"], peak_gib))
        print(
            f"{name:32} step {results[-1].step_s:6.2f} s, predicted {predicted.step_s:6.2f}; "
            f"tensors {peak_gib:.3f} GiB, predicted {predicted.peak_tensor_gib:.3f}\n"
            f"    measured  {' '.join(f'{key[9:]} {time_s:.2f}' for key, time_s in timings.items())}\n"
            f"    predicted {' '.join(f'{call} {each.time_s:.2f}' for call, each in predicted.calls.items())}",
            file=sys.stderr,
        )
    return results
