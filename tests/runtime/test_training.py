"""Schedules, validation, what a run records, and that it learns."""

import logging
import re
from statistics import fmean

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

import realplan
from tests import tiny
from tests.runtime.plain_algorithms import PlainOffline
from tests.runtime.plain_ppo import PlainActor
from tests.runtime.test_algorithms import PLANS, job_of
from tests.runtime.test_invariance import ONE_DEVICE, responses, weights


def column(run, name):
    return [line.get(name) for line in tiny.read_lines(run / "metrics.jsonl")]


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_two_epochs_warm_up_and_decay(inputs, train, schedule, shares):
    """Twice 17 rows make five steps of 7."""
    training = {"epochs": 2, "warmup_steps": 2, "schedule": schedule, "learning_rate": 1e-3}
    run = train(job_of(inputs, "sft") | {"training": training}, ONE_DEVICE)
    assert column(run, "actor/lr") == pytest.approx([1e-3 * share for share in shares])


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.slow
def test_validation_scores_every_held_out_row_and_leaves_training_alone(inputs, train, tmp_path, plan):
    """Eight rows leave a last batch of one."""
    rows = tiny.read_lines(inputs / "prompts.jsonl")[:8]
    job = tiny.job(inputs, validation={"data": str(tiny.write_lines(tmp_path / "held.jsonl", rows)), "every": 2})
    run, without = train(job, PLANS[plan]), train(tiny.job(inputs), PLANS[plan])
    assert responses(run) == responses(without)
    torch.testing.assert_close(weights(run / "actor"), weights(without / "actor"), rtol=0, atol=0)

    plain = PlainActor(job | {"models": job["models"] | {"actor": run / "actor"}})
    drawn = [plain.draw(-1 - index // 7, index % 7, row["prompt"])[0] for index, row in enumerate(rows)]
    scores = [plain.reward(tokens[None]).logits.item() for tokens in drawn]
    lines = tiny.read_lines(run / "validation.jsonl")
    assert [(line["step"], line["sample"]) for line in lines] == [(step, n) for step in (2, 3) for n in range(8)]
    assert [line["reward"] for line in lines[8:]] == pytest.approx(scores, abs=1e-4)
    expected = [None, fmean(line["reward"] for line in lines[:8]), pytest.approx(fmean(scores), abs=1e-4)]
    assert column(run, "val/score/mean") == expected


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_validation_without_generation_is_the_loss_over_the_whole_file(inputs, train, name):
    job = job_of(inputs, name)
    run = train(job | {"validation": {"data": job["data"], "every": 1}}, PLANS["reallocation and offload"])
    plain = PlainOffline(job | {"models": job["models"] | {"actor": run / "actor"}})
    expected = plain.loss(tiny.read_lines(inputs / job["data"])).item()
    assert column(run, "val/actor/loss")[-1] == pytest.approx(expected, rel=1e-4)
    assert column(run, "actor/loss") == pytest.approx(column(train(job, ONE_DEVICE), "actor/loss"), rel=1e-4)


def test_held_out_data_is_read_with_the_datas_options(inputs):
    data = {"path": "a.csv", "prompt_key": "q", "overlong": "cut"}
    held_out = realplan.load_job(tiny.job(inputs, data=data, validation={"data": "b.csv", "every": 1})).validation.data
    assert (held_out.path.name, held_out.prompt_key, held_out.overlong) == ("b.csv", "q", "cut")


def test_progress_and_tensorboard_follow_the_metrics(inputs, train, caplog):
    caplog.set_level(logging.INFO, "realplan")
    statuses = []
    run = train(job_of(inputs, "grpo"), ONE_DEVICE, status=statuses.append)
    assert statuses == ["Training to step 3", "Saving the checkpoint of step 3"]
    rewards = column(run, "critic/score/mean")
    shown = re.findall(r"step (\d)/3  reward (\S+) .* measured .* predicted .* (\d+:\d\d:\d\d) left", caplog.text)
    assert [(int(step), reward) for step, reward, _ in shown] == [(n + 1, f"{r:.3f}") for n, r in enumerate(rewards)]
    assert shown[-1][2] == "0:00:00"
    curve = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("critic/score/mean")
    assert {point.step: point.value for point in curve} == pytest.approx(dict(enumerate(rewards, start=1)))


@pytest.mark.parametrize(("algorithm", "prompts", "samples"), [("ppo", 32, 1), ("grpo", 4, 8)])
@pytest.mark.slow
def test_reward_rises(inputs, train, algorithm, prompts, samples):
    job = tiny.job(
        inputs,
        algorithm={"name": algorithm, "kl_coef": 0.001},
        models={"actor": str(inputs / "actor"), "reward": f"{inputs}/rewards.py:even_share"},
        batch={"prompts": prompts, "samples_per_prompt": samples},
        lengths={"prompt": 8, "response": 4},
        sampling={},
        training={"steps": 30, "learning_rate": 1e-2, "critic_learning_rate": 1e-2},
    )
    rewards = column(train(job, ONE_DEVICE), "critic/score/mean")
    assert fmean(rewards[:2]) < 0.65
    assert fmean(rewards[-5:]) > 0.85


def test_dpos_margin_rises(inputs, train):
    job = job_of(inputs, "dpo") | {"models": {"actor": str(inputs / "actor")}, "batch": {"prompts": 7}}
    run = train(job | {"training": {"steps": 15, "learning_rate": 3e-3}}, ONE_DEVICE)
    margins = column(run, "actor/rewards/margins")
    assert margins[0] == pytest.approx(0, abs=1e-5)
    assert margins[-1] > 1
    assert column(run, "actor/rewards/accuracies")[-1] == pytest.approx(1)


def test_empty_responses_are_pointed_out_once_and_the_actor_is_as_readable_as_its_config(inputs, train, caplog):
    run = train(tiny.job(inputs, sampling={"stop": ["w1"]}), ONE_DEVICE, steps=1)
    assert "responses are empty" not in caplog.text
    assert len({path.stat().st_mode for path in (run / "actor").iterdir()}) == 1
    silent = tiny.save_model(run / "silent")
    tokenizer = AutoTokenizer.from_pretrained(silent)
    tokenizer.add_special_tokens({"additional_special_tokens": tiny.WORDS[1:]})  # No word is left in a decoded text.
    tokenizer.save_pretrained(silent)
    train(tiny.job(inputs, algorithm="generate", models={"actor": str(silent)}, batch={"prompts": 4}), ONE_DEVICE)
    assert caplog.text.count("Most responses are empty") == 1
