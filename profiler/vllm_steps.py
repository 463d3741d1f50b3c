"""Times vLLM's whole engine steps in a worker, as a run takes them."""

import random
import time
from collections.abc import Callable
from statistics import median

from realplan.planner.cost.profile.file import EngineSteps
from realplan.planner.program.lowering import WEIGHTS
from realplan.planner.program.sharding.shard_map import shard_map
from realplan.profiler.vllm_series import TIMED_STEPS, WARM_STEPS, VllmSeries
from realplan.runtime.generation.engine import GenerationEngine, Rollout
from realplan.runtime.model.weights import part_of
from realplan.runtime.samples.sample import NoiseKey, Sample
from realplan.runtime.vllm.installation import installed_version
from realplan.runtime.vllm.launch import start_vllm
from realplan.runtime.worker.process import Process

_PREFILLS = 3


def measure_vllm(process: Process, series: VllmSeries) -> EngineSteps | None:
    """Return the times of a series' steps, or None on a device outside its replica."""
    settings, generator = series.settings, random.Random(0)
    if not (held := start_vllm(settings, process.device, process.groups, is_refilled=True)):
        return None
    held.restore(WEIGHTS)
    for piece in shard_map(settings.shape, settings.layout, process.device.index):
        part_of(held.model, piece.parameter, piece.local_box).uniform_(-0.03, 0.03)
    engine = held.engine(series.run, series.job, (), None)

    def timed(work: Callable[[GenerationEngine, list[Rollout]], float], sequences: int, context: int) -> float:
        samples = (Sample(index, index, context, noise_key=NoiseKey(1, index)) for index in range(sequences))
        rollouts = [Rollout(it, generator.choices(range(settings.shape.vocab), k=context), limit=1) for it in samples]
        engine.wake(sequences)
        engine.add(rollouts)
        time_s = work(engine, rollouts)
        engine.pause()
        engine.sleep()
        return time_s

    steps = EngineSteps(
        engine="vllm",
        version=installed_version() or "",
        tp=settings.layout.tp,
        layers=settings.shape.layers,
        decode=tuple((count, context, timed(_decode_s, count, context)) for count, context in series.decode),
        prefill=tuple(
            (count * context, context, median(timed(_prefill_s, count, context) for _ in range(_PREFILLS)))
            for count, context in series.prefill
        ),
    )
    held.model.close()
    return steps


def _prefill_s(engine: GenerationEngine, rollouts: list[Rollout]) -> float:
    start_s = time.perf_counter()
    while engine.step():
        pass
    return time.perf_counter() - start_s


def _decode_s(engine: GenerationEngine, rollouts: list[Rollout]) -> float:
    """Time a step in which all decode. They start together, since their prompts are in the cache by then."""
    _prefill_s(engine, rollouts)
    for rollout in rollouts:
        rollout.limit = None
        engine.resume(rollout)
    for _ in range(WARM_STEPS):
        engine.step()
    start_s = time.perf_counter()
    for _ in range(TIMED_STEPS):
        engine.step()
    return (time.perf_counter() - start_s) / TIMED_STEPS
