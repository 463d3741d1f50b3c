"""Whole jobs on the GPU's kernels, under Triton's interpreter, against the plain path."""

import logging
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import realplan
from realplan.runtime.kernels import choose_kernels
from tests import tiny
from tests.runtime import probes
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run

pytest.importorskip("triton", reason="Triton exists only for Linux")

SHORT = {"batch": {"prompts": 4, "minibatches": 2}, "lengths": {"prompt": 8, "response": 6}}


def short_job(inputs, **changes):
    job = tiny.job(inputs, **SHORT | changes)
    job["training"]["steps"] = 2
    return job


@pytest.mark.slow
def test_a_step_on_one_device(inputs, train, fused_pool, tmp_path):
    """The actor has two layers, since the interpreter is slow."""
    job = short_job(inputs, algorithm="grpo", batch={"prompts": 1, "samples_per_prompt": 2})
    job["models"]["actor"] = str(tiny.save_model(tmp_path, num_hidden_layers=2, tie_word_embeddings=True))
    assert_same_run(train(job, ONE_DEVICE, steps=1, on=fused_pool), train(job, ONE_DEVICE, steps=1))


@pytest.mark.slow
def test_a_job_is_profiled_searched_and_run(inputs, train, tmp_path, monkeypatch):
    job = short_job(inputs, cluster={"device": "cpu", "devices_per_node": 2})
    plain = train(job, ONE_DEVICE)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    profile = realplan.profile(job, out=tmp_path / "profile.json")
    realplan.run(realplan.search(job, profile=profile, proposals=2000), out=tmp_path / "run")
    assert_same_run(tmp_path / "run", plain)


@pytest.mark.slow
def test_experts_under_ep_tp_and_pp(inputs, train, fused_pool, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hidden_layers": 2}
    models = {"actor": str(tiny.save_model(tmp_path, "qwen3_moe", **experts)), "reward": str(inputs / "reward")}
    job = short_job(inputs, models=models, sampling={"top_p": 0.9, "stop": ["w1", "w2", 4, 5]})
    calls = {"default": {"devices": "0-1"}, "actor_generate": {"devices": "0-3", "ep": 2, "pp": 2}}
    calls["actor_train"] = {"devices": "0-3", "ep": 2, "tp": 2}
    assert_same_run(train(job, calls, on=fused_pool), train(job, ONE_DEVICE))


def test_the_interpreter_refuses_bf16(monkeypatch):
    from realplan.runtime.kernels import fused  # noqa: F401  Later tests compile these, so they load uninterpreted.

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(realplan.InputError, match="multiplies bf16 wrongly"):
        choose_kernels(is_cpu=True, dtype=torch.bfloat16)


@torch.no_grad()
def test_entropy_under_tp_is_that_of_transformers(inputs, train):
    job = short_job(inputs, batch={"prompts": 4}, sampling={"temperature": 0.9})
    run, entropies = train(job, {"default": {"devices": "0-3", "tp": 2}}, steps=1), []
    model = AutoModelForCausalLM.from_pretrained(inputs / "actor")
    for line in tiny.read_lines(run / "rollouts.jsonl"):
        prompt, response = ([tiny.WORDS.index(word) for word in line[key].split()] for key in ("prompt", "response"))
        logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 :][: line["response_tokens"]]
        entropies.append(torch.distributions.Categorical(logits=logits / 0.9).entropy())
    (metrics,) = tiny.read_lines(run / "metrics.jsonl")
    assert metrics["actor/entropy"] == pytest.approx(torch.cat(entropies).mean().item(), rel=1e-4)
    assert metrics["actor/logprob_gap"] < 1e-5


def set_decoding_attention(process, is_spoilt):
    """Spoilt, it gives each sequence the result of another."""
    from realplan.runtime import kernels
    from realplan.runtime.kernels.plain import PLAIN

    def spoilt(batch):
        return lambda *arguments: PLAIN.paged_attention(batch)(*arguments).roll(1, dims=0)

    kernels.PLAIN = replace(PLAIN, paged_attention=spoilt) if is_spoilt else PLAIN


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_a_run_warns_when_the_decoder_and_the_trainer_disagree(inputs, train, pool, caplog, is_spoilt):
    probes.ask(pool, set_decoding_attention, is_spoilt)
    try:
        with caplog.at_level(logging.WARNING, "realplan"):
            run = train(short_job(inputs), ONE_DEVICE)
    finally:
        probes.ask(pool, set_decoding_attention, False)
    assert [line["actor/logprob_gap"] > 0.1 for line in tiny.read_lines(run / "metrics.jsonl")] == [is_spoilt] * 2
    assert caplog.text.count("log-probabilities differ") == is_spoilt
