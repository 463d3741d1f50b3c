"""When a run searches again and when it switches, on steps that are made up here. No worker starts."""

import logging
from dataclasses import replace

import pytest

import realplan
from realplan.planner.cost.model import CostModel
from realplan.planner.units import GIB
from realplan.runtime.replanning import replanner as adapting
from realplan.runtime.replanning.drift import DriftDetector, StepMeasurement, TypicalStep
from realplan.runtime.replanning.policy import ReplanningPolicy, StepEstimates, weigh
from realplan.runtime.replanning.replanner import AvailableMemory, Replanner
from realplan.runtime.replanning.subprocess_search import SearchRequest, answer, search_in_subprocess
from realplan.runtime.replanning.switch_cost import host_shortage, leftover_gib, state_transfer_s

JOB = {
    "algorithm": {"name": "grpo", "kl_coef": 0},
    "models": {"actor": "llama-3-8b", "reward": "rewards.py:score"},
    "cluster": {"device": "h100", "devices_per_node": 8},
    "batch": {"prompts": 64, "samples_per_prompt": 4},
    "lengths": {"prompt": 100, "response": {"mean": 200, "max": 2048}},
}
# Small micro-batches leave room for the communicators of an earlier plan.
HALF, WHOLE = ({"default": {"devices": devices, "tp": 2, "micro_batch_tokens": 4296}} for devices in ("0-3", "0-7"))
ROOM = AvailableMemory([1000 * GIB] * 8, [80 * GIB] * 8)
# Llama 3 8B's 8.03 billion parameters at 12 bytes.
STATE_GIB = 89.7


def plan_of(calls, **cluster):
    return realplan.load_plan({"job": JOB | {"cluster": JOB["cluster"] | cluster}, "calls": calls})


@pytest.mark.parametrize(
    ("prospect", "switches", "words"),
    [
        (StepEstimates(100, 80, 10, 60), True, "gains 200.0 s in the 10 steps left, for a move of about 60.0 s"),
        (StepEstimates(100, 80, 9, 60), True, "gains 180.0 s"),
        (
            StepEstimates(100, 80, 8, 60),
            False,
            "gains 160.0 s in the 8 steps left, and that is not 3 times the move's 60.0 s",
        ),
        (StepEstimates(100, 91, 10_000, 1), False, "gains less than 10%"),
        (StepEstimates(100, 100, 10_000, 0), False, "no faster plan"),
    ],
)
def test_a_gain_has_to_be_clear_and_to_pay_for_the_move_three_times(prospect, switches, words):
    verdict = weigh(prospect, ReplanningPolicy())
    assert verdict.switches == switches
    assert words in verdict.reason


def test_a_search_for_a_run_keeps_the_engine_that_its_plan_generates_with(monkeypatch):
    plan = plan_of(WHOLE | {"actor_generate": {"devices": "0-7", "engine": "vllm"}})
    monkeypatch.setattr(adapting, "search_in_subprocess", lambda request, _: answer(replace(request, present_s=1e6)))
    found = Replanner(plan, ReplanningPolicy(proposals=100), range(1, 100))._search(plan, 100, lambda: False)
    assert found is not plan
    assert (found.calls["actor_generate"].layout.engine, found.job) == ("vllm", plan.job)


def steps_of_drift(figures):
    """Each step is its time, its two calls' times, and its responses' length."""
    watch, found = (
        DriftDetector(TypicalStep(10, {"a": 5, "b": 0.5}, {"response": 100}), ReplanningPolicy(), 0, warm_up_steps=1),
        {},
    )
    for step, (step_s, a_s, b_s, tokens) in enumerate(figures, start=1):
        watch.see(StepMeasurement(step, step_s, {"a": a_s, "b": b_s}, {"response": [tokens - 1, tokens + 1]}))
        if drift := watch.drift():
            found[step] = drift.description
            watch.settle(drift)
            watch.start_afresh(step)
    return found


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        ([(11.9, 5.9, 0.5, 119)] * 50, {}),
        ([(30, 5, 0.5, 300)] * 4 + [(10, 5, 0.5, 100)] * 9, {}),
        ([(30, 5, 0.5, 300), (3, 5, 0.5, 30)] * 25, {}),
        ([(10, 5, 1.4, 100)] * 50, {}),
        ([(30, 15, 0.5, 300)] * 50, {5: "responses average 300.0 tokens, not 100.0"}),
        ([(10, 5, 0.5, 100)] * 9 + [(8, 5, 0.5, 100)] * 50, {13: "a step takes 8 s, not 10.0 s"}),
        ([(10, 3, 0.5, 100)] * 50, {5: "a takes 3 s, not 5 s"}),
    ],
    ids=["small", "brief", "noise", "a minor call", "lengths", "faster steps", "one call"],
)
def test_only_a_lasting_drift_counts_and_only_once(figures, expected):
    assert steps_of_drift(figures) == expected


