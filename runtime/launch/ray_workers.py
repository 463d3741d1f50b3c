"""Launches workers on several nodes: Ray reserves the nodes, and an actor on each starts that node's workers."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from realplan.planner.errors import InputError, RunError
from realplan.planner.spec.cluster import Cluster
from realplan.runtime.launch.node import Failure, Message, Node, Snapshot, World
from realplan.runtime.launch.workers import Workers, environment, interface_settings

_RESERVING_S, _STARTING_S, _ANSWER_S = 30.0, 300.0, 15.0
# A node's poll returns as soon as it has a message.
_NODE_POLL_S = 2.0
# A Ray's agents linger when the process that started it is killed. This ends them once that process's pipe closes.
_REAPER = """
import contextlib, psutil, sys
processes = [process for process in psutil.process_iter() if str(process.pid) in sys.argv[1:]]
sys.stdin.read()
for process in processes:
    with contextlib.suppress(psutil.Error):
        process.kill()
"""


class RayWorkers(Workers):
    """Runs workers on a Ray cluster, whose nodes must all see `inputs` and share `folder`.

    Node n has the devices from n x devices_per_node on.
    """

    def __init__(
        self,
        cluster: Cluster,
        devices: int,
        logs: Path | None,
        modules: Sequence[str],
        inputs: Sequence[Path] = (),
        folder: Path | None = None,
    ) -> None:
        super().__init__(devices, logs)
        size = self._node_size = cluster.devices_per_node
        self._worlds = [
            World(devices, range(first, min(devices, first + size)), cluster.is_cpu, size, tuple(modules), self.logs)
            for first in range(0, devices, size)
        ]
        self._inputs, self._folder = list(inputs), folder
        self._nodes: list[Any] = []
        # Each node's pending poll.
        self._polls: dict[Any, int] = {}

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            _connect(cleanup)
            self._reserve(cleanup)
            try:
                self._check_paths()
                self._start()
            except RayError as error:
                raise RunError(f"Ray could not start realplan on every node; is it installed there? {error}") from None
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            ray.wait([node.stop.remote() for node in self._nodes], num_returns=len(self._nodes), timeout=_ANSWER_S)

    def _reserve(self, cleanup: ExitStack) -> None:
        """Reserve a bundle of devices on each of as many different nodes as are needed, and start an actor there."""
        bundles: list[dict[str, float]] = [
            {"CPU": 1} if world.is_cpu else {"CPU": 1, "GPU": len(world.local_devices)} for world in self._worlds
        ]
        present = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        for number, bundle in enumerate(bundles, start=1):
            if sum(all(node.get(kind, 0) >= bundle[kind] for kind in bundle) for node in present) < number:
                gpus = f" of {bundles[0]['GPU']} GPUs" if "GPU" in bundle else ""
                sizes = ", ".join(f"{node.get('GPU' if gpus else 'CPU', 0):g}" for node in present)
                raise InputError(
                    f"--launcher ray: needs {len(bundles)} nodes{gpus}, and the Ray cluster has {len(present)}, with "
                    f"{sizes} {'GPUs' if gpus else 'CPUs'}; add nodes, check RAY_ADDRESS, or change the job's cluster"
                )
        group = ray.util.placement_group(bundles, strategy="STRICT_SPREAD")
        cleanup.callback(ray.util.remove_placement_group, group)
        if not group.wait(_RESERVING_S):
            raise InputError("--launcher ray: other jobs hold the cluster's devices; 'ray status' shows what is free")
        actor = ray.remote(concurrency_groups={"polling": 1})(_NodeActor)  # type: ignore[call-overload]
        for index, bundle in enumerate(bundles):
            place = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=index)
            options = {"num_cpus": 1, "num_gpus": bundle.get("GPU", 0), "scheduling_strategy": place}
            self._nodes.append(actor.options(**options).remote())

    def _check_paths(self) -> None:
        """Check that all nodes see the inputs and the folder. A new file tells it from another folder of its name."""
        with ExitStack() as cleanup:
            names = {path: str(path) for path in self._inputs}
            if self._folder:
                token = cleanup.enter_context(tempfile.NamedTemporaryFile(dir=self._folder.resolve(), prefix=".seen-"))
                names[Path(token.name)] = f"the run's folder, {self._folder}"
            for name, unseen in ray.get([node.unseen.remote([*names]) for node in self._nodes], timeout=_STARTING_S):
                if unseen:
                    raise InputError(
                        f"node {name} cannot see {names[unseen[0]]}; put it on a file system that all nodes share, "
                        "under the same path"
                    )

    def _start(self) -> None:
        meeting_point = ray.get(self._nodes[0].listen.remote(), timeout=_STARTING_S)
        worlds = [replace(world, meeting_point=meeting_point) for world in self._worlds]
        ray.get([node.start.remote(w) for node, w in zip(self._nodes, worlds, strict=True)], timeout=_STARTING_S)
        self._polls = {node.poll.remote(): index for index, node in enumerate(self._nodes)}

    def _post(self, devices: Sequence[int], content: bytes) -> None:
        by_node = defaultdict(list)
        for device in devices:
            by_node[device // self._node_size].append(device)
        for index, local_devices in by_node.items():
            self._nodes[index].send.remote(local_devices, content)

    def _poll(self, timeout_s: float) -> list[tuple[int, Message]]:
        if not self._polls:  # Every node is lost.
            time.sleep(timeout_s)
            return []
        messages: list[tuple[int, Message]] = []
        for poll in ray.wait([*self._polls], timeout=timeout_s)[0]:
            index = self._polls.pop(poll)
            try:
                messages += ray.get(poll)
                self._polls[self._nodes[index].poll.remote()] = index
            except RayError as error:
                cause = " ".join(str(error).split())[:300]
                messages.append(
                    (self._worlds[index].local_devices[0], Failure(f"Ray lost its node, or its actor: {cause}"))
                )
        return messages

    def _snapshots(self) -> dict[int, Snapshot]:
        calls = [node.snapshots.remote() for node in self._nodes]
        snapshots: dict[int, Snapshot] = {}
        for call in ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_S)[0]:
            with suppress(RayError):
                snapshots |= ray.get(call)
        return snapshots


def _connect(cleanup: ExitStack) -> None:
    """Join or start a Ray. A connection that the caller has made already is used, and left open."""
    if ray.is_initialized():
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    address, on_sigterm = os.environ.get("RAY_ADDRESS"), signal.getsignal(signal.SIGTERM)
    earlier = set(psutil.Process().children(recursive=True))
    own_cluster: dict[str, Any] = {} if address else {"include_dashboard": False}
    try:
        if head := re.fullmatch(r"([\w.-]+):(\d+)", address or ""):  # Ray itself would try for minutes.
            socket.create_connection((head[1], int(head[2])), _ANSWER_S).close()
        ray.init(address or "local", logging_level=logging.ERROR, log_to_driver=False, **own_cluster)
    except (OSError, OverflowError, ValueError, RayError) as error:
        raise InputError(f"--launcher ray: cannot join the Ray at {address or 'this machine'}: {error}") from None
    if not address:
        started = set(psutil.Process().children(recursive=True)) - earlier
        command = [sys.executable, "-c", _REAPER, *(str(process.pid) for process in started)]
        cleanup.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
    cleanup.callback(ray.shutdown)
    with suppress(ValueError):  # Outside the main thread, Ray has not replaced it.
        signal.signal(signal.SIGTERM, on_sigterm)


class _NodeActor:
    """Drives a `Node` for the controller, and ends with it. Its calls run in order, beside `poll`."""

    def __init__(self) -> None:
        self._address: str = ray.util.get_node_ip_address()
        self._listener: socket.socket | None = None

    def unseen(self, paths: list[Path]) -> tuple[str, list[Path]]:
        return self._name(), [path for path in paths if not os.access(path, os.R_OK)]

    def listen(self) -> tuple[str, int]:
        """Open the socket where workers meet. Device 0 inherits it, so no other program can take its port meanwhile."""
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        self._listener = socket.create_server((self._address, 0), family=family, backlog=socket.SOMAXCONN)
        return self._address, self._listener.getsockname()[1]

    def start(self, world: World) -> None:
        """Start this node's workers, on the interface that Ray uses unless the environment names another."""
        interfaces = psutil.net_if_addrs().items()
        rays = next((name for name, addresses in interfaces if self._address in (a.address for a in addresses)), None)
        settings = (interface_settings(rays) if rays else {}) | environment(world.is_cpu)
        self._node = Node(world, settings, self._listener.fileno() if self._listener else None, self._name())

    def send(self, devices: list[int], content: bytes) -> None:
        self._node.send(devices, content)

    @ray.method(concurrency_group="polling")
    def poll(self) -> list[tuple[int, Message]]:
        return self._node.poll(_NODE_POLL_S)

    def snapshots(self) -> dict[int, Snapshot]:
        return self._node.snapshots()

    def stop(self) -> None:
        self._node.stop()

    def _name(self) -> str:
        return f"{socket.gethostname()} at {self._address}"
