"""Says what to time of vLLM: whole engine steps, of as many of the model's layers as one replica has room for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from realplan.planner.program.instructions import Run
from realplan.planner.program.sharding.shard_map import stage_parameters
from realplan.planner.spec.cache import cache_sizes
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.lengths import Lengths
from realplan.planner.spec.placement import Options
from realplan.planner.spec.vllm_rules import vllm_obstacle
from realplan.planner.units import GIB
from realplan.profiler.series import ladder
from realplan.runtime.data.numerics import Numerics
from realplan.runtime.vllm.settings import PAGE_TOKENS, VllmSettings

# A sequence decodes for so many steps. Those before and after the timed ones let all start, and keep all running.
RESPONSE_TOKENS, WARM_STEPS, TIMED_STEPS = 16, 4, 8
_STEP_TOKENS = 8192
# The shares of a device's memory that the weights and the cache may take.
_WEIGHTS_SHARE, _CACHE_SHARE = 0.4, 0.3


@dataclass(frozen=True)
class VllmSeries:
    """Describes the steps of one replica. A point is a number of sequences, and the length of each."""

    job: Job
    run: Run
    settings: VllmSettings
    decode: tuple[tuple[int, int], ...]
    prefill: tuple[tuple[int, int], ...]


def vllm_series_of(job: Job, devices: int, memory_bytes: float) -> Iterator[VllmSeries]:
    """Yield a series at the least and at the most TP that the devices allow, since each start of vLLM compiles."""
    if call := job.dataflow.generator:
        degrees = [
            tp for tp in job.shapes[call.model].tp_degrees(devices) if not vllm_obstacle(job, call, CallEntry(tp=tp))
        ]
        yield from (_series(job, tp, memory_bytes) for tp in sorted({*degrees[:1], *degrees[-1:]}))


def _series(job: Job, tp: int, memory_bytes: float) -> VllmSeries:
    call = job.dataflow.generator
    assert call
    whole, contexts = job.shapes[call.model], sorted({max(PAGE_TOKENS, job.lengths.longest // n) for n in (16, 2)})
    share = _WEIGHTS_SHARE * memory_bytes / (stage_parameters(whole, range(whole.layers), tp) * job.value_bytes)
    shape = whole.model_copy(update={"layers": max(1, int(min(1, share) * whole.layers))})
    lengths = Lengths.model_validate({"prompt": contexts[-1], "response": RESPONSE_TOKENS})
    options = Options(max(_STEP_TOKENS, contexts[-1]), kv_cache_gib=_CACHE_SHARE * memory_bytes / GIB)
    job = job.model_copy(update={"lengths": lengths})
    run = Run(call, Layout(range(tp), tp, (whole.layers,), engine="vllm"), options=options)
    settings = replace(VllmSettings.of(job, run, Numerics.of(shape)), shape=shape)
    cache_tokens = settings.cache_bytes // cache_sizes(shape, tp, (shape.layers,), job.value_bytes).token_bytes

    def points(most_tokens: int, added_tokens: int) -> Iterator[tuple[int, int]]:
        for context in contexts:
            most = min(settings.step_sequences, max(1, most_tokens // (context + added_tokens)))
            yield from ((sequences, context) for sequences in ladder(1, most, 8))

    decode = points(cache_tokens, RESPONSE_TOKENS + PAGE_TOKENS)
    return VllmSeries(job, run, settings, tuple(decode), tuple(points(settings.step_tokens, 0)))
