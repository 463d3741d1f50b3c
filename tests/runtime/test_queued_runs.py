"""With partial rollouts and dynamic sampling too, a plan changes speed, and results only by rounding."""

import json
import logging

import pytest

import realplan
from tests import tiny
from tests.planner.spec.samples import write
from tests.runtime.test_adapting import EAGER, POOR
from tests.runtime.test_asynchrony import APART, OVERLAPPING
from tests.runtime.test_checkpoints import checkpoints, walk, with_training
from tests.runtime.test_invariance import ONE_DEVICE, ONE_SLOT_GIB, PLANS, assert_same_run, responses

# While the file `faulty` exists, the fault that it names comes in the step that it names, and in later ones.
REWARDS = """
import os, pathlib

def starts_even(completions, trainer_state):
    faulty = pathlib.Path(__file__).parent / "faulty"
    if faulty.exists():
        fault, step = faulty.read_text().split()
        if trainer_state.global_step + 1 >= int(step):
            if fault == "flat":
                return [0.0] * len(completions)
            os._exit(7) if fault == "exit" else 1 / 0
    return [float(text.split(" ")[0][-1:] in "02468") for text in completions]
"""
POLICIES = ("partial", "dynamic", "both")
TAIL = {"default": {"devices": "0-3"}, "actor_generate": {"devices": "0-3", "tail": {"samples": 3, "devices": "2-3"}}}
EARLY = {"reference_infer": {"devices": "0-1"}}
QUEUED_PLANS = {
    **{name: PLANS[name] for name in ("dp", "tp above the kv heads", "pp", "tp and pp", "uneven stages")},
    "offload with reallocation": {
        "default": {"devices": "0-3", "tp": 2, "offload": True},
        "actor_generate": {"devices": "2-3", "pp": 2},
    },
    "a small kv cache": {
        "default": {"devices": 0},
        "actor_generate": {"devices": "1-3", "kv_cache_gib": 2 * ONE_SLOT_GIB, "micro_batch_tokens": 8},
    },
    "drafts": {"default": {"devices": "0-1"}, "actor_generate": {"devices": "0-3", "tp": 2, "draft_tokens": 3}},
    "a tail": TAIL | EARLY,
    "a tail with its own tp": EARLY
    | {"default": {"devices": "0-3"}}
    | {"actor_generate": {"devices": "0-3", "tail": {"samples": 6, "devices": "2-3", "tp": 2}}},
}


def queued_job(inputs, folder, policy, **training):
    algorithm = {"name": "grpo", "kl_coef": 0.05, "dynamic_sampling": policy != "partial"}
    reward = f"{write(folder / 'user.py', REWARDS)}:starts_even"
    job = tiny.job(
        inputs,
        algorithm=algorithm,
        models={"actor": str(inputs / "actor"), "reference": str(inputs / "reference"), "reward": reward},
        batch={"prompts": 3, "samples_per_prompt": 3, "minibatches": 2},
    )
    return with_training(job, **{"steps": 4, "partial_rollout_tokens": None if policy == "dynamic" else 4} | training)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("user")


@pytest.fixture(scope="module")
def case(inputs, folder, train):
    """Returns a policy's job, and its run on one device."""
    made = {}

    def of(policy, staleness=0):
        if (policy, staleness) not in made:
            job = queued_job(inputs, folder, policy, staleness=staleness)
            made[policy, staleness] = job, train(job, ONE_DEVICE)
        return made[policy, staleness]

    return of


@pytest.fixture
def fail(train, folder, tmp_path):
    def run(job, calls, fault, words):
        (folder / "faulty").write_text(fault)
        try:
            with pytest.raises(realplan.RunError, match=words):
                train(job, calls, resume=tmp_path / "run")
        finally:
            (folder / "faulty").unlink()
        return tmp_path / "run"

    return run


def buffer_of(run):
    """Return the last checkpoint's buffer, which holds no number that rounding could change."""
    return json.loads((max((run / "checkpoints").glob("step-*")) / "buffer.json").read_text())


def assert_same_queued_run(run, baseline):
    assert_same_run(run, baseline)
    assert buffer_of(run) == buffer_of(baseline)
    lines, expected = (tiny.read_lines(it / "rollouts.jsonl") for it in (run, baseline))
    assert [(line["row"], line.get("versions")) for line in lines] == [
        (it["row"], it.get("versions")) for it in expected
    ]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", QUEUED_PLANS)
@pytest.mark.slow_except("offload .*-partial", "a tail-dynamic")
def test_plan_matches_one_device(case, train, name, policy):
    job, one_device = case(policy)
    assert_same_queued_run(train(job, QUEUED_PLANS[name], verifies=True), one_device)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("staleness", [1, 2])
