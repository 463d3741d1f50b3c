"""A dataflow and a loss of the user's own."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import realplan
from realplan.runtime.algorithms import losses_of
from realplan.runtime.algorithms.custom import custom_loss
from realplan.runtime.algorithms.loss import Packed
from tests import tiny
from tests.runtime.plain_algorithms import PlainCriticless, PlainReinforce
from tests.runtime.plain_ppo import PlainPpo
from tests.runtime.test_invariance import ONE_DEVICE, assert_matches_plain, assert_same_run

EXAMPLE = Path(__file__).parents[2] / "plans" / "two-rewards"
GENERATE = {"actor_generate": {"outputs": ["tokens", "logprobs"]}}
SCORE = {"reward_infer": {"inputs": ["tokens"], "outputs": ["reward"]}}


def training(*inputs, **keys):
    return {"actor_train": {"inputs": ["tokens", *inputs], "loss": "losses.py:loss", **keys}}


def manual_blocks():
    manual = (EXAMPLE.parents[1] / "docs" / "algorithms.md").read_text().partition("## Your own dataflow")[2]
    return re.findall(r"```(?:yaml|python)\n(.*?)```", manual, re.DOTALL)


def declared(calls, **models):
    return {
        "algorithm": {"name": "custom", "calls": calls},
        "models": {"actor": "llama-3-8b", **models},
        "cluster": {"device": "h100", "devices_per_node": 8},
        "batch": {"prompts": 8},
        "lengths": {"prompt": 8, "response": 8},
    }


@pytest.mark.slow
def test_the_example_is_two_reward_ppo_under_any_plan(inputs, train, tmp_path):
    text = (EXAMPLE / "job.yaml").read_text().replace(" losses.py:", f" {EXAMPLE}/losses.py:")
    job = tiny.job(inputs, algorithm=yaml.safe_load(text)["algorithm"])
    job["models"]["reward_safety"] = str(tiny.save_model(tmp_path, scores=True, seed=5, pad_token_id=0))

    class TwoRewards(PlainPpo):
        safety = PlainPpo(job | {"models": job["models"] | {"reward": str(tmp_path)}})

        def score(self, tokens, start):
            return super().score(tokens, start) + 0.5 * self.safety.score(tokens, start)

        def step(self, step, prompts):
            texts, metrics = super().step(step, prompts)
            return texts, {name: value for name, value in metrics.items() if name != "critic/score/mean"}

    baseline = train(job, ONE_DEVICE)
    options = {"name": "ppo", "gamma": 1, "clip_low": 0.2, "clip_high": 0.2, "value_clip": 0.5}
    assert_matches_plain(baseline, TwoRewards(job | {"algorithm": options}))
    assert {"safety/mean", "actor/pg_clipfrac"} <= tiny.read_lines(baseline / "metrics.jsonl")[0].keys()
    assert {"reward", "safety"} <= tiny.read_lines(baseline / "rollouts.jsonl")[0].keys()
    calls = {
        "default": {"devices": "0-3", "micro_batch_sequences": 1},
        "reward_safety_infer": {"devices": "2-3", "tp": 2},
        "critic_train": {"devices": "0-3", "pp": 2},
    }
    assert_same_run(train(job, calls), baseline)


def test_the_manuals_reinforce_runs_as_written(inputs, train, tmp_path):
    section, source = manual_blocks()[:2]
    (tmp_path / "losses.py").write_text(source)
    job = tiny.job(inputs, **yaml.safe_load(section.replace("losses.py", f"{tmp_path}/losses.py")))

    as_one_group = {"algorithm": {"name": "reinforce", "kl_coef": 0}, "batch": job["batch"] | {"samples_per_prompt": 7}}
    assert_matches_plain(train(job, {"default": {"devices": "0-2"}}), PlainReinforce(job | as_one_group))


@pytest.mark.slow
def test_a_loss_that_takes_the_entropy_differentiates_it(inputs, train, tmp_path):
    (tmp_path / "own.py").write_text("def loss(logprobs, sample, entropy):\n    return -entropy * sample['reward']\n")
    calls = GENERATE | SCORE | training("reward", loss=f"{tmp_path}/own.py:loss")
    job = tiny.job(inputs, algorithm={"name": "custom", "calls": calls})

    class Entropy(PlainCriticless):
        def token_losses(self, sample):
            return -self.entropy(sample) * sample["score"]

    plain = Entropy(job | {"batch": job["batch"] | {"samples_per_prompt": 1}})
    assert_matches_plain(train(job, {"default": {"devices": "0-3", "tp": 2}}), plain)


def test_a_parameter_with_a_default_is_the_users_own(tmp_path):
    (tmp_path / "own.py").write_text("def loss(logprobs, sample, entropy=3):\n    return entropy * logprobs\n")
    packed = Packed(torch.ones(2), [2], [{}], entropy=torch.zeros(2))
    assert custom_loss(f"{tmp_path}/own.py:loss", None).evaluate(None, packed)["loss"].tolist() == [3, 3]


def test_a_critics_loss_cannot_take_the_entropy(tmp_path):
    (tmp_path / "own.py").write_text("def loss(predictions, sample, entropy): ...")
    train = {"inputs": ["tokens"], "loss": f"{tmp_path}/own.py:loss"}
    job = realplan.load_job(declared(GENERATE | {"actor_train": train, "critic_train": train}))
    with pytest.raises(realplan.InputError, match="takes entropy, and the critic has none"):
        losses_of(job.dataflow)


@pytest.mark.parametrize(("taken", "has_gap"), [("drawn", True), ("logprobs", False)])
def test_the_gap_is_to_the_decoders_logprobs_whatever_their_name(inputs, train, tmp_path, taken, has_gap):
    (tmp_path / "own.py").write_text("def loss(logprobs, sample):\n    return -logprobs\n")
    calls = {
        "actor_generate": {"outputs": ["tokens", "drawn"]},
        "reference_infer": {"inputs": ["tokens"], "outputs": ["logprobs"]},
        "actor_train": {"inputs": ["tokens", taken], "loss": f"{tmp_path}/own.py:loss"},
    }
    run = train(tiny.job(inputs, algorithm={"name": "custom", "calls": calls}), ONE_DEVICE, steps=1)
    (metrics,) = tiny.read_lines(run / "metrics.jsonl")
    assert metrics.get("actor/logprob_gap") == (pytest.approx(0, abs=1e-5) if has_gap else None)


def test_a_declared_loss_on_the_datas_responses_is_sft(inputs, train, tmp_path):
    (tmp_path / "own.py").write_text("def loss(logprobs, sample):\n    return -logprobs\n")
    job = tiny.job(inputs, algorithm="sft", data=str(inputs / "answers.jsonl"))
    own = {"name": "custom", "calls": training(loss=f"{tmp_path}/own.py:loss")}
    assert_same_run(train(job | {"algorithm": own}, {"default": {"devices": "0-1"}}), train(job, ONE_DEVICE))


@pytest.mark.slow
def test_search_needs_no_code_and_the_plan_moves_with_its_paths(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "job")
    (tmp_path / "job" / "losses.py").write_text("raise SystemExit('imported')")
    plan = realplan.search(tmp_path / "job" / "job.yaml", proposals=2000)
    plan.save(tmp_path / "plan.yaml")
    assert "job/losses.py:policy_loss" in (tmp_path / "plan.yaml").read_text()
    loaded = realplan.load_plan(tmp_path / "plan.yaml")
    assert loaded.job.dataflow == plan.job.dataflow
    assert loaded.job.shapes["reward_safety"].scalar_head
    assert loaded.predict().fits


def test_calls_may_be_written_in_any_order_and_a_reward_function_is_no_call():
    job = realplan.load_job(declared(training("reward") | SCORE | GENERATE, reward="rewards.py:score"))
    assert job.dataflow.names == ("actor_generate", "actor_train")
    assert job.dataflow["actor_generate"].scored.name == "reward"


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ({}, "custom needs calls"),
        (GENERATE | SCORE | training("rewrd"), "actor_train: nothing produces 'rewrd'; did you mean 'reward'"),
        (
            {"actor_generate": {"inputs": ["reward"], "outputs": ["tokens"]}} | SCORE,
            "actor_generate -> reward_infer -> actor_generate is a cycle",
        ),
        (GENERATE | {"reward_infer": {"inputs": ["tokens", "own"], "outputs": ["own"]}}, "reward_infer is a cycle"),
        ({f"actor_generate_{n}": {"outputs": [f"t{n}"]} for n in range(33)}, "33 calls exceed the limit of 32"),
        (GENERATE | {"actor_infer": {"inputs": ["tokens"], "outputs": ["logprobs"]}}, "'logprobs' is produced twice"),
        (GENERATE | {"reward_style_infer": SCORE["reward_infer"]}, "'reward_style' is not among the job's models"),
        (GENERATE | {"score": SCORE["reward_infer"]}, "name a call MODEL_generate"),
        (GENERATE | {"reward_train": training()["actor_train"]}, "a reward model can only infer"),
        (GENERATE | training(loss=None), "loss is missing"),
        (GENERATE | training(loss="losses.py"), "FILE.py:NAME"),
        (GENERATE | training(outputs=["x"]), "outputs must list nothing"),
        (GENERATE | {"actor_train": {"inputs": ["logprobs"], "loss": "a.py:b"}}, "first input must be the tokens"),
        (GENERATE | {"actor_generate_2": {"outputs": ["more", "p"]}} | training("p"), "'p' is as long as 'more'"),
        (GENERATE | {"actor_infer": {"inputs": ["tokens"], "outputs": ["p"]}} | training(), "add 'p' to its inputs"),
        (GENERATE | training() | {"actor_train_2": training()["actor_train"]}, "trains the actor already"),
        (GENERATE | {"critic_train": training()["actor_train"]}, "a run keeps the actor"),
    ],
)
def test_a_dataflow_that_cannot_run_is_refused_on_loading(calls, message):
    with pytest.raises(realplan.InputError, match=message):
        realplan.load_job(declared(calls))


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({"reward_safety": "llama-3-8b"}, r"models\.reward_safety: no call uses it"),
        ({"reward_safety": "rewards.py:score"}, "only 'reward' can be a function"),
        ({"reward_safety": "lama-3-8b"}, r"models\.reward_safety: .*did you mean 'llama-3-8b'"),
        ({"critc": "llama-3-8b"}, "unknown key 'critc'; did you mean 'critic'"),
    ],
)
def test_further_models_are_checked(models, message):
    with pytest.raises(realplan.InputError, match=message):
        realplan.load_job(declared(GENERATE, **models))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def los(p, s): ...", "defines no function 'loss'; did you mean 'los'"),
        ("def loss(p): ...", r"must take \(predictions, sample\)"),
        ("import no_such_module", "cannot be imported .ModuleNotFoundError"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(inputs, tmp_path, source, message):
    (tmp_path / "own.py").write_text(source)
    algorithm = {"name": "custom", "calls": GENERATE | training(loss=f"{tmp_path}/own.py:loss")}
    with pytest.raises(realplan.InputError, match=message):
        realplan.run({"job": tiny.job(inputs, algorithm=algorithm), "calls": ONE_DEVICE}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("-logprobs.mean()", "one number for each response token"),
        ("{'kl': logprobs}", "includes 'loss'"),
        ("-sample['logprobs']", "does not depend on its predictions"),
        ("sample['values']", "own.py:loss raised KeyError: 'values'"),
    ],
)
def test_a_loss_that_would_train_wrongly_is_named(tmp_path, body, message):
    (tmp_path / "own.py").write_text(f"def loss(logprobs, sample):\n    return {body}\n")
    packed = Packed(torch.zeros(3, requires_grad=True), [3], [{"logprobs": torch.zeros(3)}])
    with pytest.raises(realplan.RunError, match=message):
        custom_loss(f"{tmp_path}/own.py:loss", None).evaluate(None, packed)


def test_an_entropy_that_defaults_to_none_is_passed(tmp_path):
    (tmp_path / "optional.py").write_text("def loss(logprobs, sample, entropy=None):\n    return entropy * logprobs\n")
    packed = Packed(torch.ones(2), [2], [{}], entropy=torch.tensor([0.5, 2]))
    assert custom_loss(f"{tmp_path}/optional.py:loss", None).evaluate(None, packed)["loss"].tolist() == [0.5, 2]
