"""The search for a framework and check's suggestions, under a correction from one of the framework's logs."""

import shlex

import pytest

from realplan import InputError, load_job, load_plan
from realplan.planner.correction import profile_of_the_preset, repriced
from realplan.planner.cost.profile.file import Logged, Observed
from realplan.planner.frameworks.config import Notes
from realplan.planner.frameworks.correction import correction_for
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.export import export
from realplan.planner.frameworks.reading.reader import facts_of, read
from realplan.planner.frameworks.reading.sources import load_config
from realplan.planner.frameworks.search import search_for
from realplan.planner.frameworks.suggestions import Adviser
from realplan.planner.frameworks.unrestricted import FrameworkGap, unrestricted_plan
from realplan.planner.report.terminal import as_text
from realplan.planner.search.mcmc.chains import SearchBudget
from tests.planner.frameworks.test_export import job_of

VERL = DIALECTS["verl"]


def correction(job, framework="verl", **factors):
    logged = Logged(framework=framework, calls=factors)
    observed = Observed(assumed_lengths=job.lengths, lengths=job.lengths, slowdowns=(), logged=logged)
    return profile_of_the_preset(job).model_copy(update={"observed": observed})


def test_slower_generation_gets_more_of_the_devices(tmp_path):
    job = load_job(job_of(training={"staleness": 1}))
    profile, budget = correction(job, actor_generate=20), SearchBudget(0, proposals=4)
    profile.save(tmp_path / "correction.json")
    plain, _ = search_for(VERL, job, budget)
    corrected, summary = search_for(VERL, job, budget, profile=profile)
    assert len(corrected.calls["actor_generate"].layout.mesh) > len(plain.calls["actor_generate"].layout.mesh)
    assert plain.predict().step_s < summary.lower_bound_s <= corrected.predict().step_s
    assert corrected.predict().step_s < repriced(plain, profile).predict().step_s
    corrected.save(tmp_path / "plan.yaml")
    assert load_plan(tmp_path / "plan.yaml").predict().step_s == pytest.approx(corrected.predict().step_s)


def test_the_unrestricted_search_is_labelled_and_compared_without_the_correction():
    job, budget, said = load_job(job_of()), SearchBudget(0, proposals=1), []
    profile = correction(job, actor_generate=20)
    plan, summary = search_for(VERL, job, budget, profile=profile)
    free = unrestricted_plan(job, budget, said.append, profile)
    assert {text.partition(".")[0] for text in said} == {"For comparison, on realplan's runtime"}
    gap, plain_s = FrameworkGap(VERL, plan, summary, free), repriced(plan, correction(job)).predict().step_s
    assert gap.to_dict()["uncorrected_step_s"] == pytest.approx(plain_s)
    assert plain_s < plan.predict().step_s / 2
    assert f"{plain_s / free.predict().step_s:.2f}x as fast. The log's" in " ".join(as_text(gap).split())


def test_suggestions_are_priced_under_the_correction(tmp_path):
    job = load_job(job_of(pin={"actor_generate": {"tp": 8}}))
    plan, _ = search_for(VERL, job, SearchBudget(0, proposals=1))
    (tmp_path / "run.sh").write_text(f"launch {shlex.join(export(VERL, plan).words)}\n")
    _, config = load_config(tmp_path / "run.sh", (), VERL, {}, Notes())
    facts = facts_of(load_job(job_of()), correction(job, actor_generate=20))
    suggestions = Adviser(VERL, config, facts, read(VERL, config, facts)).suggestions()
    assert suggestions
    for trial in suggestions:
        plain = read(VERL, config.changed(trial.changes), facts_of(job)).plan.predict().calls["actor_generate"]
        assert trial.reading.plan.predict().calls["actor_generate"].time_s == pytest.approx(20 * plain.time_s)


def test_only_a_correction_from_the_same_framework_serves(tmp_path):
    job = load_job(job_of())
    assert correction_for(VERL, job, correction(job)).logged.framework == "verl"
    assert correction_for(VERL, job, None) is None
    with pytest.raises(InputError, match="comes from a log of slime"):
        correction_for(VERL, job, correction(job, "slime"))
    with pytest.raises(InputError, match="times realplan's own layers"):
        correction_for(VERL, job, profile_of_the_preset(job))


def test_another_model_takes_half_of_a_correction():
    profile = correction(load_job(job_of()), actor_generate=4)
    assert profile.logged_for(load_job(job_of())).calls == {"actor_generate": 4}
    assert profile.logged_for(load_job(job_of(actor="Qwen/Qwen3-8B"))).calls == {"actor_generate": 2}


def test_a_logs_responses_serve_a_job_with_another_cap_on_prompts():
    job = load_job(job_of())
    seen = load_job(job_of(lengths={"prompt": {"mean": 90, "max": 512}, "response": {"mean": 300, "max": 1535}}))
    profile = correction(job)
    profile = profile.model_copy(update={"observed": profile.observed.model_copy(update={"lengths": seen.lengths})})
    lengths = profile.with_observed_lengths(load_job(job_of(lengths={"prompt": 1024, "response": 1535}))).lengths
    assert (lengths.prompt.max, lengths.prompt.mean, lengths.response.mean) == (1024, None, 300)
