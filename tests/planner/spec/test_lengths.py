import json

import numpy as np
import pytest

from realplan import load_job
from tests.planner.spec import samples
from tests.planner.spec.samples import refusal, write

NORMAL = np.random.default_rng(0).standard_normal(1_000_000)


def lengths(response, prompt=128):
    return load_job(samples.job(lengths={"prompt": prompt, "response": response})).lengths


def assert_describes(length, drawn, tolerance):
    assert length.moment(1) == pytest.approx(drawn.mean(), rel=tolerance)
    assert length.moment(2) == pytest.approx((drawn**2).mean(), rel=2 * tolerance)
    for fraction in (0.1, 0.5, 0.9, 0.99, 0.999):
        assert length.quantile(fraction) == pytest.approx(np.quantile(drawn, fraction), rel=2 * tolerance)


def test_a_number_is_a_constant():
    assert_describes(lengths(300).response, np.full(10, 300.0), 1e-12)


def test_a_null_mean_is_one_left_out():
    assert lengths({"mean": None, "max": 300}) == lengths(300)


@pytest.mark.parametrize(("median", "p99", "cap"), [(800, 12600, 32768), (800, 12600, 1024), (100, 150, 4096)])
def test_median_and_p99_agree_with_monte_carlo(median, p99, cap):
    drawn = median * np.exp(NORMAL * np.log(p99 / median) / 2.326348)
    assert np.quantile(drawn, 0.99) == pytest.approx(p99, rel=0.01)
    assert_describes(lengths({"median": median, "p99": p99, "max": cap}).response, np.minimum(drawn, cap), 0.01)


@pytest.mark.parametrize(
    "keys", [{"mean": 500, "max": 8192}, {"mean": 700, "max": 1024}, {"mean": 900, "max": 8192, "sigma": 1.5}]
)
def test_the_mean_is_the_one_after_clipping(keys):
    length = lengths(keys).response
    drawn = np.minimum(length.quantile(0.5) * np.exp(keys.get("sigma", 0.8) * NORMAL), keys["max"])
    assert drawn.mean() == pytest.approx(keys["mean"], rel=0.005)
    assert_describes(length, drawn, 0.01)


def test_a_sequence_is_a_prompt_and_an_independent_response():
    both = lengths({"median": 300, "p99": 900, "max": 700}, prompt={"median": 200, "p99": 600, "max": 500})
    spread = np.exp(NORMAL * np.log(3) / 2.326348)
    total = np.minimum(200 * spread, 500) + np.minimum(300 * spread[::-1], 700)
    assert (both.mean, both.mean_square) == pytest.approx((total.mean(), (total**2).mean()), rel=0.005)
    assert both.longest == 1200


def from_file(tmp_path, lines, cap=32768):
    path = write(tmp_path / "lengths.txt", "".join(f"{line}\n" for line in lines))
    return lengths({"file": str(path), "max": cap}).response


@pytest.mark.parametrize("cap", [2048, 32768])
def test_a_file_is_described_by_its_summary(tmp_path, cap):
    drawn = np.ceil(800 * np.exp(1.2 * NORMAL[:20_000]))
    assert_describes(from_file(tmp_path, drawn.astype(int), cap), np.minimum(drawn, cap), 0.01)


@pytest.mark.parametrize("counts", [[200] * 9999 + [32768], [10, 10, 1000], [77]], ids=["outlier", "three", "one"])
def test_a_lumpy_file_keeps_its_mean(tmp_path, counts):
    assert from_file(tmp_path, counts).moment(1) == pytest.approx(np.mean(counts), rel=0.015)


def test_the_rollouts_of_a_run_are_a_file_of_lengths(tmp_path):
    lines = [json.dumps({"step": 1, "response": "a", "response_tokens": count}) for count in (10, 20, 30)]
    assert from_file(tmp_path, lines).quantile(0.5) == 20


def test_a_column_from_a_spreadsheet_is_a_file_of_lengths(tmp_path):
    assert from_file(tmp_path, ["response tokens", "10.0", '"20"', 30]) == from_file(tmp_path, [10, 20, 30])


@pytest.mark.parametrize(
    "lines",
    [
        [",response_tokens", "0,120", "1,1450"],
        [",0", "0,120", "1,1450"],
        ["0", "120", "1450"],
        ["\ttokens\tRemarks", "0\t120\t", "1\t1450\tlong", "Total\t1570\t"],
        ["Unnamed: 0;tokens", "0;120.0", ";", "1;1450.0"],
        ["prompt_tokens\tResponse length", "7\t120", "8\t1450"],
        ["1.200000000000000000e+02", "1.450000000000000000e+03"],
        ["# tokens", "120.000000", "1450.000000"],
    ],
)
def test_what_pandas_and_numpy_write_is_a_file_of_lengths(tmp_path, lines):
    assert from_file(tmp_path, lines) == from_file(tmp_path, [120, 1450])


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([], "holds no lengths"),
        ([5, "", -3], "line 3"),
        ([5, "1.000"], "not '1.000'"),
        (["1,200", 5], "line 1"),
        (["tokens", "1,200"], "line 2"),
        ([",tokens", "0,1,200"], "line 2"),
        ([",tokens", "0,"], "line 2"),
        (["1.205e+02"], "line 1"),
        (["nan", 5], "line 1"),
        (["a,b", "1,2"], "has the columns 'a, b'; call the one to read response_tokens"),
        ([",prompt_tokens", "0,5"], "has the columns 'prompt_tokens'"),
        (["Exported today", "tokens", 5], "only the first line may be a header"),
        (['{"n": 3}'], "'response_tokens'"),
    ],
)
def test_a_bad_file_is_refused_at_its_line(tmp_path, lines, expected):
    assert expected in refusal(from_file, tmp_path, lines)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"mean": 5}, "lengths.response.max: is missing"),
        ({"mean": 9, "max": 8}, "cannot exceed max"),
        ({"median": 5, "max": 8}, "{median, p99, max}"),
        ({"median": 5, "p99": 5, "max": 8}, "p99 must be above the median"),
        ({"mean": 5, "median": 5, "p99": 7, "max": 8}, "{mean, max}"),
        ({"file": "absent.txt", "max": 8}, "absent.txt: no such file"),
        ({"file": "x" * 300, "max": 8}, "too long"),
    ],
)
def test_keys_that_describe_no_distribution_are_refused(keys, expected):
    assert expected in refusal(lengths, keys)
