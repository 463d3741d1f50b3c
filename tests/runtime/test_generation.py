"""Generation through the paged cache, against transformers reading each finished sequence whole."""

import random
from functools import cache
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from realplan.planner.program.instructions import Run
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options
from realplan.runtime.samples.sample import NoiseKey, Sample
from tests import tiny
from tests.runtime import probes

PROMPTS = [random.Random(length).choices(range(61), k=length) for length in (1, 12, 5, 9) for _ in range(3)]
LENGTHS = {"prompt": 12, "response": {"mean": 3, "max": 24}}
STOP_TOKENS = {3, 4, 5}
TOKEN_BYTES = 4 * 2 * 2 * 8 * 4
ONE_DEVICE = Layout(range(1), 1, (4,))


def rollouts_of(prompts):
    from realplan.runtime.generation.engine import Rollout

    return [
        Rollout(Sample(index, 0, len(prompt), noise_key=NoiseKey(1, index)), list(prompt))
        for index, prompt in enumerate(prompts)
    ]


def rollouts(process, checkpoint, layout, cache_tokens, prompts=PROMPTS):
    """Also the size of the cache, and how many graphs were recorded."""
    from realplan.runtime.generation import native
    from realplan.runtime.generation.decoder import Decoder
    from realplan.runtime.generation.engine import generate
    from realplan.runtime.kernels.plain import attention, paged_attention
    from realplan.runtime.model import megatron_compat

    model = probes.build(process, checkpoint, layout)
    if model is None:
        return None
    job = probes.job_of(checkpoint.source.folder, lengths=LENGTHS)
    options = Options(micro_batch_tokens=12, kv_cache_gib=cache_tokens * TOKEN_BYTES / 2**30)
    run, decoder = Run(job.dataflow["actor_generate"], layout, options=options), Decoder(model)
    made = rollouts_of(prompts)
    with (
        mock.patch.object(attention, "TILE_TOKENS", 4),
        mock.patch.object(paged_attention, "GATHERED_KV_TOKENS", 40),
        mock.patch.object(native, "kv_page_tokens", return_value=4 if model.kernels.can_record else 1),
        mock.patch.object(model, "new_cache", wraps=model.new_cache) as new_cache,
        megatron_compat.as_global_groups(model.groups),
    ):
        generate(native.NativeEngine(run, job, STOP_TOKENS, decoder), made)
    cache_bytes = model.new_cache(*new_cache.call_args.args).store.nbytes
    return [(each.tokens, each.logprobs) for each in made], cache_bytes, len(decoder._graphs)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its last two layers have a window."""
    window = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2}
    return probes.Checkpoint.of(tiny.save_model(tmp_path_factory.mktemp("windowed"), "qwen3", **window))


@pytest.fixture(scope="module")
def roomy(pool, checkpoint):
    ((made, _, _),) = probes.ask(pool, rollouts, checkpoint, ONE_DEVICE, 10_000)
    return made


def test_logprobs_match_transformers(checkpoint, roomy):
    assert_logprobs_match_transformers(checkpoint, roomy)


@torch.no_grad()
def assert_logprobs_match_transformers(checkpoint, roomy):
    model = AutoModelForCausalLM.from_pretrained(checkpoint.source.folder)
    assert {len(logprobs) for _, logprobs in roomy} > {24}
    for tokens, logprobs in roomy:
        ids = torch.tensor(tokens)
        expected = model(ids[None]).logits[0, :-1].log_softmax(dim=1).gather(1, ids[1:, None])[-len(logprobs) :, 0]
        assert logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def assert_same_rollouts(made, expected):
    for (tokens, logprobs), (expected_tokens, expected_logprobs) in zip(made, expected, strict=True):
        assert tokens == expected_tokens
        assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("layout", "cache_tokens"),
    [
        (ONE_DEVICE, 36),
        (ONE_DEVICE, 200),
        (Layout(range(3), 1, (1, 2, 1)), 40),
        (Layout(range(4), 2, (2, 2)), 25),
        (Layout(range(1, 4), 1, (2, 1, 1), reversed=True), 40),
    ],
    ids=str,
)
@pytest.mark.slow_except("0 .*", "0-2 .*")
def test_a_small_cache_changes_nothing(pool, checkpoint, roomy, layout, cache_tokens):
    answers = probes.ask(pool, rollouts, checkpoint, layout, cache_tokens)
    made, cache_bytes, _ = answers[layout.mesh.index(layout.leader(0))]
    assert cache_bytes <= cache_tokens * TOKEN_BYTES
    assert_same_rollouts(made, roomy)


def interrupted_rollouts(process, checkpoint, layout):
    """Half are added late. Then all are paused with steps still in the pipeline, and go on under a new copy."""
    from realplan.runtime.generation.decoder import Decoder
    from realplan.runtime.generation.engine import generate
    from realplan.runtime.generation.native import NativeEngine
    from realplan.runtime.model import megatron_compat

    model, other = (probes.build(process, checkpoint, layout) for _ in range(2))
    if model is None:
        return None
    job, made = probes.job_of(checkpoint.source.folder, lengths=LENGTHS), rollouts_of(PROMPTS)
    run = Run(job.dataflow["actor_generate"], layout, options=Options(micro_batch_tokens=12, kv_cache_gib=1))
    engine = NativeEngine(run, job, STOP_TOKENS, Decoder(model))
    with megatron_compat.as_global_groups(model.groups):
        engine.wake(len(made))
        for half in (made[:6], made[6:]):
            engine.add(half)
            assert all(engine.step() for _ in range(5))
        paused = engine.pause()
        assert not engine.unfinished
        assert any(rollout.response for rollout in paused)
        engine.sleep()
        for parameter in model.parameters():
            parameter.data.zero_()
        engine.take_weights(other)
        assert not generate(engine, paused)
    return [(each.tokens, each.logprobs) for each in made]


@pytest.mark.parametrize("layout", [ONE_DEVICE, Layout(range(2), 1, (2, 2))], ids=str)
def test_adding_late_and_pausing_change_nothing(pool, checkpoint, roomy, layout):
    assert_same_rollouts(probes.ask(pool, interrupted_rollouts, checkpoint, layout)[-1], roomy)


@pytest.mark.parametrize(("layout", "cache_tokens"), [(ONE_DEVICE, 44), (Layout(range(4), 2, (2, 2)), 25)], ids=str)
@pytest.mark.slow
def test_fused_kernels_in_graphs_change_nothing(fused_pool, checkpoint, roomy, layout, cache_tokens):
    made, cache_bytes, graphs = probes.ask(fused_pool, rollouts, checkpoint, layout, cache_tokens, PROMPTS[:6])[-1]
    assert cache_bytes <= cache_tokens * TOKEN_BYTES
    assert graphs
    assert_same_rollouts(made, roomy[:6])


def recordings(process, checkpoint):
    """How many graphs each of three calls records. Before the last, a weight moves on one of the two ranks."""
    from realplan.runtime.device.graphs import GraphRecorder
    from realplan.runtime.generation import decoder, engine, native
    from realplan.runtime.model import megatron_compat

    model, counts = probes.build(process, checkpoint, Layout(range(2), 2, (4,))), []
    if model is None:
        return None
    job = probes.job_of(checkpoint.source.folder, lengths={"prompt": 1, "response": 3})
    run, kept = Run(job.dataflow["actor_generate"], model.layout), decoder.Decoder(model)
    # A GPU's allocator tends to give the same memory again. Here it is made to.
    same = cache(lambda: decoder._Memory(model.new_cache(4, 1), torch.empty(99).int(), model.empty_hidden(1), 4))
    for call in range(3):
        if call == 2 and process.device.index == 1:
            model.output_layer.weight.data = model.output_layer.weight.clone()
        with (
            mock.patch.object(kept, "_new_memory", return_value=same()),
            mock.patch.object(GraphRecorder, "run_and_record", wraps=GraphRecorder().run_and_record) as record,
            megatron_compat.as_global_groups(model.groups),
        ):
            engine.generate(native.NativeEngine(run, job, (), kept), rollouts_of([[7]]))
        counts.append(record.call_count)
    return counts


@pytest.mark.slow
def test_graphs_last_until_memory_moves_on_any_rank(fused_pool, checkpoint):
    assert probes.ask(fused_pool, recordings, checkpoint) == [[1, 0, 1]] * 2


def memory_sizes(process, checkpoint):
    """The sizes of the memory that graphs read, in calls of 2, 3 and 1 sequences."""
    from realplan.runtime.generation import decoder, native

    if (model := probes.build(process, checkpoint, ONE_DEVICE)) is None:
        return None
    job, kept, sizes = probes.job_of(checkpoint.source.folder, lengths=LENGTHS), decoder.Decoder(model), []
    run = Run(job.dataflow["actor_generate"], ONE_DEVICE, options=Options(kv_cache_gib=1))
    engine = native.NativeEngine(run, job, (), kept)
    for sequences in (2, 3, 1):
        engine.wake(sequences)
        sizes.append((kept._memory.cache.store.numel(), kept._memory.encoded.numel()))
        engine.sleep()
    return sizes


def test_a_smaller_call_takes_the_same_memory_so_that_graphs_last(fused_pool, checkpoint):
    ((first, larger, smaller),) = probes.ask(fused_pool, memory_sizes, checkpoint)
    assert first < larger == smaller
