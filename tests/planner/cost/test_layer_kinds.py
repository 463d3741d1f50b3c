"""Models with several kinds of layer, against cases worked by hand and against brute force."""

from itertools import combinations, pairwise

import numpy as np
import pytest

import realplan
from realplan.planner.cost.calls.cache import kv_bytes_per_token
from realplan.planner.cost.calls.communication import blocks_communication_s
from realplan.planner.cost.calls.generation import replica_prompts, running_and_cached, waves_of
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import training_memory
from realplan.planner.cost.calls.passes import StageTimes
from realplan.planner.cost.layers import mixer_kernels
from realplan.planner.cost.model import CostModel, roofline_of
from realplan.planner.cost.profile.file import Profile
from realplan.planner.spec.cache import CacheSizes
from realplan.planner.spec.stages import balanced, kinds_of, layer_work, stages_of
from tests.planner.cost.ideal import ATTENTION_S, BLOCK, HEAD_S, LAYER_S, MODEL, TRAFFIC, idealize, layouts, step_s

MIXED = ("qwen3.5-35b-a3b", "nemotron-3-nano-30b-a3b", "gpt-oss-20b", "gemma-4-26b-a4b", "glm-4.5-air", "deepseek-v3.2")


def job_of(model, **changes):
    job = {
        "algorithm": {"name": "grpo", "kl_coef": 0},
        "models": {"actor": model, "reward": "rewards.py:score"},
        "cluster": {"device": "h200", "devices_per_node": 8},
        "batch": {"prompts": 16, "samples_per_prompt": 4},
        "lengths": {"prompt": 64, "response": 961},
    }
    return realplan.load_job(job | changes)


def one_replica(model, engine="megatron", stages=None, **changes):
    job = job_of(model, **changes)
    stage_layers = stages or (job.shapes["actor"].layers,)
    return LayoutBatch(CostModel(job), "actor", 1, stage_layers, np.array([[1]]), engine_key=engine)


def of_kind(layout, mixer):
    return next(layer.roofline for layer in layout.blocks if layer.roofline.kind.mixer == mixer)


def test_a_stage_with_the_dense_layers_is_priced_by_them(monkeypatch):
    """Two dense layers of width 4,096, then two in which a token passes two routed experts and a shared one of 256."""
    idealize(monkeypatch)
    model = {"model_type": "glm4_moe", "head_dim": 128, "first_k_dense_replace": 2, "moe_intermediate_size": 256}
    model |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
    weights = BLOCK - 3 * 1024 * 4096 + 1024 * (3 * 3 * 256 + 8)
    experts_s = 3 * 2 * 1024 * weights / 1e12 + 3.5 * ATTENTION_S
    one_s = 2 * LAYER_S + 2 * experts_s + 4 * HEAD_S
    assert step_s({"devices": 0}, model=model) == pytest.approx(8 * one_s, rel=1e-4)
    call = {"devices": "0-1", "stage_layers": [2, 2], "micro_batch_sequences": 1}
    assert step_s(call, model=model) == pytest.approx(one_s + 7 * 2 * LAYER_S, rel=1e-4)


@pytest.mark.parametrize("model", MIXED)
def test_the_slowest_and_the_fullest_stage_are_those_of_all_stages(model):
    rng, shape = np.random.default_rng(0), job_of(model).shapes["actor"]
    for pp in (2, 5, 11):
        ends = [0, *sorted(rng.choice(range(1, shape.layers), pp - 1, replace=False).tolist()), shape.layers]
        stage_layers, costs = tuple(np.diff(ends).tolist()), dict(zip(kinds_of(shape), rng.random(9), strict=False))
        sums = [sum(costs[kind] for kind in shape.layer_kinds[first:end]) for first, end in pairwise(ends)]
        assert StageTimes(stages_of(shape, stage_layers), 0, [*costs.values()], 0, 0).slowest_s == pytest.approx(
            max(sums)
        )

        memory = training_memory(one_replica(model, stages=stage_layers), 1024, "none", False)
        assert memory.in_flight_bytes(4) == max(min(4, pp - stage) * memory.kept_bytes(stage) for stage in range(pp))


