"""Measures a profile: starts workers on a node or two, shares out the work, and fills the tables."""

import logging
from collections import deque
from collections.abc import Iterator
from typing import Any

import psutil

from realplan.planner.cost.profile.file import (
    PROFILE_FORMAT,
    PROFILED_COLLECTIVES,
    EngineSteps,
    LayerQuantity,
    LayerTable,
    LinkOperation,
    LinkTable,
    ModelTables,
    Profile,
    Reach,
)
from realplan.planner.errors import InputError, RunError
from realplan.planner.models.layer_kinds import LayerKind
from realplan.planner.models.shape import Shape
from realplan.planner.report.progress import Status
from realplan.planner.spec.devices import presets_named_in
from realplan.planner.spec.job import Job
from realplan.planner.units import GIB
from realplan.profiler.series import QUANTITIES, Series, bodies_of, series_of
from realplan.profiler.vllm_series import vllm_series_of
from realplan.profiler.worker_api import ProfilerApi
from realplan.runtime.device.device import gpu_count
from realplan.runtime.launch.requests import Request, remote
from realplan.runtime.launch.workers import LocalWorkers, Workers
from realplan.runtime.preflight import check_devices
from realplan.runtime.vllm.installation import installation_obstacle

logger = logging.getLogger("realplan")

# For each series, the readings at each size that was reached.
Results = dict[Series, dict[int, dict[LayerQuantity, float]]]


def measure(job: Job, launcher: str, status: Status) -> Profile:
    with _workers(job, launcher) as workers:
        status("Starting the workers")
        return measure_on(workers, job, status)


def _workers(job: Job, launcher: str) -> Workers:
    cluster = job.cluster
    if launcher == "ray":
        from realplan.runtime.launch.ray_workers import RayWorkers

        return RayWorkers(cluster, min(2, cluster.nodes) * cluster.devices_per_node, None, [ProfilerApi.module()])
    check_devices(cluster, cluster.devices_per_node if cluster.is_cpu else 1, job.origin.label)
    devices = cluster.devices_per_node if cluster.is_cpu else min(cluster.devices_per_node, gpu_count())
    return LocalWorkers(devices, cluster.is_cpu, None, [ProfilerApi.module()])


def measure_on(workers: Workers, job: Job, status: Status) -> Profile:
    hardware, memory_bytes = workers.ask_all(Request(remote(ProfilerApi.start)))[0]
    if memory_bytes:
        _check_gpu(job, hardware, memory_bytes / GIB)
    bodies, node = bodies_of(job), job.cluster.devices_per_node
    wanted = [series for shape in bodies for tp in shape.tp_degrees(node) for series in series_of(job, shape, tp)]
    for family in sorted({shape.family for shape in bodies if not shape.runnable}):
        logger.warning("The runtime has no %s layers to time, so the preset stands in for them.", family)
    results = _measure_layers(workers, [series for series in wanted if series.roofline.shape.runnable], status)
    communicator_gib, peer_gib = _measure_nccl_memory(workers, node) if memory_bytes else (None, None)
    links = tuple(_measure_links(workers, node, status))
    steps = tuple(_measure_vllm(workers, job, memory_bytes or psutil.virtual_memory().available / node, status))
    generating = job.dataflow.generator and job.shapes[job.dataflow.generator.model].body()
    models = (
        ModelTables(
            shape=shape,
            tables=tuple(_tables(shape, wanted, results)),
            engine_steps=steps if steps and shape.body() == generating else None,
        )
        for shape in bodies
    )
    return Profile(
        format=PROFILE_FORMAT,
        device=job.cluster.device_name,
        dtype=job.dtype,
        hardware=hardware,
        memory_gib=memory_bytes and memory_bytes / GIB,
        host_memory_gib=psutil.virtual_memory().total / GIB,
        communicator_memory_gib=communicator_gib,
        peer_memory_gib=peer_gib,
        models=tuple(models),
        links=links,
    )


def _check_gpu(job: Job, hardware: str, memory_gib: float) -> None:
    """Refuse a GPU other than the job's, whose timings would mislead every later search."""
    cluster = job.cluster
    is_alike = cluster.device in presets_named_in(hardware) and 0.75 < memory_gib / cluster.datasheet.memory_gib < 1.3
    if isinstance(cluster.device, str) and not is_alike:
        raise InputError(
            f"{job.origin.label}: cluster.device: is {cluster.device_name}, and this machine has {hardware} with "
            f"{memory_gib:.0f} GiB; profile on the job's device, or change it with --set cluster.device=..."
        )


