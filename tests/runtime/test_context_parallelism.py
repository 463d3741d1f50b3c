"""Splitting sequences over devices does not change a run's results."""

import pytest

import realplan
from realplan.runtime.preflight import prepare
from tests import tiny
from tests.runtime.test_checkpoints import with_training
from tests.runtime.test_custom import GENERATE, SCORE, training
from tests.runtime.test_families import MODELS
from tests.runtime.test_fused_training import runs_within_the_other, tasks_by_device
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run, responses
from tests.runtime.test_recurrent_runs import job_of

SINGLY = {"micro_batch_sequences": 1}


def split(devices="0-3", **keys):
    """Generation takes no cp from a default, and has more replicas instead."""
    return {"default": {"devices": devices, "cp": 2, **keys}}


PLANS = {
    "more ranks than kv heads": split(cp=4, **SINGLY),
    "tp and recomputation": split(tp=2, sequence_parallel=True, recompute="full", micro_batch_tokens=20),
    "tp without sequence parallelism": split(tp=2, sequence_parallel=False),
    "stages": split(pp=2, micro_batch_tokens=18),
    "replicas": split(**SINGLY),
    "another cp in each call": split(tp=2, offload=True)
    | {
        "reward_infer": {"devices": "0-3", "cp": 4, **SINGLY},
        "critic_infer": {"devices": "2-3", "cp": 2},
        "actor_train": {"devices": "0-3", "cp": 2, "stage_layers": [1, 3], "recompute": "full", **SINGLY},
    },
}


@pytest.fixture(scope="module")
def job(inputs):
    return with_training(tiny.job(inputs), checkpoint_every=1)


@pytest.fixture(scope="module")
def one_device(job, train):
    return train(job, ONE_DEVICE)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.slow_except("another .*")
def test_plan_matches_one_device(job, train, one_device, name):
    assert {length % 2 for _, length in responses(one_device)} == {0, 1}
    assert_same_run(train(job, PLANS[name], verifies=True), one_device)


@pytest.mark.slow
def test_a_run_resumes_under_another_cp_and_under_none(job, train, one_device):
    run = None
    for step, calls in enumerate((split(tp=2), split(pp=2), {"default": {"devices": "0-2"}}), start=1):
        run = train(job, calls, steps=step, resume=run)
    assert_same_run(run, one_device)


@pytest.mark.slow
def test_fused_trainers_match_one_device(job, train, one_device):
    calls = split(pp=2, **SINGLY)
    calls["critic_train"] = {"devices": "0-3", "pp": 2, "fuse_with": "actor_train", "fused_memory_factor": 2, **SINGLY}
    run = train(job, calls)
    assert_same_run(run, one_device)
    assert any(map(runs_within_the_other, tasks_by_device(run, step=2).values()))


@pytest.mark.parametrize("keys", [{"cp": 4}, {"tp": 2}], ids=["cp", "tp"])
@pytest.mark.slow_except("cp")
def test_a_sequence_may_have_fewer_tokens_than_there_are_ranks(inputs, train, tmp_path, keys):
    """The short ones have 3 tokens with their end, so some ranks have only filler, and others only a prompt."""
    rows = [{"prompt": " ".join(tiny.WORDS[1 : 1 + words]), "completion": f" w{words}"} for words in (1, 7, 1, 4)]
    data = str(tiny.write_lines(tmp_path / "short.jsonl", rows))
    job = tiny.job(inputs, algorithm="sft", models={"actor": str(inputs / "actor")}, data=data, batch={"prompts": 4})
    del job["sampling"]
    assert_same_run(train(job, split(**keys, **SINGLY)), train(job, ONE_DEVICE))


def test_a_loss_sees_whole_sequences(inputs, train, tmp_path):
    """Each token's term depends on all the others' log-probabilities and entropies."""
    (tmp_path / "own.py").write_text(
        "def loss(logprobs, sample, entropy):\n"
        "    return sample['reward'] * logprobs.cumsum(0).tanh() * entropy.flip(0) * logprobs.mean()\n"
    )
    calls = GENERATE | SCORE | training("reward", loss=f"{tmp_path}/own.py:loss")
    job = with_training(tiny.job(inputs, algorithm={"name": "custom", "calls": calls}), steps=1)
    run, baseline = train(job, split(cp=4)), train(job, ONE_DEVICE)
    assert_same_run(run, baseline)
    (ours,), (theirs,) = (tiny.read_lines(each / "metrics.jsonl") for each in (run, baseline))
    assert ours["actor/entropy"] == pytest.approx(theirs["actor/entropy"], rel=1e-5)


ODD_HEADS = {"hidden_size": 36, "num_attention_heads": 6, "num_key_value_heads": 3}
LAYERS = {
    "kv heads that cp does not divide": ("llama", ODD_HEADS, split("0-1")),
    "three ranks": ("llama", ODD_HEADS | {"num_key_value_heads": 2}, split("0-2", cp=3)),
    "one kv head under tp": ("llama", {"num_key_value_heads": 1}, split(tp=2)),
    "windows": ("gemma3_text", {}, split(cp=4)),
    "experts over the cp ranks": ("mixtral", {}, split(pp=2, ep=2, **SINGLY)),
    "experts over the replicas too": ("glm4_moe", {}, split(ep=4, recompute="full", **SINGLY)),
    "experts that cp repeats": ("qwen3_moe", {}, split(cp=4, ep=2)),
    "gates, recurrence and experts": ("qwen3_5_moe_text", {}, split(tp=2, ep=2, recompute="full")),
    "recurrence in stages": ("qwen3_next", {}, split(pp=2, **SINGLY)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow_except("kv heads .*")
def test_each_kind_of_layer_matches_one_device_and_resumes(inputs, train, tmp_path, name):
    family, changes, calls = LAYERS[name]
    job = job_of(inputs, tiny.save_model(tmp_path, family, **MODELS[family] | changes))
    calls = calls | {"actor_generate": {"devices": "0-1"}}
    run = train(job, calls, steps=1, verifies=True)
    assert_same_run(train(job, calls, resume=run), train(job, ONE_DEVICE))


@pytest.mark.slow
def test_the_fused_kernels_match(inputs, train, fused_pool, tmp_path):
    job = job_of(inputs, tiny.save_model(tmp_path, "qwen3_5_text", **MODELS["qwen3_5_text"]), steps=1)
    job |= {"algorithm": "sft", "data": str(inputs / "answers.jsonl"), "batch": {"prompts": 2}}
    del job["sampling"], job["models"]["reward"]
    assert_same_run(train(job, split(cp=4, **SINGLY), on=fused_pool), train(job, ONE_DEVICE))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", ODD_HEADS, "tp 1 x cp 4 must divide the 6 attention heads"),
        ("qwen3_5_text", {"linear_num_key_heads": 2}, "tp 1 x cp 4 must divide the 2 key heads of the recurrent"),
    ],
    ids=["attention", "recurrence"],
)
def test_heads_that_cannot_be_split_are_refused(inputs, tmp_path, family, changes, message):
    job = job_of(inputs, tiny.save_model(tmp_path / "actor", family, **MODELS[family] | changes))
    plan = realplan.load_plan({"job": job, "calls": split(cp=4)})
    with pytest.raises(realplan.InputError, match=f"calls.actor_train: to run, {message}"):
        prepare(plan, tmp_path / "draft")
