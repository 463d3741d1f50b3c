"""Trainers that run in each other's bubbles reproduce the one-device run, and really are interleaved."""

import json
from collections import Counter, defaultdict
from itertools import pairwise

import pytest

import realplan
from benchmarks import runtime_memory
from realplan.planner.cost.calls.fused_trainers import FusedTrainers
from realplan.planner.plan import view_of
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.worker_api import WorkerApi
from tests import tiny
from tests.runtime.test_checkpoints import with_training
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run

SINGLY = {"micro_batch_sequences": 1}
TWO = {"devices": "0-1", "pp": 2, **SINGLY}
FOUR = {"devices": "0-3", "pp": 4, **SINGLY}
# Three samples leave one of two replicas with fewer micro-batches.
TWO_BY_TWO = {"devices": "0-3", "pp": 2, **SINGLY}
WITH_TP = {"devices": "0-3", "pp": 2, "tp": 2, "sequence_parallel": True, "micro_batch_tokens": 18}

PLANS = {
    "two devices": {"default": TWO, "critic_train": TWO | {"fuse_with": "actor_train", "fused_memory_factor": 2}},
    # The actor's embeddings are tied, and it generates on the reversed copy.
    "four stages, and a reversed actor with two": {
        "default": FOUR,
        "actor_generate": {"devices": "0-3", "pp": 2},
        "actor_train": TWO_BY_TWO | {"fuse_with": "critic_train", "fused_memory_factor": 1.5},
    },
    "tp and recomputation beside uneven replicas": {
        "default": {"devices": "0-3"},
        "actor_train": TWO_BY_TWO | {"stage_layers": [1, 3], "offload": True},
        "critic_train": WITH_TP | {"recompute": "full", "fuse_with": "actor_train", "fused_memory_factor": 2},
    },
}


@pytest.fixture(scope="module")
def job(inputs):
    return with_training(tiny.job(inputs), checkpoint_every=1)


@pytest.fixture(scope="module")
def one_device(job, train):
    return train(job, ONE_DEVICE)


def tasks_by_device(run, step):
    tasks = defaultdict(list)
    for event in json.loads((run / "trace.json").read_text())["traceEvents"]:
        if event.get("cat") == "FusedTask" and event["args"]["step"] == step:
            tasks[event["tid"]].append((event["ts"], event["ts"] + event["dur"], *event["name"].split()))
    return {device: sorted(own) for device, own in tasks.items()}


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.slow_except("four stages.*")
def test_fused_trainers_match_one_device_and_interleave(job, train, one_device, name):
    run = train(job, PLANS[name])
    assert_same_run(run, one_device)

    tasks = tasks_by_device(run, step=2)
    assert len(tasks) == (2 if name == "two devices" else 4)
    for own in tasks.values():
        assert all(earlier[1] <= later[0] + 1 for earlier, later in pairwise(own)), "times are rounded to 1 us"
        counts = Counter((call, direction) for _, _, call, direction, _ in own)
        assert all(counts[call, "forward"] == counts[call, "backward"] > 0 for call in ("actor_train", "critic_train"))
    assert any(runs_within_the_other(own) for own in tasks.values())


def runs_within_the_other(tasks):
    """Whether a task runs while the other call has a micro-batch between its forward and its backward pass."""
    in_flight = Counter()
    for _, _, call, direction, _ in tasks:
        if in_flight.total() > in_flight[call]:
            return True
        in_flight[call] += 1 if direction == "forward" else -1
    return False


@pytest.mark.slow
def test_a_run_resumes_into_fusion_and_out_of_it(job, train, one_device):
    run = None
    plans = PLANS["four stages, and a reversed actor with two"], {"default": TWO}, PLANS["two devices"]
    for step, calls in enumerate(plans, start=1):
        run = train(job, calls, steps=step, resume=run)
    assert_same_run(run, one_device)


def test_update_epochs_repeat_the_schedules(inputs, train):
    job = with_training(tiny.job(inputs, algorithm={"name": "ppo", "update_epochs": 2}), steps=1)
    run = train(job, PLANS["two devices"])
    assert_same_run(run, train(job, ONE_DEVICE))
    assert [len(own) for own in tasks_by_device(run, step=1).values()] == [7 * 2 * 2 * 2] * 2


def test_memory_stays_within_the_prediction(inputs, train, pool, tmp_path):
    """All sequences are as long as they may be, so activations are most of it."""
    models = {"actor": tiny.save_model(tmp_path / "actor", eos_token_id=None), "reward": inputs / "reward"}
    job = tiny.job(
        inputs,
        models={name: str(path) for name, path in models.items()},
        data=str(tiny.write_lines(tmp_path / "prompts.jsonl", [{"prompt": " ".join(tiny.WORDS[1:])}] * 12)),
        batch={"prompts": 12},
        lengths={"prompt": 60, "response": 4},
        sampling={},
        training={"steps": 1},
    )
    own = {"devices": "0-1", "pp": 2, "micro_batch_tokens": 128}
    calls = {"default": own, "critic_train": own | {"fuse_with": "actor_train"}}
    pool(lambda workers: workers.ask_all(Request(remote(WorkerApi.start_meter))))
    train(job, calls)
    readings = pool(lambda workers: workers.ask_all(Request(remote(WorkerApi.stop_meter))))

    plan = realplan.load_plan({"job": job, "calls": calls})
    view = view_of(plan)
    fused = [reading for own in readings for reading in own if "fused with" in reading.label]
    working_bytes = max(reading.peak_bytes - reading.final_bytes for reading in fused)
    assert 0.7 < working_bytes / FusedTrainers(view.costs, view.pairs["actor_train"]).working_bytes <= 1
    assert 0.7 < runtime_memory.peak_of(readings) / 2**30 / plan.predict().to_dict()["peak_tensor_gib"] <= 1
