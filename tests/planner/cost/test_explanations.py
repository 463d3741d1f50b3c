"""The critical path, the split of a call's time and a device's holdings, against cases worked by hand."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import realplan
from realplan.planner.plan import view_of
from realplan.planner.report.analysis.critical_path import critical_path
from realplan.planner.report.analysis.spans import InstructionSpan
from tests.planner.spec import samples

SEARCHED = sorted((Path(__file__).parents[3] / "plans/searched").glob("*.yaml"))


def spans(*items):
    return [
        InstructionSpan(name, tuple(range(lane, lane + 1) for lane in lanes), 0, time_s)
        for name, lanes, time_s in items
    ]


def mean_step_s(body, steps=240):
    """By playing many steps. Half of them are a multiple of every period that five lanes can have."""
    free_s, ends_s = {}, []
    for _ in range(steps):
        for span in body:
            start_s = max(free_s.get(lane, 0) for lane in span.lanes)
            free_s |= dict.fromkeys(span.lanes, start_s + span.time_s)
        ends_s.append(max(free_s.values()))
    return (ends_s[-1] - ends_s[steps // 2 - 1]) / (steps // 2)


def test_the_critical_path_takes_the_slower_branch():
    body = spans(("generate", (0, 1), 5), ("quick", (0,), 1), ("slow", (1,), 3), ("train", (0, 1), 2))
    path = critical_path(body, 10)
    assert ([span.instruction for span in path.spans], path.steps) == (["generate", "slow", "train"], 1)


@given(
    st.lists(st.tuples(st.sets(st.integers(0, 4), min_size=1, max_size=2), st.integers(1, 5)), min_size=1, max_size=8)
)
def test_a_critical_path_lasts_whole_steps(items):
    body = spans(*((index, sorted(lanes), time_s) for index, (lanes, time_s) in enumerate(items)))
    step_s = mean_step_s(body)
    path = critical_path(body, step_s)
    assert sum(span.time_s for span in path.spans) == pytest.approx(path.steps * step_s)
    for before, after in zip(path.spans, [*path.spans[1:], path.spans[0]], strict=True):
        assert set(before.lanes) & set(after.lanes)


@pytest.mark.parametrize("path", SEARCHED, ids=lambda path: path.stem)
def test_the_accounts_agree_with_the_prediction(path):
    plan = realplan.load_plan(path)
    view, prediction = view_of(plan), plan.predict()
    critical = view.critical_path
    assert sum(span.time_s for span in critical.spans) == pytest.approx(critical.steps * prediction.step_s, rel=0.01)
    busy_s = np.zeros(plan.job.cluster.devices)
    for instruction, start_s, end_s in {(e.instruction, e.start_s, e.end_s) for e in prediction.timeline}:
        busy_s[list(instruction.devices)] += end_s - start_s
    assert view.device_time["idle"] == pytest.approx(1 - busy_s.mean() / prediction.step_s, abs=1e-6)
    assert sum(each.end_s - each.start_s for each in view.holdings) == pytest.approx(prediction.step_s, rel=0.02)
    assert max(sum(each.size_bytes.values()) for each in view.holdings) == pytest.approx(prediction.peak.total_bytes)


def breakdown(name, entry, **changes):
    job = samples.job(models={"actor": "llama-3-8b"}, **changes)
    return view_of(realplan.load_plan(samples.plan({name: entry}, job=job))).breakdowns[name]


def test_one_device_with_equal_lengths_only_computes():
    for name in ("actor_generate", "reference_infer", "actor_train"):
        assert breakdown(name, {"devices": 0}).shares["compute"] == pytest.approx(1)


def test_bubbles_are_those_of_the_textbook():
    """Four equal stages and 8 micro-batches idle for 3 of 11 turns. A critic's ends cost next to nothing."""
    shares = breakdown("critic_infer", {"devices": "0-3", "pp": 4, "micro_batch_sequences": 8}).shares
    assert shares["bubbles"] / (shares["bubbles"] + shares["compute"]) == pytest.approx(3 / 11, abs=0.005)


def test_communication_is_what_a_slower_link_adds_to():
    def times_s(gbyte_s):
        cluster = {"device": "h100", "devices_per_node": 8, "intra_node_gbyte_s": gbyte_s}
        calls = {"reference_infer": {"devices": "0-7", "tp": 8, "micro_batch_tokens": 8192}}
        records = realplan.load_plan(samples.plan(calls, job=samples.job(cluster=cluster))).to_records()
        return next(record for record in records if record["call"] == "reference_infer")

    slow, fast = times_s(10), times_s(100)
    assert slow["compute_s"] == pytest.approx(fast["compute_s"])
    assert slow["communication_s"] - fast["communication_s"] == pytest.approx(slow["time_s"] - fast["time_s"])
    assert slow["communication_s"] > 5 * fast["communication_s"] > 0


def test_a_replica_without_a_sequence_waits():
    assert breakdown("reference_infer", {"devices": "0-7"}, batch={"prompts": 6}).shares["tail"] == pytest.approx(2 / 8)


def test_the_tail_is_what_equal_responses_would_save():
    def plan(response):
        job = samples.job(lengths={"prompt": 128, "response": response})
        return realplan.load_plan(samples.plan({"actor_generate": {"devices": "0-7", "kv_cache_gib": 20}}, job=job))

    uneven, even = (plan(response).to_records()[0] for response in ({"mean": 256, "max": 4096}, 256))
    assert uneven["tail_s"] == pytest.approx(uneven["time_s"] - even["time_s"])
    assert uneven["tail_s"] > even["time_s"]


def test_what_is_given_up_for_memory():
    assert breakdown("actor_train", {"devices": "0-7", "recompute": "none"}).for_memory == 0
    assert 0.15 < breakdown("critic_train", {"devices": 0, "recompute": "full"}).for_memory < 0.26
    assert breakdown("actor_generate", {"devices": "0-7", "kv_cache_gib": 0.07}).for_memory > 0.5


def test_a_device_holds_what_is_on_it_and_not_what_is_offloaded():
    calls = {"reference_infer": {"devices": "0-7", "offload": True}, "reward_infer": {"devices": "4-7"}}
    plan = realplan.load_plan(samples.plan(calls))
    records, times = plan.to_records("memory"), plan.predict().calls

    def held(call):
        now_s = times[call].start_s + times[call].time_s / 2
        return {each["holder"]: each["memory_gib"] for each in records if each["start_s"] <= now_s < each["end_s"]}

    assert {record["device"] for record in records} == {4}
    assert held("reference_infer")["reference weights"] == pytest.approx(2 * 596_049_920 / 2**30)
    assert "reference weights" not in held("actor_train")
    assert sum(held("reward_infer").values()) == pytest.approx(times["reward_infer"].peak_memory_gib)
