"""What a run reports of ages, rounds and drafts."""

import realplan
from realplan.planner.cost.step.events import Event
from realplan.runtime.output.metrics import _timings
from realplan.runtime.output.progress import progress_line
from realplan.runtime.samples.ages import tokens_by_age
from realplan.runtime.samples.sample import Sample, VersionSpan
from tests import tiny
from tests.planner.spec import samples


def test_a_token_is_as_old_as_its_span_and_a_masked_one_does_not_count():
    spans = VersionSpan(0, 2), VersionSpan(4, 3), VersionSpan(8, 5)
    long = Sample(0, 0, 3, 10, versions=spans, untrained=(range(3, 6), range(8, 10)))
    short = Sample(1, 0, 3, 2, versions=(VersionSpan(0, 3),))
    assert tokens_by_age([long, short], version=5) == {3: 3, 2: 4}


def test_generations_time_is_the_sum_of_its_rounds():
    run = realplan.load_plan(samples.plan()).program.runs[0]
    times_s = [(0, 0, 3), (0, 10, 12), (1, 1, 4), (1, 11, 16)]
    events = [Event(1, run, range(device, device + 1), start_s, end_s) for device, start_s, end_s in times_s]
    assert _timings(events) == {"timing_s/gen": (4 - 1) + (16 - 11)}


def test_a_steps_line_shows_the_shares_and_any_further_rounds():
    line = {"step": 2, "timing_s/step": 1.0, "predicted_s/step": 1.0, "rollout/rounds": 1}
    assert progress_line(line, 5, 3).startswith("step 2/5  measured")
    line |= {"rollout/stale_token_share": 0.4, "rollout/kept_share": 0.75, "speculation/acceptance": 0.5}
    line |= {"rollout/score/mean": 0.9, "rollout/rounds": 3}
    assert "stale 40%  kept 75%  acceptance 50%  unfiltered reward 0.900  3 rounds" in progress_line(line, 5, 3)


def test_a_run_reports_its_drafts(inputs, train):
    """Nearly greedy responses repeat those of the first epoch."""
    job = tiny.job(inputs, algorithm="generate", batch={"prompts": 1, "samples_per_prompt": 2})
    job |= {"sampling": {"temperature": 0.01}, "training": {"epochs": 2}}
    run = train(job, {"default": {"devices": 0}, "actor_generate": {"devices": 0, "draft_tokens": 3}})
    lines = [line for line in tiny.read_lines(run / "metrics.jsonl") if "speculation/acceptance" in line]
    accepted, drafted = (sum(line[f"speculation/{kind}_tokens"] for line in lines) for kind in ("accepted", "drafted"))
    assert 0 < accepted <= drafted
