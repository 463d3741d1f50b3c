"""Runs in processes of their own, which tests can signal."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import realplan

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(realplan.__file__).parents[1])}


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wait_until(condition, timeout_s):
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def worker_of(run_folder, device):
    pids = re.findall(rf"device {device} is process (\d+)", (run_folder / f"logs/device-{device}.log").read_text())
    return psutil.Process(int(pids[-1]))


@contextmanager
def running(arguments, until, prefix=(), stdout=None):
    """A `realplan` command once `until` holds, and the processes that it has started by then. None may outlive it."""
    run = psutil.Popen(
        [*prefix, sys.executable, "-m", "realplan", *map(str, arguments)],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=ENVIRONMENT,
        # A shell's background jobs inherit Ctrl-C as ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    started = []
    try:
        wait_until(lambda: until() or run.poll() is not None, 180)
        assert run.poll() is None, run.stderr.read()
        started = run.children(recursive=True)
        yield run, started
        assert wait_until(lambda: not any(map(is_alive, [run, *started])), 15), [
            process.cmdline()[:3] for process in started if is_alive(process)
        ]
    finally:
        for process in filter(is_alive, [run, *started]):
            process.kill()
