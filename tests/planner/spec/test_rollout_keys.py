"""What a job with partial rollouts or dynamic sampling may say, and the calls that it gets."""

import pytest
from jsonschema import Draft202012Validator

from realplan import load_job, load_plan
from realplan.planner.spec.schemas import schemas
from tests.planner.spec import samples
from tests.planner.spec.samples import refusal

GRPO = samples.job(
    algorithm={"name": "grpo", "kl_coef": 0},
    models={"actor": "qwen3-0.6b", "reward": "rewards.py:score"},
    batch={"prompts": 8, "samples_per_prompt": 4},
    lengths={"prompt": 64, "response": 2048},
)
PARTIAL = GRPO | {"training": {"partial_rollout_tokens": 512}}
DAPO = GRPO | {"algorithm": "dapo"}


def custom(**functions):
    calls = {
        "actor_generate": {"outputs": ["tokens", "logprobs"]},
        "reward_infer": {"inputs": ["tokens"], "outputs": ["reward"]},
        "actor_train": {"inputs": ["tokens", "logprobs", "reward"], "loss": "losses.py:loss", **functions},
    }
    return {"algorithm": {"name": "custom", "calls": calls}}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm=sft", "batch.samples_per_prompt=1"], "only where the actor trains on what it generates"),
        (["algorithm=dpo", "batch.samples_per_prompt=1"], "only where the actor trains on what it generates"),
        (["algorithm=generate"], "only where the actor trains on what it generates"),
        (["framework=verl"], "other frameworks interrupt responses by the clock"),
        (["algorithm=remax"], "also has actor_generate_greedy"),
        (["lengths.response=512"], "512 would interrupt no response"),
    ],
)
def test_partial_rollouts_are_refused_where_they_cannot_work(overrides, message):
    refused = refusal(load_job, PARTIAL, overrides)
    assert "training.partial_rollout_tokens" in refused
    assert message in refused


def test_a_limit_that_no_response_reaches_keeps_dynamic_samplings_surplus():
    assert load_job(PARTIAL, ["lengths.response=512", "algorithm=dapo"]).training.partial_rollout_tokens == 512


def test_a_misspelled_key_of_dynamic_sampling_is_named():
    refused = refusal(load_job, DAPO, ["algorithm.dynamic_sampling.max_round=3"])
    assert "algorithm.dynamic_sampling: unknown key 'max_round'; did you mean 'max_rounds'?" in refused


@pytest.mark.parametrize("override", ["speculation=true", "speculation=0.5", "speculation.draft_tokens=4"])
def test_a_guess_at_how_to_turn_drafts_on_is_answered(override):
    assert "and the search chooses" in refusal(load_job, GRPO, [override])


def test_a_null_acceptance_is_no_speculation():
    assert load_job(GRPO | {"speculation": {"acceptance": 0.5}}, ["speculation.acceptance=null"]) == load_job(GRPO)


@pytest.mark.parametrize("name", ["ppo", "remax", "sft", "dpo", "generate"])
def test_dynamic_sampling_is_refused_without_groups(name):
    algorithm = {"name": name, "dynamic_sampling": True}
    assert f"{name} has no option 'dynamic_sampling'" in refusal(load_job, GRPO | {"algorithm": algorithm})


@pytest.mark.parametrize(
    ("job", "overrides", "has_call"),
    [
        (PARTIAL, [], False),
        (PARTIAL, ["training.staleness=1", "algorithm.importance_cap=2"], False),
        (PARTIAL | custom(), [], False),
        (PARTIAL, ["batch.minibatches=2"], True),
        (PARTIAL, ["algorithm.update_epochs=2"], True),
        (PARTIAL | custom(prepare="losses.py:prepare"), [], True),
        (GRPO, ["training.staleness=1"], True),
    ],
)
def test_log_probabilities_take_a_call_unless_the_only_update_gives_them(job, overrides, has_call):
    dataflow = load_job(job, overrides).dataflow
    assert ("actor_infer" in dataflow.names, dataflow["actor_train"].recomputes_logprobs) == (has_call, not has_call)


def test_dapo_is_grpo_with_its_papers_options():
    options = {"kl_coef": 0, "clip_low": 0.2, "clip_high": 0.28, "mask_truncated": True, "dynamic_sampling": True}
    spelled_out = load_job(GRPO | {"algorithm": {"name": "grpo", "loss_aggregation": "token_mean", **options}})
    assert load_job(DAPO).algorithm.model_dump() == spelled_out.algorithm.model_dump() | {"name": "dapo"}
    assert load_job(DAPO).dataflow == spelled_out.dataflow


@pytest.mark.parametrize(("value", "rounds"), [(False, None), (None, None), (True, 10), ({"max_rounds": 3}, 3)])
def test_a_saved_plan_keeps_what_the_job_says_of_dynamic_sampling(tmp_path, value, rounds):
    job = GRPO | {"algorithm": {"name": "dapo", "dynamic_sampling": value}}
    Draft202012Validator(schemas()["job.json"]).validate(job)
    load_plan(samples.plan(job=job)).save(tmp_path / "plan.yaml")
    sampling = load_job(tmp_path / "plan.yaml").algorithm.dynamic_sampling
    assert (sampling and sampling.max_rounds) == rounds


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("algorithm.filter_groups.enable", "'algorithm.dynamic_sampling'"),
        ("algorithm.filter_groups.max_num_gen_batches", "algorithm.dynamic_sampling.max_rounds"),
        ("async_training.partial_rollout", "training.partial_rollout_tokens"),
        ("actor_rollout_ref.model.mtp.num_speculative_tokens", "speculation.acceptance"),
    ],
)
def test_verls_keys_are_answered(theirs, ours):
    assert ours in refusal(load_job, GRPO, [f"{theirs}=3"]).partition(";")[2]
