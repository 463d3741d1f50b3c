"""What a job or a plan can ask of generation, with vLLM: each run is the one-device run."""

import logging

import pytest

import realplan
from realplan.runtime.replanning.replanner import Replanner, Switch
from tests import tiny
from tests.runtime.test_adapting import EAGER, WRONG_LENGTHS
from tests.runtime.test_asynchrony import versions
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run, responses
from tests.runtime.test_tensor_layouts import save_vision_model
from tests.runtime.test_training import column
from tests.runtime.test_turns import agent_job, assert_same_turns
from tests.with_vllm.jobs import DP_2, TP_2, grpo, on_vllm

# A prompt and its response cross pages, so that later requests find some in the prefix cache.
LONG = {"lengths": {"prompt": 8, "response": 30}, "sampling": {"temperature": 0.9, "stop": [2]}}


def validated(run):
    lines = tiny.read_lines(run / "metrics.jsonl")
    return [{name: value for name, value in line.items() if name.startswith("val/")} for line in lines]


def test_staleness_and_validation(inputs, train):
    validation = {"data": str(tiny.write_lines(inputs / "held_out.jsonl", [{"prompt": "w1 w7"}, {"prompt": "w9"}]))}
    job = grpo(inputs, training={"steps": 3, "staleness": 1}, validation=validation | {"every": 2, "greedy": True})
    run, baseline = train(job, on_vllm("2-3", default="0-1"), verifies=True), train(job, ONE_DEVICE)
    assert_same_run(run, baseline)
    assert versions(run) == {1: 0, 2: 0, 3: 1}
    assert validated(run) == validated(baseline)
    assert any(validated(run))


def test_partial_rollouts_go_on_under_new_weights_and_never_from_the_old_cache(inputs, train):
    job = grpo(inputs, training={"steps": 3, "partial_rollout_tokens": 16, "learning_rate": 1e-2}, **LONG)
    run = train(job, TP_2)
    assert_same_run(run, train(job, ONE_DEVICE))
    assert any(first < last for first, last in (line["versions"] for line in tiny.read_lines(run / "rollouts.jsonl")))


def test_turns_that_outlive_a_step(inputs, train):
    job = agent_job(inputs, "partial", steps=2)
    run = train(job, TP_2)
    assert_same_turns(run, train(job, ONE_DEVICE))
    assert max(column(run, "turns/max")) > 1


def test_truncated_sampling_stop_strings_and_a_padded_vocabulary(inputs, train, tmp_path):
    """The model has 130 rows for the 61 tokens, so at tp 4 one rank has none, and the KV heads are repeated."""
    actor = tiny.save_model(tmp_path, vocab_size=130)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (actor / name).write_bytes((inputs / "actor" / name).read_bytes())
    job = grpo(inputs, actor, sampling={"temperature": 1.3, "top_k": 30, "top_p": 0.9, "stop": [{"text": "3 w"}]})
    run = train(job, on_vllm("0-3", tp=4), verifies=True)
    assert_same_run(run, train(job, ONE_DEVICE))
    assert any("3 w" in text and tokens < 10 for text, tokens in responses(run))


@pytest.mark.parametrize("family", ["gemma3", "mistral"])
def test_a_cache_for_one_sequence_and_a_model_that_is_loaded_and_offloaded(family, inputs, train, tmp_path):
    """Windows cost vLLM more pages. Gemma's checkpoint also has a vision tower."""
    actor = (
        save_vision_model(tmp_path, family)
        if family == "gemma3"
        else tiny.save_model(tmp_path, family, sliding_window=30)
    )
    job = grpo(inputs, actor, algorithm="generate", lengths={"prompt": 8, "response": 24})
    loaded = realplan.load_job(job)
    least_gib = loaded.kv_cache_gib(loaded.dataflow.generator, 1, (4,), sequences=1)
    calls = {"actor_generate": {"devices": 1, "engine": "vllm", "kv_cache_gib": least_gib, "offload": True}}
    assert responses(train(job, calls)) == responses(train(job, ONE_DEVICE))


