"""A plan in the terminal, in a notebook, as figures and as records."""

import json
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.patches import Rectangle
from rich.console import Console

import realplan
from realplan import compare
from realplan.planner.plan import view_of
from realplan.planner.report.blocks import Paragraph
from realplan.planner.report.drawing import kinds_for
from realplan.planner.report.figures.schedule import play_schedule
from realplan.planner.report.search_summary import Progress, SearchSummary, percent_above
from realplan.planner.report.terminal import as_text
from tests.planner.spec import samples

PLANS = Path(__file__).parents[3] / "plans"
TWO_DEVICES = {
    "job": samples.job(cluster={"device": "h100", "devices_per_node": 2}),
    "calls": {
        "default": {"devices": "0-1"},
        "reference_infer": {"devices": 0, "offload": True},
        "reward_infer": {"devices": 1},
        "actor_train": {"devices": "0-1", "pp": 2, "micro_batch_sequences": 16},
    },
}
SOURCES = {2: TWO_DEVICES, 128: PLANS / "searched/ppo-70b-128.yaml", 1024: PLANS / "searched/ppo-405b-1024.yaml"}
HOSTILE = "[bold]<script>$\\x{$[/]:cat:\x1b[2J"


def as_if_searched(plan):
    step_s = plan.predict().step_s
    history = [Progress(0, 2 * step_s, 0), Progress(1000, 1.1 * step_s, step_s / 2)]
    baselines = {"symmetric": None, "realhf": 1.5 * step_s}
    plan.search = SearchSummary(0.9 * step_s, 2000, 1, baselines, history=history, one_step_stale_s=step_s / 2)
    return plan


@pytest.fixture(scope="module", params=SOURCES)
def plan(request):
    return as_if_searched(realplan.load_plan(SOURCES[request.param]))


def words(view):
    return " ".join(repr(view).split())


