"""With an environment whose delays are random, every plan matches one device, which matches a plain loop."""

from functools import cache
from statistics import fmean

import pytest

import realplan
from tests import tiny
from tests.planner.spec.samples import write
from tests.runtime import test_lora
from tests.runtime.plain_turns import plain_of
from tests.runtime.test_asynchrony import APART
from tests.runtime.test_checkpoints import with_training
from tests.runtime.test_families import MODELS
from tests.runtime.test_invariance import (
    ONE_DEVICE,
    PLANS,
    assert_close,
    assert_same_run,
    assert_same_update,
    critic_weights,
    weights,
)
from tests.runtime.test_loss_options import GRPO, PAPERS, PPO
from tests.runtime.test_queued_runs import QUEUED_PLANS
from tests.runtime.test_training import column

ENVIRONMENTS = """
import pathlib, random, time

MOST_DELAY_S = globals().get("MOST_DELAY_S", 0.02)


def digits(data_source, solution_str, ground_truth, extra_info=None):
    return sum(map(solution_str.count, "02468")) / 10


class Sum:
    '''Answers with up to four words, or now and then with many, which follow from all that it was told.'''

    def reset(self, prompt):
        self.total = len(prompt)

    def step(self, text):
        time.sleep(random.SystemRandom().uniform(0, MOST_DELAY_S))
        self.total += sum(int(word[1:]) for word in text.split())
        words = 18 if self.total % 11 == 0 else self.total % 5
        observation = "".join(f" w{(self.total + place) % 60}" for place in range(words))
        return observation, self.total % 3 / 4, self.total % 7 == 0


class Counted(Sum):
    def step(self, text):
        with open(pathlib.Path(__file__).with_name("steps"), "a") as file:
            file.write(".")
        return super().step(text)


class Fickle(Sum):
    '''Each of its observations names this instance.'''

    def reset(self, prompt):
        self.name = "".join(f" w{random.SystemRandom().randrange(60)}" for _ in range(4))

    def step(self, text):
        return self.name, 0.25, False


class Broken(Sum):
    def step(self, text):
        return 1 / 0


class Rare(Sum):
    def step(self, text):
        return " w997 w998 w999", len(text) % 3, False
"""
PARTIAL = {"partial_rollout_tokens": 7}
# For each case: the algorithm, and keys of `training`.
CASES = {
    "ppo": (PPO | {"gamma": 0.9, "entropy_coef": 0.1}, {}),
    "partial": (GRPO | {"kl_coef": 0.05, "importance_cap": 1.1}, PARTIAL),
    "grpo": (GRPO | {"kl_coef": 0.05, "mask_truncated": True}, {}),
    "rloo": (GRPO | {"name": "rloo", "kl_coef": 0.05}, {}),
    "remax": (GRPO | {"name": "remax", "kl_coef": 0.05}, {}),
    "gspo": (GRPO | PAPERS["gspo"], {}),
    "dynamic": (GRPO | {"dynamic_sampling": True}, {}),
    "partial ppo and stale": (PPO, PARTIAL | {"staleness": 1}),
}
GENERATING = {"default": {"devices": 0}}
TURN_PLANS = {
    "dp": PLANS["dp that does not divide, with an idle replica"],
    "tp and pp": {"default": {"devices": "0-3", "tp": 2, "pp": 2, "micro_batch_tokens": 34}},
    **{name: QUEUED_PLANS[name] for name in ("offload with reallocation", "a tail with its own tp")},
    "cp": {"default": {"devices": "0-3", "cp": 2, "tp": 2}},
    "drafts and a cache for two": GENERATING
    | {"actor_generate": {"devices": "0-3", "tp": 2, "pp": 2, "draft_tokens": 3, "kv_cache_gib": 96 * 128 / 2**30}},
}


def agent_job(inputs, case, environment="Sum", folder=None, **training):
    """A turn has about four tokens. PPO's reward comes from a model, and the others' from a function."""
    (algorithm, keys), file = CASES[case], write((folder or inputs) / "environments.py", ENVIRONMENTS)
    job = tiny.job(
        inputs,
        algorithm=algorithm,
        environment={"class": f"{file}:{environment}", "max_turns": 4},
        batch={"prompts": 3, "samples_per_prompt": 3, "minibatches": 2},
        lengths={"prompt": 8, "response": 26},
        sampling={"temperature": 0.9, "stop": list(range(1, 15))},
    )
    job["models"] |= {} if algorithm["name"] == "ppo" else {"reward": f"{file}:digits"}
    return with_training(job, **keys | training)


@pytest.fixture(scope="module")
def one_device(inputs, train):
    return cache(lambda case, **training: train(agent_job(inputs, case, **training), ONE_DEVICE))


def lines_of(run, name="rollouts.jsonl"):
    return tiny.read_lines(run / name)


def assert_same_turns(run, baseline):
    assert_same_run(run, baseline)
    for line, expected in zip(lines_of(run), lines_of(baseline), strict=True):
        assert line == expected | {"reward": pytest.approx(expected["reward"], abs=1e-4)}
    assert not any(column(run, "environment/restarts"))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow_except("ppo")
