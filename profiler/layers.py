"""A worker's part in measuring layers: it follows a series as far as time and memory allow."""

from dataclasses import dataclass

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from realplan.planner.program.limits import LOGITS_CHUNK_TOKENS, kv_page_tokens
from realplan.planner.program.sharding.shard_map import stage_parameters
from realplan.planner.spec.layout import Layout
from realplan.profiler.layer_bench import Bench, Readings
from realplan.profiler.series import QUANTITIES, Series
from realplan.runtime.model import megatron_compat
from realplan.runtime.worker.process import Process

LONGEST_POINT_S = 1.0


@dataclass
class _Station:
    groups: ProcessGroupCollection
    bench: Bench | None = None


def open_station(process: Process) -> tuple[str, int | None]:
    """Returns the device's description and memory."""
    alone = [process.groups.of_layout(Layout(range(d, d + 1), 1, (1,))) for d in range(process.device.count)]
    process.state = _Station(alone[process.device.index])
    return process.device.describe(), process.device.total_bytes()


def close_bench(process: Process) -> None:
    if process.state.bench:
        process.state.bench.close()
    process.state.bench = None


def measure_series(process: Process, series: Series) -> dict[int, Readings]:
    """Readings for the sizes up to the first that is too slow or too large."""
    station: _Station = process.state
    if station.bench and station.bench.shape != series.stand_in:
        close_bench(process)
    slowest, readings, slowdown = QUANTITIES[series.activity][0], {}, 1.0
    for size in series.sizes:
        modelled_s = series.roofline.value(slowest, size, series.context)
        # A host that runs out of memory kills the process and raises nothing, so this is judged beforehand.
        needed_bytes = _working_bytes(series, size, kv_page_tokens(process.device.is_cpu))
        needed_bytes += 0 if station.bench else 10 * _parameters(series)
        if modelled_s * slowdown > LONGEST_POINT_S or needed_bytes > process.device.free_bytes():
            break
        try:
            readings[size] = _measure(process, series, size)
        except torch.OutOfMemoryError:
            break
        slowdown = readings[size][slowest] / modelled_s
    return readings


def _measure(process: Process, series: Series, size: int) -> Readings:
    station: _Station = process.state
    if station.bench is None:
        dtype = torch.float32 if series.roofline.value_bytes == 4 else torch.bfloat16
        station.bench = Bench(series.stand_in, dtype, process.device, station.groups)
    with megatron_compat.as_global_groups(station.groups):
        readings: Readings = getattr(station.bench, series.activity)(size, series.context)
    return readings


def _parameters(series: Series) -> int:
    return stage_parameters(series.stand_in, range(series.stand_in.layers), 1)


def _working_bytes(series: Series, size: int, page_tokens: int) -> float:
    """A generous estimate."""
    roofline, shape = series.roofline, series.stand_in
    if series.activity == "update":
        return 12 * _parameters(series)
    if series.activity in ("train_ends", "sample"):
        logits = min(size, LOGITS_CHUNK_TOKENS) * shape.vocab
        return 10 * _parameters(series) + 32 * (logits + size * shape.hidden)
    sequences = {"decode": size, "prefill": size // series.context}.get(series.activity, 0)
    cached_tokens = sequences * (series.context + page_tokens - 1)
    cache_bytes = cached_tokens * shape.layers * shape.kv_values_per_token(1) * roofline.value_bytes
    return float(
        cache_bytes
        + (1 + shape.layers) * roofline.block_activation_bytes(size, series.context)
        + 4 * _parameters(series)
    )
