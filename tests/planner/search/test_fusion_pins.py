"""What the search says where the fusion that a pin asks for cannot be had."""

import pytest

import realplan
from realplan.planner.report.search_summary import SearchSummary, Unfused, search_blocks
from tests.planner.test_fused_plans import JOB

FUSED = {"fuse_with": "actor_train"}


def test_a_sweep_goes_on_past_a_point_that_cannot_fuse(caplog):
    job = JOB | {"pin": {"critic_train": FUSED}}
    alone, both = realplan.sweep(job, {"cluster.devices_per_node": [1, 2]}, minutes=0.001).points
    assert alone.step_s is None
    assert both.step_s > 0
    assert "No plan at point 1" in caplog.text


def test_more_devices_are_not_advised_where_the_pin_is_what_does_not_fit():
    job = JOB | {"pin": {"critic_train": FUSED | {"fused_memory_factor": 500}}}
    with pytest.raises(realplan.DoesNotFitError, match="Without fusion one does"):
        realplan.search(job, proposals=1000)


def test_a_stopped_search_does_not_claim_that_fusion_gains_nothing():
    summary = SearchSummary(9.0, 1, 1.0, {}, interrupted=True, unfused=Unfused(10.0, 9.5))
    assert "before it had tried fusion" in search_blocks(summary, 10.0)[2].text


@pytest.mark.slow
def test_the_margin_is_blamed_for_a_pair_only_where_it_is_in_the_way():
    def searched(margin, **pin):
        cluster = {"device": "h100", "devices_per_node": 8, "memory_margin": margin}
        job = JOB | {"models": {"actor": "llama-3-8b"}, "cluster": cluster, "pin": {"critic_train": FUSED | pin}}
        return realplan.search(job, proposals=20_000)

    assert searched(0.05).predict().fits
    with pytest.raises(realplan.DoesNotFitError, match=r"45% of each device left free; .* cluster.memory_margin"):
        searched(0.45)
    with pytest.raises(realplan.InputError, match=r"x h100; loosen the pins$"):
        searched(0.05, pp=1)
