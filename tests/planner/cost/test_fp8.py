"""FP8 rollouts, whether the job or the checkpoint asks for them."""

import json

import pytest

import realplan
from realplan.planner.cost.calls.memory import part_bytes
from realplan.planner.cost.hardware import fitted_kernels
from realplan.planner.cost.hardware.constants import Fp8Kernels
from realplan.planner.search.updating import update
from realplan.runtime.preflight import check_is_native
from tests.planner.cost import ideal
from tests.planner.spec import samples

FP8 = {"rollout_dtype": "fp8"}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SCALED = 1 + 4 / 128**2


def job(actor="qwen3-30b-a3b", device="h100", **changes):
    keys = {
        "algorithm": {"name": "grpo", "kl_coef": 0},
        "models": {"actor": actor, "reward": "rewards.py:score"},
        "cluster": {"device": device, "devices_per_node": 8},
        "batch": {"prompts": 8, "samples_per_prompt": 2},
    }
    return samples.job(**keys | changes)


def plan(generate=None, **changes):
    calls = {"default": {"devices": "0-7"}, "actor_generate": {"devices": "0-7", "engine": "vllm"} | (generate or {})}
    return realplan.load_plan({"job": job(**changes), "calls": calls})


def layouts_of(plan, call="actor_generate"):
    return ideal.LayoutBatch.of(ideal.CostModel(plan.job), "actor", plan.calls[call].layout)


def weights_bytes(plan, call="actor_generate"):
    return part_bytes(layouts_of(plan, call), "weights").item()


@pytest.fixture
def checkpoint(tmp_path):
    def checkpoint(scheme):
        config = ideal.MODEL | ideal.EXPERTS | {"quantization_config": scheme}
        return str(samples.write(tmp_path / "model" / "config.json", json.dumps(config)).parent)

    return checkpoint


def test_the_blocks_matrices_take_one_byte_and_the_rest_two():
    attention, experts = 2048 * (2 * 4096 + 2 * 512), 128 * 3 * 2048 * 768
    rest = 2 * 151_936 * 2048 + 2048 + 48 * (128 * 2048 + 2 * 2048 + 2 * 128)
    in_fp8, in_bf16 = plan(training=FP8), plan()
    assert weights_bytes(in_fp8) == pytest.approx(48 * (attention + experts) * SCALED + 2 * rest, rel=1e-9)
    assert weights_bytes(in_fp8, "actor_train") == weights_bytes(in_bf16) == 2 * (48 * (attention + experts) + rest)
    before, after = (each.predict().calls for each in (in_bf16, in_fp8))
    assert after["actor_generate"].time_s < before["actor_generate"].time_s
    assert after["actor_train"].time_s == pytest.approx(before["actor_train"].time_s)


def test_a_gemm_is_faster_by_the_fitted_factor_and_attention_and_the_head_are_not(monkeypatch):
    ideal.idealize(monkeypatch)
    monkeypatch.setitem(fitted_kernels.FP8, "h100", Fp8Kernels(quantize_s=0, matmul_speedup=1.6, experts_speedup=1))
    layer = layouts_of(plan(actor=ideal.MODEL, device=ideal.ARITHMETIC | {"fp8_tflops": 2}, training=FP8)).layers
    assert layer("block_forward_s", 1024, 1024) == pytest.approx(ideal.GEMMS_S / 1.6 + ideal.ATTENTION_S, rel=1e-3)
    assert layer("head_forward_s", 768) == pytest.approx(ideal.HEAD_S, rel=1e-3)


@pytest.mark.parametrize(
    ("scheme", "changes", "narrowed"),
    [
        (BLOCKS, {}, 8 * 3 * 4096 + 2560),
        (BLOCKS | {"modules_to_not_convert": ["model.layers.0.self_attn"]}, {}, 8 * 3 * 4096),
        (BLOCKS, {"training": {"rollout_dtype": "bf16"}}, 0),
        (BLOCKS, {"device": "a100"}, 0),
        (BLOCKS, {"generate": {"engine": "megatron"}}, 0),
        ({"quant_method": "mxfp4"}, {}, 0),
    ],
)
def test_a_checkpoint_is_served_as_it_is_stored_where_that_can_be(checkpoint, scheme, changes, narrowed):
    stored = plan(actor=checkpoint(scheme), **changes)
    saved_bytes = weights_bytes(stored, "actor_train") - weights_bytes(stored)
    assert saved_bytes == pytest.approx(4 * 1024 * narrowed * (2 - SCALED))
    said = "FP8 weights in vLLM (its checkpoint)" if narrowed else "quantized weights of model are priced in bf16"
    assert said in " ".join(repr(stored).split())


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"device": "a100"}, "training.rollout_dtype: the rollout is in FP8, which a100 lacks"),
        ({"device": "cpu"}, "which cpu lacks"),
        ({"device": ideal.ARITHMETIC}, "give its fp8_tflops"),
        ({"training": FP8 | {"dtype": "fp32"}}, "training.rollout_dtype: needs training.dtype bf16"),
        ({"algorithm": "sft", "batch": {"prompts": 8}}, "training.rollout_dtype: sft generates nothing"),
        ({"pin": {"actor_generate": {"engine": "megatron"}}}, "pin.actor_generate: training.rollout_dtype is fp8"),
        ({"generate": {"engine": "megatron"}}, "set engine: vllm"),
        ({"generate": {"tp": 4}}, "tp 4 cuts an expert of width 768"),
        ({"training": {"rollout_dtype": "int4"}}, "'bf16' or 'fp8'"),
    ],
)
def test_what_cannot_be_in_fp8_is_refused_by_name(changes, said):
    assert said in samples.refusal(plan, **{"training": FP8} | changes)


def test_tp_may_cut_what_has_no_blocks_or_is_spread():
    assert plan({"tp": 4, "ep": 2}, training=FP8).calls["actor_generate"].layout.tp == 4
    assert plan({"tp": 4}, actor={"name": "qwen3-30b-a3b", "quantization": "fp8"}).job.fp8_weights("actor")


def test_the_runtime_refuses_it(checkpoint):
    assert "training.rollout_dtype: fp8 can be planned but not run" in samples.refusal(
        check_is_native, plan(training=FP8)
    )
    assert "is an FP8 checkpoint" in samples.refusal(check_is_native, plan(actor=checkpoint(BLOCKS)))


def test_a_search_generates_with_an_engine_that_has_fp8_and_cuts_no_block():
    pin = {"actor_generate": {"ep": 1}}
    found = realplan.search(job(training=FP8, pin=pin, device="b200"), proposals=2000)
    layout = found.calls["actor_generate"].layout
    assert (layout.engine, layout.tp in (1, 2)) == ("vllm", True)
    assert "FP8 weights in vLLM (training.rollout_dtype)" in " ".join(repr(found).split())


def test_a_saved_plan_takes_the_key_from_an_override_and_from_its_edited_job(tmp_path):
    source, saved = samples.write(tmp_path / "job.yaml", job("qwen3-0.6b")), tmp_path / "plan.yaml"
    realplan.load_plan({"job": realplan.load_job(source), "calls": {"default": {"devices": "0-7"}}}).save(saved)
    overridden = realplan.load_plan(saved, overrides=["training.rollout_dtype=fp8"])
    samples.write(source, job("qwen3-0.6b", training=FP8))
    for each in (overridden, update(saved, source, tmp_path / "updated.yaml")):
        assert [call.layout.engine for call in each.calls.values()] == ["vllm", "megatron"]
