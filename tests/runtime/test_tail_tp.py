"""A tail with a TP of its own changes no token, and takes no more memory than predicted."""

import json

import pytest

import realplan
from tests import tiny
from tests.runtime.test_invariance import ONE_DEVICE, ONE_SLOT_GIB, assert_same_run
from tests.runtime.test_rehearsal import EXPERTS, JOB, SHAPE
from tests.runtime.test_tail import assert_same_run_and_validation, job_of


def generating(devices="0-3", on="0-3", tail_tp=2, samples=9, **keys):
    return {"actor_generate": {"devices": devices, "tail": {"samples": samples, "devices": on, "tp": tail_tp}, **keys}}


DENSE = {
    "wider than the kv heads, on all devices": {"default": {"devices": "0-3", "pp": 2}} | generating(tail_tp=4),
    "narrower, with inference beside it and offload": {"default": {"devices": "0-1", "offload": True}}
    | generating(on="2-3", tail_tp=1, tp=2),
    "astride two replicas": {"default": {"devices": 0}} | generating(on="1-2", tp=4),
    "from the trainer's offloaded copy": {"default": {"devices": "0-3", "offload": True}} | generating(offload=True),
    "on the trainer's offloaded copy": {"default": {"devices": "0-3", "tp": 2, "offload": True}} | generating(),
    "with drafts": {"default": {"devices": 0}} | generating(draft_tokens=3),
    "with a cache for one sequence": {"default": {"devices": 3}}
    | generating("0-1", on="0-1", samples=11, kv_cache_gib=ONE_SLOT_GIB),
}
WITH_EXPERTS = {
    "wider": generating(ep=4),
    "narrower": generating(on="1-2", tail_tp=1, tp=2, ep=2),
    "without ep": generating(tail_tp=4, ep=2),
}


def assert_tails_decode(run):
    """Without this, a plan whose responses all ended before the pause would pass."""
    events = json.loads((run / "trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "actor_generate (tail)" for event in events)
    tail = realplan.load_plan(run / "plan.yaml").calls["actor_generate"].tail
    lengths = [line["response_tokens"] for line in tiny.read_lines(run / "rollouts.jsonl") if line["step"] == 2]
    assert 0 < sum(length > 8 for length in lengths) <= tail.samples


@pytest.fixture(scope="module")
def one_device(inputs, train):
    return train(job_of(inputs), ONE_DEVICE)


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.slow
def test_plan_matches_one_device(inputs, train, one_device, name):
    run = train(job_of(inputs), DENSE[name], verifies=True)
    assert_same_run_and_validation(run, one_device)
    assert_tails_decode(run)


@pytest.mark.slow
def test_a_run_resumes_on_another_cluster_with_another_tail(inputs, train, one_device):
    run = train(job_of(inputs), {"default": {"devices": "0-3"}} | generating(tail_tp=4), steps=1)
    smaller = job_of(inputs, cluster={"device": "cpu", "devices_per_node": 2})
    train(smaller, {"default": {"devices": 0}} | generating("0-1", on=1, tail_tp=1, tp=2), resume=run)
    assert_same_run(run, one_device)


@pytest.fixture(scope="module")
def with_experts(inputs, train, tmp_path_factory):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hidden_layers": 2}
    actor = tiny.save_model(tmp_path_factory.mktemp("experts"), "qwen3_moe", **experts)
    models = {"actor": str(actor), "reward": f"{inputs}/rewards.py:even_share"}
    job = tiny.job(inputs, algorithm="grpo", models=models, batch={"prompts": 3, "samples_per_prompt": 4})
    return job, train(job, ONE_DEVICE)


@pytest.mark.parametrize("name", WITH_EXPERTS)
@pytest.mark.slow
def test_experts_match_one_device(train, with_experts, name):
    job, baseline = with_experts
    run = train(job, {"default": {"devices": "0-1", "ep": 2}} | WITH_EXPERTS[name], verifies=True)
    assert_same_run(run, baseline)
    assert_tails_decode(run)


@pytest.mark.parametrize(
    ("changes", "calls"),
    [
        ({}, generating(on="2-3", samples=24)),
        ({}, generating(on=3, tail_tp=1, samples=24, tp=2)),
        ({"models": JOB["models"] | {"actor": SHAPE | EXPERTS}}, generating(samples=24, ep=4)),
        (
            {"training": {"partial_rollout_tokens": 512}, "speculation": {"acceptance": 0.5}},
            generating(samples=24, draft_tokens=4),
        ),
    ],
    ids=["wider", "narrower", "experts", "partial rollouts and drafts"],
)
@pytest.mark.slow
def test_a_rehearsal_stays_just_within_the_prediction(changes, calls):
    job = JOB | {"algorithm": {"name": "grpo", "kl_coef": 0}, "cluster": {"device": "h100", "devices_per_node": 4}}
    plan = realplan.load_plan({"job": job | changes, "calls": {"default": {"devices": 0}} | calls})
    found = realplan.rehearse(plan).to_dict()
    for part in ("finished", "tail"):
        call = found["calls"][f"actor_generate ({part})"]
        assert 0.8 < call["peak_tensor_gib"] / call["predicted_peak_tensor_gib"] <= 1, part