@pytest.mark.slow
def test_generation_ahead_on_other_devices_resumes_under_other_plans(case, train, staleness, policy):
    job, one_device = case(policy, staleness)
    run = train(job, OVERLAPPING, steps=2, resume=train(job, APART, steps=1))
    assert_same_queued_run(train(job, APART, resume=run), one_device)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.slow
def test_a_finished_run_that_is_validated_and_extended_matches_the_longer_one(case, train, policy):
    job, one_device = case(policy)
    job = job | {"validation": {"data": job["data"], "every": 1}}
    run = train(with_training(job, steps=2), QUEUED_PLANS["a tail"])
    assert_same_queued_run(train(job, PLANS["pp and dp"], resume=run), one_device)
    validated = tiny.read_lines(run / "validation.jsonl")
    assert max(line["response_tokens"] for line in validated) == 10, "validation is not interrupted"
    assert sum(line["step"] == 4 for line in validated) == 17, "nor filtered"


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.slow
def test_the_buffer_passes_to_another_plan_in_mid_run(case, pool, tmp_path, staleness):
    job, one_device = case("both", staleness)
    elsewhere = {"default": {"devices": 0}, "actor_generate": {"devices": "1-3"}}
    records = walk(pool, job, tmp_path, (APART, [1]), (elsewhere, [2, 3, 4]))
    expected = [line["actor/grad_norm"] for line in tiny.read_lines(one_device / "metrics.jsonl")]
    assert [record.metrics["actor/grad_norm"] for record in records] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [0, 1])
def test_a_run_that_adapts_matches_one_device(case, train, caplog, staleness):
    caplog.set_level(logging.INFO)
    job = with_training(case("both")[0], steps=9, staleness=staleness, checkpoint_every=1)
    assert_same_queued_run(train(job, POOR, adapts=EAGER), train(job, ONE_DEVICE))
    assert "Switching plans" in caplog.text


@pytest.mark.parametrize(("policy", "fault"), [("both", "raise"), ("partial", "exit"), ("dynamic", "exit")])
@pytest.mark.slow
def test_a_checkpoint_after_a_failure_holds_the_buffer(case, fail, train, policy, fault):
    """With `exit`, the worker that generated the buffer's tokens is gone."""
    job, one_device = case(policy)
    run = fail(job, APART, f"{fault} 3", "ZeroDivisionError|status 7")
    assert checkpoints(run) == ["step-000002"]
    assert_same_queued_run(train(job, PLANS["dp"], resume=run), one_device)


@pytest.mark.slow
def test_no_checkpoint_is_written_that_lacks_a_round_of_older_weights(case, fail, train, caplog):
    job, one_device = case("both", 1)
    run = fail(with_training(job, checkpoint_every=2), APART, "raise 4", "ZeroDivisionError")
    assert checkpoints(run) == ["step-000002"]
    assert "Step 3 could not be saved after the failure: the round that ran beside it is lost" in caplog.text
    assert_same_queued_run(train(job, ONE_DEVICE, resume=run), one_device)


@pytest.mark.slow
def test_a_failure_straight_after_resuming_has_nothing_to_save(case, fail, train, tmp_path, caplog):
    job, _ = case("both", 1)
    train(with_training(job, steps=2), APART, resume=tmp_path / "run")
    assert checkpoints(fail(job, APART, "raise 3", "ZeroDivisionError")) == ["step-000002"]
    assert "could not be saved" not in caplog.text


@pytest.mark.parametrize(("policy", "staleness"), [("dynamic", 0), ("both", 0), ("dynamic", 1), ("both", 1)])
@pytest.mark.slow
def test_running_out_of_rounds_stops_with_a_checkpoint_that_resumes(case, fail, train, policy, staleness):
    job = with_training(case(policy)[0], staleness=staleness, steps=9)

    def with_rounds(most):
        return job | {"algorithm": job["algorithm"] | {"dynamic_sampling": {"max_rounds": most}}}

    run = fail(with_rounds(3), APART, "flat 3", r"of the 3 groups that it needs after \d rounds.*max_rounds from 3")
    trained = len(tiny.read_lines(run / "metrics.jsonl"))
    assert checkpoints(run) == [f"step-{trained:06}"]
    assert buffer_of(run)["queue"]["tally"]["rounds"] == (3 if policy == "dynamic" else 5)
    assert len(responses(train(with_rounds(9), ONE_DEVICE, steps=trained + 2, resume=run))) == 9 * (trained + 2)


