"""A run's trace as it is written, and as commands read it while the run is going, or after a kill."""

import json
import resource
import tracemalloc
from functools import partial
from pathlib import Path

import pytest

import realplan
from realplan.planner.cost.step.events import Event
from realplan.planner.report import run_files
from realplan.planner.report.measured import Measured, read_run
from realplan.planner.units import MIB
from realplan.runtime.output import trace_writer
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.protocol import Phase
from tests import tiny
from tests.profiler.test_from_run import CALLS, JOB

PLAN = realplan.load_plan({"job": JOB, "calls": CALLS})
GENERATE, TRAIN = PLAN.program.runs
LOAD = PLAN.program.loads[0]


def events_of(instruction, step, start_s, end_s):
    """Device 0 comes a second early, and waits for device 1."""
    return [Event(step, instruction, range(at, at + 1), start_s - 1 + at, end_s) for at in (0, 1)]


def take_steps(writer, folder, steps, train_s=5):
    for step in steps:
        start_s = 100 * step
        events = events_of(GENERATE, step, start_s, start_s + 3)
        events += events_of(TRAIN, step, start_s + 10, start_s + 10 + train_s)
        writer.add(PhaseRecord(Phase("body", step), events=events))
        with (folder / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step, "timing_s/step": 10 + train_s}), file=file)
        with (folder / "rollouts.jsonl").open("a") as file:
            print(json.dumps({"step": step, "prompt_tokens": 9, "response_tokens": 70, "reward": None}), file=file)


def slices(folder):
    return [event for event in json.loads((folder / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]


@pytest.fixture
def writer(tmp_path, monkeypatch):
    PLAN.save(tmp_path / "plan.yaml")
    tiny.write_lines(tmp_path / "metrics.jsonl", [{"step": 0, "val/score/mean": 0.5}])
    with monkeypatch.context() as patch:
        patch.setattr("time.time", lambda: 50.0)
        return trace_writer.TraceWriter(tmp_path)


def test_the_trace_is_whole_after_each_phase(writer, tmp_path):
    assert slices(tmp_path) == []
    take_steps(writer, tmp_path, [1])
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert events[1:3] == [
        {"name": "thread_name", "ph": "M", "pid": 0, "tid": 1, "args": {"name": "device 1"}},
        {
            "name": "actor_generate",
            "cat": "Run",
            "ph": "X",
            "pid": 0,
            "tid": 0,
            "ts": 49e6,
            "dur": 4e6,
            "args": {"step": 1},
        },
    ]
    writer.add(PhaseRecord(Phase("validation", 1), events=events_of(GENERATE, 1, 150, 160)))
    cut_short = PhaseRecord(Phase("body", 2), events=events_of(GENERATE, 2, 200, 290))
    writer.close([cut_short], events_of(TRAIN, 2, 290, 300))
    assert [event["cat"] for event in slices(tmp_path)[::2]] == ["Run", "Run", "Validation", "Run", "Unfinished"]
    assert read_run(tmp_path) == Measured(1, 15, {"actor_generate": 3, "actor_train": 5})


@pytest.mark.parametrize("has_call_times", [True, False])
def test_after_a_switch_only_the_new_plan_counts(writer, tmp_path, has_call_times):
    take_steps(writer, tmp_path, [1, 2], train_s=50)
    writer.add(PhaseRecord(Phase("handover", 2), events=events_of(LOAD, 2, 270, 271)))
    assert read_run(tmp_path).calls_s["actor_train"] == 50
    writer.add(PhaseRecord(Phase("prologue", 0), events=events_of(LOAD, 0, 280, 281)))
    take_steps(writer, tmp_path, [3, 4, 5])
    assert sum(event["cat"] == "Switch" for event in slices(tmp_path)) == 4
    if not has_call_times:
        (tmp_path / "call_times.jsonl").unlink()
    assert read_run(tmp_path) == Measured(3, 15, {"actor_generate": 3, "actor_train": 5}, first_step=3)


def test_a_resumed_run_counts_from_its_first_step(writer, tmp_path):
    take_steps(writer, tmp_path, [1, 2], train_s=50)
    resumed = trace_writer.TraceWriter(tmp_path)
    with pytest.raises(realplan.InputError, match="no finished step"):
        read_run(tmp_path)
    take_steps(resumed, tmp_path, [3, 4])
    assert read_run(tmp_path) == Measured(2, 15, {"actor_generate": 3, "actor_train": 5}, first_step=3)


@pytest.mark.parametrize("has_call_times", [True, False])
@pytest.mark.parametrize("lost_bytes", [1, 3, 9, 30])
def test_a_run_that_was_killed_in_mid_write_is_read(writer, tmp_path, lost_bytes, has_call_times):
    take_steps(writer, tmp_path, range(1, 6))
    for name in ("trace.json", "call_times.jsonl", "metrics.jsonl", "rollouts.jsonl"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-lost_bytes])
    if not has_call_times:
        (tmp_path / "call_times.jsonl").unlink()
    assert read_run(tmp_path) == Measured(5 if lost_bytes == 1 else 4, 15, {"actor_generate": 3, "actor_train": 5})
    assert realplan.profile(from_run=tmp_path, out=tmp_path / "profile.json").observed.lengths.mean == 79


@pytest.mark.parametrize("name", ["call_times.jsonl", "metrics.jsonl"])
def test_a_damaged_line_before_the_last_is_named(writer, tmp_path, name):
    take_steps(writer, tmp_path, [1, 2])
    (tmp_path / name).write_text('\n{"step": 1, "ti\n' + (tmp_path / name).read_text())
    with pytest.raises(realplan.InputError, match=f"{name}, line 2: is not valid JSON"):
        read_run(tmp_path)


def test_a_full_disk_leaves_the_trace_whole_and_ends_nothing(writer, tmp_path, caplog):
    take_steps(writer, tmp_path, [1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((tmp_path / "trace.json").stat().st_size + 100, limits[1]))
    try:
        take_steps(writer, tmp_path, [2, 3])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    take_steps(writer, tmp_path, [4])
    assert {event["args"]["step"] for event in slices(tmp_path)} == {1, 4}
    assert caplog.text.count("cannot be written") == 1


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_writer_keeps_no_events(writer, tmp_path):
    few, many = (peak_bytes(partial(take_steps, writer, tmp_path, range(1, steps))) for steps in (20, 1000))
    assert many < few + 100_000


def test_a_trace_on_one_line_is_read_in_blocks(writer, tmp_path, monkeypatch):
    take_steps(writer, tmp_path, [1, 2, 3])
    (tmp_path / "call_times.jsonl").unlink()
    other = {"name": "move ]}, {\N{SNOWMAN}" * 20, "cat": "Move", "ts": 1, "dur": 1, "args": {"step": 1}}
    events = [event for one in slices(tmp_path) for event in [one, *[other] * 500]]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    monkeypatch.setattr(run_files, "_BLOCK_CHARS", 1000)
    assert peak_bytes(lambda: read_run(tmp_path)) < (tmp_path / "trace.json").stat().st_size / 10
    assert read_run(tmp_path) == Measured(3, 15, {"actor_generate": 3, "actor_train": 5})
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}).replace('"cat"', "cat", 1))
    with pytest.raises(realplan.InputError, match="begins no event"):
        read_run(tmp_path)