@pytest.mark.parametrize("model", MIXED)
def test_no_cut_has_a_faster_slowest_stage_than_the_balanced_one(model):
    shape = job_of(model).shapes["actor"]
    works = np.cumsum([0, *(round(layer_work(shape, kind, 8000)) for kind in shape.layer_kinds)])
    works[-1] += shape.vocab // 2
    for pp in (2, 3):
        cuts = ([0, *inner, shape.layers] for inner in combinations(range(1, shape.layers), pp - 1))
        found = np.cumsum([0, *balanced(shape, pp, 8000, 0.5)])
        assert np.diff(works[found]).max() == min(np.diff(works[cut]).max() for cut in cuts)
    assert balanced(shape, shape.layers, 8000, 0.5) == (1,) * shape.layers


def test_a_layer_of_one_part_sums_over_tp_once(monkeypatch):
    idealize(monkeypatch)
    layout = layouts({"devices": "0-1", "tp": 2}, links=1, models={"actor": "nemotron-3-nano-30b-a3b"})
    assert blocks_communication_s(layout, 1000) == pytest.approx([1000 * 2688 * 2 / 1e9] * 3)


def test_a_recurrent_layer_decodes_by_its_state_however_long_the_sequence_is(monkeypatch):
    idealize(monkeypatch)
    linear = of_kind(layouts({"devices": 0}, device=TRAFFIC, models={"actor": "qwen3.5-35b-a3b"}), "gated_delta")
    state_bytes = 32 * 128 * 128 * 4 + 8192 * 4 * 2
    expected_s = 10 * mixer_kernels.FITTED.update_passes * state_bytes / 1e9
    for tokens, context, span in ((10, 100, 1), (10, 100_000, 1), (40, 100, 4)):
        assert linear.block.mixer.decode_s(linear.kernels, tokens, context, span) == pytest.approx(expected_s)


def test_beyond_its_picks_only_the_indexer_grows_with_a_sequence(monkeypatch):
    idealize(monkeypatch)
    sparse, fitted = layouts({"devices": 0}, models={"actor": "deepseek-v3.2"}).layers.roofline, mixer_kernels.FITTED
    short_s, long_s = (sparse.block.mixer.decode_s(sparse.kernels, 1, context, 1) for context in (2048, 12_048))
    score_s = 2 * 64 * 128 / 1e12 / fitted.indexer_share
    assert long_s - short_s == pytest.approx(10_000 * score_s)
    attending_s = 2048 * 2 * 128 * (576 + 512) / 1e12 / fitted.latent_share
    assert short_s == pytest.approx(fitted.indexer_least_s + 2048 * score_s + attending_s)


