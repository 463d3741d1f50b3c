"""How each framework is asked for an FP8 rollout."""

import pytest

import realplan
from realplan.planner.frameworks.check import check
from tests.planner.frameworks.configs import A
from tests.planner.frameworks.launches import checked, script_of
from tests.planner.spec import samples

KEY = f"{A}.rollout.quantization"
ASKED = ["training.rollout_dtype=fp8"]


def cache_gib(verdict):
    return verdict.plan.calls["actor_generate"].options.kv_cache_gib


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("verl", f"{KEY}=fp8"),
        ("verl", f"{A}.model.path=/data/Qwen2.5-7B-FP8"),
        ("slime", "--hf-checkpoint /data/Qwen2.5-7B-fp8/"),
        ("areal", "actor.path=/data/Qwen2.5-7B-FP8"),
    ],
)
def test_the_kv_cache_gains_what_the_weights_give_up(name, words):
    before, after = checked(name), checked(name, words)
    matrices = 28 * 3584 * (2 * 3584 + 2 * 512 + 3 * 18_944)
    assert cache_gib(after) - cache_gib(before) == pytest.approx(matrices / 2**30, abs=0.11)
    assert after.to_dict()["unmodelled"] == before.to_dict()["unmodelled"]


@pytest.mark.parametrize(
    "words",
    [
        f"{KEY}=torchao",
        f"+{A}.rollout.engine_kwargs.vllm.quantization=awq",
        "reward.reward_model.rollout.quantization=fp8",
    ],
)
def test_another_quantization_is_named_and_not_priced(words):
    verdict = checked("verl", words)
    assert cache_gib(verdict) == cache_gib(checked("verl"))
    assert "a quantized rollout" in str(verdict.to_dict()["unmodelled"])


def test_a_version_without_the_key_does_not_get_its_saving():
    assert not checked("verl", f"+{KEY}=fp8", framework_version="0.6.1").plan.job.training.rollout_dtype


def test_a_tp_that_cuts_the_blocks_is_invalid():
    words = f"{A}.model.path=Qwen/Qwen3-30B-A3B {A}.rollout.tensor_model_parallel_size=4"
    assert checked("verl", words).valid
    assert "tp 4 cuts an expert of width 768" in checked("verl", f"{words} {KEY}=fp8").violations[0]


def test_it_is_refused_where_the_gpu_or_the_framework_lacks_it():
    assert "FP8, which a100 lacks" in samples.refusal(checked, "verl", f"{KEY}=fp8", device="a100")
    for name in ("areal", "openrlhf"):
        assert "cannot generate in FP8" in samples.refusal(checked, name, overrides=ASKED)
    plan = checked("verl", f"{KEY}=fp8").plan
    assert "came with verl 0.7.0" in samples.refusal(realplan.export, plan, "verl", framework_version="0.6.1")
    assert "training.rollout_dtype: AReaL" in samples.refusal(realplan.search, plan.job, framework="areal")


def test_an_export_asks_for_it():
    plan = checked("verl", overrides=ASKED).plan
    words = realplan.export(plan, "verl").words
    assert f"{KEY}=fp8" in words
    again = check(None, words, device="h100", framework="verl", advise=False)
    assert again.plan.predict().step_s == plan.predict().step_s
    assert not any(KEY in word for word in realplan.export(checked("verl").plan, "verl").words)
    assert "must name an FP8 copy" in str(realplan.export(checked("slime", overrides=ASKED).plan, "slime").remarks)


@pytest.mark.parametrize(("planned", "scripted"), [("fp8", "null"), ("null", "fp8")])
def test_a_script_in_the_other_precision_is_another_experiment(tmp_path, planned, scripted):
    script = script_of(tmp_path, "verl", f"{KEY}={scripted}")
    plan = checked("verl", f"{KEY}={planned}").plan
    assert "training.rollout_dtype is" in samples.refusal(realplan.export, plan, "verl", against=script)


@pytest.mark.parametrize(
    ("path", "is_said"),
    [("/data/MiniMax-M2.5", True), ("/data/MiniMax-M2.5-bf16", False), ("/data/DeepSeek-R1-Distill-Qwen-7B", False)],
)
def test_a_name_that_hides_its_fp8_gets_a_remark(path, is_said):
    reading = checked("slime", f"--hf-checkpoint {path}").reading
    assert not reading.job.fp8_weights("actor")
    assert any("published with fewer bits" in remark for remark in reading.notes.assumptions) == is_said
