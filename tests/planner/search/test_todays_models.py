"""Searches for models with several kinds of layer, and for those that the runtime cannot run."""

import numpy as np
import pytest

import realplan
from tests.planner.cost.test_layer_kinds import job_of
from tests.planner.frameworks.launches import text_of
from tests.planner.search.test_bound import slack_of_floors


@pytest.mark.parametrize("engines", [("megatron", "megatron"), ("fsdp", "vllm")], ids=" ".join)
def test_every_option_that_fits_has_a_floor_under_it(engines):
    rng, batch = np.random.default_rng(0), {"prompts": 256, "samples_per_prompt": 8}
    lengths = {"prompt": {"mean": 200, "max": 500}, "response": {"mean": 1000, "max": 6000}}
    jobs = [
        job_of(model, batch=batch, lengths=lengths, **changes)
        for model in ("qwen3.5-9b", "nemotron-3-nano-30b-a3b", "gpt-oss-20b")
        for changes in ({}, {"speculation": {"acceptance": 0.6}}, {"training": {"partial_rollout_tokens": 512}})
    ]
    slack = np.array([each for job in jobs for each in slack_of_floors(job, engines, rng)])
    assert len(slack) > 300
    assert slack.min() >= 1 - 1e-9
    assert np.mean(slack < 1.02) > 0.1, "the floors come near enough for an error in them to show"


def test_a_model_that_the_runtime_cannot_run_is_priced_with_vllm_and_refused(tmp_path, caplog):
    plan = realplan.search(job_of("nemotron-3-nano-30b-a3b"), proposals=2000)
    assert [call.layout.engine for call in plan.calls.values()] == ["vllm", "megatron"]
    assert plan.search.baselines["symmetric"] >= plan.predict().step_s * (1 - 1e-6)
    assert "because of a pin" not in caplog.text
    plan.save(tmp_path / "plan.yaml")
    plan = realplan.load_plan(tmp_path / "plan.yaml")
    assert "priced with engines that can: vLLM for actor_generate; Megatron for actor_train" in text_of(plan)
    for command in (realplan.rehearse, lambda plan: realplan.run(plan, out=tmp_path / "run")):
        with pytest.raises(realplan.InputError, match="nemotron-3-nano-30b-a3b can be planned but not run"):
            command(plan)


def test_a_written_plan_generates_with_vllm_and_a_saved_one_keeps_its_engine(tmp_path):
    written = realplan.load_plan({"job": job_of("gemma-2-2b"), "calls": {"default": {"devices": "0-7"}}})
    assert "vLLM for actor_generate" in text_of(written)
    written.with_call("actor_generate", engine="megatron").save(tmp_path / "plan.yaml")
    assert "actor_generate is priced as if our runtime could" in text_of(realplan.load_plan(tmp_path / "plan.yaml"))


def test_a_view_counts_the_kinds_of_layer_and_says_how_many_states_fit():
    def text(model, gib):
        calls = {"default": {"devices": 0}, "actor_generate": {"devices": 0, "kv_cache_gib": gib}}
        return text_of(realplan.load_plan({"job": job_of(model), "calls": calls}))

    shown = text("nemotron-3-nano-30b-a3b", 1)
    assert "52 layers: 23 with a state-space mixer, 6 with full attention and 23 with experts." in shown
    # A state takes 23 x (2 MiB + 3 x 10,368 x 2 bytes), and a sequence starts with some 100 x 6 KiB beside it.
    assert "keeps 47.4 MiB of recurrent state" in shown
    assert "room for about 21 of the 64" in shown
    assert "room for all 64" in text("nemotron-3-nano-30b-a3b", 4)
    assert not any(words in text("qwen3-8b", 4) for words in ("layers:", "recurrent", "cannot execute"))
