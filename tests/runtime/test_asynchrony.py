"""Generation that works ahead of training, on older weights."""

import copy
from statistics import fmean

import pytest
import torch

from tests import tiny
from tests.runtime.plain_ppo import PlainActor, PlainPpo
from tests.runtime.test_algorithms import job_of
from tests.runtime.test_checkpoints import walk, with_training
from tests.runtime.test_invariance import ONE_DEVICE, assert_close, assert_same_run, assert_same_update, responses
from tests.runtime.test_training import column

APART = {"default": {"devices": "2-3", "tp": 2}, "actor_generate": {"devices": "0-1"}}
OVERLAPPING = {"default": {"devices": "0-1", "offload": True}, "actor_generate": {"devices": "0-2", "pp": 3}}


class PlainStalePpo(PlainPpo):
    """It keeps the actor of every step."""

    def __init__(self, job):
        super().__init__(job)
        self.versions, self.sampler = [], PlainActor(job)

    def draw(self, step, index, prompt):
        return self.sampler.draw(step, index, prompt)

    @torch.no_grad()
    def experience(self, step, index, prompt):
        """Its rewards are shaped by the weights that drew it."""
        current, self.actor = self.actor, self.sampler.actor
        sample, self.actor = super().experience(step, index, prompt), current
        recomputed = self.logprobs(self.actor, sample["tokens"], sample["start"])
        return sample | {"old": recomputed, "weight": (recomputed - sample["old"]).exp()}

    def policy_loss(self, sample):
        return sample["weight"] * super().policy_loss(sample)

    def step(self, step, prompts):
        self.versions.append(copy.deepcopy(self.actor))
        self.sampler.actor = self.versions[max(0, step - 1 - self.job["training"]["staleness"])]
        return super().step(step, prompts)


def versions(run):
    return {line["step"]: line["version"] for line in tiny.read_lines(run / "rollouts.jsonl")}


@pytest.fixture(scope="module")
def job(inputs):
    return with_training(tiny.job(inputs), steps=4, staleness=2)


@pytest.fixture(scope="module")
def one_device(job, train):
    return train(job, ONE_DEVICE)


def test_one_device_matches_plain_ppo_on_older_weights(job, one_device):
    plain, rollouts = PlainStalePpo(job), tiny.read_lines(one_device / "rollouts.jsonl")
    steps = [plain.step(step, [line["prompt"] for line in rollouts if line["step"] == step]) for step in range(1, 5)]
    assert responses(one_device) == [response for texts, _ in steps for response in texts]
    assert_close(tiny.read_lines(one_device / "metrics.jsonl"), [metrics for _, metrics in steps])
    assert_same_update(one_device, plain.actor.state_dict())
    assert versions(one_device) == {1: 0, 2: 0, 3: 0, 4: 1}


def test_generation_on_its_own_devices_overlaps_an_earlier_step_and_changes_nothing(job, train, one_device):
    run = train(job, APART, verifies=True)
    assert_same_run(run, one_device)
    runs = tiny.trace_events(run, "Run")
    generating = [event for event in runs if event["name"] == "actor_generate"]
    assert {event["args"]["step"] for event in generating} == {1, 2, 3, 4}
    assert any(
        other["args"]["step"] == own["args"]["step"] - 2
        and max(own["ts"], other["ts"]) < min(own["ts"] + own["dur"], other["ts"] + other["dur"])
        for own in generating
        for other in runs
        if other["tid"] >= 2
    )


@pytest.mark.slow
def test_batches_in_flight_pass_through_checkpoints_and_validation(job, train, one_device):
    job = job | {"validation": {"data": job["data"], "every": 1}}
    run = train(job, OVERLAPPING, steps=2, resume=train(job, APART, steps=1))
    assert_same_run(train(job, ONE_DEVICE, resume=run), one_device)
    assert versions(run) == versions(one_device)
    assert {(line["step"], line["version"]) for line in tiny.read_lines(run / "validation.jsonl")} == {
        (step, step) for step in range(1, 5)
    }


@pytest.mark.slow
def test_batches_in_flight_pass_to_other_devices_through_host_memory(job, pool, one_device, tmp_path):
    elsewhere = {"default": {"devices": 0}, "actor_generate": {"devices": "1-3"}}
    records = walk(pool, job, tmp_path, (APART, [1]), (elsewhere, [2, 3, 4]))
    assert [record.rollouts.version for record in records] == [0, 0, 0, 1]
    for record, expected in zip(records[1:], tiny.read_lines(one_device / "metrics.jsonl")[1:], strict=True):
        assert record.metrics["actor/grad_norm"] == pytest.approx(expected["actor/grad_norm"], rel=1e-4)


@pytest.mark.slow
def test_a_finished_run_that_is_extended_generates_from_the_weights_that_it_has(inputs, train):
    """ReMax has two generators, and the function's scores travel with their samples."""
    models = {"actor": str(inputs / "actor"), "reward": f"{inputs}/rewards.py:even_share"}
    job = with_training(job_of(inputs, "remax") | {"models": models}, steps=2, staleness=1)
    run = train(job, ONE_DEVICE, resume=train(job, APART, steps=1))
    whole = train(job, ONE_DEVICE)
    assert_same_run(run, whole)
    for name in ("reward_extra/words/mean", "greedy_reward/mean"):
        assert column(run, name) == pytest.approx(column(whole, name))
    assert versions(train(with_training(job, steps=5), ONE_DEVICE, resume=run)) == {1: 0, 2: 0, 3: 2, 4: 2, 5: 3}


def test_a_run_that_is_shortened_drops_the_batches_of_steps_that_it_lacks(job, train, one_device):
    run = train(with_training(job, steps=2), ONE_DEVICE, resume=train(job, ONE_DEVICE, steps=1))
    assert column(run, "reward/mean") == column(one_device, "reward/mean")[:2]
    assert (run / "checkpoints/step-000002/manifest.json").exists()


@pytest.mark.slow
def test_reward_rises(inputs, train):
    job = tiny.job(
        inputs,
        algorithm={"name": "grpo", "kl_coef": 0},
        models={"actor": str(inputs / "actor"), "reward": f"{inputs}/rewards.py:even_share"},
        batch={"prompts": 4, "samples_per_prompt": 8},
        lengths={"prompt": 8, "response": 4},
        sampling={},
        training={"steps": 40, "learning_rate": 1e-2, "staleness": 1},
    )
    rewards = column(train(job, ONE_DEVICE), "critic/score/mean")
    assert fmean(rewards[:2]) < 0.65
    assert fmean(rewards[-5:]) > 0.85
