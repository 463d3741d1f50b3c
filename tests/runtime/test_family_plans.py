"""Plans and kernels do not change the results of the newer families or of YaRN, as actor, critic and reward model."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests import tiny
from tests.runtime.test_families import MODELS
from tests.runtime.test_fused_kernel_runs import short_job
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run
from tests.runtime.test_tensor_layouts import save_vision_model
from tests.runtime.test_weight_files import configure, store

FAMILIES = ["glm4_moe", "gemma3_text", "qwen3", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]


def has_experts(family):
    return "num_experts_per_tok" in MODELS[family]


def plans(ep):
    return {
        "another layout in each call": {
            "default": {"devices": "0-3", "tp": 2, "ep": ep, "offload": True},
            "actor_generate": {"devices": "0-3", "pp": 2, "ep": ep},
            "critic_infer": {"devices": "0-3", "tp": 4},
        },
        "stages": {
            "default": {"devices": "0-3", "tp": 2, "stage_layers": [1, 3], "micro_batch_tokens": 20},
            "actor_train": {"devices": "0-3", "pp": 2, "ep": ep, "recompute": "full"},
            "critic_train": {"devices": "0-1", "tp": 2, "sequence_parallel": False},
        },
    }


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def job(family, inputs, tmp_path_factory):
    actor, reward = (
        tiny.save_model(tmp_path_factory.mktemp(family), family, seed=seed, **MODELS[family]) for seed in (0, 1)
    )
    # transformers has no class that scores with GLM-4.5.
    store(reward, {"score.weight": torch.randn(1, 32), "lm_head.weight": None})
    configure(reward, architectures=["AForSequenceClassification"])
    return short_job(inputs, models={"actor": str(actor), "reward": str(reward)})


@pytest.fixture(scope="module")
def one_device(job, train):
    return train(job, ONE_DEVICE)


@pytest.mark.slow_except("glm4_moe", "qwen3_next")
def test_generation_draws_from_the_trainers_distribution(one_device):
    assert all(line["actor/logprob_gap"] < 1e-5 for line in tiny.read_lines(one_device / "metrics.jsonl"))


@pytest.mark.parametrize("name", plans(1))
@pytest.mark.slow_except("qwen3_next-another layout.*")
def test_plan_matches_one_device(family, job, train, one_device, name):
    assert_same_run(train(job, plans(2 if has_experts(family) else 1)[name]), one_device)


@pytest.mark.slow
def test_the_fused_kernels_match(inputs, family, job, train, fused_pool):
    """On two samples, since the interpreter is slow. Without another model's KL, their loss would be only rounding."""
    job = job | {"algorithm": {"name": "grpo", "kl_coef": 0.1}, "batch": {"prompts": 1, "samples_per_prompt": 2}}
    job["models"] = job["models"] | {"reference": str(inputs / "reference")}
    calls = {"default": {"devices": "0-1", "ep" if has_experts(family) else "tp": 2}}
    assert_same_run(train(job, calls, steps=1, on=fused_pool), train(job, ONE_DEVICE, steps=1))


@torch.no_grad()
@pytest.mark.slow
def test_a_reward_model_inside_a_vision_model_scores_as_in_transformers(inputs, train, tmp_path):
    reward = save_vision_model(tmp_path, "gemma3", scores=True, pad_token_id=0)
    job = short_job(inputs, models={"actor": str(inputs / "actor"), "reward": str(reward)}, sampling={})
    run = train(job, {"default": {"devices": "0-1", "tp": 2}}, steps=1)
    theirs = AutoModelForSequenceClassification.from_pretrained(reward)
    for line in tiny.read_lines(run / "rollouts.jsonl"):
        tokens = [tiny.WORDS.index(word) for word in f"{line['prompt']} {line['response']}".split()]
        assert line["reward"] == pytest.approx(theirs(torch.tensor([tokens])).logits.item(), abs=1e-4)