def test_times_that_keep_swinging_are_heeded_ever_more_rarely_but_growing_lengths_always():
    assert len(steps_of_drift(([(30, 5, 0.5, 100)] * 8 + [(10, 5, 0.5, 100)] * 8) * 64)) <= 8
    doubling = [(10, 5, 0.5, 200 * 2**stage) for stage in range(8) for _ in range(8)]
    assert list(steps_of_drift(doubling)) == [5, 12, 20, 28, 36, 44, 52, 60]


def test_the_move_is_priced_and_needs_room_on_the_node_that_has_the_state():
    old, new = (plan_of({"default": {"devices": mesh, "tp": 2}}, nodes=2) for mesh in ("8-15", "0-15"))
    assert host_shortage(old, new, [1 * GIB] * 8 + [91 * GIB] * 8) is None
    assert f"needs {STATE_GIB} GiB of host memory, and node 1 has 89.0" in host_shortage(old, new, [89 * GIB] * 16)
    small = plan_of(WHOLE, host_memory_gib=80)
    assert "on one node, which has 80.0 GiB" in host_shortage(small, small, ROOM.free_host_bytes)
    # Each of 8 devices takes its eighth to the host and back, and then sends it between nodes.
    network = CostModel(old.job).network
    expected_s = STATE_GIB * GIB / 8 * (2 / network.host.byte_s + 1 / network.inter_node.byte_s)
    assert state_transfer_s(old, new) == pytest.approx(expected_s, rel=0.01)


def test_the_old_plans_offloading_buffers_make_room_for_the_new_ones():
    resident, offloaded = (plan_of({"default": {"devices": "0-7", "tp": 2, "offload": own}}) for own in (False, True))
    assert host_shortage(resident, offloaded, [(STATE_GIB + 1) * GIB] * 8)
    assert host_shortage(offloaded, offloaded, [(STATE_GIB + 1) * GIB] * 8) is None


def test_communicators_are_left_over_once_for_each_layout():
    """Training has three groups, at a quarter of a GiB each, and generation shares one of them."""
    histories = ([], [HALF], [HALF, HALF], [HALF, WHOLE])
    assert [leftover_gib(map(plan_of, calls)) for calls in histories] == [0, 0.75, 0.75, 1.5]
    pausing = plan_of(HALF).with_call("actor_generate", tail={"samples": 4, "devices": "0-1"})
    assert leftover_gib([pausing]) == 1, "its replicas count their samples in a group of their own"


@pytest.fixture
def walk(monkeypatch, caplog):
    """Runs an adapter over made-up steps. The search proposes these calls in turn, and then the last again."""
    caplog.set_level(logging.INFO)

    def run(step_s_of, proposals, steps=200, room=ROOM, plan=None, metrics_of=lambda step: {}):
        plan, questions, switches = plan or plan_of(HALF), [], {}

        def search(question, must_stop):
            questions.append(question)
            found = plan_of(proposals[min(len(questions), len(proposals)) - 1])
            return {name: own.to_entry() for name, own in found.calls.items()}, found.order

        monkeypatch.setattr(adapting, "search_in_subprocess", search)
        adapter = Replanner(plan, ReplanningPolicy(), range(1, steps + 1))
        adapter.see_loading(20)
        for step in range(1, steps + 1):
            step_s = step_s_of(step, plan.program.device_count)
            calls_s = {"actor_generate": step_s / 4, "actor_train": step_s * 3 / 4}
            adapter.see(StepMeasurement(step, step_s, calls_s, {"prompt": [100], "response": [900, 1100]}))
            adapter.see_metrics({"step": step} | metrics_of(step))
            if adapter.has_cause(step) and (switch := adapter.reconsider(step, room, lambda: False)):
                plan = switch.plan
                switches[step] = plan
        return switches, questions

    return run


def test_one_drift_takes_one_search_with_what_was_seen(walk, caplog):
    switches, (question,) = walk(lambda step, devices: 400 / devices, [WHOLE])
    assert [(step, plan.program.device_count) for step, plan in switches.items()] == [(5, 8)]
    assert (question.present_s, question.steps_left) == (pytest.approx(100, rel=0.01), 195)
    assert question.profile.observed.lengths.response.moment(1) == pytest.approx(1000, rel=0.01)
    assert question.job.cluster.memory_gib == switches[5].predict().memory_limit_gib - 0.75
    assert len(caplog.messages) == 3
    assert caplog.messages[0] == "After step 5, responses average 1,000.0 tokens, not 200.0."
    assert caplog.messages[2] == "Under the new plan a step takes 50.0 s, against 100.0 s before."


