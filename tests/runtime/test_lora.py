"""Training adapters matches peft with plain torch, and the one-device run under every plan."""

from functools import cache

import numpy as np
import pytest
import torch

from realplan.planner.spec.layout import Layout
from tests import tiny
from tests.runtime import probes, test_adapting, test_tail, test_tail_tp
from tests.runtime.peft_models import adapters_in, adapters_of, save_peft, with_adapters
from tests.runtime.plain_algorithms import PlainCriticless, PlainOffline
from tests.runtime.plain_ppo import PlainPpo
from tests.runtime.test_algorithms import job_of
from tests.runtime.test_checkpoints import saved_state, with_training
from tests.runtime.test_invariance import ONE_DEVICE, PLANS, assert_close, responses

LORA = {"rank": 4, "alpha": 12}
WITH_CP = {
    "default": {"devices": "0-3", "tp": 2, "cp": 2, "recompute": "full"},
    "actor_generate": {"devices": "0-1"},
    "reference_infer": {"devices": "0-3", "cp": 2},
}


def with_lora(job, **models):
    """The reference is left out, and so is the actor's base."""
    models = job["models"] | {role: str(folder) for role, folder in models.items()}
    models.pop("reference", None)
    return with_training(job | {"models": models}, lora=LORA, learning_rate=5e-3)


def assert_same_adapters(run, expected):
    """By norm, because Adam magnifies the rounding of the odd gradient that is nearly zero."""
    trained = adapters_in(run / "actor")
    assert trained.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (trained[name] - wanted).norm() < 5e-4 * wanted.norm(), name


def assert_same_run(run, baseline):
    assert responses(run) == responses(baseline)
    assert_close(tiny.read_lines(run / "metrics.jsonl"), tiny.read_lines(baseline / "metrics.jsonl"))
    assert_same_adapters(run, adapters_in(baseline / "actor"))


@pytest.fixture(scope="module")
def job(inputs):
    return with_lora(tiny.job(inputs))


@pytest.fixture(scope="module")
def one_device(job, train):
    return train(job, ONE_DEVICE)


@pytest.fixture(scope="module")
def untrained(inputs, train):
    """The adapters that a seed begins with, as a run with no learning rate saves them."""
    job = with_training(with_lora(job_of(inputs, "sft")), learning_rate=0, steps=1)
    return cache(lambda seed: train(with_training(job, seed=seed), ONE_DEVICE) / "actor")


def test_new_adapters_have_pefts_distribution(inputs, untrained, tmp_path):
    theirs = adapters_in(save_peft(inputs / "actor", tmp_path, r=LORA["rank"], init_lora_weights=True))
    ours, others = adapters_in(untrained(3)), adapters_in(untrained(4))
    assert {name: it.shape for name, it in ours.items()} == {name: it.shape for name, it in theirs.items()}
    assert not any(values.any() for name, values in ours.items() if "lora_B" in name)
    for half in ("down_proj.lora_A", "q_proj.lora_A"):
        values, expected = (torch.cat([it[name] for name in it if half in name]).numpy() for it in (ours, theirs))
        assert abs(values).max() == pytest.approx(abs(expected).max(), rel=0.02)
        assert values.std() == pytest.approx(expected.std(), rel=0.1)
    firsts = [values[0, 0].item() for it in (ours, others) for name, values in it.items() if "lora_A" in name]
    assert len(set(firsts)) == len(firsts)


@pytest.mark.parametrize("name", ["ppo", "grpo", "gspo", "rloo", "remax", "sft", "dpo"])
@pytest.mark.slow_except("ppo", "dpo")
def test_one_device_matches_peft(inputs, train, one_device, untrained, name):
    job = with_lora(tiny.job(inputs) if name == "ppo" else job_of(inputs, name))
    run = one_device if name == "ppo" else train(job, ONE_DEVICE)
    kind = {"ppo": PlainPpo, "sft": PlainOffline, "dpo": PlainOffline}.get(name, PlainCriticless)
    plain = with_adapters(kind(job | {"models": job["models"] | {"reference": job["models"]["actor"]}}), untrained(3))
    if kind is PlainOffline:
        rows = tiny.read_lines(inputs / job["data"])
        order = [rows[index] for epoch in (0, 1) for index in np.random.default_rng([3, epoch]).permutation(len(rows))]
        metrics = [plain.step(order[first : first + 7]) for first in (0, 7, 14)]
    else:
        lines = tiny.read_lines(run / "rollouts.jsonl")
        steps = [plain.step(step, [line["prompt"] for line in lines if line["step"] == step]) for step in (1, 2, 3)]
        assert responses(run) == [response for texts, _ in steps for response in texts]
        metrics = [line for _, line in steps]
    assert_close(tiny.read_lines(run / "metrics.jsonl"), metrics)
    assert_same_adapters(run, adapters_of(plain.actor))
    start = adapters_in(untrained(3))
    assert all(
        (values - start[name]).norm() > 0.02 * values.norm() for name, values in adapters_of(plain.actor).items()
    )