def test_one_device_matches_a_plain_loop(inputs, one_device, case):
    run, plain = one_device(case), plain_of(agent_job(inputs, case))
    lines, steps = lines_of(run), []
    for step in (1, 2, 3):
        prompts = [] if hasattr(plain, "round") else [[line["prompt"] for line in lines if line["step"] == step]]
        steps.append(plain.step(step, *prompts)[-2:])
    keys = ("response", "response_tokens", "turns", "trained_tokens", "truncated")
    assert [tuple(line[key] for key in keys) for line in lines] == [text for texts, _ in steps for text in texts]
    assert_close(lines_of(run, "metrics.jsonl"), [metrics for _, metrics in steps])
    assert_same_update(run, plain.actor.state_dict())
    assert max(line.get("actor/logprob_gap", 0) for line in lines_of(run, "metrics.jsonl")) < 1e-5


def test_the_job_has_every_way_to_end_and_its_metrics_count_them(one_device):
    lines, metrics = lines_of(one_device("ppo")), lines_of(one_device("ppo"), "metrics.jsonl")
    assert {line["turns"] for line in lines} == {1, 2, 3, 4}
    cut_off = {line["response_tokens"] == 26 for line in lines if line["truncated"]}
    assert cut_off == {True, False}, "in a turn, and before an observation"
    for of_step in metrics:
        own = [line for line in lines if line["step"] == of_step["step"]]
        observed = sum(stop - start for line in own for start, stop in line["observations"])
        assert observed == sum(line["response_tokens"] - line["trained_tokens"] for line in own)
        assert of_step["turns/mean"] == fmean(line["turns"] for line in own)
        assert of_step["observation_length/mean"] == observed / sum(line["turns"] - 1 for line in own)
        assert of_step["response/truncated_ratio"] == fmean(line["truncated"] for line in own)
        assert 0 < of_step["timing_s/turn/max"] < of_step["timing_s/wait/max"] < of_step["timing_s/gen"]


@pytest.mark.parametrize("case", ["ppo", "partial"])
@pytest.mark.parametrize("name", TURN_PLANS)
@pytest.mark.slow
def test_plan_matches_one_device(inputs, train, one_device, name, case):
    assert_same_turns(train(agent_job(inputs, case), TURN_PLANS[name], verifies=True), one_device(case))


@pytest.mark.slow
def test_a_recurrent_model_with_experts_matches_a_plain_loop_under_any_plan(inputs, train, tmp_path):
    actor = str(tiny.save_model(tmp_path, "qwen3_next", **MODELS["qwen3_next"]))
    job = agent_job(inputs, "gspo", steps=1)
    job["models"] |= {"actor": actor}
    baseline = train(job, ONE_DEVICE)
    texts, _ = plain_of(job).step(1, [line["prompt"] for line in lines_of(baseline)])
    assert [line["response"] for line in lines_of(baseline)] == [text for text, *_ in texts]
    for keys in ({"tp": 2, "ep": 2, "draft_tokens": 3}, {"pp": 2, "ep": 2, "kv_cache_gib": 2**-15}):
        assert_same_turns(train(job, GENERATING | {"actor_generate": {"devices": "0-3", **keys}}), baseline)


@pytest.mark.slow
def test_lora_and_validation(inputs, train, tmp_path):
    job = test_lora.with_lora(agent_job(inputs, "partial", steps=2))
    held_out = tiny.write_lines(tmp_path / "held_out.jsonl", [{"prompt": "w7 w8"}, {"prompt": "w9"}])
    job |= {"validation": {"data": str(held_out), "every": 1, "samples_per_prompt": 4}}
    baseline, run = train(job, ONE_DEVICE), train(job, PLANS["tp"])
    test_lora.assert_same_run(run, baseline)
    assert lines_of(run, "validation.jsonl") == lines_of(baseline, "validation.jsonl")
    assert min(column(run, "val/turns/mean")) > 1
    assert lines_of(run) == lines_of(train(job | {"validation": None}, ONE_DEVICE)), "it disturbs no environment"


@pytest.mark.slow
def test_a_stop_string_is_sought_only_in_the_turn(inputs, train, tmp_path):
    """The string has the end of each observation, and a space, which every first token of a turn would complete."""
    job = agent_job(inputs, "gspo", "Rare", steps=1)
    job["models"]["actor"] = str(tiny.save_model(tmp_path, vocab_size=1001))
    job["sampling"]["stop"] = [*range(250)]
    with_string = job | {"sampling": job["sampling"] | {"stop": [*range(250), {"text": "w999 "}]}}
    assert lines_of(train(with_string, ONE_DEVICE)) == lines_of(train(job, ONE_DEVICE))


CUSTOM_LOSS = """
def loss(logprobs, sample):
    assert sample["loss_mask"].sum() == len(logprobs) == len(sample["logprobs"])
    assert 998 not in sample["tokens"][sample["loss_mask"]]
    return -logprobs


def unchanged(samples):
    return samples
"""


