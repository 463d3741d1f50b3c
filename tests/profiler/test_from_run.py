"""Learning from a run's folder, written here by hand but for one real run."""

import json

import pytest

import realplan
from realplan.planner.report.measured import Measured, read_run
from tests import tiny

JOB = {
    "algorithm": {"name": "grpo", "kl_coef": 0},
    "models": {"actor": "llama-3-8b", "reward": "rewards.py:score"},
    "cluster": {"device": "h100", "devices_per_node": 8},
    "batch": {"prompts": 32, "samples_per_prompt": 4},
    "lengths": {"prompt": 512, "response": 2048},
}
CALLS = {"default": {"devices": "0-7", "tp": 2, "micro_batch_tokens": 4096}}


@pytest.fixture
def run(tmp_path):
    """Generation took 3 s and training 5 s, after a slow first step. One device started each a second early."""
    realplan.load_plan({"job": JOB, "calls": CALLS}).save(tmp_path / "run/plan.yaml")
    events = [
        {"name": name, "cat": "Run", "ts": (100 * step - early) * 1e6, "dur": (early + time_s + 9 * (step == 1)) * 1e6}
        | {"args": {"step": step}}
        for step in (1, 2, 3)
        for name, time_s in (("actor_generate", 3), ("actor_train", 5))
        for early in (0, 1)
    ]
    (tmp_path / "run/trace.json").write_text(json.dumps({"traceEvents": events}))
    (tmp_path / "run/rollouts.jsonl").write_text('{"prompt_tokens": 100, "response_tokens": 200}\n' * 10)
    return tmp_path / "run"


def test_the_run_is_predicted_afterwards_and_learning_twice_changes_nothing(run, tmp_path):
    for _ in range(2):
        realplan.profile(from_run=run, out=tmp_path / "profile.json")
        predicted = realplan.load_plan(run / "plan.yaml", profile=tmp_path / "profile.json").predict()
        assert [call.time_s for call in predicted.calls.values()] == pytest.approx([3, 5])
        assert predicted.basis == "profiled"


def test_after_a_switch_only_the_new_plan_counts_and_a_calls_parts_add_up(run, tmp_path):
    """Step 3 was generated before the switch. Both trainers of a fused pair take its time."""
    spans = [("actor_generate", 2, 0, 50), ("actor_generate", 3, 50, 50), ("actor_train", 2, 50, 50)]
    for step in (3, 4, 5):
        spans.append(("actor_train + critic_train", step, 100 * step, 7))
        spans += [(f"actor_generate ({part})", step + 1, 100 * step + 10, 2) for part in ("finished", "tail")]
    events = [
        {"name": name, "cat": "Run", "ts": start_s * 1e6, "dur": time_s * 1e6, "args": {"step": step}}
        for name, step, start_s, time_s in spans
    ]
    events.append({"name": "restore actor", "cat": "Switch", "ts": 200e6, "dur": 1e6})
    (run / "trace.json").write_text(json.dumps({"traceEvents": events}))
    tiny.write_lines(run / "metrics.jsonl", [{"step": step, "timing_s/step": 10 * step} for step in range(1, 6)])
    samples = [{"step": step, "prompt_tokens": 9, "response_tokens": 20 if step < 3 else 70} for step in range(1, 6)]
    tiny.write_lines(run / "rollouts.jsonl", samples)
    assert read_run(run) == Measured(3, 45, {"actor_generate": 4, "actor_train": 7, "critic_train": 7}, first_step=3)
    assert realplan.profile(from_run=run, out=tmp_path / "profile.json").observed.lengths.mean == 79


def test_learned_lengths_serve_only_a_job_that_assumes_the_same(run, tmp_path):
    profile = realplan.profile(from_run=run, out=tmp_path / "profile.json")
    informed = profile.with_observed_lengths(realplan.load_job(JOB, ["cluster.nodes=2"])).lengths
    assert (informed.mean, informed.longest) == (300, 2560)
    other = realplan.load_job(JOB, ["lengths.response=4096"])
    assert profile.with_observed_lengths(other) is other


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("plan.yaml", None, "is not a run's folder"),
        ("trace.json", None, "no such file"),
        ("trace.json", '{"traceEvents": []}', "no finished step"),
        ("trace.json", '{"traceEvents": [{"name": "x", "ts": "soon"}]}', "is not a run's trace"),
    ],
)
def test_a_damaged_run_is_refused(run, tmp_path, name, content, message):
    (run / name).unlink()
    if content:
        (run / name).write_text(content)
    with pytest.raises(realplan.InputError, match=message):
        realplan.profile(from_run=run, out=tmp_path / "profile.json")
    assert not (tmp_path / "profile.json").exists()


@pytest.mark.parametrize("algorithm", ["ppo", "sft"])
def test_a_real_run(inputs, train, tmp_path, algorithm):
    job = tiny.job(inputs, algorithm=algorithm)
    if algorithm == "sft":
        (tmp_path / "pairs.jsonl").write_text('{"prompt": "w1 w2", "response": " w3 w4 w5"}\n' * 8)
        job |= {"data": str(tmp_path / "pairs.jsonl"), "models": {"actor": str(inputs / "actor")}, "sampling": {}}
    folder = train(job, {"default": {"devices": "0-1"}})
    profile = realplan.profile(from_run=folder, out=tmp_path / "profile.json")
    metrics = tiny.read_lines(folder / "metrics.jsonl")
    for kind, length in profile.observed.lengths.parts.items():
        assert length.moment(1) == pytest.approx(sum(line[f"{kind}_length/mean"] for line in metrics) / 3, rel=0.05)
    predicted_s = realplan.load_plan(folder / "plan.yaml", profile=profile).predict().calls["actor_train"].time_s
    assert predicted_s == pytest.approx(sum(line["timing_s/update_actor"] for line in metrics[1:]) / 2, rel=1e-3)
