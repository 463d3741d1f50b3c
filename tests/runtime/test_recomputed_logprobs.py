"""`training.recompute_logprobs`: the loss clips against the trainer's own log-probabilities."""

import pytest

import realplan
from tests.runtime.test_invariance import ONE_DEVICE, assert_same_run
from tests.runtime.test_training import column
from tests.with_vllm.jobs import grpo


@pytest.mark.parametrize(("minibatches", "added"), [(1, set()), (3, {"actor_infer"})])
def test_it_takes_a_call_only_with_several_updates_and_changes_fp32_only_by_rounding(minibatches, added, inputs, train):
    batch = {"prompts": 3, "samples_per_prompt": 2, "minibatches": minibatches}
    plain, job = grpo(inputs, batch=batch), grpo(inputs, training={"recompute_logprobs": True}, batch=batch)
    assert set(realplan.load_job(job).dataflow.names) - set(realplan.load_job(plain).dataflow.names) == added
    run = train(job, ONE_DEVICE)
    assert_same_run(run, train(plain, ONE_DEVICE))
    assert column(run, "actor/staleness_kl") == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("training", "changes", "words"),
    [
        ({"recompute_logprobs": False, "staleness": 1}, {}, "cannot be false"),
        ({"recompute_logprobs": True}, {"algorithm": "generate"}, "applies only where the actor trains"),
        ({"recompute_logprobs": True}, {"framework": {"name": "verl"}}, "is for realplan's runtime"),
    ],
)
def test_it_is_refused_where_it_would_be_ignored(training, changes, words, inputs):
    with pytest.raises(realplan.InputError, match=f"training.recompute_logprobs: {words}"):
        realplan.load_job(grpo(inputs, training=training, **changes))
