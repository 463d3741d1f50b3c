"""Validation before training, greedy or with several samples, and by source; and the actors that a run keeps."""

import json
import os
import random
import shutil
from collections import defaultdict
from itertools import combinations
from statistics import fmean
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import realplan
from realplan.runtime.output.actors import SavedActors, step_of
from realplan.runtime.output.validation import expected_best
from tests import tiny
from tests.planner.spec.samples import write
from tests.runtime.test_algorithms import job_of
from tests.runtime.test_checkpoints import flip_last_byte, with_training
from tests.runtime.test_invariance import ONE_DEVICE, PLANS, responses, weights

# On held-out rows the reward depends on the step alone, and is highest after step 2.
REWARDS = """
def even_start(solution_str, ground_truth):
    return float(solution_str[1:2] in "024")

def best_after_two(completions, trainer_state, held_out=None):
    return [-abs(trainer_state.global_step - 1) if held_out else len(text) for text in completions]
"""


def job_with(inputs, folder, reward, **validation):
    models = {"actor": str(inputs / "actor"), "reward": f"{write(folder / 'rewards.py', REWARDS)}:{reward}"}
    return job_of(inputs, "grpo") | {"models": models, "validation": validation}


def assert_same_weights(model, other):
    torch.testing.assert_close(weights(model), weights(other), rtol=0, atol=0)


def test_the_expected_best_is_the_mean_over_all_choices():
    generator = random.Random(0)
    for _ in range(50):
        scores = [generator.choice([0, 1, -1, 0.3]) for _ in range(generator.randint(1, 7))]
        k = generator.randint(1, len(scores))
        assert expected_best(scores, k) == pytest.approx(fmean(map(max, combinations(scores, k))))


@pytest.mark.slow
def test_pass_at_k_before_training_by_file_and_by_source(inputs, train, tmp_path):
    rows = [{"prompt": f"w{row + 7}", "data_source": "ab"[row % 2]} for row in range(3)]
    files = [
        str(tiny.write_lines(tmp_path / "named.jsonl", rows)),
        str(tiny.write_lines(tmp_path / "aime.jsonl", [{"prompt": "w20 w21"}, {"prompt": "w22"}])),
    ]
    job = job_with(inputs, tmp_path, "even_start", data=files, before_training=True, samples_per_prompt=3)
    seen = []
    run = train(job, PLANS["tp and pp"], steps=1, on_step=seen.append)
    metrics, lines = (tiny.read_lines(run / name) for name in ("metrics.jsonl", "validation.jsonl"))
    assert seen == metrics
    assert [(line["step"], line["sample"]) for line in lines] == [(step, n) for step in (0, 1) for n in range(15)]
    rewards = defaultdict(list)
    for line in lines[:15]:
        rewards[line["row"]].append(line["reward"])
    assert any(len(set(group)) > 1 for group in rewards.values())
    for prefix, its_rows in {"val": range(5), "val/a": [0, 2], "val/b": [1], "val/aime": [3, 4]}.items():
        assert metrics[0][f"{prefix}/score/mean"] == pytest.approx(fmean(fmean(rewards[row]) for row in its_rows))
        for k in (1, 2, 3):
            passed = fmean(any(chosen) for row in its_rows for chosen in combinations(rewards[row], k))
            assert metrics[0][f"{prefix}/pass@{k}"] == pytest.approx(passed)
    train(job, ONE_DEVICE, steps=2, resume=run)
    assert [line["step"] for line in tiny.read_lines(run / "metrics.jsonl")] == [0, 1, 2]
    assert responses(run) == responses(train(job | {"validation": None}, ONE_DEVICE, steps=2))


@pytest.mark.parametrize("staleness", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_greedy_validation_is_what_transformers_generates(inputs, train, tmp_path, staleness):
    job = job_with(
        inputs, tmp_path, "even_start", data=str(inputs / "prompts.jsonl"), before_training=True, greedy=True
    )
    job = with_training(job, staleness=staleness)
    run = train(job, {"default": {"devices": "0-1"}, "actor_generate": {"devices": "2-3", "pp": 2}}, steps=1)
    tokenizer, lines = AutoTokenizer.from_pretrained(inputs / "actor"), tiny.read_lines(run / "validation.jsonl")
    for step, folder in enumerate([inputs / "actor", run / "actor"]):
        model = AutoModelForCausalLM.from_pretrained(folder)
        for line in [line for line in lines if line["step"] == step][:6]:
            prompt = torch.tensor([tokenizer.encode(line["prompt"])])
            whole = model.generate(prompt, do_sample=False, max_new_tokens=10, eos_token_id=[0, 2, 3, 4, 5])
            assert line["response"] == tokenizer.decode(whole[0, prompt.shape[1] :], skip_special_tokens=True)
    assert responses(run) == responses(train(job | {"validation": None}, ONE_DEVICE, steps=1))


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("grpo", {"greedy": True, "samples_per_prompt": 2}, "set greedy or samples_per_prompt"),
        ("sft", {"greedy": True}, "greedy"),
        ("dpo", {"samples_per_prompt": 2}, "samples_per_prompt"),
    ],
)
def test_a_way_to_sample_that_would_be_ignored_is_refused(inputs, name, keys, words):
    with pytest.raises(realplan.InputError, match=words):
        realplan.load_job(job_of(inputs, name) | {"validation": {"data": "held.jsonl", **keys}})