@pytest.mark.parametrize("loss", ["ppo", "custom", "custom with prepare"])
@pytest.mark.slow_except("ppo")
def test_observations_get_no_gradient(inputs, train, tmp_path, loss):
    """Where attention writes nothing, a token's embedding has a gradient only if the token after it is in the loss."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny.save_model(tmp_path, vocab_size=1001, tie_word_embeddings=False))
    for layer in model.model.layers:
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
    model.save_pretrained(tmp_path)
    job = agent_job(inputs, "ppo", "Rare", steps=1, weight_decay=0)
    job |= {"models": {"actor": str(tmp_path)}, "batch": {"prompts": 6}, "sampling": {"stop": [*range(250)]}}
    if loss != "ppo":
        file, inputs = write(tmp_path / "losses.py", CUSTOM_LOSS), ["tokens", "logprobs", "reward"]
        functions = {"loss": f"{file}:loss"} | ({"prepare": f"{file}:unchanged"} if "prepare" in loss else {})
        calls = {
            "actor_generate": {"outputs": inputs[:2]},
            "reward_infer": {"inputs": ["tokens"], "outputs": ["reward"]},
            "actor_train": {"inputs": inputs, **functions},
        }
        job["algorithm"] = {"name": "custom", "calls": calls}
    run = train(job, {"default": {"devices": "0-3", "cp": 2}})

    before_drawn, before_observed = set(), set()
    for line in lines_of(run):
        tokens = [int(word[1:]) + 1 for word in [line["prompt"].split()[-1], *line["response"].split()]]
        assert len(tokens) == 1 + line["response_tokens"]
        for place, token in enumerate(tokens[:-1]):
            (before_observed if tokens[place + 1] >= 998 else before_drawn).add(token)
    assert len(before_observed - before_drawn) > 10
    start, trained = model.model.embed_tokens.weight, [weights(run / "actor")]
    trained += [critic_weights(run, realplan.load_job(run / "plan.yaml"))] if loss == "ppo" else []
    for after in trained:
        assert {*(after["model.embed_tokens.weight"] != start).any(dim=1).nonzero()[:, 0].tolist()} == before_drawn


@pytest.mark.parametrize(("case", "staleness"), [("partial", 0), ("partial", 1), ("ppo", 1)])
@pytest.mark.slow
def test_a_run_resumes_under_another_plan(inputs, train, one_device, case, staleness):
    job, baseline = agent_job(inputs, case, staleness=staleness), one_device(case, staleness=staleness)
    assert_same_turns(train(job, PLANS["tp"], resume=train(job, APART, steps=2)), baseline)


@pytest.mark.slow
def test_turns_are_replayed_only_on_resuming(inputs, train, tmp_path):
    def calls_of_step(*stops):
        counter, run = write(tmp_path / "steps", ""), None
        for steps in stops:
            run = train(agent_job(inputs, "partial", "Counted", tmp_path), PLANS["dp"], steps=steps, resume=run)
        return len(counter.read_text())

    plain = plain_of(agent_job(inputs, "partial"))
    samples = [sample for step in (1, 2, 3) for sample in plain.step(step)[0]]
    samples += [sample for group in plain.groups.values() for sample in group]
    turns = sum(text is not None for sample in samples for text in plain.of(sample["tokens"]).said)
    assert calls_of_step(3) == turns < calls_of_step(1, 3)


@pytest.mark.parametrize("moves_by", ["resuming", "a tail"])
@pytest.mark.slow
def test_a_trajectory_whose_replay_differs_starts_again(inputs, train, caplog, moves_by):
    job = agent_job(inputs, "partial", "Fickle")
    if moves_by == "resuming":
        run = train(job, PLANS["tp"], resume=train(job, ONE_DEVICE, steps=1))
        assert [*map(bool, column(run, "environment/restarts"))][:2] == [False, True]
    else:
        run = train(job, GENERATING | {"actor_generate": {"devices": "0-1", "tail": {"samples": 8, "devices": 1}}})
    assert "Some trajectories started again" in caplog.text
    for line in lines_of(run):
        words = ["<eos>", *line["response"].split()]
        if len(words) == 1 + line["response_tokens"]:
            assert len({tuple(words[start + 1 : stop + 1]) for start, stop in line["observations"]}) <= 1
    assert max(line.get("actor/logprob_gap", 0) for line in lines_of(run, "metrics.jsonl")) < 1e-5


@pytest.mark.slow
def test_an_environment_that_raises_is_named_with_its_sample(inputs, train):
    with pytest.raises(realplan.RunError, match=r"Broken.step failed on sample \d of step 1.*ZeroDivisionError"):
        train(agent_job(inputs, "ppo", "Broken"), TURN_PLANS["tp and pp"])


@pytest.mark.slow
def test_a_run_does_not_resume_without_its_environment(inputs, train, one_device):
    with pytest.raises(realplan.InputError, match=r"environment.class was .*Sum and is now absent"):
        train(agent_job(inputs, "partial") | {"environment": None}, ONE_DEVICE, resume=one_device("partial"))