def _measure_layers(workers: Workers, wanted: list[Series], status: Status) -> Results:
    """Time all series, giving each worker the next when it has finished one."""
    waiting, idle = deque(wanted), list(range(workers.devices))
    running: dict[int, Series] = {}
    results: Results = {}
    while waiting or running:
        while waiting and idle:
            series = running[device := idle.pop()] = waiting.popleft()
            label = f"while timing {series.activity} at tp {series.roofline.tp}"
            workers.send([device], Request(remote(ProfilerApi.measure_series, series), label))
        status(f"Timing layers: {len(results)} of {len(wanted)} series done")
        device, readings = workers.receive()
        results[running.pop(device)] = readings
        idle.append(device)
    workers.ask_all(Request(remote(ProfilerApi.release_layers), "while closing"))
    return results


def _tables(shape: Shape, wanted: list[Series], results: Results) -> Iterator[LayerTable]:
    tables: dict[tuple[LayerQuantity, int, LayerKind | None], tuple[list[Any], list[Any]]] = {}
    for series in (series for series in wanted if series.roofline.shape == shape):
        readings = results.get(series, {})
        for quantity in QUANTITIES[series.activity]:
            points, skipped = tables.setdefault((quantity, series.roofline.tp, series.kind), ([], []))
            points += [(size, series.context, values[quantity]) for size, values in readings.items()]
            skipped += [(size, series.context) for size in series.sizes if size not in readings]
    for (quantity, tp, kind), (points, skipped) in tables.items():
        yield LayerTable(
            quantity=quantity,
            tp=tp,
            kind=kind,
            source="measured" if points else "preset",
            points=tuple(points),
            skipped=tuple(skipped),
        )


def _measure_vllm(workers: Workers, job: Job, memory_bytes: float, status: Status) -> Iterator[EngineSteps]:
    """Time vLLM, if it is installed and can run the job. It comes last, since a failure of it ends the workers."""
    if installation_obstacle(job.cluster.is_cpu):
        return
    for series in vllm_series_of(job, min(job.cluster.devices_per_node, workers.devices), memory_bytes):
        tp, request = series.run.layout.tp, Request(remote(ProfilerApi.measure_vllm, series), "while timing vLLM")
        status(f"Timing vLLM at tp {tp}")
        try:
            steps = workers.ask_all(request)[0]
        except RunError as error:
            logger.warning("vLLM could not be timed at tp %d, and the profile has all else: %s", tp, error)
            return
        assert steps
        yield steps


def _measure_nccl_memory(workers: Workers, devices_per_node: int) -> list[float | None]:
    """Return the most GiB that any device of the first node gave to a communicator, and to a peer."""
    devices = range(min(devices_per_node, workers.devices))
    if len(devices) == 1:
        return [None, None]
    request = Request(remote(ProfilerApi.measure_nccl_memory, devices), "while measuring NCCL's memory")
    readings = filter(None, workers.ask_all(request))
    return [max(0, *sizes) / GIB or None for sizes in zip(*readings, strict=True)]


def _measure_links(workers: Workers, devices_per_node: int, status: Status) -> Iterator[LinkTable]:
    """Time each operation inside a node, and between two, where a device pairs with the one at its place."""
    on_node = min(devices_per_node, workers.devices)
    sizes = {size for size in range(2, devices_per_node + 1) if devices_per_node % size == 0} | {on_node}
    inside: list[tuple[LinkOperation, int]] = [("host_copy", 1), ("device_copy", 1), ("send", 2)]
    inside += [(operation, size) for size in sorted(sizes - {1}) for operation in PROFILED_COLLECTIVES]
    wanted: list[tuple[LinkOperation, int, Reach]] = [(operation, size, "intra_node") for operation, size in inside]
    wanted += [("send", 2, "inter_node"), *((operation, 2, "inter_node") for operation in PROFILED_COLLECTIVES)]
    for done, (operation, devices, span) in enumerate(wanted):
        status(f"Timing links: {done} of {len(wanted)} done")
        if span == "inter_node":
            groups = [range(first, workers.devices, on_node) for first in range(workers.devices - on_node)]
        else:
            firsts = (
                node + first
                for node in range(0, workers.devices, on_node)
                for first in range(0, on_node - devices + 1, devices)
            )
            groups = [range(first, first + devices) for first in firsts]
        request = Request(remote(ProfilerApi.measure_link, operation, groups), f"while timing {operation}")
        points = tuple(workers.ask_all(request)[0]) if groups else ()
        source = "measured" if points else "preset"
        yield LinkTable(operation=operation, devices=devices, span=span, source=source, points=points)
