"""The price of the other frameworks' partial rollouts, over-sampling, filtered groups and drafts."""

import numpy as np
import pytest

from realplan import InputError
from realplan.planner.cost.calls.flow import Groups, periods_of
from realplan.planner.cost.engine_model import Flow
from realplan.planner.cost.step.rounding import rough_seconds
from realplan.planner.spec.lengths import LEVELS, Length
from tests.planner.frameworks import launches, replay
from tests.planner.frameworks.configs import FILTER, MTP, NGRAM, A

LENGTHS = ("lengths.prompt.mean=50", "lengths.response.mean=700")
PROMPTS = 64
# A replay has no prefill and no slowest replica, and draws its lengths.
NEAR = 0.2


def checked(name, words="", *overrides, **options):
    return launches.checked(name, words, *LENGTHS, *overrides, **options)


def step_s(*arguments, **options):
    return checked(*arguments, **options).prediction.step_s


def generation_s(verdict):
    return verdict.prediction.calls["actor_generate"].time_s


def training_s(verdict):
    return sum(call.time_s for name, call in verdict.prediction.calls.items() if name != "actor_generate")


def test_half_a_batch_to_spare_halves_a_step_whose_long_half_takes_two():
    lengths = Length(max=3000, percentiles=tuple(np.where(LEVELS < 0.5, 1000, 3000).tolist()))
    for spare, tokens in ((0, 3000), (0.52, 1500)):
        periods = periods_of(Flow("resumed", spare_batches=spare), Groups(lengths, 1000, 1))
        assert periods.steps[0].sum() == pytest.approx(tokens, rel=0.01)
        assert periods.steps[0] @ periods.load.alive[0] == pytest.approx(2000, rel=0.01)
    assert periods.carried.tokens[0].item() == pytest.approx(0.5 * 1500, rel=0.05)


