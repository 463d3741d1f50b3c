"""What a log shows of filtered groups and drafts, and the levers that a diagnosis names."""

import pytest

from realplan.planner.frameworks.check import check
from tests.planner.diagnosis import logs
from tests.planner.diagnosis.logs import LENGTHS, SLIME, A, verl_dump, verl_steps, verl_words

pytestmark = pytest.mark.usefixtures("without_changes")

FILTERED = {"trainer.use_v1": True, "algorithm.filter_groups.enable": True, "algorithm.filter_groups.metric": "acc"}
DRAFTING = {
    f"{A}.model.mtp.enable": True,
    f"{A}.model.mtp.enable_rollout": True,
    f"{A}.model.mtp.num_speculative_tokens": 2,
}
TAILED = LENGTHS | {"response_length/mean": 300, "response_length/max": 2048}


def slime_log(flags, **metrics):
    return f"+ {SLIME} {flags}\n" + logs.slime_steps().replace(
        "'perf/rollout_time'", f"{str(metrics)[1:-1]}, 'perf/rollout_time'"
    )


def test_verls_dropped_and_surplus_groups_give_the_kept_share(diagnosed):
    counts = {"training/filter_groups/evicted_samples": 900, "training/filter_groups/discarded_surplus_samples": 44}
    log = verl_dump(FILTERED) + verl_steps(metrics=LENGTHS | counts)
    diagnosis = diagnosed(log)
    assert diagnosis.profile.observed.kept_share.measured == (256 + 44) / (256 + 44 + 900)
    given = diagnosed(log, overrides=["algorithm.dynamic_sampling.kept_share=0.9"])
    assert not given.profile.observed.kept_share
    assert diagnosis.stages["gen"]["predicted_s"] > 1.5 * given.stages["gen"]["predicted_s"]

    verdict = check(None, verl_words(FILTERED), device="h100", advise=False, profile=diagnosis.profile)
    assert verdict.prediction.calls["actor_generate"].time_s == pytest.approx(logs.TIMES_S["gen"], rel=0.01)
    assert "kept_share" not in str(verdict)


def test_a_log_without_counts_leaves_the_share_assumed(diagnosed):
    assumptions = diagnosed(verl_dump(FILTERED) + verl_steps()).to_dict()["assumptions"]
    assert any("The filter keeps 60%" in each for each in assumptions)


def test_the_dapo_recipes_rounds_are_priced_and_so_no_longer_abnormal(diagnosed):
    launch = logs.verl_launch(FILTERED).replace("verl.trainer.main_ppo", "recipe.dapo.main_dapo")
    once, thrice = (diagnosed(launch + verl_steps(metrics=LENGTHS | {"train/num_gen_batches": n})) for n in (1, 3))
    once_s, thrice_s = (each.stages["gen"]["predicted_s"] for each in (once, thrice))
    assert thrice_s == pytest.approx(3 * once_s, rel=0.1)


def test_tokens_gained_in_an_engine_step_give_the_acceptance(diagnosed):
    verl = verl_dump(DRAFTING) + verl_steps(metrics=LENGTHS | {"rollout/spec_accept_length": 1 + 0.5 + 0.25})
    assert diagnosed(verl).profile.acceptance == 0.5
    flags = "--sglang-speculative-algorithm EAGLE --sglang-speculative-num-steps 3"
    slime = slime_log(flags, **{"rollout/spec_accept_length": 1 + 0.6 + 0.36 + 0.216})
    assert diagnosed(slime).profile.acceptance == 0.6


def test_slimes_reasons_for_dropping_add_up(diagnosed):
    drops = {"rollout/dynamic_filter/drop_zero_std_0.0": 20, "rollout/dynamic_filter/drop_zero_std_1.0": 28}
    diagnosis = diagnosed(slime_log("--dynamic-sampling-filter-path filters.by_spread", **drops))
    assert diagnosis.profile.observed.kept_share.measured == 32 / (32 + 48)


def test_partial_rollouts_are_a_lever_only_where_a_tail_takes_the_time(diagnosed):
    dump, lever = verl_dump({"trainer.use_v1": True}), {"trainer.v1.trainer_mode": "colocate_async"}
    tailed = diagnosed(dump + verl_steps(metrics=TAILED, gen=200.0))
    assert tailed.levers[0]["settings"] == lever
    assert "it changes learning" in str(tailed)
    assert not diagnosed(dump + verl_steps(metrics=TAILED, gen=2.0)).levers


def test_drafts_are_a_lever_with_their_assumption(diagnosed):
    diagnosis = diagnosed(verl_dump({"data.train_batch_size": 128}) + verl_steps(metrics=TAILED, gen=200.0))
    (lever,) = diagnosis.levers
    assert "method=ngram" in lever["change"]
    assert "0.3" in lever["proviso"]
    # Each override can be copied: it is unbroken, and no full stop clings to it.
    assert set(lever["change"].split()) <= set(str(diagnosis).split())


def test_a_corrected_step_has_the_wait_that_areal_logged(diagnosed, saved):
    config = saved(
        logs.AREAL.replace("offpolicyness: 2", "offpolicyness: 1\n  max_concurrent_rollouts: 512"), "job.yaml"
    )
    diagnosis = diagnosed(logs.areal_steps(rollout_s=5.0), config=config)
    assert diagnosis.to_dict()["corrected_step_s"] == pytest.approx(diagnosis.stages["step"]["measured_s"], rel=0.02)
    assert diagnosis.levers[0]["settings"]["rollout.max_head_offpolicyness"] == 2
