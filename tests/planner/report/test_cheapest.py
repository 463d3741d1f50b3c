"""A sweep's choice of a cluster, on points whose times are given."""

import re
from dataclasses import replace

import pytest

import realplan
from realplan.planner.cost.step.uncertainty import Uncertainty
from realplan.planner.plan import view_of
from realplan.planner.report.sweep import Point, Sweep
from tests.planner.report.test_views import HOSTILE, Page, assert_legible, words
from tests.planner.spec import samples

KEYS = ("cluster.nodes", "cluster.device")
# With 3,600 steps these are the runs' hours too. At the prices below they cost 160, 192, 176, 288 and 336.
STEPS_S = {(1, "a100"): None, (1, "h100"): 10, (2, "a100"): 12, (2, "h100"): 5.5, (4, "a100"): 9, (4, "h100"): 5.25}
PRICES = "{a100: 1, h100: 2}"


def point(setting, step_s, *overrides):
    changes = [*(f"{key}={value}" for key, value in setting.items()), "training.steps=3600", *overrides]
    view = view_of(realplan.load_plan(samples.plan(), changes))
    if not step_s:
        return Point(setting, view.job.cluster.devices, 1000, None, None, None)
    prediction = replace(view.prediction, step_s=step_s, uncertainty=Uncertainty(0.5, 1.5))
    return Point(setting, view.job.cluster.devices, 1000, step_s, step_s, step_s, replace(view, prediction=prediction))


def points(price):
    overrides = [f"cluster.price_per_device_hour={price}"]
    return tuple(point(dict(zip(KEYS, at, strict=True)), step_s, *overrides) for at, step_s in STEPS_S.items())


@pytest.fixture(scope="module")
def priced():
    return points(PRICES)


@pytest.mark.parametrize(
    ("hours", "cheapest", "safe", "phrase"),
    [
        (None, (1, "h100"), (1, "h100"), "The cheapest is 8 x h100: 10 h (5 to 15 h), costing 160 (80 to 240)."),
        (15, (1, "h100"), (1, "h100"), "The cheapest that meets the deadline of 15 h is 8 x h100:"),
        (10, (1, "h100"), (2, "h100"), "over its whole range is 16 x h100 in 2 nodes"),
        (8, (2, "h100"), (4, "h100"), "The slow end of its range misses the deadline"),
        (5.3, (4, "h100"), None, "None meets it over its whole range."),
        (5, None, None, "No cluster of this sweep meets the deadline of 5 h. The fastest is 32 x h100"),
    ],
)
def test_the_cheapest_in_time_is_named(priced, hours, cheapest, safe, phrase):
    result = Sweep(KEYS, priced, hours).to_dict()
    chosen = [result[key] and tuple(result[key]["setting"].values()) for key in ("cheapest", "cheapest_safe")]
    assert chosen == [cheapest, safe]
    findings = " ".join(result["findings"])
    assert phrase in findings
    assert ("The slow end" in findings) == (cheapest != safe)
    assert "Give each its price" not in findings
    meets = [hours and bool(step_s) and step_s <= hours for step_s in STEPS_S.values()]
    assert [each["meets_deadline"] for each in result["points"]] == meets


def test_each_point_is_judged_by_where_the_deadline_falls_in_its_range(priced):
    """The five runs take 10, 12, 5.5, 9 and 5.25 h, and each may take half as long or half as long again."""
    verdicts = [
        re.findall(r"\) +(yes|at risk|unlikely|no)$", repr(Sweep(KEYS, priced, hours)), re.M) for hours in (8, 5.4)
    ]
    assert verdicts == [
        ["unlikely", "unlikely", "at risk", "unlikely", "yes"],
        ["unlikely", "no", "unlikely", "unlikely", "at risk"],
    ]


def test_sizes_are_compared_only_within_a_type_of_device(priced):
    findings = Sweep(KEYS, priced).findings()
    assert "Of those swept on a100, the fewest devices that fit are 16; 16 take the fewest device-hours." in findings
    assert "Of those swept on h100, the fewest devices that fit are 8; 8 take the fewest device-hours." in findings


def test_rounding_hides_neither_a_near_miss_nor_a_near_tie():
    steps_s = {(2, "h100"): 36.07, (4, "h100"): 18.01, (8, "h100"): 24.1}
    price = "cluster.price_per_device_hour=4.8"
    text = words(Sweep(KEYS, tuple(point(dict(zip(KEYS, at, strict=True)), s, price) for at, s in steps_s.items()), 36))
    assert "36.1 h (18 to 54 h) 2,800 (1,400 to 4,200) unlikely" in text
    assert re.search(r"24 h \(12 to 36.2 h\) [^h]* at risk", text)
    assert "Nearly the same cost: 0.14% more at 2, h100." in text


def test_a_slower_device_wins_where_it_is_cheap_enough():
    assert Sweep(KEYS, points("{a100: 1, h100: 4}"), 20).cheapest.label == "2, a100"


@pytest.mark.parametrize("price", ["2", "null"])
def test_devices_at_one_price_or_none_are_compared_with_a_caveat(price):
    sweep = Sweep(KEYS, points(price), 20)
    assert sweep.cheapest.label == "1, h100"
    assert "cluster.price_per_device_hour={h100: PRICE, a100: PRICE}" in " ".join(sweep.findings())


def test_records_are_flat_and_alike_whether_or_not_a_point_fits(priced):
    records = Sweep(KEYS, priced, 8).to_records()
    assert len({tuple(record) for record in records}) == 1
    assert [(record["step_high_s"], record["run_cost"]) for record in records[:2]] == [(None, None), (15, 160)]
    assert not any(isinstance(value, list | dict) for record in records for value in record.values())


def test_the_figure_has_a_line_for_each_value_of_the_second_key(priced):
    sweep = Sweep(KEYS, priced, 8)
    figure = sweep.figure()
    steps = figure.axes[0]
    assert [label.get_text() for label in steps.get_xticklabels()] == ["1", "2", "4"]
    a100, h100 = (list(line.get_ydata()) for line in steps.lines)
    assert (a100[1:], h100) == ([12, 9], [10, 5.5, 5.25])
    assert [text.get_text() for text in figure.legends[0].get_texts()][:2] == [
        "cluster.device=a100",
        "cluster.device=h100",
    ]
    assert_legible(figure)
    assert max(map(len, repr(sweep).splitlines())) <= 80


def test_a_sweep_warns_of_the_points_that_are_close_to_the_memory_limit(priced):
    prediction = priced[1].prediction
    tight = replace(prediction, memory_limit_gib=1.01 * prediction.peak_memory_gib)
    changed = replace(priced[1], view=replace(priced[1].view, prediction=tight))
    assert "may run out, at: 1, h100." in words(Sweep(KEYS, (changed, priced[2])))


def test_a_device_of_the_users_own_goes_by_its_name_as_text():
    device = {"name": HOSTILE, "tflops": 100, "memory_gib": 80, "memory_gbyte_s": 1000}
    job = samples.job(cluster={"device": device, "devices_per_node": 8}, training={"steps": 1})
    view = view_of(realplan.load_plan(samples.plan(job=job)))
    own = Point({"cluster.nodes": 1, "cluster.device": device}, 8, 1000, view.prediction.step_s, None, None, view)
    page = Page(Sweep(KEYS, (own,), 1)._repr_html_())
    assert "Links assumed for each " + HOSTILE.replace("\x1b", "\\x1b") in page.text
    assert "tflops" not in page.text
    assert "script" not in page.tags