@pytest.mark.parametrize(
    ("spare", "at_once", "is_partial", "replica_prompts"),
    [
        (0, 1, False, 99),
        (0, 4, False, 99),
        (0.5, 1, False, 99),
        (0.25, 1, True, 99),
        (1, 4, True, 99),
        (0.5, 1, True, 8),
    ],
)
@pytest.mark.slow_except("0-1-False-99")
def test_verls_fully_asynchronous_modes_take_what_a_replay_does(spare, at_once, is_partial, replica_prompts):
    keys = {
        "staleness_threshold": spare,
        "require_batches": at_once,
        "trigger_parameter_sync_step": 4 // at_once,
        "partial_rollout": is_partial,
        "concurrent_samples_per_replica": replica_prompts,
    }
    verdict = checked("fully_async", " ".join(f"async_training.{key}={value}" for key, value in keys.items()))
    engine = replay.Engine(verdict.reading.plan, most_groups=4 * replica_prompts)
    replayed_s = replay.streamed(engine, PROMPTS, spare, 4 // at_once, training_s(verdict), is_partial)
    assert verdict.prediction.step_s - verdict.prediction.reallocation_s == pytest.approx(replayed_s, rel=NEAR)


@pytest.mark.parametrize(("staleness", "concurrent", "kept"), [(1, 999, 1), (2, 32, 1), (1, 999, 0.5), (0, 32, 1)])
def test_areal_takes_what_a_replay_does(staleness, concurrent, kept):
    words = f"rollout.max_head_offpolicyness={staleness} rollout.max_concurrent_rollouts={concurrent}"
    verdict = checked("areal", words, *[f"algorithm.dynamic_sampling.kept_share={kept}"] * (kept < 1))
    replayed_s = replay.streamed(
        replay.Engine(verdict.reading.plan, concurrent), PROMPTS, staleness, 1, training_s(verdict)
    )
    assert verdict.prediction.step_s - verdict.prediction.reallocation_s == pytest.approx(replayed_s, rel=NEAR)


SLIME_FILTER = "--dynamic-sampling-filter-path filters.by_spread"


@pytest.mark.parametrize(
    ("name", "words", "replayed", "arguments"),
    [
        ("slime", "--over-sampling-batch-size 96", replay.over_sampled, (96, False)),
        ("slime", "--over-sampling-batch-size 96 --partial-rollout", replay.over_sampled, (96, True)),
        ("slime", SLIME_FILTER, replay.over_sampled, (64, False)),
        ("slime", f"{SLIME_FILTER} --over-sampling-batch-size 192 --partial-rollout", replay.over_sampled, (192, True)),
        ("openrlhf", "--algo.dynamic_filtering_enable", replay.refilled, (1,)),
        ("verl", FILTER, replay.refilled, (2,)),
        ("dapo", FILTER, replay.in_rounds, (64,)),
        ("dapo", f"{FILTER} data.gen_batch_size=192", replay.in_rounds, (192,)),
    ],
)
@pytest.mark.slow
def test_filling_a_batch_takes_what_a_replay_does(name, words, replayed, arguments):
    verdict = checked(name, words)
    assert (verdict.valid, verdict.to_dict()["unmodelled"]) == (True, [])
    replayed_s = replayed(replay.Engine(verdict.reading.plan), PROMPTS, *arguments)
    assert generation_s(verdict) == pytest.approx(replayed_s, rel=NEAR)


def test_a_filter_that_keeps_every_group_costs_nothing():
    plain_s = step_s("verl")
    for name in ("verl", "dapo"):
        assert step_s(name, FILTER, "algorithm.dynamic_sampling.kept_share=1") == pytest.approx(plain_s, rel=0.02)


def test_areal_gains_from_staleness_until_its_trainer_hardly_waits():
    words = "rollout.max_concurrent_rollouts=9999 rollout.max_head_offpolicyness="
    verdicts = [checked("areal", f"{words}{staleness}") for staleness in (0, 1, 2, 8)]
    steps_s = [verdict.prediction.step_s for verdict in verdicts]
    assert steps_s[0] > 1.3 * steps_s[1]
    assert steps_s[1] > 1.1 * steps_s[2]
    assert steps_s[3] == pytest.approx(training_s(verdicts[3]) + verdicts[3].prediction.reallocation_s, rel=0.1)


def test_areals_usual_cap_of_one_batch_in_flight_is_worth_raising():
    verdict = checked("areal", "rollout.max_head_offpolicyness=4 rollout.max_concurrent_rollouts=16", advise=True)
    changes = [each["settings"] for each in verdict.to_dict()["suggestions"]]
    assert {"rollout.max_concurrent_rollouts": 5 * PROMPTS} in changes
    assert checked("areal", "rollout.max_head_offpolicyness=4").plan.job.framework.concurrent_prompts == PROMPTS


def test_only_partial_rollouts_shorten_verls_tail():
    whole_s = generation_s(checked("verl"))
    assert generation_s(checked("verl", "trainer.v1.trainer_mode=colocate_async")) < 0.7 * whole_s
    assert generation_s(checked("one_step_off")) == pytest.approx(whole_s, rel=0.25)


def test_openrlhfs_partial_rollouts_still_wait_for_a_batch():
    words = "--train.async_enable"
    verdict = checked("openrlhf", f"{words} --train.partial_rollout_enable")
    assert verdict.prediction.step_s == step_s("openrlhf", words)
    assert "gains no time" in str(verdict)
    twice = checked("openrlhf", f"{words} --train.async_queue_size 2 --rollout.vllm_generate_batch_size 128")
    assert 0.5 < generation_s(twice) / generation_s(verdict) < 0.8


@pytest.mark.parametrize(
    ("name", "words", "drafter", "tokens"),
    [
        ("verl", NGRAM, "ngram", 3),
        ("verl", MTP, "mtp", 1),
        ("verl", f"{MTP} {A}.rollout.name=sglang", "mtp", 3),
        ("slime", "--sglang-speculative-algorithm EAGLE3 --sglang-speculative-num-steps 2", "eagle3", 2),
    ],
)
def test_drafts_pay_only_if_they_are_accepted(name, words, drafter, tokens):
    verdict = checked(name, words)
    assert (verdict.plan.job.framework.drafter, verdict.reading.entries["actor_generate"].draft_tokens) == (
        drafter,
        tokens,
    )
    never, mostly = (checked(name, words, f"speculation.acceptance={chance}") for chance in (0, 0.9))
    assert generation_s(never) > generation_s(checked(name)) > 1.2 * generation_s(mostly)


@pytest.mark.parametrize(
    ("words", "key"), [(FILTER, "algorithm.dynamic_sampling.kept_share"), (NGRAM, "speculation.acceptance")]
)
def test_what_no_config_tells_is_named_as_assumed_until_it_is_given(words, key):
    assert any(f"--set {key}=" in each for each in checked("verl", words).to_dict()["assumptions"])
    assert not any(key in each for each in checked("verl", words, f"{key}=0.4").to_dict()["assumptions"])


@pytest.mark.parametrize(
    ("name", "words", "field", "text"),
    [
        ("fully_async", FILTER, "assumptions", "filter_groups.enable has no effect"),
        ("verl", f"{A}.rollout.over_sample_rate=0.2", "assumptions", "over_sample_rate has no effect"),
        ("verl", "algorithm.filter_groups.enable=True", "violations", "needs algorithm.filter_groups.metric"),
        ("verl", f"{FILTER} {A}.rollout.n=1", "unmodelled", "filtered groups"),
        ("verl", NGRAM.replace("ngram", "medusa"), "unmodelled", "speculative decoding by medusa"),
        ("fully_async", "async_training.partial_rollout=False", "unmodelled", "a sync cuts short"),
        ("slime", "--sglang-speculative-algorithm NGRAM", "unmodelled", "a tree of drafts"),
    ],
)
def test_what_is_not_priced_is_said(name, words, field, text):
    assert any(text in each for each in checked(name, words).to_dict()[field])


@pytest.mark.parametrize(
    "override",
    [
        "algorithm.dynamic_sampling.kept_share=1e-9",
        "training.partial_rollout_tokens=64",
        "framework.concurrent_prompts=8",
    ],
)
def test_what_cannot_be_priced_is_refused_by_name(override):
    with pytest.raises(InputError, match=override.partition("=")[0].rpartition(".")[2]):
        step_s("verl", FILTER, override)


def test_partial_rollouts_that_nothing_lets_outlive_a_batch_are_said_to_have_no_effect():
    assert "partial_rollouts has no effect" in str(checked("verl", "", "framework.partial_rollouts=true"))


def test_an_over_sampling_batch_that_slime_rejects_is_still_priced():
    verdict = checked("slime", "--over-sampling-batch-size 16")
    assert not verdict.valid
    assert generation_s(verdict) == pytest.approx(generation_s(checked("slime")), rel=NEAR)


@pytest.mark.parametrize(("rounds", "stops"), [(3, True), (4, False), (0, False)])
def test_too_few_rounds_for_the_dapo_recipe_are_named(rounds, stops):
    words = f"{FILTER} algorithm.filter_groups.max_num_gen_batches={rounds}"
    assumptions = checked("dapo", words, "algorithm.dynamic_sampling.kept_share=0.3").to_dict()["assumptions"]
    assert any("the run would stop" in each for each in assumptions) == stops


def test_a_flow_is_explained_beside_the_same_layout_without_it():
    plain, resumed = checked("slime"), checked("slime", "--partial-rollout --over-sampling-batch-size 128")
    words = " ".join(str(resumed).split())
    assert "go on under newer weights" in words
    assert f"one batch to its end would take {rough_seconds(generation_s(plain))}" in words
    assert "still running" not in str(plain)
