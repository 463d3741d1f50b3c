"""Two Ray nodes, each in a network namespace of this test's own, with no route to anywhere else."""

import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

import realplan
from realplan.planner.cost.profile.file import Profile
from tests import tiny
from tests.planner.spec.samples import write
from tests.processes import ENVIRONMENT, is_alive, running, wait_until, worker_of
from tests.runtime.test_failures import waiting_job
from tests.runtime.test_invariance import PLANS, assert_same_run

ADDRESSES = ("10.77.0.1", "10.77.0.2")
HEAD = f"{ADDRESSES[0]}:6379"
TWO_NODES = {"device": "cpu", "nodes": 2, "devices_per_node": 2}


class Nodes(NamedTuple):
    # The words that put a command on the first node.
    on_head: list[str]
    # The second node has another folder in its place.
    unshared: Path

    def realplan(self, *arguments):
        command = [*self.on_head, sys.executable, "-m", "realplan", *map(str, arguments), "--launcher", "ray"]
        return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)


def end(process):
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def join_namespaces(cleanup, unshared):
    """Each lives as long as a process that sleeps in it. Returns the words that put a command in each."""
    holders = [psutil.Popen(["unshare", "--net", "--mount", "sleep", "1800"]) for _ in ADDRESSES]
    for holder in holders:
        cleanup.callback(end, holder)
    assert wait_until(lambda: all(holder.name() == "sleep" for holder in holders), 10)
    inside = [["nsenter", f"--target={holder.pid}", "--net", "--mount"] for holder in holders]
    commands = [(0, f"ip link add wire type veth peer name wire netns {holders[1].pid}")]
    for node, address in enumerate(ADDRESSES):
        commands += [
            (node, f"ip {line}") for line in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up")
        ]
    for node, command in [*commands, (1, f"mount -t tmpfs tmpfs {unshared}")]:
        if (done := subprocess.run([*inside[node], *command.split()], capture_output=True, text=True)).returncode:
            pytest.skip(f"network namespaces cannot be joined here: {command}: {done.stderr.strip()}")
    for words in inside:
        routes = subprocess.check_output([*words, "ip", "route"], text=True).splitlines()
        assert [route.split()[0] for route in routes] == ["10.77.0.0/24"]
    return inside


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    pytest.importorskip("ray", reason="the 'ray' extra is not installed")
    if missing := [tool for tool in ("unshare", "nsenter", "ip") if not shutil.which(tool)]:
        pytest.skip(f"network namespaces need the program {missing[0]}")
    if (trial := subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"network namespaces cannot be made here: {trial.stderr.strip()}")
    with ExitStack() as cleanup:
        # Short, because Ray puts sockets in it.
        scratch, unshared = (
            cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)),
            tmp_path_factory.mktemp("unshared"),
        )
        inside, rays = join_namespaces(cleanup, unshared), []
        settings = ["env", "RAY_USAGE_STATS_ENABLED=0", f"RAY_TMPDIR={scratch}"]
        settings += ["RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={secrets.token_hex()}"]
        roles = (["--head", "--port=6379", "--include-dashboard=false"], [f"--address={HEAD}"])
        for words, address, role in zip(inside, ADDRESSES, roles, strict=True):
            start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *role]
            start += [f"--node-ip-address={address}", "--num-cpus=1", f"--object-store-memory={100 * 2**20}"]
            log = Path(scratch, f"{address}.log")
            with log.open("w") as file:
                environment = ENVIRONMENT | {"PYTHONUNBUFFERED": "1"}
                rays.append(psutil.Popen([*words, *settings, *start], env=environment, stdout=file, stderr=file))
            cleanup.callback(end, rays[-1])
            wait_until(lambda log=log: "runtime started" in log.read_text() or rays[-1].poll() is not None, 120)
            assert "runtime started" in log.read_text()
        yield Nodes([*inside[0], *settings, f"RAY_ADDRESS={HEAD}"], unshared)


def namespace(process):
    return Path(f"/proc/{process.pid}/ns/net").readlink()


