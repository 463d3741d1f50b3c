"""A plan changes speed, and results only by rounding."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import realplan
from realplan.planner.program.sharding.shard_map import weight_sizes
from realplan.runtime.checkpoints.chunks import Chunk
from realplan.runtime.data.model_source import find_source
from tests import tiny
from tests.runtime.plain_ppo import PlainPpo

COMPARED = ("actor/loss", "actor/grad_norm", "critic/loss", "critic/grad_norm", "critic/score/mean")
ONE_DEVICE = {"default": {"devices": 0}}
ONE_SLOT_GIB = 4 * 2 * 2 * 8 * 18 * 4 / 2**30

PLANS = {
    "dp": {"default": {"devices": "0-1"}},
    "dp that does not divide, with an idle replica": {"default": {"devices": "0-3", "micro_batch_sequences": 1}},
    "tp": {"default": {"devices": "0-1", "tp": 2}},
    "tp without sequence parallelism": {"default": {"devices": "0-3", "tp": 2, "sequence_parallel": False}},
    "tp above the kv heads": {"default": {"devices": "0-3", "tp": 4, "sequence_parallel": True}},
    "pp": {"default": {"devices": "0-3", "pp": 4, "micro_batch_tokens": 18}},
    "pp and dp": {"default": {"devices": "0-3", "pp": 2, "micro_batch_tokens": 18, "recompute": "selective"}},
    "tp and pp": {"default": {"devices": "0-3", "tp": 2, "pp": 2, "micro_batch_tokens": 20, "recompute": "full"}},
    "uneven stages": {
        "default": {"devices": "1-3", "stage_layers": [2, 1, 1], "micro_batch_tokens": 18},
        "actor_train": {"devices": "0-1", "stage_layers": [1, 3], "micro_batch_sequences": 1},
    },
    "generation on another layout": {
        "default": {"devices": "0-3", "tp": 2, "pp": 2},
        "actor_generate": {"devices": "0-3", "dp": 4},
        "critic_infer": {"devices": "0-3", "tp": 4},
    },
    "overlapping meshes": {
        "actor_generate": {"devices": "0-2", "pp": 3},
        "reward_infer": {"devices": "2-3", "tp": 2},
        "reference_infer": {"devices": "1-3"},
        "critic_infer": {"devices": "1-2", "pp": 2},
        "actor_train": {"devices": "2-3", "tp": 2},
        "critic_train": {"devices": "0-2"},
    },
    "disjoint meshes": {
        "actor_generate": {"devices": "0-1", "tp": 2},
        "reward_infer": {"devices": 0},
        "reference_infer": {"devices": 1},
        "critic_infer": {"devices": 2},
        "actor_train": {"devices": "2-3", "pp": 2},
        "critic_train": {"devices": "0-1"},
    },
    "offload of shared copies": {"default": {"devices": "0-1", "offload": True}},
    "offload with reallocation": {
        "default": {"devices": "0-3", "tp": 2, "offload": True},
        "actor_generate": {"devices": "2-3", "pp": 2},
        "critic_train": {"devices": "0-1", "offload": ["optimizer"]},
    },
    "a kv cache for three sequences": {
        "default": {"devices": 0},
        "actor_generate": {"devices": 1, "kv_cache_gib": 3 * ONE_SLOT_GIB, "micro_batch_tokens": 8},
    },
}


def responses(run):
    lines = tiny.read_lines(run / "rollouts.jsonl") if (run / "rollouts.jsonl").exists() else []
    return [(line["response"], line["response_tokens"]) for line in lines]


def assert_close(metrics, expected):
    for line, wanted in zip(metrics, expected, strict=True):
        names = [name for name in COMPARED if name in wanted]
        assert names
        for name in names:
            assert abs(line[name] - wanted[name]) <= 1e-4 * abs(wanted[name]) + 1e-6, (line["step"], name)


def assert_same_update(run, expected):
    """By norm, because Adam magnifies the rounding of the odd gradient that is nearly zero."""
    start = weights(realplan.load_job(run / "plan.yaml").models.actor.path)
    trained = weights(run / "actor")
    assert trained.keys() == expected.keys()
    for name, wanted in expected.items():
        if name.endswith("e_score_correction_bias"):  # It is not trained.
            assert trained[name].equal(start[name]), name
        else:
            assert (trained[name] - wanted).norm() < 0.005 * (wanted - start[name]).norm(), name


def weights(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


def assert_same_run(run, baseline):
    assert responses(run) == responses(baseline)
    assert_close(tiny.read_lines(run / "metrics.jsonl"), tiny.read_lines(baseline / "metrics.jsonl"))
    assert_same_update(run, weights(baseline / "actor"))
    job = realplan.load_job(run / "plan.yaml")
    if job.dataflow.trainer("critic"):
        source, trained = find_source(job, "critic"), critic_weights(run, job)
        for name, wanted in critic_weights(baseline, job).items():
            # A new value head is in no file.
            start = source.weights.read(name) if name in source.weights.files else 0
            assert (trained[name] - wanted).norm() < 0.005 * (wanted - start).norm(), name


def assert_matches_plain(run, plain):
    rollouts = tiny.read_lines(run / "rollouts.jsonl")
    steps = [plain.step(step, [line["prompt"] for line in rollouts if line["step"] == step]) for step in (1, 2, 3)]
    assert responses(run) == [response for texts, _ in steps for response in texts]
    assert_close(tiny.read_lines(run / "metrics.jsonl"), [metrics for _, metrics in steps])
    assert_same_update(run, plain.actor.state_dict())


def critic_weights(run, job):
    """Only the actor is saved as a model, so the critic is read from the last checkpoint."""
    whole = {name: torch.full(size, torch.nan) for name, size in weight_sizes(job.shapes["critic"]).items()}
    for path in max((run / "checkpoints").glob("step-*")).glob("critic-*.safetensors"):
        for key, values in load_file(path).items():
            kind, _, chunk = key.partition("/")
            if kind == "master":
                weight, box = Chunk.parse(chunk)
                whole[weight][np.ix_(*box)] = values
    return whole


@pytest.fixture(scope="module")
def one_device(inputs, train):
    return train(tiny.job(inputs), ONE_DEVICE)


def test_one_device_matches_plain_ppo(inputs, one_device):
    plain = PlainPpo(tiny.job(inputs))
    assert_matches_plain(one_device, plain)
    assert AutoTokenizer.from_pretrained(one_device / "actor").get_vocab() == plain.tokenizer.get_vocab()


def test_the_job_exercises_what_is_compared(one_device):
    metrics = tiny.read_lines(one_device / "metrics.jsonl")
    assert len({length for _, length in responses(one_device)}) > 4
    assert all(line["actor/grad_norm"] > 1 for line in metrics), "gradients are clipped"
    assert max(line["actor/pg_clipfrac"] for line in metrics) > 0
    assert max(line["critic/vf_clipfrac"] for line in metrics) > 0


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.slow_except("dp that .*", "tp and pp", "offload with .*", "a kv cache .*")
def test_plan_matches_one_device(inputs, train, one_device, name):
    assert_same_run(train(tiny.job(inputs), PLANS[name]), one_device)


@pytest.mark.slow
def test_order_does_not_matter(inputs, train, one_device):
    order = ["actor_generate", "critic_infer", "reference_infer", "reward_infer", "critic_train", "actor_train"]
    assert_same_run(train(tiny.job(inputs), PLANS["overlapping meshes"], order), one_device)


@pytest.mark.slow
def test_reward_function_groups_epochs_and_truncation(inputs, train):
    job = tiny.job(
        inputs,
        algorithm={"name": "ppo", "kl_coef": 0, "update_epochs": 2},
        models={"actor": str(inputs / "reference"), "reward": f"{inputs}/rewards.py:even_share"},
        batch={"prompts": 3, "samples_per_prompt": 2},
        sampling={"top_k": 20, "top_p": 0.8},
    )
    baseline = train(job, ONE_DEVICE)
    assert_same_run(train(job, {"default": {"devices": "0-3", "tp": 2}}), baseline)
    first, second, third = tiny.read_lines(baseline / "rollouts.jsonl")[:3]
    assert first["prompt"] == second["prompt"] != third["prompt"]
    assert first["response"] != second["response"]
    words = first["response"].split()
    assert first["reward"] == sum(word[-1] in "02468" for word in words) / len(words)