def test_a_search_is_told_the_recent_turns_and_waits(walk):
    plan = realplan.load_plan({"job": JOB | {"environment": "game.py:Game"}, "calls": HALF})
    metrics = {"turns/mean": 5, "observation_length/mean": 100, "timing_s/turn/mean": 2}
    metrics |= {"timing_s/wait/mean": 10, "timing_s/wait/max": 20}
    _, (question,) = walk(lambda step, devices: 100, [HALF], plan=plan, metrics_of=lambda step: metrics)
    seen = question.profile.as_observed(question.job)
    assert (seen.lengths.turns, seen.lengths.observation, seen.environment.time_per_turn_s) == (5, 100, 2)


@pytest.mark.parametrize("drafted_tokens", [500, 0], ids=["verified", "only guessed"])
def test_a_search_is_told_the_recent_acceptance_and_kept_share(walk, drafted_tokens):
    """The job expects 0.9 of each. The first step warms up, and is not among the recent ones."""
    algorithm = JOB["algorithm"] | {"dynamic_sampling": {"kept_share": 0.9}}
    job = JOB | {"algorithm": algorithm, "speculation": {"acceptance": 0.9}}
    plan = realplan.load_plan({"job": job, "calls": HALF}).with_call("actor_generate", draft_tokens=4)

    def metrics_of(step):
        drafts = {"speculation/acceptance": 0.1 if step > 1 else 1, "speculation/drafted_tokens": drafted_tokens}
        return drafts | {"rollout/kept_share": 0.25 if step > 1 else 1, "rollout/groups_started": 300}

    _, (question,) = walk(lambda step, devices: 100, [HALF], plan=plan, metrics_of=metrics_of)
    observed = question.profile.observed
    assert (observed.acceptance, observed.kept_share.measured) == pytest.approx((0.1, 0.25))
    assert question.present_s == pytest.approx(100, rel=0.01)


def test_the_steps_that_fill_the_buffer_show_no_drift(walk, caplog):
    """The longest response takes eight rounds. Then come a step to warm up, and four to measure."""
    job = JOB | {"training": {"partial_rollout_tokens": 256}}
    walk(lambda step, devices: 100, [HALF], plan=realplan.load_plan({"job": job, "calls": HALF}))
    assert caplog.messages[0].startswith("After step 13, responses average")


def test_a_plan_that_proves_slower_is_taken_back_and_not_tried_again(walk, caplog):
    """The whole machine also slows down later, which sets off another search."""
    switches, questions = walk(lambda step, devices: 25 * devices * (1 + (step > 50)), [WHOLE])
    assert [(step, plan.program.device_count) for step, plan in switches.items()] == [(5, 8), (10, 4)]
    assert len(questions) == 2
    assert "but the run has already left that plan" in caplog.messages[-1]


@pytest.mark.parametrize(
    ("proposal", "options", "words"),
    [
        (HALF, {}, "no faster plan was found"),
        (WHOLE, {"steps": 6}, "is not 3 times the move's"),
        (WHOLE, {"room": ROOM._replace(free_host_bytes=[GIB] * 8)}, f"but the move needs {STATE_GIB} GiB of host"),
        (WHOLE, {"room": ROOM._replace(gpu_bytes=[80 * GIB] * 7 + [8 * GIB])}, "and GPU 7 has 8.0"),
        ({**WHOLE, "actor_train": {"devices": "0-7", "engine": "fsdp"}}, {}, "but the new plan: calls.actor_train"),
        ({"default": {"devices": "0-7", "tp": 3}}, {}, "because the search ended early"),
    ],
    ids=["nothing better", "too late", "host memory", "a smaller GPU", "not executable", "a failure"],
)
def test_a_run_that_stays_says_why_once(walk, caplog, proposal, options, words):
    switches, questions = walk(lambda step, devices: 100, [proposal], **options)
    assert (switches, len(questions), len(caplog.messages)) == ({}, 1, 2)
    assert caplog.messages[1].startswith("Keeping the plan")
    assert words in caplog.messages[1]


def test_a_run_that_is_nearly_over_does_not_search(walk, caplog):
    assert walk(lambda step, devices: 1, [WHOLE], steps=20) == ({}, [])
    (message,) = caplog.messages
    assert message.endswith("tokens, not 200.0, but the 15.0 s that are left would not pay for a search.")


def test_a_search_that_fails_or_is_stopped_says_so():
    job = realplan.load_job(JOB)
    with pytest.raises(realplan.RunError, match="asked to stop"):
        search_in_subprocess(SearchRequest(job, None, 100, 100, ReplanningPolicy()), lambda: True)
    with pytest.raises(realplan.RunError, match="AttributeError: 'str' object"):
        search_in_subprocess(SearchRequest(job, "no profile", 100, 100, ReplanningPolicy()), lambda: False)
