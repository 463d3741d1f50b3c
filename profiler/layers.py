"""Times layers in a worker, following each series of sizes as far as time and memory allow."""

import torch

from realplan.planner.program.limits import LOGITS_CHUNK_TOKENS, kv_page_tokens
from realplan.planner.program.sharding.shard_map import stage_parameters
from realplan.planner.spec.cache import cache_sizes
from realplan.planner.spec.layout import Layout
from realplan.profiler.layer_bench import Bench, Readings
from realplan.profiler.series import QUANTITIES, Series
from realplan.runtime.model import megatron_compat
from realplan.runtime.worker.process import Process

LONGEST_POINT_S = 1.0


class LayerTimer:
    """Times layers on this worker's device alone. All workers must build theirs together, since it creates groups."""

    def __init__(self, process: Process) -> None:
        self._device = process.device
        alone = [process.groups.of_layout(Layout(range(d, d + 1), 1, (1,))) for d in range(self._device.count)]
        self._groups = alone[self._device.index]
        self._bench: Bench | None = None

    def release(self) -> None:
        if self._bench:
            self._bench.close()
        self._bench = None

    def measure_series(self, series: Series) -> dict[int, Readings]:
        """Return readings for a series' sizes, up to the first that is too slow or too large."""
        if self._bench and self._bench.shape != series.stand_in:
            self.release()
        slowest, readings, slowdown = QUANTITIES[series.activity][0], {}, 1.0
        for size in series.sizes:
            modelled_s = series.roofline.value(slowest, size, series.context)
            # A host that runs out of memory kills the process and raises nothing, so this is judged beforehand.
            needed_bytes = _working_bytes(series, size, kv_page_tokens(self._device.is_cpu))
            needed_bytes += 0 if self._bench else 10 * _parameters(series)
            if modelled_s * slowdown > LONGEST_POINT_S or needed_bytes > self._device.free_bytes():
                break
            try:
                readings[size] = self._measure(series, size)
            except torch.OutOfMemoryError:
                break
            slowdown = readings[size][slowest] / modelled_s
        return readings

    def _measure(self, series: Series, size: int) -> Readings:
        if self._bench is None:
            dtype = torch.float32 if series.roofline.value_bytes == 4 else torch.bfloat16
            self._bench = Bench(series.stand_in, dtype, self._device, self._groups)
        with megatron_compat.as_global_groups(self._groups):
            readings: Readings = getattr(self._bench, series.activity)(size, series.context)
        return readings


def _parameters(series: Series) -> int:
    return stage_parameters(series.stand_in, range(series.stand_in.layers), 1)


def _working_bytes(series: Series, size: int, page_tokens: int) -> float:
    """Estimate generously the memory that timing one size takes."""
    roofline, shape = series.roofline, series.stand_in
    if series.activity == "update":
        return 12 * _parameters(series)
    if series.activity in ("train_ends", "sample"):
        logits = min(size, LOGITS_CHUNK_TOKENS) * shape.vocab
        return 10 * _parameters(series) + 32 * (logits + size * shape.hidden)
    sequences = {"decode": size, "prefill": size // series.context}.get(series.activity, 0)
    cache = cache_sizes(shape, 1, (shape.layers,), roofline.value_bytes)
    cache_bytes = cache.bytes_for(sequences, series.context + page_tokens - 1)
    return float(
        cache_bytes
        + (1 + shape.layers) * roofline.block_activation_bytes(size, series.context)
        + roofline.tiled_bytes(size, is_backward=True)
        + 4 * _parameters(series)
    )
