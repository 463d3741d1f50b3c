"""The typical step of a run, and what is abnormal across its steps."""

import pytest

from realplan.planner.diagnosis.logs.history import Step
from realplan.planner.diagnosis.measurements import UNTIMED_VALIDATION, LoggedLength, Measurements
from realplan.planner.diagnosis.trends import trends
from tests.planner.diagnosis.logs import verl_plan


def step(gen=10.0, inside_s=0.0, **more):
    """One second of each step lies between its stages."""
    return {"gen": gen, "update_actor": 5.0, "step": gen + 6 + inside_s, **more}


def measured(*steps):
    """A slow first step comes before these."""
    return Measurements([Step(number, each, number == 1) for number, each in enumerate((step(99), *steps), start=1)])


def trends_of(*steps):
    return [finding.text for finding in trends(measured(*steps))]


def test_the_typical_step_is_the_median_without_the_first():
    measurements = measured(step(10), step(30), step(11))
    assert (measurements.stages_s, measurements.between_stages_s) == ({"gen": 11, "update_actor": 5, "step": 17}, 1)


def test_a_first_step_serves_where_there_is_no_other():
    assert measured().step_s == 105


@pytest.mark.parametrize("inside_s", [0, 7, 40, 47], ids=["neither", "saving", "validation", "both"])
def test_only_the_pauses_inside_a_steps_timer_are_taken_out(inside_s):
    assert measured(step(), step(inside_s=inside_s, testing=40, save_checkpoint=7)).series("step") == [16, 16]


def test_a_validation_without_a_timer_is_the_excess_between_stages():
    measurements = measured(step(), step(12, inside_s=30, **{UNTIMED_VALIDATION: 1}))
    assert (measurements.series("step"), measurements.series("testing")) == ([16, 18], [30])


def test_a_share_at_the_longest_response_is_no_share_at_the_cap():
    lengths = {"response_length/mean": 300, "response_length/max": 700, "response_length/clip_ratio": 0.01}
    assert measured(step(**lengths)).length("response", 2048) == LoggedLength(300, 700, 0, 2048)
    assert measured(step(**lengths)).length("response", 700) == LoggedLength(300, 700, 0.01, 700)


def test_lengths_that_the_log_lacks_stay_as_assumed():
    job = verl_plan().job
    lengths = measured(step(**{"response_length/mean": 300})).fitted_lengths(job)
    assert (lengths.prompt, lengths.response.moment(1)) == (job.lengths.prompt, pytest.approx(300))


def test_steady_steps_show_no_trend():
    assert trends_of(*(step(10 + number % 3) for number in range(20))) == []


def test_steps_that_slow_as_responses_grow():
    steps = [step(gen, **{"response_length/mean": 100 * gen}) for gen in (10, 10, 12, 14, 16, 18, 20, 20)]
    assert trends_of(*steps) == [
        "Steps have slowed from 16.0 s in the run's first quarter to 26.0 s in its last, most of all in gen, "
        "while the mean response went from 1,000 to 2,000 tokens."
    ]


@pytest.mark.parametrize(("stalled", "place"), [(step(50), "in gen"), (step(inside_s=40), "between the stages")])
def test_a_stall_is_found_and_placed(stalled, place):
    assert trends_of(*[step()] * 4, stalled, *[step()] * 5) == [
        f"1 of 10 steps stalled, for 20% of the run's time. The worst is step 6, at 56.0 s, most of all {place}."
    ]


def test_validation_is_set_against_the_training():
    assert trends_of(step(), step(testing=8)) == [
        "Validation adds 25% to the run, or 4 s a step. The times above leave it out."
    ]


def test_a_few_uneven_steps_ask_for_a_longer_log():
    (text,) = trends_of(step(30), step(10))
    assert "from 16.0 s to 36.0 s" in text
