"""The program that the local launcher starts: it forks the workers, and ends when they have.

Forking after the imports saves each CPU worker seconds and memory. CUDA cannot cross a fork, so those import after it.
"""

import importlib
import os
import pickle
import signal
import sys
import threading
import warnings
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NoReturn

from realplan.runtime.launcher import World


def main() -> None:
    world: World = pickle.load(sys.stdin.buffer)
    warnings.filterwarnings("ignore", module="megatron")
    for module in world.modules if world.is_cpu else ():
        importlib.import_module(module)
    for index in range(world.devices):
        if os.fork() == 0:
            _become_worker(index, world)
    for socket in world.sockets:
        os.close(socket)
    for _ in range(world.devices):
        os.wait()
    # This process leads a session, so this also ends whatever a reward function started, even if the controller died.
    os.killpg(os.getpid(), signal.SIGKILL)


def _become_worker(index: int, world: World) -> NoReturn:
    try:
        for socket in set(world.sockets) - {world.sockets[index]}:
            os.close(socket)
        with world.log(index).open("ab") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
        print(f"device {index} is process {os.getpid()}")
        connection, requests = Connection(world.sockets[index]), SimpleQueue[bytes]()
        listener = threading.Thread(target=_listen, args=(connection, requests))
        listener.start()
        from realplan.runtime.process import serve

        serve(index, world, requests, connection)
        # Leaving now would break the peers' connections, and their errors could reach the controller before ours.
        listener.join()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _listen(connection: Connection, requests: SimpleQueue[bytes]) -> None:
    """Keeps the controller's sends from blocking, and ends the process at once when the controller goes."""
    try:
        while True:
            requests.put(connection.recv_bytes())
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