def test_rollouts_are_read_a_line_at_a_time(writer, tmp_path):
    def learn():
        assert realplan.profile(from_run=tmp_path, out=tmp_path / "profile.json").observed.lengths.mean == 79

    take_steps(writer, tmp_path, [1])
    learn()
    line = {"step": 1, "prompt_tokens": 9, "response": "words " * 2000, "response_tokens": 70}
    tiny.write_lines(tmp_path / "rollouts.jsonl", [line] * 2000)
    assert peak_bytes(learn) < 10 * MIB


def test_a_released_folder_is_read_from_its_trace(tmp_path):
    folder = Path(__file__).parents[1] / "formats" / "v1" / "run"
    first, second = tiny.read_lines(folder / "metrics.jsonl")
    measured = read_run(folder)
    assert (measured.first_step, measured.step_s) == (first["step"], second["timing_s/step"])
    assert measured.calls_s["actor_train"] == pytest.approx(second["timing_s/update_actor"], rel=1e-3)
    assert realplan.profile(from_run=folder, out=tmp_path / "profile.json").observed


@pytest.mark.slow
def test_every_reader_takes_a_real_run_while_it_is_going(inputs, train, tmp_path):
    folder, seen = tmp_path / "run", []

    def look(metrics):
        if metrics["step"]:
            assert realplan.profile(from_run=folder, out=tmp_path / "profile.json").observed
            seen.append((read_run(folder).steps, len(slices(folder))))
        if metrics["step"] == 1:
            assert realplan.diagnose(folder).to_dict()["steps"] == 1

    validation = {"data": str(inputs / "prompts.jsonl"), "before_training": True}
    job = tiny.job(inputs, validation=validation)
    train(job, {"default": {"devices": 0}}, steps=2, resume=folder, on_step=look)
    assert [steps for steps, _ in seen] == [1, 2]
    assert 0 < seen[0][1] < seen[1][1]
