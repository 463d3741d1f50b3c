"""Llama-3-8B's decoding and training against the card's own limits. A CPU runs small shapes, and has no targets."""

import time
from itertools import pairwise
from statistics import median
from unittest import mock

import torch

from benchmarks.gpu_check import models
from benchmarks.gpu_check.machine import ask
from realplan.planner.program.sharding.shard_map import block_parameters
from realplan.planner.spec.layout import Layout
from realplan.profiler.timing import Stopwatch
from tests.runtime.kernel_cases import Inputs, Sizes

MODEL = "llama-3-8b"
LEAST_BANDWIDTH_SHARE, MOST_OVER_FLOOR, LEAST_FLOP_SHARE = 0.7, 1.4, 0.4
# A response outlasts the passes of the prefill, so that all sequences come to decode together.
_STEPS = 64
_REPEATS = 20
_DRAFTED = 4


def check(machine, findings):
    sequences, context = (4, 256) if machine.is_cpu else (64, 4096)
    job = models.job_of(MODEL, machine.cluster(1), sequences, context, _STEPS)
    shape = models.shape_of(job)

    def judge(compare, name, value, target):
        findings.note(name, value) if machine.is_cpu else compare(name, value, target)

    with machine.workers(1) as use:
        byte_s = ask(use, copy_bandwidth)
        findings.note("copy bandwidth in GB/s, read and written", byte_s / 1e9)
        with findings.guard("decoding attention"):
            share = ask(use, attention_bandwidth, shape, sequences, context) / byte_s
            name = f"decoding attention at {sequences} x {context} tokens, share of that"
            judge(findings.at_least, name, share, LEAST_BANDWIDTH_SHARE)
        for batch, tokens in ((sequences, context), (sequences, context // 4), (1, context // 4)):
            with findings.guard(f"decoding {batch} x {tokens} tokens"):
                step_s = ask(use, decoding_step_s, job, shape, batch, tokens)
                name = f"a step of {step_s * 1e3:.3g} ms at {batch} x {tokens} tokens, over its memory traffic's floor"
                judge(findings.at_most, name, step_s * byte_s / _step_bytes(shape, batch, tokens), MOST_OVER_FLOOR)
        for batch in (1, sequences // 2):
            with findings.guard(f"verifying drafts of {batch}"):
                plain_s, verifying_s = (ask(use, decoding_step_s, job, shape, batch, context, n) for n in (0, _DRAFTED))
                name = f"a step that verifies {_DRAFTED} drafted tokens at {batch} x {context}, over one that does not"
                findings.note(name, verifying_s / plain_s)
        with findings.guard("training"):
            share = ask(use, training_flop_s, shape, 2 * context, context) / (job.cluster.datasheet.tflops * 1e12)
            judge(findings.at_least, "a block's training, share of peak FLOP/s", share, LEAST_FLOP_SHARE)


def _step_bytes(shape, batch, tokens):
    """A step reads the blocks, the head and the KV cache once."""
    cached = batch * (tokens + _STEPS / 2) * shape.cached_values(shape.layer_kinds[-1], 1)
    return 2 * (
        shape.layers * (block_parameters(shape, 1, shape.layer_kinds[-1]) + cached) + shape.vocab * shape.hidden
    )


def _time_s(device, work):
    """Time it inside a CUDA graph, where no launch waits for Python."""
    watch, replay = Stopwatch(device), device.graph_recorder().run_and_record(lambda: [work() for _ in range(_REPEATS)])

    def lap():
        with watch.lap("all"):
            replay()

    return watch.medians(lap)["all"] / _REPEATS


def copy_bandwidth(process):
    source = torch.zeros(2 ** (26 if process.device.is_cpu else 30), dtype=torch.uint8, device=process.device.place)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _time_s(process.device, lambda: target.copy_(source))


def attention_bandwidth(process, shape, sequences, context):
    sizes = Sizes(sequences, context, shape.kv_heads, shape.heads // shape.kv_heads, shape.head_dim)
    given = Inputs(process.device, sizes, torch.bfloat16, torch.bfloat16)
    given.lengths = [context] * sequences
    (cache, batch), query = given.paged([1] * sequences), given.normal(sequences, shape.heads, shape.head_dim)
    attention = process.device.kernels(torch.bfloat16).paged_attention(batch)
    return cache.nbytes / _time_s(process.device, lambda: attention(query, cache, None))


def decoding_step_s(process, job, shape, batch, tokens, draft_tokens=0):
    """Return the median time from one step to the next in a real call, the host's share included."""
    from realplan.runtime.generation import speculation
    from realplan.runtime.generation.decoder import Decoder

    starts_s = []

    class Timed(Decoder):
        def __call__(self, planned, received, decoding):
            starts_s.extend([time.perf_counter()] * (bool(decoding) and len(planned.spans) == batch))
            return super().__call__(planned, received, decoding)

    # No draft of a random model is accepted, and they are to be verified all the same.
    with mock.patch.object(speculation, "LEAST_ACCEPTANCE", 0):
        models.generated(Timed(models.random_model(process, shape)), job, [tokens] * batch, (), draft_tokens)
    return median(later - earlier for earlier, later in pairwise(starts_s))


def training_flop_s(process, shape, tokens, context):
    """Count a backward pass as two forward passes, and attention over the half of the sequence that a token sees."""
    from realplan.profiler.layer_bench import Bench
    from realplan.runtime.model import megatron_compat

    groups = process.groups.of_layout(Layout(range(1), 1, (2,)))
    bench = Bench(shape.model_copy(update={"layers": 2, "vocab": 8}), torch.bfloat16, process.device, groups)
    with megatron_compat.as_global_groups(groups):
        readings = bench.train_block(tokens, context)
    bench.close()
    forward = 2 * block_parameters(shape, 1, shape.layer_kinds[-1]) + 2 * context * shape.heads * shape.head_dim
    return 3 * forward * tokens / (readings["block_forward_s"] + readings["block_backward_s"])
