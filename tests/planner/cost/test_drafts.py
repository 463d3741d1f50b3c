"""The price of drafts, and the search's choice of them."""

from dataclasses import replace

import numpy as np
import pytest

import realplan
from realplan.planner.cost.calls.engine_step import decoding_step, one_token_s
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.model import CostModel
from realplan.planner.program.limits import DRAFT_HISTORY_BYTES, DRAFT_TABLE_BYTES

JOB = {
    "algorithm": {"name": "grpo", "kl_coef": 0},
    "models": {"actor": "qwen2.5-7b", "reward": "rewards.py:score"},
    "cluster": {"device": "h100", "devices_per_node": 4},
    "batch": {"prompts": 8, "samples_per_prompt": 4},
    "lengths": {"prompt": 100, "response": {"mean": 1000, "max": 8000}},
}
ACCEPTANCE = "speculation.acceptance"


def layouts_with(acceptance, **engine):
    costs = CostModel(realplan.load_job(JOB, {ACCEPTANCE: acceptance}))
    costs.engines["megatron"] = replace(costs.engines["megatron"], **engine)
    return LayoutBatch(costs, "actor", 1, (28,), np.array([[1]]))


def plan_with(changes, draft_tokens):
    calls = {"actor_generate": {"devices": "0-3", "draft_tokens": draft_tokens}}
    calls["actor_train"] = {"devices": "0-3", "tp": 2, "offload": False}
    return realplan.load_plan({"job": realplan.load_job(JOB, changes), "calls": calls})


def searched(changes):
    return realplan.search(realplan.load_job(JOB, changes), proposals=2000)


@pytest.mark.parametrize(("acceptance", "tokens"), [(0.5, 1 + 1 / 2 + 1 / 4 + 1 / 8), (1, 4)])
def test_a_step_gains_its_draft_up_to_the_first_wrong_token(acceptance, tokens):
    layouts = layouts_with(acceptance)
    step = decoding_step(layouts, 8, 1000, draft_tokens=3)
    assert one_token_s(layouts, 8, 1000, draft_tokens=3) == pytest.approx((step.device_s + step.host_s) / tokens)


def test_a_span_has_all_its_rows_and_reads_its_cache_once():
    layouts = layouts_with(0.5)

    def device_s(batch, context, draft_tokens=0):
        return decoding_step(layouts, batch, context, draft_tokens).device_s

    assert device_s(64, 1e-6, 3) == pytest.approx(device_s(256, 1e-6))
    attention_s = [device_s(64, 8000, drafts) - device_s(64, 1e-6, drafts) for drafts in (0, 3)]
    assert attention_s[0] < attention_s[1] < 2 * attention_s[0]
    assert decoding_step(layouts, 64, 1, 3).host_s > decoding_step(layouts, 64, 1).host_s


def test_drafts_shorten_as_the_batch_grows_and_stop_where_few_are_accepted():
    batches = np.array([1, 51, 52, 128, 129])
    assert decoding_step(layouts_with(0.5), batches, 1000, 4).drafted.tolist() == [4, 4, 3, 1, 0]
    assert one_token_s(layouts_with(0.5), 129, 1000, 4) == one_token_s(layouts_with(0.5), 129, 1000)
    assert one_token_s(layouts_with(0.1), 8, 1000, 4) == one_token_s(layouts_with(0.1), 8, 1000)


def test_a_serving_engine_drafts_though_it_loses_by_that():
    looks_up, trained = (layouts_with(0.1, most_drafting_sequences=512, drafter_layers=layers) for layers in (0, 1))
    assert one_token_s(trained, 512, 1000, 4) > one_token_s(looks_up, 512, 1000, 4) > one_token_s(looks_up, 512, 1000)
    assert one_token_s(trained, 513, 1000, 4) == one_token_s(trained, 513, 1000)


def test_drafts_without_an_acceptance_gain_nothing_and_say_so():
    plain, unknown = (plan_with({}, drafts).predict() for drafts in (None, 4))
    assumed = plan_with({ACCEPTANCE: 0.5}, 4).predict()
    assert assumed.step_s < unknown.step_s == plain.step_s == plan_with({ACCEPTANCE: 0.5}, None).predict().step_s
    assert [doubt for doubt in unknown.doubts if "never accepted" in doubt and ACCEPTANCE in doubt]
    assert "an assumed acceptance of drafts" in assumed.doubts
    assert not [doubt for doubt in plain.doubts if "draft" in doubt]


def test_drafts_take_memory_whether_or_not_they_are_accepted():
    changes = {"sampling.top_p": 0.9, "batch.prompts": 16}
    plain, drafting = (plan_with(changes, drafts).predict() for drafts in (None, 3))
    more_gib = drafting.calls["actor_generate"].peak_memory_gib - plain.calls["actor_generate"].peak_memory_gib
    # A replica's 16 sequences now have 64 rows of logits, which the sampler holds in fp32 and sorts.
    assert more_gib * 2**30 > 48 * 152_064 * (4 + 8)
    assert drafting.peak_host_memory_gib * 2**30 == 4 * (DRAFT_TABLE_BYTES + DRAFT_HISTORY_BYTES)
    assert plain.peak_host_memory_gib == 0


def test_the_search_takes_the_shortest_of_the_fastest_drafts(tmp_path):
    plan = searched({ACCEPTANCE: 0.5})
    chosen = plan.calls["actor_generate"].options.draft_tokens
    times_s = [plan.with_call("actor_generate", draft_tokens=drafts).predict().step_s for drafts in range(16)]
    assert plan.search.lower_bound_s <= min(times_s) <= plan.predict().step_s < 1.005 * min(times_s)
    assert times_s[0] > 1.3 * times_s[chosen]
    assert 1 < chosen <= np.argmin(times_s)
    plan.save(tmp_path / "plan.yaml")
    assert realplan.load_plan(tmp_path / "plan.yaml").predict().step_s == plan.predict().step_s


@pytest.mark.parametrize(
    ("changes", "drafts"),
    [
        ({}, 0),
        ({ACCEPTANCE: 0.1}, 0),
        ({ACCEPTANCE: 0.5, "pin.actor_generate.draft_tokens": 0}, 0),
        ({ACCEPTANCE: 0.5, "pin.actor_generate.draft_tokens": 13}, 13),
        ({"pin.actor_generate.draft_tokens": 2}, 2),
    ],
    ids=str,
)
def test_the_search_needs_an_acceptance_and_follows_a_pin(changes, drafts):
    assert searched(changes).calls["actor_generate"].options.draft_tokens == drafts


def test_a_gain_that_the_model_cannot_tell_from_none_is_left():
    """Nearly all of this batch's time goes by with too many sequences for drafts."""
    lengths = {"prompt": 100, "response": {"mean": 1000, "sigma": 0.02, "max": 1100}}
    pin = {"actor_generate": {"devices": "0-3", "tp": 1, "pp": 1}}
    plan = searched({ACCEPTANCE: 0.5, "batch.prompts": 800, "lengths": lengths, "pin": pin})
    times_s = [
        plan.with_call("actor_generate", draft_tokens=k).predict().calls["actor_generate"].time_s for k in (0, 4)
    ]
    assert 0.98 * times_s[0] < times_s[1] < times_s[0]
    assert plan.calls["actor_generate"].options.draft_tokens == 0
