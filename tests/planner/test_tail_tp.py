"""A tail with a TP of its own: what is refused, where its weights come from, and its price."""

import random
from dataclasses import replace

import numpy as np
import pytest

import realplan
from realplan.planner.cost.calls.rollouts import steady_state_of
from realplan.planner.cost.calls.tail import narrowed, split_of
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.overhead import COMMUNICATOR_BYTES, nccl_bytes
from realplan.planner.program.checker import check_program
from realplan.planner.program.instructions import Free, Offload, Run, StartReallocation
from realplan.planner.program.lowering import lower
from realplan.planner.program.pipeline.deadlock import ProgramError
from realplan.planner.program.validation import validation_of
from realplan.planner.program.weight_state import WeightState
from realplan.planner.spec.call_entry import PARTS, CallEntry, Tail
from realplan.planner.spec.fusion_rules import placements_of
from realplan.planner.spec.layout import Layout
from realplan.planner.units import GIB
from tests.planner.program.test_checker import passes, random_layout, random_order
from tests.planner.spec import samples

JOB = {
    "algorithm": {"name": "grpo", "kl_coef": 0},
    "models": {"actor": "qwen2.5-7b", "reward": "rewards.py:score"},
    "cluster": {"device": "h100", "devices_per_node": 8},
    "batch": {"prompts": 256, "samples_per_prompt": 16},
    "lengths": {"prompt": 128, "response": {"median": 800, "p99": 12_000, "max": 28_000}},
}
TAIL = {"samples": 256, "devices": "0-7", "tp": 4}
CALLS = {"actor_train": {"devices": "0-7", "tp": 2, "pp": 2}, "actor_generate": {"devices": "0-7"}}


@pytest.fixture(scope="module")
def whole():
    return realplan.load_plan({"job": JOB, "calls": CALLS})


@pytest.fixture(scope="module")
def widened(whole):
    return whole.with_call("actor_generate", tail=TAIL)


def runs_of(plan):
    return {event.instruction.label: event for event in plan.predict().timeline if isinstance(event.instruction, Run)}


def tensors_of(plan, label):
    return plan.predict().run_peaks[runs_of(plan)[label].instruction].tensors


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tail": TAIL | {"tp": 8}}, r"28 .*heads.*; tail.tp can be 1, 2, 4"),
        ({"tail": TAIL | {"tp": 0}}, "tail.tp"),
        ({"tail": TAIL | {"devices": "0-5"}}, "tail.tp 4 does not divide the 6 devices"),
        ({"tail": TAIL, "devices": "0-3"}, "among the call's devices 0-3"),
        ({"tail": TAIL, "tp": 4}, "but not all.*unless tail.tp differs from its tp 4"),
        ({"tail": TAIL, "pp": 2}, "needs pp 1"),
        ({"tail": TAIL | {"tp": 1}, "tp": 4, "kv_cache_gib": 1}, "one longest sequence at tail.tp 1, 1.51 GiB"),
    ],
)
def test_what_cannot_run_is_refused(whole, keys, message):
    with pytest.raises(realplan.InputError, match=message):
        whole.with_call("actor_generate", **keys)


def test_the_calls_own_tp_keeps_the_tail_in_place(whole):
    named, unnamed = (
        whole.with_call("actor_generate", tp=4, tail=TAIL | {"devices": "4-7", "tp": tp}) for tp in (4, None)
    )
    assert str(named.program) == str(unnamed.program)
    assert named.predict().step_s == unnamed.predict().step_s


@pytest.mark.parametrize(
    ("tp", "ep", "devices", "tail_tp", "tail_ep"),
    [(1, 8, 32, 4, 2), (1, 8, 4, 4, 1), (1, 8, 32, 8, 1), (2, 4, 8, 1, 4), (2, 4, 6, 1, 2), (1, 1, 8, 2, 1)],
)
def test_experts_are_spread_over_no_more_devices_than_before(tp, ep, devices, tail_tp, tail_ep):
    tail = Tail(samples=1, devices=range(devices), tp=tail_tp)
    assert tail.layout_after(Layout(range(32), tp, (4,), ep)) == Layout(range(devices), tail_tp, (4,), tail_ep)


def weight_moves(plan):
    kinds = (Run, StartReallocation, Free, Offload)
    steps = (item for item in plan.program.body if isinstance(item, kinds))
    return [f"{item.category} {' '.join(f'tp{copy.layout.tp}' for copy in item.copies)}" for item in steps]


def test_the_tail_is_filled_from_the_paused_copy_which_then_goes(widened):
    assert weight_moves(widened) == [
        *("StartReallocation tp2 tp1", "Run tp1", "StartReallocation tp1 tp4", "Free tp1"),
        *("Run tp4", "Free tp4", "Run tp2"),
    ]


