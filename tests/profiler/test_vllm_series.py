"""What the profiler would time of vLLM. `tests/with_vllm` times it."""

import pytest

import realplan
from realplan.planner.report.progress import no_status
from realplan.planner.units import GIB
from realplan.profiler import measure
from realplan.profiler.vllm_series import vllm_series_of
from tests.planner.spec import samples
from tests.profiler.test_profiling import JOB


def series_for(model, **changes):
    job = samples.job(algorithm="generate", models={"actor": model}, **changes)
    return list(vllm_series_of(realplan.load_job(job), 8, 80 * GIB))


def test_a_large_model_is_cut_to_the_layers_that_fit_and_no_point_exceeds_the_cache():
    narrow, wide = series_for("llama-3-70b", lengths={"prompt": 1024, "response": 7168})
    # Its weights take 131 GiB, of which 32 fit.
    assert [(it.settings.layout.tp, it.settings.shape.layers) for it in (narrow, wide)] == [(1, 19), (8, 80)]
    token_bytes = 19 * 2 * 8 * 128 * 2
    assert 12 * GIB < max(sequences * context for sequences, context in narrow.decode) * token_bytes <= 24 * GIB
    assert max(sequences * context for sequences, context in narrow.prefill) <= narrow.settings.step_tokens


def test_nothing_is_timed_for_a_model_that_vllm_does_not_run():
    assert series_for("qwen3.5-35b-a3b") == []


@pytest.mark.slow
def test_a_failure_of_vllm_costs_only_its_own_times(monkeypatch, caplog):
    """Only the controller takes it for usable, so a worker refuses to start it."""
    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)
    monkeypatch.setattr(measure, "installation_obstacle", lambda is_cpu: None)
    profile = measure.measure(realplan.load_job(JOB), "local", no_status)
    assert "vLLM could not be timed at tp 1" in caplog.text
    assert [(bool(model.tables), model.engine_steps) for model in profile.models] == [(True, None)]
    assert profile.links
