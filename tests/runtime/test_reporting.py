"""What a run shows of each step, warns of, and sends to Weights & Biases."""

import json
import logging
import subprocess
import sys
from collections import Counter
from statistics import fmean

import pytest

import realplan
from realplan.runtime.control.rollout_buffer import RolloutBuffer
from realplan.runtime.output.health import HealthWatch
from realplan.runtime.output.run_folder import RunFolder
from realplan.runtime.output.wandb import wandb_logger
from realplan.runtime.protocol import Phase
from tests import tiny
from tests.planner.spec.samples import write
from tests.processes import ENVIRONMENT
from tests.runtime.test_algorithms import job_of
from tests.runtime.test_checkpoints import with_training
from tests.runtime.test_invariance import ONE_DEVICE, PLANS

NAMES = ("answer", "solution")
REWARDS = """
def words(solution_str, ground_truth):
    return None if ground_truth == "skip" else len(solution_str.split())

def fragile(solution_str, ground_truth):
    return {"skip": None, "fine": 1}[ground_truth]

def constant(solution_str):
    return 1
"""


@pytest.mark.parametrize("staleness", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_steps_line_and_records_have_the_rewards_parts_and_counts(inputs, train, tmp_path, caplog, staleness):
    code, truths = write(tmp_path / "rewards.py", REWARDS), ["fine", "skip", "breaks"]
    data = tiny.write_lines(tmp_path / "data.jsonl", [{"prompt": "w7", "answer": truth} for truth in truths])
    reward = [{"function": f"{code}:words"}, {"function": f"{code}:fragile", "weight": 0.5, "on_error": -2}]
    job = job_of(inputs, "grpo") | {"data": str(data), "models": {"actor": str(inputs / "actor"), "reward": reward}}
    job = with_training(job, staleness=staleness)
    caplog.set_level(logging.INFO, "realplan")
    run = train(job, PLANS["dp"], steps=2, resume=train(job, ONE_DEVICE, steps=1))
    metrics, lines = tiny.read_lines(run / "metrics.jsonl")[1], tiny.read_lines(run / "rollouts.jsonl")[9:]
    for line in lines:
        words, truth = len(line["response"].split()), truths[line["row"]]
        parts, total = {
            "fine": ((words, 1), words + 0.5),
            "skip": ((None, None), None),
            "breaks": ((words, -2), words - 1),
        }[truth]
        assert (line["ground_truth"], line["reward"]) == (truth, total)
        assert line["reward_parts"] == dict(zip(("words", "fragile"), parts, strict=True))
    assert metrics["critic/score/mean"] == pytest.approx(fmean(x["reward"] for x in lines if x["reward"] is not None))
    assert [metrics[f"reward/{name}"] for name in ("left_out", "errors", "timeouts")] == [3, 3, 0]
    assert metrics["reward_part/fragile/mean"] == -0.5
    truncated = fmean(line["truncated"] for line in lines)
    shown = next(message for message in caplog.messages if message.startswith("step 2/2"))
    for words in (
        f"kl {metrics['actor/kl_loss']:.2g}  entropy {metrics['actor/entropy']:.3g}",
        f"grad norm {metrics['actor/grad_norm']:.3g}",
        f"truncated {truncated:.0%}  {'stale 100%  ' * staleness}3 left out  3 reward errors  measured",
    ):
        assert words in shown
    assert "on_error stood in" in caplog.text


def test_a_reward_that_fails_only_on_held_out_data_or_lacks_a_column_is_remarked(inputs, train, tmp_path, caplog):
    code = write(tmp_path / "rewards.py", "def length(solution_str, answer):\n    return len(answer)\n")
    files = [str(tiny.write_lines(tmp_path / f"{name}.jsonl", [{"prompt": "w7", name: "4"}])) for name in NAMES]
    models = {"actor": str(inputs / "actor"), "reward": {"function": f"{code}:length", "on_error": 0}}
    caplog.set_level(logging.INFO, "realplan")
    job = job_of(inputs, "grpo") | {"models": models, "data": files[0], "validation": {"data": files}}
    train(job, ONE_DEVICE, steps=1)
    for words in ("solution.jsonl: has no column 'answer'", "On held-out data: A reward", "held-out: 1 reward errors"):
        assert words in caplog.text


def test_a_run_warns_that_all_is_cut_off_and_nothing_is_learnt(inputs, train, tmp_path, caplog):
    reward = f"{write(tmp_path / 'rewards.py', REWARDS)}:constant"
    job = job_of(inputs, "grpo") | {"models": {"actor": str(inputs / "actor"), "reward": reward}}
    train(job | {"lengths": {"prompt": 8, "response": 1}, "sampling": {}}, ONE_DEVICE)
    assert (caplog.text.count("All responses are cut off"), caplog.text.count("all gradients from rewards")) == (1, 1)


@pytest.mark.parametrize(
    ("name", "earlier", "values", "warned_at"),
    [
        ("actor/entropy", [], [2, 0.1, 0.1, 0.3, 0.1, 0.1, 0.1, 0.1], [7]),
        ("actor/entropy", [2], [0.1, 0.1, 0.1], [3]),
        ("actor/entropy", [], [0.1] * 5, []),
        ("actor/grad_norm", [], [1e-9, 0, 0], [2]),
        ("response/truncated_ratio", [], [0.99, 1], [2]),
    ],
)
def test_each_warning_comes_once_and_only_with_its_sign(inputs, caplog, name, earlier, values, warned_at):
    watch = HealthWatch(realplan.load_job(tiny.job(inputs)), [{"step": 0}, *({name: value} for value in earlier)])
    for step, value in enumerate(values, start=1):
        watch.see({"step": step, name: value}, ["a response"])
    assert [record.args[0] for record in caplog.records] == warned_at


@pytest.mark.parametrize(
    ("rows", "training", "steps", "times"),
    [(17, {}, 3, 1), (17, {"epochs": 2}, 5, 2), (17, {"steps": 3}, 3, 1), (3, {}, 1, 1)],
)
def test_generating_repeats_no_prompt_to_fill_a_batch(inputs, rows, training, steps, times):
    job = realplan.load_job(tiny.job(inputs, algorithm="generate", training=training))
    buffer = RolloutBuffer(job, [(row, 1, ()) for row in range(rows)], [])
    drawn = [
        sample.row for step in range(steps) for sample in buffer.take(Phase("body", step + 1), 0).samples["tokens"]
    ]
    assert Counter(drawn) == dict.fromkeys(range(rows), times)


def test_a_last_batch_may_leave_replicas_idle(inputs, train):
    run = train(tiny.job(inputs, algorithm="generate", training={}), {"default": {"devices": "0-3"}})
    assert sorted(line["row"] for line in tiny.read_lines(run / "rollouts.jsonl")) == list(range(17))


@pytest.fixture
def offline(monkeypatch, tmp_path):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield {"wandb": {"project": "demo", "tags": ["tiny"], "mode": "offline"}}
    sys.modules["wandb"].teardown()


def wandb_records(path):
    """Read W&B's log: after its header come records, each behind a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, records, pending = path.read_bytes(), 7, [], b""
    while position + 7 <= len(content):
        size, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        pending += content[position + 7 : position + 7 + size]
        position += 7 + size
        position += left if (left := -position % 32768) < 7 else 0
        if kind in (1, 4):
            records.append(Record.FromString(pending))
            pending = b""
    return records


def logged_steps(records):
    histories = (record.history.item for record in records if record.HasField("history"))
    return [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items} for items in histories
    ]


@pytest.mark.slow
def test_wandb_gets_each_step_and_a_resumed_run_is_the_same_one(inputs, tmp_path, offline):
    plan, seen = {"job": tiny.job(inputs, logging=offline), "calls": ONE_DEVICE}, []
    realplan.run(plan, out=tmp_path / "first", steps=2, on_step=seen.append)
    assert realplan.run(plan, out=tmp_path / "first", resume=True, on_step=seen.append) == seen
    logs = [wandb_records(path) for path in sorted((tmp_path / "first/wandb").glob("offline-*/*.wandb"))]
    runs = {(r.run.run_id, r.run.project, r.run.display_name) for log in logs for r in log if r.HasField("run")}
    assert [named for _, *named in runs] == [["demo", "first"]]
    logged = [line for log in logs for line in logged_steps(log)]
    assert [{name: line[name] for name in ours} for line, ours in zip(logged, seen, strict=True)] == seen


def test_a_fault_of_wandb_does_not_end_the_run(inputs, tmp_path, offline, caplog):
    job = realplan.load_job(tiny.job(inputs, logging=offline))
    with wandb_logger(job, RunFolder(tmp_path)) as log:
        for line in ({"step": 1, "actor/loss": 0.5}, {2: "refused"}, {3: "refused"}, {"step": 4, "actor/loss": 0.25}):
            log(line)
    (path,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert [(line["step"], line["actor/loss"]) for line in logged_steps(wandb_records(path))] == [(1, 0.5), (4, 0.25)]
    assert caplog.text.count("Weights & Biases failed") == 1


def test_wandb_that_is_not_installed_is_named_before_any_work(inputs, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(realplan.InputError, match=r"pip install '.\[run,wandb\]'"):
        realplan.run({"job": tiny.job(inputs, logging={"wandb": "demo"}), "calls": ONE_DEVICE}, out=tmp_path / "run")


def test_an_error_keeps_its_status_when_nobody_reads_it(tmp_path):
    command = [sys.executable, "-m", "realplan", "run", tmp_path / "missing.yaml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=ENVIRONMENT) as run:
        run.stderr.close()
    assert run.returncode == 2
