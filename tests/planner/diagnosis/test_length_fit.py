"""The distribution of lengths that is fitted to a mean, a longest and a share at the cap."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from realplan.planner.diagnosis.length_fit import fitted_length


def drawn(length, count=20_000):
    return np.array([length.quantile(at) for at in (np.arange(count) + 0.5) / count])


def summary(lengths, cap):
    return {"mean": lengths.mean(), "longest": lengths.max(), "share_at_cap": (lengths >= cap).mean()}


@pytest.mark.parametrize(("median", "sigma", "cap"), [(300, 0.4, 8192), (1000, 0.7, 4096), (3000, 0.9, 4096)])
def test_a_lognormal_is_found_again_from_its_three_figures(median, sigma, cap):
    lengths = np.minimum(np.random.default_rng(0).lognormal(np.log(median), sigma, 4096), cap)
    fitted = fitted_length(cap=cap, samples=len(lengths), **summary(lengths, cap))
    for fraction in (0.25, 0.5, 0.9):
        assert fitted.quantile(fraction) == pytest.approx(np.quantile(lengths, fraction), rel=0.1)
    assert drawn(fitted).max() == pytest.approx(lengths.max(), abs=1)


def test_short_answers_of_which_a_few_loop_to_the_cap():
    lengths = drawn(fitted_length(mean=600, cap=16384, samples=1024, longest=16384, share_at_cap=0.02))
    assert summary(lengths, 16384) == pytest.approx({"mean": 600, "longest": 16384, "share_at_cap": 0.02}, rel=0.05)
    assert np.median(lengths) < 300


def test_one_sample_of_a_step_reaches_the_longest():
    fitted = fitted_length(mean=200, cap=8192, samples=64, longest=3000)
    assert fitted.quantile(1 - 0.5 / 64) == 3000
    assert fitted.quantile(1 - 3 / 64) < 1500


def test_a_mean_alone_gets_the_usual_width():
    fitted = fitted_length(mean=500, cap=2048, samples=64)
    assert (fitted.percentiles, drawn(fitted).mean()) == (None, pytest.approx(500, rel=0.01))


def test_responses_that_are_all_cut_off():
    assert set(drawn(fitted_length(mean=512, cap=512, samples=64, longest=512, share_at_cap=1.0), 100)) == {512}


@settings(max_examples=40)
@given(st.floats(0, 5000), st.integers(1, 4096), st.integers(1, 10**5), st.floats(0, 5000), st.floats(0, 1))
def test_figures_that_contradict_each_other_still_give_lengths_under_the_cap(mean, cap, samples, longest, share):
    lengths = drawn(fitted_length(mean, cap, samples, longest, share), 200)
    assert 1 <= lengths.min() <= lengths.max() <= cap


@settings(max_examples=40)
@given(st.floats(0.05, 0.95), st.integers(256, 32768), st.integers(32, 8192), st.floats(0, 0.8))
def test_the_mean_is_kept(filled, cap, samples, share_of_mean):
    fitted = fitted_length(filled * cap, cap, samples, cap, share_of_mean * filled)
    assert drawn(fitted, 2000).mean() == pytest.approx(filled * cap, rel=0.03)