@pytest.fixture(scope="module")
def saving(inputs, train, tmp_path_factory):
    """A run that validates and checkpoints every step, and is asked to save every third."""
    folder = tmp_path_factory.mktemp("saving")
    held_out = tiny.write_lines(folder / "held.jsonl", [{"prompt": "w7", "held_out": True}])
    job = job_with(inputs, folder, "best_after_two", data=str(held_out), every=1)
    job = with_training(job, steps=4, save_actor_every=3, checkpoint_every=1, keep_checkpoints=4)
    calls = {"default": {"devices": "0-3", "tp": 2, "offload": True}}
    return train(job, calls, resume=train(job, calls, steps=2))


@pytest.mark.slow
def test_each_save_stays_and_so_does_the_best(saving, tmp_path):
    saves = {"actor": 4, "best-actor": 2, "actors/step-000002": 2, "actors/step-000003": 3, "actors/step-000004": 4}
    assert sorted(path.name for path in (saving / "actors").iterdir()) == [f"step-00000{step}" for step in (2, 3, 4)]
    for step in (2, 3, 4):
        assert realplan.save_actor(saving, step=step, out=tmp_path / str(step)) == step
    for name, step in saves.items():
        assert step_of(saving / name) == step
        assert_same_weights(saving / name, tmp_path / str(step))
    assert not torch.equal(*(weights(tmp_path / step)["model.norm.weight"] for step in "23"))
    assert json.loads((saving / "best-actor/validation.json").read_text())["val/score/mean"] == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "2").encode("w0 w1") == [1, 2]


@pytest.mark.slow
def test_another_reward_has_a_best_of_its_own(saving, train, tmp_path):
    run = shutil.copytree(saving, tmp_path / "run")
    job = realplan.load_job(run / "plan.yaml", {"models.reward.weight": 10, "training.steps": 5})
    train(job, ONE_DEVICE, resume=run)
    assert (step_of(run / "best-actor"), step_of(run / "best-actor-1")) == (5, 2)


def test_the_best_of_a_loss_is_the_lowest(inputs, train):
    job = job_of(inputs, "sft")
    run = train(
        with_training(job, learning_rate=0.1, steps=4) | {"validation": {"data": job["data"], "every": 1}}, ONE_DEVICE
    )
    best = min(tiny.read_lines(run / "metrics.jsonl"), key=lambda line: line["val/actor/loss"])
    assert (step_of(run / "best-actor"), step_of(run / "actor"), (run / "actors").exists()) == (best["step"], 4, False)


def test_a_save_survives_a_kill_in_its_replacement_and_a_disk_without_links(saving, tmp_path, monkeypatch, caplog):
    actors = SavedActors(shutil.copytree(saving, tmp_path / "run"))
    for model in (actors.best, actors.kept / "step-000003"):
        model.rename(model.with_name(f".{model.name}-earlier"))
    actors.recover(after_step=1)
    assert "holds step 2 of the earlier attempt" in caplog.text
    assert (step_of(actors.best), step_of(actors.kept / "step-000003")) == (2, 3)
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError))
    actors.keep_as_best({"merit": -9, "measure": "another validation"})
    assert (step_of(actors.best), step_of(tmp_path / "run/best-actor-1")) == (4, 2)
    assert_same_weights(actors.best, actors.newest)


def test_save_actor_needs_only_the_checkpoint_and_names_what_is_wrong(saving, tmp_path):
    run = shutil.copytree(saving, tmp_path / "run")
    shutil.rmtree(run / "actor")
    assert realplan.save_actor(run / "checkpoints/step-000003", out=tmp_path / "model") == 3
    assert_same_weights(tmp_path / "model", run / "actors/step-000003")
    flip_last_byte(next((run / "checkpoints/step-000004").glob("actor-*")))
    refusals = {
        "step-000004: is damaged": (run, None, "new"),
        "no checkpoint of step 9; choose from 1, 2, 3, 4": (run, 9, "new"),
        "holds no checkpoint": (tmp_path, None, "new"),
        "is not empty": (run, 3, "model"),
    }
    for words, (folder, step, out) in refusals.items():
        with pytest.raises(realplan.InputError, match=words):
            realplan.save_actor(folder, step=step, out=tmp_path / out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "run"]
