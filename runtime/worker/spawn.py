"""Forks a node's workers, reports how each ends, and ends them all with the controller. `Node` runs it as a program.

Forking after the imports saves each CPU worker seconds and memory. CUDA cannot cross a fork, so those import after it.
"""

import faulthandler
import importlib
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NoReturn

from realplan.planner.errors import describe_exit
from realplan.planner.io.streams import outlast
from realplan.runtime.launch.node import STACKS_SIGNAL, Failure, SpawnConfig, Started, Terminated
from realplan.runtime.launch.requests import URGENT

_POLL_S, _SPAWNER_GRACE_S = 0.1, 1.0


def main() -> None:
    config: SpawnConfig = pickle.load(sys.stdin.buffer)
    warnings.filterwarnings("ignore", module="megatron")
    if config.world.is_cpu:
        for module in config.world.modules:
            importlib.import_module(module)
    signal.signal(STACKS_SIGNAL, signal.SIG_IGN)  # Until a worker has its handler.
    workers = {os.fork() or _become_worker(device, config): device for device in config.world.local_devices}
    for descriptor in config.sockets:
        os.close(descriptor)
    with suppress(OSError):
        _watch(workers, Connection(config.control), config.node)
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    for pid in workers:
        os.waitpid(pid, 0)
    shutil.rmtree(config.scratch, ignore_errors=True)
    # This process leads a session, so this also ends whatever a reward function started.
    os.killpg(os.getpid(), signal.SIGKILL)


def _watch(workers: dict[int, int], control: Connection, node: str) -> None:
    """Report signals and deaths until the controller has gone. `workers` then holds those that still live."""
    terminations: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: terminations.append(number))
    first = min(workers.values())
    for pid, device in workers.items():
        control.send((device, Started(node, pid)))
    while not control.poll(_POLL_S):
        if terminations:
            terminations.clear()
            control.send((first, Terminated()))
        while workers and (ended := os.wait4(-1, os.WNOHANG))[0]:
            pid, status, usage = ended
            peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            control.send((workers.pop(pid), _failure_of(os.waitstatus_to_exitcode(status), peak_bytes)))


def _failure_of(code: int, peak_bytes: int) -> Failure:
    if code == -signal.SIGKILL:
        cause = "it was killed by SIGKILL, from outside or for want of host memory"
        return Failure(cause, memory_bytes=peak_bytes)
    # torch's watchdog aborts a process when NCCL reports an error, as it does once a peer has gone.
    return Failure(f"it {describe_exit(code)}", blames_a_peer=code == -signal.SIGABRT)


def _become_worker(device: int, config: SpawnConfig) -> NoReturn:
    try:
        descriptor = config.sockets[config.world.local_devices.index(device)]
        for other in {config.control, *config.sockets} - {descriptor}:
            os.close(other)
        with config.log(device).open("ab") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
        outlast("stdout", "stderr")
        _handle_signals()
        print(f"device {device} is process {os.getpid()}")
        connection, requests, urgent = Connection(descriptor), SimpleQueue[bytes](), SimpleQueue[bytes]()
        listener = threading.Thread(target=_listen, args=(connection, requests, urgent))
        listener.start()
        from realplan.runtime.worker.process import serve

        serve(device, config, requests, urgent, connection)
        # Leaving now would break the peers' connections, and their errors could reach the controller before ours.
        listener.join()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _handle_signals() -> None:
    """Dump stacks on request, and pass SIGTERM on to the controller, which needs this worker to save."""
    faulthandler.enable()
    faulthandler.register(STACKS_SIGNAL)
    spawner = os.getppid()
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(spawner, number))
    signal.siginterrupt(signal.SIGTERM, False)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _listen(connection: Connection, requests: SimpleQueue[bytes], urgent: SimpleQueue[bytes]) -> None:
    """Queue the requests. When the controller goes, end all workers, in case the spawner was killed before it could."""
    try:
        while True:
            request = connection.recv_bytes()
            (urgent if request.startswith(URGENT) else requests).put(request.removeprefix(URGENT))
    finally:
        time.sleep(_SPAWNER_GRACE_S)
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