def test_a_tail_in_the_trainers_layout_needs_no_copy(widened):
    shared = widened.with_call("actor_train", tp=4, pp=1)
    assert weight_moves(shared) == ["StartReallocation tp4 tp1", "Run tp1", "Free tp1", "Run tp4", "Run tp4"]


def test_a_model_that_is_not_trained_is_loaded_once_and_offloaded_before_its_tail():
    job = JOB | {"algorithm": "generate"}
    plan = realplan.load_plan({"job": job, "calls": {"default": {"devices": "0-7", "offload": True, "tail": TAIL}}})
    assert weight_moves(plan) == ["Run tp1", "StartReallocation tp1 tp4", "Offload tp1", "Run tp4", "Free tp4"]
    assert [load.copy.layout.tp for load in plan.program.loads] == [1]


def random_plans(algorithm, count):
    """Layouts are drawn from a few, so that a tail often has the layout of another call."""
    generator = random.Random(algorithm)
    name, _, lora = algorithm.partition(" with ")
    job = realplan.load_job(samples.job(algorithm=name), ["training.lora.rank=8"] if lora else [])
    while count:
        unpipelined = [{"devices": range(8), "tp": tp} for tp in (1, 2, 4)]
        layouts, entries = [*unpipelined, {"devices": range(4, 8), "tp": 4}, random_layout(generator)], {}
        for call in job.dataflow.calls:
            keys = generator.choice(layouts) | {"offload": [part for part in PARTS if generator.random() < 0.4]}
            if call.verb == "generate":
                tail = generator.choice(layouts)
                keys |= {"tail": {"samples": 1, "devices": tail["devices"], "tp": tail["tp"]}}
            entries[call.name] = CallEntry(**keys)
        order = random_order(job.dataflow, generator)
        try:
            yield job.dataflow, placements_of(job, entries, order), order
        except ValueError:
            continue
        count -= 1


@pytest.mark.parametrize("algorithm", ["ppo", "remax", "generate", "remax with lora"])
def test_any_such_plan_passes_the_checker_and_needs_every_instruction(algorithm):
    for index, (dataflow, placements, order) in enumerate(random_plans(algorithm, 150)):
        program = lower(dataflow, placements, order)
        check_program(program, dataflow)
        for dropped in range(len(program.body)) if index < 4 else ():
            assert not passes(replace(program, body=program.body[:dropped] + program.body[dropped + 1 :]), dataflow)


@pytest.mark.parametrize("algorithm", ["ppo", "remax", "remax with lora"])
def test_validation_finds_and_leaves_the_weights_as_a_step_does(algorithm):
    """A worker prepares only the reallocations that a step has."""
    for dataflow, placements, order in random_plans(algorithm, 100):
        program, validation, state = (
            lower(dataflow, placements, order),
            validation_of(dataflow, placements, order),
            WeightState(),
        )
        for instruction in program.prologue:
            state.apply(instruction)
        before = sorted(map(str, state.on_device))
        for instruction in validation:
            state.apply(instruction)
            assert not isinstance(instruction, StartReallocation) or instruction in program.body
            assert not isinstance(instruction, Run) or (instruction.copy, "weights") in state.on_device
        assert sorted(map(str, state.on_device)) == before


def test_the_checker_sees_a_tail_on_weights_of_the_step_before(widened):
    """Here the tail's copy is filled after its run, and kept for the next step."""
    program = widened.program
    (tail,) = (run for run in program.runs if run.resumes)
    start, wait, _, free = (item for item in program.body if tail.copy in item.copies)
    body = [item for item in program.body if item not in (start, wait, free)]
    paused = Free(start.source)
    body.remove(paused)
    body[body.index(tail) + 1 : body.index(tail) + 1] = [free, start, wait, paused]
    late = replace(program, prologue=(*program.prologue, *program.body[:2], start, wait, paused), body=tuple(body))
    with pytest.raises(ProgramError, match=r"tp4 pp1\] is at version 0, and the run needs 1"):
        check_program(late, widened.job.dataflow)


def test_each_part_takes_as_long_as_in_a_plan_of_its_tp(whole):
    """Two plans that swap their TPs do, between them, all that the two whole calls do, and prefill the tail twice."""
    narrow, wide = (whole.with_call("actor_generate", tp=tp) for tp in (1, 4))
    swapped = narrow.with_call("actor_generate", tail=TAIL), wide.with_call("actor_generate", tail=TAIL | {"tp": 1})
    whole_s, swapped_s = (
        [plan.predict().calls["actor_generate"].time_s for plan in plans] for plans in ((narrow, wide), swapped)
    )
    assert sum(whole_s) < sum(swapped_s) < 1.03 * sum(whole_s)
    assert swapped_s[0] < min(whole_s) < max(whole_s) < swapped_s[1]