@pytest.mark.slow
def test_the_command_that_resumes_after_too_few_rounds_allows_more(inputs, tmp_path):
    plan = realplan.load_plan({"job": queued_job(inputs, tmp_path, "dynamic"), "calls": ONE_DEVICE})
    (tmp_path / "faulty").write_text("flat 2")
    with pytest.raises(
        realplan.RunError, match=r"step 1\. To resume: .* --set algorithm.dynamic_sampling.max_rounds=20$"
    ):
        realplan.run(plan, out=tmp_path / "run")


@pytest.mark.slow
def test_stop_strings_that_span_rounds_and_drafts(inputs, folder, train):
    stops = ["1 w2", "0 w", "5 w3"]
    job = queued_job(inputs, folder, "both", partial_rollout_tokens=2)
    job |= {"sampling": {"temperature": 0.6, "stop": [{"text": stop} for stop in stops]}}
    run = train(job, {"default": {"devices": 0}, "actor_generate": {"devices": "0-3", "pp": 2, "draft_tokens": 5}})
    assert_same_queued_run(run, train(job, ONE_DEVICE))
    assert any(stop in text for text, _ in responses(run) for stop in stops)
    assert not any(stop in text.rpartition(" ")[0] for text, _ in responses(run) for stop in stops)


@pytest.mark.slow
@pytest.mark.parametrize("staleness", [1, 2])
def test_ppo_that_generates_ahead_with_drafts(inputs, train, staleness):
    job = with_training(tiny.job(inputs), partial_rollout_tokens=3, staleness=staleness, steps=4)
    calls = {"default": {"devices": "0-1", "offload": True}, "actor_generate": {"devices": "0-3", "draft_tokens": 3}}
    assert_same_queued_run(train(job, calls, verifies=True), train(job, ONE_DEVICE))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fused trainers and a tail", "overlapping meshes"])
def test_ppo_with_a_reward_model(inputs, train, name):
    fused = TAIL | {
        "reward_infer": {"devices": "0-1"},
        "critic_infer": {"devices": 0},
        "actor_train": {"devices": "0-3", "pp": 2, "micro_batch_tokens": 18},
        "critic_train": {"devices": "0-3", "pp": 4, "micro_batch_tokens": 18, "fuse_with": "actor_train"},
    }
    job = with_training(tiny.job(inputs), partial_rollout_tokens=3)
    assert_same_queued_run(
        train(job, {"default": {"devices": "1-2"}} | PLANS.get(name, fused), verifies=True), train(job, ONE_DEVICE)
    )


@pytest.mark.slow
def test_experts_and_a_reward_model_that_only_equal_responses_tie(inputs, train, tmp_path):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    job = tiny.job(
        inputs,
        algorithm={"name": "rloo", "kl_coef": 0, "dynamic_sampling": True},
        models={"actor": str(tiny.save_model(tmp_path, "mixtral", **experts)), "reward": str(inputs / "reward")},
        batch={"prompts": 3, "samples_per_prompt": 2},
        lengths={"prompt": 8, "response": 2},
        sampling={"top_k": 2},
    )
    job = with_training(job, partial_rollout_tokens=1)
    one_device = train(job, ONE_DEVICE)
    calls = {name: {"devices": "0-3", "ep": 2} for name in ("actor_generate", "actor_train")}
    assert_same_queued_run(train(job, calls | {"default": {"devices": "0-1"}}), one_device)
    texts = responses(one_device)
    assert all(first != second for first, second in zip(texts[::2], texts[1::2], strict=True))
    assert buffer_of(one_device)["counts"][2] < buffer_of(one_device)["counts"][1], "some groups were dropped"


CHANGES = {
    "training.partial_rollout_tokens was 4 and is now 5": {"training": {"partial_rollout_tokens": 5}},
    "algorithm.dynamic_sampling was absent": {"algorithm": {"dynamic_sampling": True}},
    "lengths.response.max was 10 and is now 9, which the responses in its buffer": {"lengths": {"response": 9}},
}


@pytest.mark.parametrize("words", CHANGES)
def test_a_change_that_the_buffer_would_not_survive_is_refused(case, train, words):
    job, one_device = case("partial")
    with pytest.raises(realplan.InputError, match=words):
        train(job | {key: job[key] | more for key, more in CHANGES[words].items()}, ONE_DEVICE, resume=one_device)


def test_an_expected_acceptance_is_no_change(case, train, caplog):
    job, one_device = case("partial")
    train(job | {"speculation": {"acceptance": 0.5}}, ONE_DEVICE, resume=one_device)
    assert "Since that checkpoint" not in caplog.text
