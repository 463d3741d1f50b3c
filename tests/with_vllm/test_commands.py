"""The commands, as a user gives them where vLLM is installed."""

import json
import subprocess
import sys

import psutil

import realplan
from tests.planner.spec.samples import write
from tests.processes import ENVIRONMENT, python, running, worker_of
from tests.runtime.test_failures import REWARD
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run
from tests.with_vllm.jobs import grpo, on_vllm


def listening_hosts(process):
    return {
        it.laddr.ip for it in process.net_connections("inet") if it.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)
    }


def test_a_run_is_killed_and_resumes_on_another_layout_and_never_leaves_loopback(inputs, train, network_log, tmp_path):
    job, out = grpo(inputs, training={"steps": 3, "checkpoint_every": 1}), tmp_path / "run"
    job["models"]["reward"] = f"{write(tmp_path / 'rewards.py', REWARD)}:short"
    first = write(tmp_path / "tp.yaml", {"job": job, "calls": on_vllm("1-2", tp=2)})
    with running(["run", first, "--out", out], (tmp_path / "waiting").exists) as (run, _):
        assert [listening_hosts(worker_of(out, device)) for device in range(3)] == [{"127.0.0.1"}] * 3
        worker_of(out, 1).kill()
        assert "The last checkpoint is of step 1" in run.communicate(timeout=60)[1]

    (tmp_path / "go").touch()
    second = write(tmp_path / "dp.yaml", {"job": job, "calls": on_vllm("1-2", dp=2)})
    assert "Resuming after step 1" in python("-m", "realplan", "run", second, "--out", out, "--resume", "--verify")
    assert_same_run(out, train(job, ONE_DEVICE))
    # Importing urllib3 binds a socket for a moment, to see whether there is IPv6.
    assert set(network_log.read_text().splitlines()) <= {"socket.bind ('::1', 0)"}


def test_the_log_of_the_network_notes_a_connection(tmp_path):
    script = (
        "import socket; server = socket.create_server(('127.0.0.1', 0)); socket.socket().connect(server.getsockname())"
    )
    subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT | {"NETWORK_LOG": str(tmp_path / "log")}, check=True)
    assert [line.split()[0] for line in (tmp_path / "log").read_text().splitlines()] == [
        "socket.bind",
        "socket.connect",
    ]


def test_a_profile_times_vllm_and_the_plan_that_is_searched_with_it_runs(inputs, train, tmp_path):
    job = grpo(inputs, cluster={"device": "cpu", "devices_per_node": 2})
    path, plan = write(tmp_path / "job.yaml", job), tmp_path / "plan.yaml"
    assert "whole steps of vllm 0.35.0, at tp 1, 2" in python("-m", "realplan", "profile", path)
    (tables,) = json.loads((tmp_path / "profile.json").read_text())["models"]
    assert [(steps["tp"], steps["layers"]) for steps in tables["engine_steps"]] == [(1, 4), (2, 4)]

    python("-m", "realplan", "search", path, "--engine", "vllm", "--out", plan)
    searched = realplan.load_plan(plan)
    calls = {name: placement.to_entry().to_document(tmp_path) for name, placement in searched.calls.items()}
    assert calls["actor_generate"]["engine"] == "vllm"
    assert_same_run(train(job, calls), train(job, ONE_DEVICE))


def test_the_part_of_gpu_check_passes(tmp_path):
    python("-m", "benchmarks.gpu_check", "vllm", "--device", "cpu", "--out", tmp_path)
    findings = json.loads((tmp_path / "vllm.json").read_text())["findings"]
    assert [finding["passes"] for finding in findings].count(True) == 12
