"""What each device is sent of a step, with no worker."""

import pickle
import random
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import realplan
from realplan.planner.cost.model import CostModel
from realplan.planner.program.instructions import Move, Run, Score
from realplan.planner.program.pipeline.fused_schedule import FusedSchedule
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.layout import Layout
from realplan.planner.units import MIB
from realplan.runtime.control.addressing import addressed
from realplan.runtime.control.binding import Binder
from realplan.runtime.control.rollout_buffer import RolloutBuffer
from realplan.runtime.phase_record import PhaseRecord
from realplan.runtime.protocol import BoundInstruction, Phase
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.batch import Generated
from realplan.runtime.samples.sample import FILLER, NoiseKey, Sample, VersionSpan

SEARCHED = Path(__file__).parents[2] / "plans" / "searched"
STEP = Phase("body", 700)
SMALL = {
    "models": {"actor": "llama-3-8b", "reward": "rewards.py:score"},
    "cluster": {"device": "h100", "devices_per_node": 8},
    "batch": {"prompts": 7, "samples_per_prompt": 3, "minibatches": 2},
    "lengths": {"prompt": 64, "response": 64},
}
APART = {"default": {"devices": "2-7", "pp": 2}, "actor_generate": {"devices": "0-7", "tp": 2}}
WITH_A_TAIL = APART | {"actor_generate": {"devices": "0-7", "tp": 2, "tail": {"samples": 5, "devices": "0-1"}}}

COUNTS = st.integers(0, 2**40)
SAMPLES = st.just(FILLER) | st.builds(
    Sample,
    *[COUNTS] * 6,
    st.builds(NoiseKey, st.integers(-5, 5), COUNTS),
    st.sampled_from([(), (range(1, 3), range(7, 9))]),
    st.sampled_from([(), (VersionSpan(0, 3), VersionSpan(5, 4))]),
    st.booleans(),
)


def bound_step(plan):
    """Bind a step's instructions to responses of random lengths."""
    job, generator = plan.job, random.Random(0)
    rows = [(row, generator.randint(1, job.lengths.prompt.max), ()) for row in range(20_000)]
    batch = RolloutBuffer(job, rows, []).take(STEP, version=699)
    for run in (run for run in plan.program.runs if run.call.verb == "generate" and not run.resumes):
        key, ids = run.call.tokens.name, [sample.id for sample in batch.samples[run.call.tokens.name]]
        batch.generated[key] = {id_: Generated("", "", generator.randint(1, job.lengths.response.max)) for id_ in ids}
        if run.tail:
            batch.paused[key] = {id_: generator.randint(0, 1) for id_ in generator.sample(ids, run.tail.samples)}
    binder, record = Binder(CostModel(job), plan.program.body, verifies=False), PhaseRecord(STEP, batch)
    return [binder.bind(instruction, record) for instruction in plan.program.body]


def as_received(bound):
    received = [(device, pickle.loads(pickle.dumps(part))) for devices, part in addressed(bound) for device in devices]
    assert sorted(device for device, _ in received) == sorted(bound.instruction.devices)
    assert all((part.instruction, part.phase) == (bound.instruction, STEP) for _, part in received)
    return dict(received)


@pytest.fixture(
    scope="module", params=[("ppo", APART), ("remax", APART), ("grpo", WITH_A_TAIL)], ids=lambda case: case[0]
)
def step(request):
    algorithm, calls = request.param
    return bound_step(realplan.load_plan({"job": SMALL | {"algorithm": algorithm}, "calls": calls}))


@given(st.lists(st.lists(st.lists(st.lists(SAMPLES, max_size=3), max_size=3), min_size=2, max_size=2), max_size=2))
def test_an_assignment_arrives_as_it_was(minibatches):
    arrived = pickle.loads(pickle.dumps(Assignment(minibatches)))
    assert repr(arrived) == repr(Assignment(minibatches))


def test_a_trainer_gets_all_samples_and_other_calls_their_replicas(step):
    for bound in (bound for bound in step if isinstance(bound.instruction, Run | Score)):
        item = bound.instruction
        whole = bound.assignments[item.label]
        for device, part in as_received(bound).items():
            got, replica = part.assignments[item.label], item.layout.position(device).replica
            assert got.sample_count == len(whole.everyone())
            if item.call.verb == "train":
                assert got == whole
                continue
            assert got.minibatches[0][replica] == whole.minibatches[0][replica]
            assert not any(got.samples(other) for other in range(item.layout.dp) if other != replica)
            with pytest.raises(LookupError):
                got.everyone()


def test_each_device_is_sent_its_samples_by_their_holders_in_the_order_that_it_expects(step):
    for bound in (bound for bound in step if isinstance(bound.instruction, Move)):
        move, parts = bound.instruction, as_received(bound)
        made, needed = (bound.assignments[label] for label in move.labels)
        holders = {
            s.id: move.source.leader(replica) for replica in range(move.source.dp) for s in made.samples(replica)
        }
        sends = {device: part.route.sends() for device, part in parts.items()}
        used = Counter()
        for device, part in parts.items():
            replica = move.target.position(device).replica if device in move.target.mesh else None
            expected = {
                (sample.id, sample.slot, tuple(map(sample.values_of, move.keys)), source, holders[source])
                for sample in ([] if replica is None else needed.samples(replica))
                if (source := sample.group if move.fan_out > 1 else sample.id) in holders
            }
            arrivals = [
                (*arriving, sent.id, holder)
                for holder, items in part.route.receives().items()
                for arriving, sent in zip(items, sends[holder][replica], strict=True)
            ]
            assert sorted(arrivals) == sorted(expected)
            used.update((holder, replica) for holder in part.route.receives())
        assert used.keys() == {(device, replica) for device in sends for replica in sends[device]} != set()


@pytest.mark.parametrize(("mesh", "reporters"), [(range(8, 24), range(8, 24)), (range(8, 72), [8, 24, 40, 56])])
def test_on_a_large_mesh_one_device_of_each_lane_reports_fused_tasks(mesh, reporters):
    run = Run(Call("actor_train", "actor", "train", 0), Layout(mesh, 2, (1, 1, 1, 1)))
    bound = BoundInstruction(run, STEP, {}, schedules=(FusedSchedule((), ((),) * 4),))
    assert [device for device in mesh if bound.wants_tasks_of(device)] == list(reporters)


def test_a_step_of_8192_samples_on_128_devices_is_sent_in_under_25_mib():
    plan = realplan.load_plan(SEARCHED / "ppo-70b-128.yaml", ["batch.prompts=8192"])
    versions = [version for bound in bound_step(plan) for version in addressed(bound)]
    assert 5 * MIB < sum(len(devices) * len(pickle.dumps(part)) for devices, part in versions) < 25 * MIB
