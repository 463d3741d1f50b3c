"""With partial rollouts, dynamic sampling or both, a run on one device matches a plain implementation."""

from statistics import fmean

import pytest

import realplan
from realplan.runtime.preflight import prepare
from tests import tiny
from tests.runtime.plain_rollouts import PlainCriticlessRollouts, PlainPpoRollouts
from tests.runtime.test_invariance import ONE_DEVICE, assert_close, assert_same_run, assert_same_update, responses
from tests.runtime.test_loss_options import GRPO, PAPERS, PPO
from tests.runtime.test_training import column

STEPS = 5
DYNAMIC, PARTIAL = {"dynamic_sampling": True}, {"partial_rollout_tokens": 4}
# For each case: the algorithm, keys of `training`, and the minibatches.
CASES = {
    "partial": (GRPO | {"kl_coef": 0.02}, PARTIAL, 2),
    "dynamic": (GRPO | DYNAMIC, {}, 2),
    "both": (GRPO | DYNAMIC, PARTIAL, 2),
    "one update": (GRPO | {"importance_cap": 1.1}, PARTIAL, 1),
    "both and stale": (GRPO | DYNAMIC, PARTIAL | {"staleness": 1}, 2),
    "partial and stale": (GRPO, PARTIAL | {"staleness": 2}, 1),
    "dynamic and stale": (GRPO | DYNAMIC, {"staleness": 1}, 2),
    "surplus kept": (GRPO | DYNAMIC, {"partial_rollout_tokens": 10}, 2),
    "dapo": (GRPO | DYNAMIC | {"clip_high": 0.28, "mask_truncated": True}, PARTIAL, 2),
    "ppo": (PPO, PARTIAL, 2),
    "ppo with one update": (PPO, PARTIAL, 1),
    "rloo": (GRPO | DYNAMIC | {"name": "rloo", "kl_coef": 0.05}, PARTIAL, 2),
    "gspo": (GRPO | PAPERS["gspo"], PARTIAL, 2),
    "gspo with one update": (GRPO | PAPERS["gspo"], PARTIAL, 1),
    "cispo": (GRPO | PAPERS["cispo"], PARTIAL, 2),
    "dr_grpo": (GRPO | PAPERS["dr_grpo"] | {"dual_clip": 1.1, "entropy_coef": 0.1}, PARTIAL, 2),
}
# A group of three has equal rewards about once in three.
REWARD = """
def ends_even(data_source, solution_str, ground_truth, extra_info=None):
    return float(solution_str[-1:] in "02468")
"""
CUSTOM_LOSS = """
def loss(logprobs, sample):
    weight = (sample["recomputed_logprobs"] - sample["logprobs"]).exp()
    return -weight * (sample["reward"] - 0.5) * (logprobs - sample["recomputed_logprobs"]).exp()


def unchanged(samples):
    return samples
"""


def job_of(inputs, algorithm, training, minibatches):
    (inputs / "ends_even.py").write_text(REWARD)
    job = tiny.job(inputs, algorithm=algorithm)
    return job | {
        "models": job["models"] | {"reward": f"{inputs}/ends_even.py:ends_even"},
        "batch": {"prompts": 3, "samples_per_prompt": 3, "minibatches": minibatches},
        "training": job["training"] | training | {"steps": STEPS},
    }


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_except("both")
def test_one_device_matches_the_plain_implementation(inputs, train, name):
    job = job_of(inputs, *CASES[name])
    run = train(job, ONE_DEVICE)
    plain = (PlainPpoRollouts if job["algorithm"]["name"] == "ppo" else PlainCriticlessRollouts)(job)
    batches, texts, metrics = zip(*(plain.step(step) for step in range(1, STEPS + 1)), strict=True)

    assert responses(run) == [text for of_step in texts for text in of_step]
    assert_close(lines := tiny.read_lines(run / "metrics.jsonl"), metrics)
    for key in ("rollout/rounds", "rollout/groups_started", "rollout/kept_share"):
        assert [line.get(key) for line in lines] == [line.get(key) for line in metrics]
    assert_same_update(run, plain.actor.state_dict())
    keys = ("sample", "row", "trained_tokens", "versions")
    assert [[line[key] for key in keys] for line in tiny.read_lines(run / "rollouts.jsonl")] == [
        [place, sample["row"], len(sample["drawn"]), [sample["versions"][0], sample["versions"][-1]]]
        for batch in batches
        for place, sample in enumerate(batch)
    ]
    if plain.filters:
        assert any(line.get("rollout/kept_share", 1) < 1 for line in lines)
    if plain.limit:
        assert_ages_are_reported(run, batches, job["training"].get("staleness", 0) + plain.longest_rounds)
    if plain.longest_rounds > 1:
        assert any(len({*sample["versions"]}) > 1 for batch in batches for sample in batch)
    if name in ("partial", "both"):
        assert any(line["rollout/stale_token_share"] and "actor/logprob_gap" in line for line in lines)


def assert_ages_are_reported(run, batches, most_age):
    for line, batch in zip(tiny.read_lines(run / "metrics.jsonl"), batches, strict=True):
        ages = [line["step"] - 1 - version for sample in batch for version in sample["versions"]]
        reported = [line[f"rollout/{name}"] for name in ("stale_token_share", "age/mean", "age/max")]
        assert reported == pytest.approx([fmean(map(bool, ages)), fmean(ages), max(ages)])
        assert max(ages) <= most_age
        assert line.get("actor/logprob_gap", 0) < 1e-5, "it leaves out what was learnt since a token was drawn"
    assert max(map(abs, column(run, "actor/staleness_kl"))) > 1e-2


def custom_job(inputs, folder, keys, **functions):
    (folder / "losses.py").write_text(CUSTOM_LOSS)
    functions = {key: f"{folder}/losses.py:{name}" for key, name in functions.items()}
    calls = {
        "actor_generate": {"outputs": ["tokens", "logprobs"]},
        "reward_infer": {"inputs": ["tokens"], "outputs": ["reward"]},
        "actor_train": {"inputs": ["tokens", *keys], **functions},
    }
    return job_of(inputs, {"name": "custom", "calls": calls}, PARTIAL, 1)


def test_a_custom_loss_gets_the_same_log_probabilities_from_its_own_pass_as_from_a_call(inputs, train, tmp_path):
    own, called = (
        train(custom_job(inputs, tmp_path, ["logprobs", "reward"], loss="loss", **more), ONE_DEVICE)
        for more in ({}, {"prepare": "unchanged"})
    )
    first_lines = [tiny.read_lines(run / "metrics.jsonl")[0] for run in (own, called)]
    assert ["timing_s/actor_infer" in line for line in first_lines] == [False, True]
    assert_same_run(own, called)


@pytest.mark.parametrize(("keys", "warns"), [(["reward"], True), (["logprobs", "reward"], False)])
def test_a_custom_loss_that_cannot_correct_for_older_weights_is_warned_of(inputs, tmp_path, caplog, keys, warns):
    plan = realplan.load_plan({"job": custom_job(inputs, tmp_path, keys, loss="loss"), "calls": ONE_DEVICE})
    prepare(plan, tmp_path / "run" / "actor")
    assert ("cannot correct for the older weights" in caplog.text) == warns
