"""Planning for vLLM inside the runtime."""

import math
from pathlib import Path

import numpy as np
import pytest

import realplan
from realplan.planner.correction import corrected_profile, repriced
from realplan.planner.cost.calls.engine_step import decoding_step, stage_times
from realplan.planner.cost.calls.generation import prefill_time_s
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import part_bytes
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import EngineSteps, ModelTables, Profile
from realplan.planner.program.sharding.vllm import vllm_parameter_sizes
from realplan.planner.search.offers import offers_for
from realplan.planner.search.space.space import Space
from realplan.planner.spec.generation_engine import with_engine
from realplan.planner.spec.placement import runtime_obstacle
from tests.planner.report.test_views import words
from tests.planner.spec import samples

GENERATE = "actor_generate"
JOB = samples.job(
    algorithm={"name": "grpo", "kl_coef": 0},
    models={"actor": "qwen3-1.7b", "reward": "r.py:score"},
    cluster={"device": "h100", "devices_per_node": 4},
    batch={"prompts": 32, "samples_per_prompt": 4, "minibatches": 2},
    lengths={"prompt": 256, "response": {"mean": 1000, "max": 4096}},
)


def searched(*overrides, **options):
    return realplan.search(realplan.load_job(JOB, overrides), proposals=1000, **options)


def layouts_of(job, profile=None, tp=1, layers=None, engine="vllm"):
    stages = (layers or job.shapes["actor"].layers,)
    return LayoutBatch(CostModel(job, profile), "actor", tp, stages, np.ones((1, 1), int), engine_key=engine)


def timed_profile(decode=1.0, prefill=1.0, step_s=0.0, each_s=0.0):
    """A profile of one and four layers of an engine that takes these factors and host times."""
    job, records = realplan.load_job(JOB), []
    for layers in (1, 4):

        def device_s(block, tokens, sampled, layers=layers):
            return stage_times(layouts_of(job, layers=layers), block, tokens, 256, sampled).latency_s.item()

        points = {
            "decode": [(n, 256, decode * device_s("block_decode_s", n, n) + step_s + n * each_s) for n in (1, 8, 64)],
            "prefill": [(n, 256, prefill * device_s("block_prefill_s", n, n / 256) + step_s) for n in (256, 4096)],
        }
        records.append(EngineSteps(engine="vllm", version="0.35.0", tp=1, layers=layers, **points))
    return samples.profile_of(JOB, models=[ModelTables(shape=job.shapes["actor"], tables=(), engine_steps=records)])


def test_a_search_for_vllm_gives_a_plan_that_runs_and_gains_at_least_what_was_offered(tmp_path):
    plain, plan = searched(), searched(engine="vllm")
    assert [each.calls[GENERATE].layout.engine for each in (plain, plan)] == ["megatron", "vllm"]
    assert not any(runtime_obstacle(plan.job, name, call) for name, call in plan.calls.items())
    offered_s = plain.search.to_dict()["offers"]["vllm"]["step_s"]
    assert 0.8 * offered_s < plan.predict().step_s <= 1.001 * offered_s
    assert "--engine vllm" in words(plain)
    assert "--engine vllm" not in words(plan)
    assert "priced for vLLM inside the workers, from a preset" in words(plan)

    plan.save(tmp_path / "plan.yaml")
    assert realplan.search(tmp_path / "plan.yaml", proposals=100).calls[GENERATE].layout.engine == "vllm"


def test_layouts_that_vllm_cannot_run_are_not_searched():
    job = realplan.load_job(JOB, ["models.actor=qwen3-30b-a3b", "cluster.devices_per_node=8", "cluster.nodes=2"])
    ours, theirs = (
        Space.with_fsdp(CostModel(each)).executable().rows_of(0) for each in (job, with_engine(job, "vllm"))
    )
    assert min(ours["pp"].max(), ours["ep"].max()) > 1
    assert theirs["pp"].max() == theirs["ep"].max() == 1 < theirs["tp"].max()


@pytest.mark.parametrize(
    ("overrides", "engine", "reason"),
    [
        (["training.rollout_dtype=fp8"], "vllm", "quantized weights"),
        (["training.lora.rank=8"], "vllm", "training.lora"),
        (["pin.actor_generate.pp=2"], "vllm", "pp above 1"),
        (["algorithm=sft", "batch.samples_per_prompt=1"], "vllm", "sft generates nothing"),
        ([], "sglang", "choose from megatron, vllm"),
        ([], "vlm", "did you mean 'vllm'"),
    ],
)
def test_an_engine_that_could_not_run_the_job_is_refused(overrides, engine, reason):
    assert reason in samples.refusal(searched, *overrides, engine=engine)


@pytest.mark.parametrize("overrides", [["training.lora.rank=8"], ["pin.actor_generate.engine=megatron"]])
def test_vllm_is_not_offered_where_it_cannot_run_or_against_a_pin(overrides):
    assert searched(*overrides).search.offers.vllm is None


def test_the_offer_makes_room_for_vllm_in_a_plan_that_fills_its_devices():
    plan = realplan.load_plan(Path(__file__).parents[3] / "plans/searched/grpo-moe-32.yaml")
    assert offers_for(plan).vllm.step_s > plan.predict().step_s / 2