def test_each_stage_caches_for_its_own_layers():
    """The model has three recurrent layers to one with attention, which caches two heads of 256."""
    job, state_bytes = job_of("qwen3.5-35b-a3b"), 32 * 128 * 128 * 4 + 3 * 12_352 * 2
    assert job.cache_sizes("actor", 1, (40,)) == (10 * 2048, 30 * state_bytes, 30 * 12_352 * 2)
    assert job.cache_sizes("actor", 2, (3, 19, 18))[:2] == (5 * 1024, 14 * state_bytes // 2)


def test_a_budget_goes_to_as_many_usual_sequences_as_it_holds():
    sizes = CacheSizes(token_bytes=1, state_bytes=100, drafted_bytes=10)
    assert sizes.split(1600, sequences=20, usual_tokens=50, longest_tokens=200) == (10, 500)
    assert sizes.split(1600, sequences=8, usual_tokens=50, longest_tokens=200) == (8, 700)
    assert sizes.split(1600, sequences=20, usual_tokens=50, longest_tokens=1000) == (5, 1000)
    assert sizes.with_drafts(10).split(1600, sequences=20, usual_tokens=50, longest_tokens=200) == (5, 400)


@pytest.mark.parametrize("draft_tokens", [0, 15])
def test_the_priced_waves_are_those_that_the_runtimes_states_allow(draft_tokens):
    layout = one_replica("qwen3.5-35b-a3b")
    job = layout.costs.job
    running, cached = running_and_cached(layout, job.dataflow.generator, draft_tokens)
    for gib in (0.9, 1.7, 3.1, 5.2, 7.0):
        slots, _ = layout.cache.with_drafts(draft_tokens).split(gib * 2**30, 64, job.usual_cached_tokens, 1025)
        waves = waves_of(layout, running, cached, gib * 2**30 / kv_bytes_per_token(layout))
        assert waves[0].item() == pytest.approx(-(-64 // slots), abs=gib < 1)


def test_vllm_keeps_a_state_for_each_drafted_token_and_prefills_each_sample():
    layout = one_replica("qwen3.5-35b-a3b", "vllm")
    call = layout.costs.job.dataflow.generator
    plain, drafting = (running_and_cached(layout, call, drafts)[1].max() for drafts in (0, 3))
    assert (drafting - plain) * kv_bytes_per_token(layout) == pytest.approx(64 * 3 * layout.cache.state_bytes, rel=1e-3)
    others = one_replica("qwen3.5-35b-a3b"), one_replica("qwen3-8b", "vllm")
    assert [replica_prompts(each, call).item() for each in (layout, *others)] == [64, 16, 16]


def test_vllm_frees_what_lies_behind_a_window_and_the_runtime_does_not():
    """Half of the layers see 128 tokens, which may lie in nine pages."""

    def cached(engine):
        layout = one_replica("gpt-oss-20b", engine, batch={"prompts": 1, "samples_per_prompt": 2})
        return running_and_cached(layout, layout.costs.job.dataflow.generator)[1].max()

    assert cached("megatron") == pytest.approx(64 + 2 * 960, rel=1e-3)
    assert cached("vllm") == pytest.approx((64 + 2 * 960 + 2 * 144) / 2, rel=1e-3)


def test_a_budget_must_hold_the_states_of_one_sequence():
    def plan(gib):
        calls = {"default": {"devices": "0-7"}, "actor_generate": {"devices": "0-7", "kv_cache_gib": gib}}
        return realplan.load_plan({"job": job_of("qwen3.5-35b-a3b"), "calls": calls})

    with pytest.raises(realplan.InputError, match=r"must hold one longest sequence, 0\.15 GiB"):
        plan(0.1)
    alone_s, together_s = (plan(gib).predict().calls["actor_generate"].time_s for gib in (0.15, 8))
    assert alone_s > 2 * together_s, "eight sequences take turns, though each alone reads fewer experts"


def profiled(model, factors):
    """Return a model's costs under a profile whose blocks take these multiples of their modelled forward time."""
    job, tables = job_of(model), []
    shape = job.shapes["actor"]
    for kind, factor in factors.items():
        points = [(1024, 1024, factor * roofline_of(job, shape, 1, kind).block_forward_s(1024, 1024))]
        tables.append({"quantity": "block_forward_s", "tp": 1, "kind": kind, "source": "measured", "points": points})
    document = {"format": 1, "device": "h200", "dtype": "bf16", "hardware": "", "links": []}
    return Profile.parse(document | {"models": [{"shape": shape, "tables": tables}]}, "profile")


def corrections(model, profile):
    layers = CostModel(job_of(model), profile).layers("actor", 1, "megatron", 1, 1)
    return [each("block_forward_s", 512, 256) / each.roofline.block_forward_s(512, 256) for each in layers]


@pytest.mark.parametrize("model", ["qwen3.5-9b", "glm-4.5-air", "gemma-3-4b"])
def test_a_profile_corrects_each_kind_of_layer_by_its_own_tables(model):
    common, rare = kinds_of(job_of(model).shapes["actor"])
    assert corrections(model, profiled(model, {rare: 5, common: 2})) == pytest.approx([2, 5])


def test_tables_that_name_no_kind_or_another_correct_every_layer():
    whole = MODEL | {"model_type": "qwen2"}
    mixed = whole | {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}
    (kind,) = kinds_of(job_of(whole).shapes["actor"])
    assert corrections(mixed, profiled(whole, {None: 3})) == pytest.approx([3, 3])
    assert corrections(mixed, profiled(whole, {kind: 3})) == pytest.approx([3, 3])
