"""A recurrent state survives whatever interrupts a response, and a run that is interrupted itself."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests import tiny
from tests.runtime.test_families import MODELS
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run
from tests.runtime.test_tail_tp import assert_tails_decode, generating
from tests.runtime.test_tensor_layouts import save_vision_model, tensors_in
from tests.runtime.test_weight_files import store, stored

REWARD_SOURCE = """
def even_digits(data_source, solution_str, ground_truth, extra_info=None):
    return sum(map(solution_str.count, "02468"))
"""


def job_of(inputs, actor, **training):
    (inputs / "digits.py").write_text(REWARD_SOURCE)
    models = {"actor": str(actor), "reward": f"{inputs}/digits.py:even_digits"}
    algorithm, batch = {"name": "grpo", "kl_coef": 0}, {"prompts": 3, "samples_per_prompt": 4}
    job = tiny.job(inputs, algorithm=algorithm, models=models, batch=batch)
    job["training"] |= {"steps": 2} | training
    return job


@pytest.fixture(scope="module")
def actor(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe_text", **MODELS["qwen3_5_moe_text"])


@pytest.mark.slow
def test_a_tail_with_its_own_tp_matches_one_device(inputs, train, actor):
    job, calls = job_of(inputs, actor), {"default": {"devices": "0-1", "ep": 2}}
    run = train(job, calls | generating(ep=4, tail_tp=2, draft_tokens=2), verifies=True)
    assert_same_run(run, train(job, ONE_DEVICE))
    assert_tails_decode(run)


@pytest.mark.slow
def test_partial_rollouts_resume_from_a_checkpoint_under_another_plan(inputs, train, actor):
    job = job_of(inputs, actor, partial_rollout_tokens=4)
    run = train(job, {"default": {"devices": "0-3", "tp": 2, "ep": 2}}, steps=1)
    train(job, {"default": {"devices": "0-1", "pp": 2}, "actor_generate": {"devices": "0-3", "tp": 4}}, resume=run)
    assert_same_run(run, train(job, ONE_DEVICE))
    assert any(len(set(line["versions"])) > 1 for line in tiny.read_lines(run / "rollouts.jsonl"))


@pytest.mark.slow
def test_a_published_layout_is_saved_with_its_tower_and_draft_layers(inputs, train, tmp_path, caplog):
    original = save_vision_model(tmp_path, "qwen3_5_moe")
    store(original, {"mtp.fc.weight": torch.randn(32, 64), "mtp.layers.0.input_layernorm.weight": torch.randn(32)})
    run = train(job_of(inputs, original), {"default": {"devices": "0-3", "tp": 2, "ep": 2}}, steps=1)
    assert "not loaded" not in caplog.text
    before, saved = stored(original), tensors_in(run / "actor")
    assert {name: tensor.shape for name, tensor in saved.items()} == {name: t.shape for name, t in before.items()}
    unchanged = {name for name in saved if torch.equal(saved[name], before[name])}
    assert unchanged == {name for name in saved if "visual." in name or name.startswith("mtp.")}
    _, report = AutoModelForImageTextToText.from_pretrained(run / "actor", output_loading_info=True)
    assert not report["missing_keys"]