@pytest.mark.parametrize("name", [*PLANS, "cp"])
@pytest.mark.slow_except("overlapping meshes")
def test_plan_matches_one_device(job, train, one_device, name):
    assert_same_run(train(job, PLANS.get(name, WITH_CP), verifies=True), one_device)


@pytest.mark.slow
def test_trainers_that_are_fused_match(job, train, one_device):
    stages = {"devices": "0-3", "pp": 2, "micro_batch_tokens": 18}
    calls = {"default": stages, "actor_train": stages | {"fuse_with": "critic_train"}}
    assert_same_run(train(job, calls), one_device)


@pytest.mark.slow
def test_a_tail_with_its_own_tp_and_drafts_matches(inputs, train):
    job = with_lora(test_tail.job_of(inputs))
    run = train(job, {"default": {"devices": 0}} | test_tail_tp.generating(draft_tokens=3), verifies=True)
    assert any(event["name"] == "actor_generate (tail)" for event in tiny.trace_events(run, "Run"))
    assert_same_run(run, train(job, ONE_DEVICE))


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"staleness": 1}, {"partial_rollout_tokens": 4}], ids=["stale", "partial"])
def test_rollouts_that_outlive_a_step_match_and_resume(inputs, train, keys):
    job = with_training(with_lora(job_of(inputs, "grpo")), **keys)
    run = train(job, {"default": {"devices": "0-1", "tp": 2}, "actor_generate": {"devices": "2-3"}}, steps=1)
    train(job, {"default": {"devices": "0-2"}, "actor_generate": {"devices": "2-3", "pp": 2}}, resume=run)
    assert_same_run(run, train(job, ONE_DEVICE))


@pytest.mark.slow
def test_each_step_under_another_plan_matches_the_uninterrupted_run(job, train, one_device):
    run = None
    for step, name in enumerate(("tp above the kv heads", "offload with reallocation", "uneven stages"), start=1):
        run = train(job, PLANS[name], steps=step, resume=run)
    assert_same_run(run, one_device)
    state = saved_state(run / "checkpoints/step-000003")
    sizes = [values.numel() for (model, _), values in state.items() if model == "actor"]
    assert sum(sizes) == 3 * sum(values.numel() for values in adapters_in(run / "actor").values())


@pytest.mark.slow
def test_a_run_that_switches_plans_matches(job, train):
    job = with_training(job | {"lengths": test_adapting.WRONG_LENGTHS}, steps=4, checkpoint_every=2)
    run = train(job, test_adapting.POOR, adapts=test_adapting.EAGER, verifies=True)
    assert tiny.trace_events(run, "Switch")
    assert_same_run(run, train(job, ONE_DEVICE))


@pytest.mark.slow
def test_the_base_is_the_same_to_the_bit_after_many_updates_in_bf16(inputs, pool, tmp_path):
    checkpoint = probes.Checkpoint.of(save_peft(inputs / "actor", tmp_path)).in_bf16()
    for facts in probes.ask(pool, probes.changed_by_training, checkpoint, Layout(range(4), 2, (2, 2)), 30):
        assert facts == {(True, True, True, True), (False, False, False, False)}


@pytest.mark.slow
def test_the_shared_reference_never_drifts_from_its_files(inputs, train):
    """A second copy of the base, as a model of its own, gives the same run to the bit."""
    job = with_training(with_lora(job_of(inputs, "dpo")) | {"batch": {"prompts": 7}}, steps=25, dtype="bf16")
    twin = tiny.save_model(inputs / "twin", tie_word_embeddings=True)
    calls = {"default": {"devices": "0-1", "tp": 2, "offload": True}}
    runs = train(job, calls), train(job | {"models": job["models"] | {"reference": str(twin)}}, calls)
    shared, apart = ([line["actor/rewards/margins"] for line in tiny.read_lines(it / "metrics.jsonl")] for it in runs)
    assert shared == apart
    assert (shared[0], shared[-1] > 1) == (0, True)