@pytest.mark.slow
def test_two_nodes_give_the_local_result_even_after_losing_a_worker(inputs, train, nodes, tmp_path):
    job, out = waiting_job(inputs, tmp_path) | {"cluster": TWO_NODES}, tmp_path / "run"
    calls = {name: entry for name, entry in PLANS["overlapping meshes"].items() if name != "reward_infer"}
    plan = write(tmp_path / "plan.yaml", {"job": job, "calls": calls | {"actor_generate": {"devices": "0-3"}}})
    arguments = ["run", plan, "--out", out, "--launcher", "ray"]
    with running(arguments, (tmp_path / "waiting").exists, nodes.on_head) as (run, _):
        workers = [worker_of(out, device) for device in range(4)]
        assert namespace(workers[0]) == namespace(workers[1]) != namespace(workers[2]) == namespace(workers[3])
        killed_s = time.monotonic()
        workers[2].kill()
        errors = run.communicate(timeout=60)[1]
        assert time.monotonic() - killed_s < 10
    assert re.search(rf"device 2 \(node \S+ at 10\.77\.0\.\d, process {workers[2].pid}\) failed", errors), errors
    assert not any(map(is_alive, workers))

    (tmp_path / "go").touch()
    resumed = nodes.realplan("run", plan, "--out", out, "--resume", "--verify")
    assert (resumed.returncode, "Resuming after step 1" in resumed.stdout) == (0, True), resumed.stderr
    assert_same_run(out, train(job, calls))


@pytest.mark.parametrize("joins", [True, False], ids=["on two nodes", "on a Ray of its own"])
@pytest.mark.slow
def test_no_process_outlives_a_killed_controller(inputs, nodes, tmp_path, joins):
    job = waiting_job(inputs, tmp_path) | {"cluster": TWO_NODES | {"devices_per_node": 1 if joins else 2}}
    plan = write(tmp_path / "plan.yaml", {"job": job, "calls": {"default": {"devices": "0-1"}}})
    arguments = ["run", plan, "--out", tmp_path / "run", "--launcher", "ray"]
    prefix = nodes.on_head + ([] if joins else ["env", "-u", "RAY_ADDRESS"])
    with running(arguments, (tmp_path / "waiting").exists, prefix) as (run, started):
        workers = [worker_of(tmp_path / "run", device) for device in range(2)]
        assert (workers[0] in started) != joins
        run.kill()
    assert wait_until(lambda: not any(map(is_alive, workers)), 30)


@pytest.mark.slow
def test_a_cluster_that_cannot_run_the_plan_is_refused(inputs, nodes, tmp_path):
    """In one process, which imports torch once."""
    data = shutil.copy(inputs / "prompts.jsonl", nodes.unshared)
    job, calls = tiny.job(inputs, cluster=TWO_NODES), {"default": {"devices": "0-3"}}
    cases = {
        "needs 4 nodes, and the Ray cluster has 2": (
            job | {"cluster": TWO_NODES | {"nodes": 4, "devices_per_node": 1}},
            tmp_path / "run",
        ),
        f"at {ADDRESSES[1]} cannot see {data}": (job | {"data": str(data)}, tmp_path / "run"),
        f"at {ADDRESSES[1]} cannot see the run's folder": (job, nodes.unshared / "run"),
    }
    script = "import realplan\n" + "".join(
        f"try: realplan.run({{'job': {job}, 'calls': {calls}}}, out='{out}', launcher='ray')\n"
        "except realplan.InputError as error: print(error)\n"
        for job, out in cases.values()
    )
    printed = subprocess.check_output([*nodes.on_head, sys.executable, "-c", script], env=ENVIRONMENT, text=True)
    for (words, (_, out)), line in zip(cases.items(), printed.splitlines(), strict=True):
        assert words in line
        assert not out.exists()


@pytest.mark.slow
def test_a_profile_measures_the_links_between_nodes(inputs, nodes, tmp_path):
    job = tiny.job(inputs, algorithm="generate", models={"actor": str(inputs / "actor")}, batch={"prompts": 2})
    path = write(tmp_path / "job.yaml", job | {"cluster": TWO_NODES | {"devices_per_node": 1}})
    done = nodes.realplan("profile", path)
    assert done.returncode == 0, done.stderr
    profile = Profile.load(tmp_path / "profile.json")
    across = {link.operation: link for link in profile.links if link.span == "inter_node"}
    assert {link.source for link in across.values()} == {"measured"}
    assert across["send"].points[0][1] < across["send"].points[-1][1]
    assert profile.mismatch(realplan.load_job(path)) is None
