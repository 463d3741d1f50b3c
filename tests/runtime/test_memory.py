"""Memory over whole runs, with the checks of the benchmark."""

import pytest

import realplan
from benchmarks import runtime_memory
from tests import tiny


@pytest.mark.slow
def test_a_step_leaves_no_tensor_behind(inputs):
    plan = {"job": tiny.job(inputs, training={"steps": 8}), "calls": runtime_memory.REALLOCATING}
    held = runtime_memory.bytes_between_steps(runtime_memory.tensor_readings(realplan.load_plan(plan), 8)[0])
    assert max(held) - min(held) < 256 < min(held)


@pytest.mark.slow
def test_a_batch_that_reaches_the_cap_stays_within_the_prediction(tmp_path):
    plan = runtime_memory.capped_plan(tiny.save_inputs(tmp_path))
    peak_bytes = runtime_memory.peak_of(runtime_memory.tensor_readings(plan))
    assert 0.8 < peak_bytes / 2**30 / plan.predict().to_dict()["peak_tensor_gib"] <= 1