def test_drafts_change_no_token(inputs, train):
    job = grpo(inputs, **LONG) | {"sampling": {"temperature": 0.2}}
    run = train(job, on_vllm("1-2", tp=2, draft_tokens=3))
    assert_same_run(run, train(job, ONE_DEVICE))
    assert 0 < sum(column(run, "speculation/accepted_tokens")) < sum(column(run, "speculation/drafted_tokens"))


def test_dynamic_sampling(inputs, train):
    job = grpo(inputs, algorithm={"name": "dapo", "mask_truncated": False}, lengths={"prompt": 8, "response": 2})
    run = train(job, DP_2)
    assert_same_run(run, train(job, ONE_DEVICE))
    assert max(column(run, "rollout/groups_started")) > 2


def test_remax_draws_its_greedy_responses_with_our_generator(inputs, train):
    job = grpo(inputs, algorithm={"name": "remax", "kl_coef": 0}, batch={"prompts": 4})
    assert_same_run(train(job, DP_2), train(job, ONE_DEVICE))


def test_in_bf16_the_gap_is_logged_and_does_not_clip_once_it_is_recomputed(inputs, train, caplog):
    """GSPO's range of 0.03% is narrower than rounding."""
    job = grpo(inputs, training={"dtype": "bf16"}, algorithm={"name": "gspo", "kl_coef": 0})
    as_drawn = train(job, DP_2, steps=1)
    assert "set training.recompute_logprobs: true" in caplog.text
    assert column(as_drawn, "actor/pg_clipfrac")[0] > 0

    caplog.clear()
    recomputed = train(job | {"training": job["training"] | {"recompute_logprobs": True}}, DP_2, steps=1)
    assert "recompute_logprobs" not in caplog.text
    assert column(recomputed, "actor/pg_clipfrac") == [0]
    assert 1e-4 < column(recomputed, "actor/logprob_gap")[0] < 0.2


def test_a_run_switches_between_layouts_of_vllm_and_to_our_generator_and_back(inputs, train, monkeypatch, tmp_path):
    job = grpo(inputs, training={"steps": 4})
    later = {1: DP_2, 2: {"default": {"devices": "0-3"}}, 3: on_vllm("2-3", tp=2)}
    first = train(job, ONE_DEVICE)
    profile = realplan.profile(from_run=first, out=tmp_path / "profile.json")
    plans = {step: realplan.load_plan({"job": job, "calls": calls}, profile=profile) for step, calls in later.items()}
    monkeypatch.setattr(Replanner, "has_cause", lambda self, step: step in plans)
    monkeypatch.setattr(Replanner, "reconsider", lambda self, step, *_: Switch(plans[step], 1.0))
    run = train(job, TP_2, adapts=EAGER, verifies=True)
    assert_same_run(run, first)
    files = ("plan-1.yaml", "plan-2.yaml", "plan-3.yaml", "plan.yaml")
    layouts = [str(realplan.load_plan(run / name).calls["actor_generate"].layout) for name in files]
    assert layouts == ["1-2 dp1 tp2 pp1 vllm", "2-3 dp2 tp1 pp1 vllm", "0-3 dp4 tp1 pp1", "2-3 dp1 tp2 pp1 vllm"]


def test_adapting_finds_another_plan_that_keeps_vllm(inputs, train, caplog):
    caplog.set_level(logging.INFO)
    job = grpo(inputs, training={"steps": 3, "checkpoint_every": 2}, lengths=WRONG_LENGTHS)
    job["pin"] = {"actor_generate": {"devices": "2-3"}}
    run = train(
        job,
        {"default": {"devices": 1, "micro_batch_sequences": 1}, "actor_generate": {"devices": 1, "engine": "vllm"}},
        adapts=EAGER,
    )
    assert "Switching plans" in caplog.text
    layout = realplan.load_plan(run / "plan.yaml").calls["actor_generate"].layout
    assert (layout.mesh, layout.engine) == (range(2, 4), "vllm")
    assert_same_run(run, train(job, ONE_DEVICE))
