import json
import logging
import shutil
import signal
import subprocess
import sys
from typing import NamedTuple

import huggingface_hub
import pytest

from realplan import cli
from realplan.planner.search.search import _warn_of_preset
from realplan.runtime.launch import workers
from tests import tiny
from tests.planner.spec import samples
from tests.planner.spec.samples import write
from tests.processes import ENVIRONMENT

REALPLAN = [sys.executable, "-m", "realplan"]
JOB = """\
algorithm: ppo
models:
  actor: actor
  reward: rewards.py:even_share
cluster: {device: cpu, devices_per_node: 2}
batch: {prompts: 4}
lengths: {prompt: 8, response: 8}
data: prompts.jsonl
training: {steps: 2}
"""
PLAN = "job: job.yaml\ncalls:\n  default: {devices: 0-1}\n"


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def folder(inputs, tmp_path, monkeypatch):
    """The working directory: a job, and what it names."""
    shutil.copytree(inputs / "actor", tmp_path / "actor")
    for name in ("prompts.jsonl", "rewards.py"):
        shutil.copy(inputs / name, tmp_path)
    write(tmp_path / "job.yaml", JOB)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    return tmp_path


@pytest.fixture
def command(folder, monkeypatch, capsys):
    """Runs a command line in this process, where it may neither start a worker nor reach the hub."""

    def unreachable(*arguments, **keywords):
        raise ConnectionError

    def run(line):
        monkeypatch.setattr(sys, "argv", ["realplan", *line.split()])
        capsys.readouterr()
        _warn_of_preset.cache_clear()
        with pytest.raises(SystemExit) as end:
            cli.main()
        return Outcome(end.value.code, *capsys.readouterr())

    monkeypatch.setattr(workers.LocalWorkers, "__enter__", lambda _: pytest.fail("a worker was started"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    # What `main` sets up for a process of its own must not outlast the test.
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    logger = logging.getLogger("realplan")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    return run


@pytest.mark.slow
def test_profile_search_and_run_work_as_typed(folder):
    def typed(line):
        done = subprocess.run([*REALPLAN, *line.split()], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    typed("profile")
    typed("search --minutes 10")
    assert json.loads(typed("show --json"))["basis"] == "profiled"
    report = typed("run plan.yaml")
    assert "measured" in report
    assert "predicted" in report
    run = folder / "runs/plan"
    assert [line["step"] for line in tiny.read_lines(run / "metrics.jsonl")] == [1, 2]
    assert len(tiny.read_lines(run / "rollouts.jsonl")) == 8
    assert all((run / name).is_file() for name in ("plan.yaml", "trace.json", "actor/config.json", "logs/device-0.log"))


def test_search_and_show_print_one_json_object_each_and_agree(command, folder):
    write(folder / "jobs/gpu.yaml", samples.job())
    search = command("search jobs/gpu.yaml --set cluster.nodes=2 --proposals 20000 --json --out plans/gpu.yaml")
    searched, shown = json.loads(search.out), json.loads(command("show plans/gpu.yaml --json").out)
    assert "datasheet" in search.err
    assert (search.status, searched["fits"], searched["basis"]) == (0, True, "calibrated")
    assert {"plans_evaluated", "search_s"} <= searched.keys()
    assert {"step_s", "peak_memory_gib", "peak_tensor_gib", "peak_host_memory_gib", "reallocation_s"} <= shown.keys()
    assert {"start_s", "time_s", "peak_memory_gib"} <= shown["calls"]["actor_train"].keys()
    assert shown.items() <= searched.items()


def test_show_prints_the_calls_or_the_program(command, folder):
    write(folder / "plan.yaml", PLAN)
    assert "critic_train" in command("show").out
    assert "run actor_generate on actor[0-1 dp2 tp1 pp1]" in command("show --program").out


def test_a_plan_that_does_not_fit_is_still_shown(command, folder):
    write(folder / "plan.yaml", samples.plan(job=samples.job(models={"actor": "llama-3.1-405b"})))
    shown = command("show --json")
    assert (shown.status, json.loads(shown.out)["fits"]) == (0, False)


def plan_with(entry, **changes):
    return samples.plan({"actor_train": entry}, job=samples.job(**changes))


HUGE = {"models": {"actor": "llama-3-70b"}}
FILES = {
    "aliases.yaml": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9)),
    "large.yaml": JOB + "#" * 2**20,
    "heads.yaml": plan_with({"devices": "0-5", "tp": 3}),
    "mesh.yaml": plan_with({"devices": "0-5", "tp": 4}),
    "beyond.yaml": plan_with({"devices": "0-15"}),
    "many.yaml": plan_with({"devices": "0-63"}, cluster={"device": "h100", "nodes": 8, "devices_per_node": 8}),
    "huge-plan.yaml": plan_with({"devices": "0-7"}, **HUGE),
    "huge-job.yaml": samples.job(**HUGE),
    "fsdp.yaml": PLAN + "  actor_train: {devices: 0-1, engine: fsdp}\n",
    "used/metrics.jsonl": "{}\n",
}
# A command line, its exit status, and what its message must hold.
BAD_INPUT = [
    ("search absent.yaml", 2, ["absent.yaml: no such file"]),
    ("search --set batch.promts=4", 2, ["job.yaml", "batch", "'promts'", "'prompts'"]),
    ("profile --set batch.promts=4", 2, ["job.yaml", "batch", "'promts'", "'prompts'"]),
    ("run plan.yaml --set batch.promts=4", 2, ["job.yaml", "batch", "'promts'", "'prompts'"]),
    ("run heads.yaml", 2, ["heads.yaml", "calls.actor_train", "16 attention heads"]),
    ("run mesh.yaml", 2, ["mesh.yaml", "calls.actor_train", "6 devices"]),
    ("run beyond.yaml", 2, ["beyond.yaml", "calls.actor_train", "beyond the cluster"]),
    ("search --set pin.actor_train.tp=3", 2, ["job.yaml", "pin.actor_train", "4 attention heads"]),
    ("search --set pin.actor_train.tp=4", 2, ["job.yaml", "pin.actor_train"]),
    ("search --set models.actor=lama-3-8b", 2, ["job.yaml", "models.actor", "'llama-3-8b'"]),
    ("search --set models.actor=./absent", 2, ["job.yaml", "models.actor", "no such file"]),
    ("search --set models.actor=nobody/nothing", 2, ["job.yaml", "models.actor", "hub"]),
    ("run plan.yaml --set models.reward=actor", 2, ["job.yaml", "models.reward", "no trained score head"]),
    ("run plan.yaml --set models.reward=null", 2, ["job.yaml", "models.reward"]),
    ("run plan.yaml --set models.reward=rewards.py:even_shar", 2, ["rewards.py", "'even_share'"]),
    ("run plan.yaml --set data=absent.jsonl", 2, ["absent.jsonl"]),
    ("search aliases.yaml", 2, ["aliases.yaml", "limit"]),
    ("search large.yaml", 2, ["large.yaml", "limit of 1 MiB"]),
    ("search --set cluster.nodes=1000000000", 2, ["job.yaml", "cluster", "limit of 65,536"]),
    ("run many.yaml", 2, ["many.yaml", "64", "GPUs"]),
    ("run fsdp.yaml", 2, ["fsdp.yaml", "calls.actor_train", "fsdp"]),
    ("run job.yaml", 2, ["job.yaml", "realplan search"]),
    ("run plan.yaml --out used", 2, ["used", "--out"]),
    ("run plan.yaml --out used --resume", 2, ["used", "no run that can be resumed"]),
    ("run plan.yaml --hang-after-s 0", 2, ["--hang-after-s"]),
    ("run plan.yaml --launcher slurm", 2, ["--launcher", "local, ray"]),
    ("run plan.yaml --steps 0", 2, ["steps"]),
    ("search --minutes 0", 2, ["minutes"]),
    ("search --out job.yaml", 2, ["job.yaml", "--out"]),
    ("search --profile absent.json", 2, ["absent.json"]),
    ("run huge-plan.yaml", 3, ["huge-plan.yaml", "GiB"]),
    ("search huge-job.yaml --proposals 20000", 3, ["huge-job.yaml", "GiB", "devices", "cluster.nodes="]),
]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.parametrize(("line", "status", "words"), BAD_INPUT, ids=[case[0] for case in BAD_INPUT])
def test_bad_input_ends_with_one_message_and_changes_no_file(command, folder, line, status, words):
    for name, content in {"plan.yaml": PLAN, **FILES}.items():
        write(folder / name, content)
    before = contents(folder)
    outcome = command(line)
    message = outcome.err.splitlines()[-1]
    assert (outcome.status, outcome.out, outcome.err.count("error: ")) == (status, "", 1)
    assert [word for word in ("error: ", *words) if word not in message] == [], message
    assert contents(folder) == before
    assert not (folder / "runs").exists()


@pytest.mark.slow
def test_the_devices_that_are_said_to_do_do(command, folder):
    write(folder / "job.yaml", samples.job(**HUGE))
    nodes = command("search --proposals 200000").err.partition("cluster.nodes=")[2].split()[0].rstrip(".")
    assert command(f"search --proposals 200000 --set cluster.nodes={nodes}").status == 0