@pytest.mark.parametrize(
    "changes",
    [{"training": {"partial_rollout_tokens": 8000}}, {"algorithm": JOB["algorithm"] | {"dynamic_sampling": True}}],
    ids=["partial rollouts", "dynamic sampling"],
)
def test_a_buffers_round_pauses_where_a_drawn_one_does(changes):
    job, rng = realplan.load_job(JOB | changes), np.random.default_rng(0)
    costs, most = CostModel(job), job.training.partial_rollout_tokens or 28_000
    state = steady_state_of(job)
    started = round(16 * (state.groups_started if job.training.partial_rollout_tokens else state.groups_in_flight))
    lengths = np.minimum(rng.lognormal(np.log(800), np.log(12_000 / 800) / 2.3263, (50, started)), 28_000)
    # In the steady state, a round runs every segment of as many responses as it starts.
    segments = np.sort(np.hstack([np.clip(lengths - start, 0, most) for start in range(0, 28_000, most)]))
    split = split_of(costs, job.dataflow.generator, 800)
    assert split.steps_before.sum() == pytest.approx(segments[:, -801].mean(), rel=0.3)
    assert split.tails


def test_partial_rollouts_that_end_together_leave_no_tail():
    """One response in five is longer than 2,000 tokens."""
    job = JOB | {"training": {"partial_rollout_tokens": 2000}}
    plan = realplan.load_plan({"job": job, "calls": CALLS | {"default": {"devices": "0-7"}}})
    tail = runs_of(plan.with_call("actor_generate", tail=TAIL))["actor_generate (tail)"]
    assert tail.end_s == tail.start_s


def test_beside_a_buffers_tail_only_groups_that_are_certain_are_inferred():
    job, rng = (
        realplan.load_job(JOB | {"algorithm": {"name": "grpo", "dynamic_sampling": True}}),
        np.random.default_rng(0),
    )
    costs, certain = CostModel(job), []
    groups = round(steady_state_of(job).groups_in_flight)
    for _ in range(100):
        goes_on = (rng.permutation(16 * groups) < 256).reshape(groups, 16).any(axis=1)
        is_kept = ~goes_on & (rng.random(groups) < 0.6)
        certain.append(16 * np.sum(is_kept & (np.cumsum(goes_on | is_kept) <= 256)))
    _, early = narrowed(costs, job.dataflow["reference_infer"], "finished", Tail(**TAIL))
    assert early.sequences == pytest.approx(np.mean(certain), rel=0.03)


def test_the_reallocation_lies_between_the_two_runs(whole, widened):
    runs = runs_of(widened)
    added_s = widened.predict().reallocation_s - whole.predict().reallocation_s
    assert 0 < added_s < runs["actor_generate (tail)"].start_s - runs["actor_generate (finished)"].end_s


def test_the_tail_holds_its_own_weights_and_no_more_cache_than_its_samples_fill(whole):
    plan = whole.with_call("actor_generate", tail=TAIL | {"samples": 8}, kv_cache_gib=30)
    paused, tail = (tensors_of(plan, f"actor_generate ({part})") for part in ("finished", "tail"))
    weights_bytes = 2 * plan.predict().models["actor"].parameters
    assert paused["actor weights"] - tail["actor weights"] == pytest.approx(weights_bytes * 3 / 4, rel=0.01)
    # Each of two replicas has four sequences, and each of its devices one of the four KV heads in 28 layers.
    cache_bytes = 4 * 28_128 * 28 * 2 * 128 * 2
    assert cache_bytes < tail["KV cache and activations"] < cache_bytes + 0.6 * GIB < 30 * GIB
    assert paused["KV cache and activations"] > 30 * GIB


def test_the_open_kv_budget_fits_beside_a_narrower_tails_larger_weights(whole):
    plan = whole.with_call("actor_generate", tp=4, tail={"samples": 2048, "devices": 0, "tp": 1})
    assert plan.predict().leaves_margin
    fuller = plan.with_call("actor_generate", kv_cache_gib=1.25 * plan.calls["actor_generate"].options.kv_cache_gib)
    assert not fuller.predict().leaves_margin
    assert fuller.predict().peak.instruction.resumes


def test_the_tails_tp_groups_have_communicators(whole):
    def kept_bytes(tp):
        plan = whole.with_call("actor_generate", tail=TAIL | {"devices": "4-7", "tp": tp})
        return nccl_bytes(CostModel(plan.job), [plan.program])

    assert list(kept_bytes(4) - kept_bytes(None)) == [0] * 4 + [COMMUNICATOR_BYTES] * 4


def test_a_saved_plan_keeps_the_tails_tp(widened, tmp_path):
    widened.save(tmp_path / "plan.yaml")
    again = realplan.load_plan(tmp_path / "plan.yaml")
    assert again.calls["actor_generate"].tail == Tail(**TAIL)
    assert again.predict().step_s == pytest.approx(widened.predict().step_s, rel=1e-9)
