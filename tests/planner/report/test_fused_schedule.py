"""The figure of a fused schedule."""

import pytest
from matplotlib.colors import to_hex

import realplan
from realplan.planner.plan import view_of
from realplan.planner.report.figures.schedule import fused_schedule
from tests.planner.program.random_schedules import pipelines_of, random_schedule
from tests.planner.report.test_views import assert_legible, words
from tests.planner.spec import samples


def test_each_task_is_drawn_at_its_time_in_its_models_colour():
    own = {"devices": "0-7", "pp": 4, "micro_batch_sequences": 16}
    calls = {
        "default": {"devices": "0-7"},
        "actor_train": own,
        "critic_train": own | {"pp": 2, "fuse_with": "actor_train"},
    }
    plan = realplan.load_plan({"job": samples.job(cluster={"device": "h100", "devices_per_node": 8}), "calls": calls})
    view, figure = view_of(plan), plan.figure("schedule")
    schedule = view.fused_schedule(view.runs["critic_train"])
    assert_legible(figure)
    assert [name for tick in figure.axes[0].get_yticklabels() if (name := tick.get_text())] == [
        "0-1",
        "2-3",
        "4-5",
        "6-7",
    ]
    assert "bubbles in its 4 and 2 stages" in words(plan.with_call("actor_train", micro_batch_sequences=512))
    for slots, bars in zip(schedule.lanes, figure.axes[0].collections, strict=True):
        for (task, *times_s), path, colour in zip(slots, bars.get_paths(), bars.get_facecolor(), strict=True):
            assert list(path.get_extents().intervalx) == pytest.approx(times_s)
            assert (to_hex(colour) == view.colours[task.call]) == (task.direction == "backward")


@pytest.mark.parametrize("lanes", [2, 32])
def test_few_lanes_and_many_are_legible(lanes):
    calls = {"$" + "long" * 20 + "$": "#56b4e9", "critic_train": "#e69f00"}
    pipelines = [own for way, call in enumerate(calls) for own in pipelines_of(call, lanes, lanes, [12], bool(way))]
    assert_legible(fused_schedule(random_schedule(pipelines, seed=0), calls, range(8 * lanes)))
