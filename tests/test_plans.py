"""The example jobs and their searched plans."""

from pathlib import Path

import pytest

import realplan
from realplan.planner.io.documents import read_document
from realplan.planner.program.checker import check_program

PLANS = Path(__file__).parents[1] / "plans"


@pytest.mark.parametrize("name", sorted(path.name for path in PLANS.glob("*.yaml")))
def test_a_reference_job_has_a_plan_that_fits(name):
    job, plan = realplan.load_job(PLANS / name), realplan.load_plan(PLANS / "searched" / name)
    assert plan.job.to_document(PLANS) == job.to_document(PLANS)
    assert plan.predict().fits
    check_program(plan.program, job.dataflow)


@pytest.mark.parametrize("name", sorted(path.name for path in PLANS.glob("searched/*.yaml")))
def test_a_searched_plan_predicts_what_it_stores(name, tmp_path):
    """After a deliberate change to the cost model, search the plans again."""
    realplan.load_plan(PLANS / "searched" / name).save(tmp_path / name)
    assert read_document(tmp_path / name)["predicted"] == read_document(PLANS / "searched" / name)["predicted"]