def test_under_a_framework_the_engine_is_one_of_its_own():
    plan = realplan.search(JOB, proposals=4, framework="verl", engine="sglang")
    assert plan.calls[GENERATE].layout.engine == "sglang"


@pytest.mark.parametrize(
    ("overrides", "recomputes"),
    [([], True), (["training.recompute_logprobs=false"], False), (["training.dtype=fp32"], None)],
)
def test_log_probabilities_are_recomputed_in_bf16_unless_the_job_decides(overrides, recomputes, caplog):
    job = with_engine(realplan.load_job(JOB, overrides), "vllm")
    assert job.training.recompute_logprobs is recomputes
    assert ("actor_infer" in job.dataflow.names) == ("recompute_logprobs" in caplog.text) == bool(recomputes)


def test_a_plan_for_vllm_can_be_exported():
    calls = {"default": {"devices": "0-3"}, GENERATE: {"devices": "0-3", "engine": "vllm"}}
    plan = realplan.load_plan({"job": JOB | {"training": {"recompute_logprobs": True}}, "calls": calls})
    assert realplan.export(plan, "verl").plan.job.framework.recompute_logprobs


@pytest.mark.parametrize(("model", "tp"), [("qwen2.5-7b", 4), ("qwen3-0.6b", 16), ("qwen3-30b-a3b", 8)])
def test_weights_are_priced_as_the_shard_map_has_them(model, tp):
    job = realplan.load_job(JOB, [f"models.actor={model}"])
    held = sum(map(math.prod, vllm_parameter_sizes(job.shapes["actor"], tp, 0).values()))
    assert part_bytes(layouts_of(job, tp=tp), "weights") == 2 * held


def test_a_rank_holds_whole_kv_heads_and_a_padded_vocabulary():
    """At tp 8, each of 2 KV heads of 8 rows is held whole in place of a quarter, and 100 words are padded to 128."""
    job = realplan.load_job(samples.job(models={"actor": samples.CONFIG}))
    ours, theirs = (part_bytes(layouts_of(job, tp=8, engine=engine), "weights") for engine in ("megatron", "vllm"))
    kv_rows, vocab_rows = 6 * 2 * (8 - 2), 2 * (16 - 13)
    assert theirs - ours == (kv_rows + vocab_rows) * 64 * 2


@pytest.mark.parametrize("tp", [1, 2])
def test_steps_timed_on_a_few_layers_price_the_whole_model(tp):
    job = realplan.load_job(JOB)
    preset, timed = (layouts_of(job, profile, tp) for profile in (None, timed_profile(1.5, 2.0, 0.004, 2e-5)))
    modelled = stage_times(layouts_of(job, tp=tp), "block_decode_s", 32, 900, 32).latency_s
    step = decoding_step(timed, np.array(32.0), 900)
    assert step.device_s == pytest.approx(1.5 * modelled, rel=1e-4)
    assert step.host_s == pytest.approx(0.004 + 32 * 2e-5, rel=1e-4)
    kernels_s = prefill_time_s(preset, 8, 2048, 256, 2048) - preset.engine.overheads.step_s
    assert prefill_time_s(timed, 8, 2048, 256, 2048) == pytest.approx(2 * kernels_s + 0.004, rel=1e-4)


@pytest.mark.slow
def test_a_stored_profiles_steps_decide_the_offer_and_leave_our_own_engine_alone(tmp_path):
    timed_profile(decode=0.2).save(tmp_path / "profile.json")
    fast, slow = (searched(profile=each) for each in (Profile.load(tmp_path / "profile.json"), timed_profile(decode=9)))
    assert fast.search.offers.vllm.step_s < fast.predict().step_s == slow.predict().step_s
    assert slow.search.offers.vllm.step_s > 2 * slow.predict().step_s
    plan = searched(profile=timed_profile(decode=0.2), engine="vllm")
    assert plan.search.lower_bound_s <= plan.predict().step_s
    assert "from the profile's steps of version 0.35.0 at tp 1" in words(plan)


def test_a_runs_correction_stays_with_the_engine_that_it_measured():
    engines = {
        engine: {"default": {"devices": "0-3"}, GENERATE: {"devices": "0-3", "engine": engine}}
        for engine in ("vllm", "megatron")
    }
    theirs, ours = (realplan.load_plan({"job": JOB, "calls": calls}) for calls in engines.values())
    calls_s = {name: 3 * call.time_s for name, call in theirs.predict().calls.items()}
    profile = corrected_profile(theirs, None, theirs.job.lengths, calls_s)
    for plan, factor in ((theirs, 3), (ours, 1)):
        before, after = (each.predict().calls[GENERATE].time_s for each in (plan, repriced(plan, profile)))
        assert after == pytest.approx(factor * before)


@pytest.mark.parametrize(
    ("overrides", "pp", "lacking"), [(["training.lora.rank=8"], 1, "training.lora"), ([], 2, "pp above 1")]
)
def test_a_plan_that_vllm_cannot_run_is_shown_as_only_priced(overrides, pp, lacking):
    calls = {"default": {"devices": "0-3"}, GENERATE: {"devices": "0-3", "engine": "vllm", "pp": pp}}
    text = words(realplan.load_plan({"job": JOB, "calls": calls}, overrides))
    assert f"only priced, since in 'realplan run' engine vllm does not run with {lacking}" in text
    assert "inside the workers" not in text