def assert_legible(figure):
    """No text leaves the figure or touches another."""
    FigureCanvasAgg(figure).draw()
    texts = [text for legend in figure.legends for text in legend.get_texts()]
    for axes in figure.axes:
        texts += [*axes.texts, axes._left_title]
        for axis in (axes.xaxis, axes.yaxis) if axes.axison else ():
            low, high = sorted(axis.get_view_interval())
            ticks = zip(axis.get_majorticklocs(), axis.get_major_ticks(), strict=False)
            texts += [axis.label, *(tick.label1 for place, tick in ticks if low <= place <= high)]
    boxes = [(text.get_text(), text.get_window_extent()) for text in texts if text.get_text() and text.get_visible()]
    assert [text for text, box in boxes if not all(figure.bbox.padded(1).contains(*c) for c in box.corners())] == []
    assert [(a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.padded(-1).overlaps(other)] == []


@pytest.mark.slow_except("2", "128")
def test_every_figure_is_legible(plan):
    kinds = kinds_for(view_of(plan))
    assert {"timeline", "memory", "transfers", "schedule", "convergence"} <= set(kinds)
    for kind in kinds:
        assert_legible(plan.figure(kind))
    assert_legible(compare(plan, other=plan.with_call("actor_train", recompute="full")).figure())


def test_the_timeline_draws_each_call_when_it_runs_in_its_models_colour(plan):
    boxes = [box for box in plan.figure().axes[0].get_children() if isinstance(box, Rectangle)]
    colours = {}
    for call in plan.to_records():
        when = pytest.approx((call["start_s"], call["time_s"]))
        (box,) = [box for box in boxes if (box.get_x(), box.get_width()) == when]
        # A fused pair's box is striped in the second trainer's colour.
        colour = box.get_edgecolor() if box.get_hatch() and call["model"] == "critic" else box.get_facecolor()
        assert colours.setdefault(call["model"], colour) == colour
    assert len(set(colours.values())) == 4


def test_the_terminal_needs_80_columns_and_no_colour(plan):
    text = repr(plan)
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text
    text = words(plan)
    for phrase in ("The critical path is actor_generate", "The devices' time is", "no plan fits", "1.50x", "(2.00x)"):
        assert phrase in text
    assert [name for name in plan.calls if text.count(name) < 2] == []


@pytest.mark.parametrize("whole", ["0.11 s", "79 GiB", "--set", f"++{'a_long.key-' * 9}=3"])
def test_a_line_breaks_neither_a_word_nor_a_number_from_its_unit(whole):
    for before in range(70, 81):
        assert whole in as_text(Paragraph(f"{'x' * before} {whole} more").in_terminal())


def test_a_console_that_crops_its_lines_loses_nothing_of_a_long_word():
    console = Console(width=40)
    with console.capture() as capture:
        console.print(Paragraph("x" * 100).in_terminal())
    assert capture.get().count("x") == 100


def test_a_gap_is_rounded_up_and_is_never_negative_by_rounding():
    assert [percent_above(time_s, 1) for time_s in (1 - 1e-12, 1, 1.0101)] == ["0.0%", "0.0%", "1.1%"]


def test_records_are_flat_and_alike(plan):
    for table in ("calls", "timeline", "device_time", "memory", "baselines", "convergence"):
        records = json.loads(json.dumps(plan.to_records(table)))
        assert len({tuple(record) for record in records}) == 1
        assert not any(isinstance(value, list | dict) for record in records for value in record.values())


def test_a_stale_plan_says_which_call_works_ahead():
    calls = {"default": {"devices": "4-7"}, "actor_generate": {"devices": "0-3"}}
    plan = realplan.load_plan(samples.plan(calls, job=samples.job(training={"staleness": 1})))
    assert repr(plan).count("step +1") == 1
    assert sum(record["share"] for record in plan.to_records("device_time")) == pytest.approx(1)
    assert_legible(plan.figure())


def test_1f1b_takes_as_long_as_the_textbook_says():
    run = view_of(realplan.load_plan(SOURCES[128])).runs["critic_train"]
    run = type(run)(run.call, type(run.layout)(range(4), 1, (8,) * 4))
    times = play_schedule(run, 6)
    assert (len(times), max(end for _, end in times.values())) == (4 * 6 * 2, (6 + 4 - 1) * 3)


def test_a_comparison_shows_what_a_change_costs():
    plan = realplan.load_plan(TWO_DEVICES)
    slower = plan.with_call("actor_train", devices=0, pp=1)
    comparison = compare(plan, one_device=slower)
    steps_s = {record["plan"]: record["step_s"] for record in comparison.to_records()}
    assert steps_s == {"plan 1": plan.predict().step_s, "one_device": slower.predict().step_s}
    assert f"{steps_s['one_device'] / steps_s['plan 1']:.2f}x" in repr(comparison)
    assert max(map(len, repr(compare(*[plan] * 7)).splitlines())) <= 80


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_a_users_text_stays_text():
    device = {"name": HOSTILE, "tflops": 100, "memory_gib": 80, "memory_gbyte_s": 1000}
    plan = realplan.load_plan(samples.plan(job=samples.job(cluster={"device": device, "devices_per_node": 8})))
    shown = HOSTILE.replace("\x1b", "\\x1b")
    for view in (plan, compare(**{HOSTILE: plan})):
        console = Console(force_terminal=True, width=200)
        with console.capture() as capture:
            console.print(view)
        assert shown in capture.get()
        page = Page(view._repr_html_())
        assert shown in page.text
        assert "img" in page.tags
        assert "script" not in page.tags


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda plan: plan.figure("memry"), "did you mean 'memory'"),
        (lambda plan: plan.figure("baselines"), "realplan.search"),
        (lambda plan: plan.figure("transfers"), "no reallocation"),
        (lambda plan: plan.figure("schedule", call="actor_generate"), "infers or trains"),
        (lambda plan: plan.figure("memory", call="actor_train"), "remove call"),
        (lambda plan: plan.to_records("call"), "did you mean 'calls'"),
        (lambda plan: compare(plan, "plan.yaml"), "load_plan"),
        (lambda plan: compare(), "takes plans"),
    ],
)
def test_what_cannot_be_shown_is_refused(ask, message):
    assert message in samples.refusal(ask, realplan.load_plan(samples.plan()))
