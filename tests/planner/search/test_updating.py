"""A plan takes over a job's new pins only if it meets them."""

import pytest

import realplan
from realplan.planner.search.updating import update
from tests.planner.spec import samples


def updated_with_pin(folder, offloads, pinned):
    source, saved = samples.write(folder / "job.yaml", samples.job()), folder / "plan.yaml"
    calls = {"default": {"devices": "0-7"}, "reference_infer": {"devices": "0-7", "offload": offloads}}
    realplan.load_plan({"job": realplan.load_job(source), "calls": calls}).save(saved)
    samples.write(source, samples.job(pin={"reference_infer": {"offload": pinned}}))
    return update(saved, source, saved)


@pytest.mark.parametrize("offloads", [True, False])
def test_a_new_pin_of_offloading_must_be_what_the_plan_does(offloads, tmp_path):
    assert bool(updated_with_pin(tmp_path, offloads, pinned=offloads).calls["reference_infer"].offload) == offloads
    with pytest.raises(realplan.InputError, match=r"pin\.reference_infer\.offload is not what the plan has"):
        updated_with_pin(tmp_path, offloads, pinned=not offloads)
