"""Plans that fuse calls: what they refuse, what they lower to, and their prices against independent reckonings."""

import random
from dataclasses import replace

import numpy as np
import pytest

import realplan
from realplan.planner.cost.calls.tail import narrowed
from realplan.planner.cost.model import CostModel
from realplan.planner.program.instructions import Move, Run
from realplan.planner.program.lowering import lower
from realplan.planner.spec.call_entry import PARTS, CallEntry, Tail
from realplan.planner.spec.fusion_rules import placements_of
from tests.planner.program.test_checker import passes, random_layout, random_order
from tests.planner.spec import samples

JOB = {
    "algorithm": "ppo",
    "models": {"actor": "qwen2.5-1.5b"},
    "cluster": {"device": "h100", "devices_per_node": 8},
    "batch": {"prompts": 256, "minibatches": 8},
    "lengths": {"prompt": 512, "response": {"median": 300, "p99": 2000, "max": 4096}},
}
PIPELINE = {"devices": "0-7", "pp": 4, "micro_batch_sequences": 4, "recompute": "none"}
CALLS = {
    "default": {"devices": "0-5"},
    "actor_generate": {"devices": "0-7"},
    "actor_train": PIPELINE,
    "critic_train": PIPELINE,
}
TAIL = {"samples": 16, "devices": "6-7"}


@pytest.fixture(scope="module")
def plan():
    return realplan.load_plan({"job": JOB, "calls": CALLS})


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("actor_generate", {"tail": 16}, "tail: expected keys and values"),
        ("actor_generate", {"tail": {"samples": 16}}, "tail.devices: is missing"),
        ("actor_generate", {"tail": TAIL | {"samples": 256}}, "below the 256 samples"),
        ("actor_generate", {"tail": TAIL | {"devices": "0-7"}}, "some, but not all"),
        ("actor_generate", {"tail": TAIL | {"devices": "5-6"}, "tp": 2}, "whole replicas, such as 0-1"),
        ("actor_generate", {"tail": TAIL, "pp": 2}, "needs pp 1"),
        ("actor_generate", {"tail": TAIL, "engine": "vllm"}, "engine vllm does not run with a tail"),
        ("actor_train", {"tail": TAIL}, "does not apply to a call that trains"),
        ("reward_infer", {"fuse_with": "actor_train"}, "does not apply to a call that infers"),
        ("critic_train", {"fuse_with": True}, "expected the name of a call"),
        ("critic_train", {"fuse_with": "critic_train"}, "this job has actor_train"),
        ("critic_train", {"fuse_with": "actor_train", "devices": "0-3"}, "the same devices"),
        ("critic_train", {"fuse_with": "actor_train", "pp": 1}, "two pipelines"),
        ("critic_train", {"fuse_with": "actor_train", "pp": 2, "tp": 4}, "divide the 2 devices"),
        ("critic_train", {"fuse_with": "actor_train", "fused_memory_factor": 0.5}, "greater than or equal to 1"),
        ("critic_train", {"fused_memory_factor": 2}, "only beside fuse_with"),
    ],
)
def test_what_cannot_be_fused_is_refused(plan, name, keys, message):
    with pytest.raises(realplan.InputError, match=message):
        plan.with_call(name, **keys)


def test_a_pair_is_named_once_and_a_stale_batch_has_no_tail(plan):
    with pytest.raises(realplan.InputError, match="only one of the two names"):
        plan.with_call("critic_train", fuse_with="actor_train").with_call("actor_train", fuse_with="critic_train")
    with pytest.raises(realplan.InputError, match="remove tail"):
        realplan.load_plan({"job": JOB, "calls": CALLS}, ["training.staleness=1"]).with_call(
            "actor_generate", tail=TAIL
        )


def test_the_default_entry_fuses_the_trainer_that_it_does_not_name():
    default = PIPELINE | {"fuse_with": "actor_train", "fused_memory_factor": 1.5}
    calls = realplan.load_plan({"job": JOB, "calls": {"default": default}}).calls
    assert {name: own.fuse_with for name, own in calls.items() if own.fuse_with} == {"critic_train": "actor_train"}


def random_fused_programs(algorithm, count):
    generator = random.Random(algorithm)
    jobs = [
        realplan.load_job(samples.job(algorithm=algorithm), own) for own in ([], ["models.reward=rewards.py:score"])
    ]
    while count:
        job, layouts, entries = generator.choice(jobs), [random_layout(generator) for _ in range(3)], {}
        trainers = {"devices": range(8), "pp": generator.choice([2, 4])}
        for call in job.dataflow.calls:
            keys = generator.choice([*layouts, trainers]) | {"offload": [p for p in PARTS if generator.random() < 0.4]}
            if call.verb == "generate":
                first = generator.randrange(7)
                keys |= {
                    "devices": range(8),
                    "tp": 1,
                    "pp": 1,
                    "tail": {"samples": 1, "devices": range(first, first + 2)},
                }
            elif call.verb == "train" and algorithm == "ppo":
                keys |= trainers | {"tp": 1, "fuse_with": call.model == "critic" and "actor_train"}
            entries[call.name] = CallEntry(**keys)
        order = random_order(job.dataflow, generator)
        try:
            placements = placements_of(job, entries, order)
        except ValueError:
            continue
        count -= 1
        yield lower(job.dataflow, placements, order), job.dataflow


@pytest.mark.parametrize("algorithm", ["ppo", "remax", "generate"])
def test_any_fused_plan_passes_the_checker_and_needs_every_instruction(algorithm):
    for index, (program, dataflow) in enumerate(random_fused_programs(algorithm, 100)):
        assert passes(program, dataflow)
        for dropped in range(len(program.body)) if index < 4 else ():
            assert not passes(replace(program, body=program.body[:dropped] + program.body[dropped + 1 :]), dataflow)


def test_the_checker_sees_a_move_that_would_wait_for_lengths_forever(plan):
    program = plan.with_call("actor_generate", tail=TAIL).program
    body = list(program.body)
    (move,) = (
        item for item in body if isinstance(item, Move) and item.labels == ("actor_generate (finished)", "actor_train")
    )
    body.remove(move)
    body.insert(next(at for at, item in enumerate(body) if isinstance(item, Run) and item.resumes), move)
    assert passes(program, plan.job.dataflow)
    assert not passes(replace(program, body=tuple(body)), plan.job.dataflow)


def test_the_two_parts_have_the_lengths_of_a_drawn_batch(plan):
    drawn = np.sort(
        np.minimum(np.random.default_rng(0).lognormal(np.log(300), np.log(2000 / 300) / 2.3263, (2000, 256)), 4096)
    )
    for part, lengths in (("finished", drawn[:, :-16]), ("tail", drawn[:, -16:])):
        costs, call = narrowed(CostModel(plan.job), plan.job.dataflow["reward_infer"], part, Tail(**TAIL))
        assert call.sequences == lengths.shape[1]
        assert costs.job.lengths.response.moment(1) == pytest.approx(lengths.mean(), rel=0.02)


def test_inference_hides_beside_the_tail_and_generation_gains_nothing(plan):
    before, after = plan.predict(), plan.with_call("actor_generate", tail=TAIL).predict()
    events = {event.instruction.label: event for event in after.timeline if isinstance(event.instruction, Run)}
    tail, early = events["actor_generate (tail)"], events["critic_infer (finished)"]
    assert (tail.mesh, early.mesh) == (range(6, 8), range(6))
    assert tail.start_s < early.start_s < early.end_s < tail.end_s
    assert after.calls["actor_generate"].time_s > before.calls["actor_generate"].time_s
    assert after.step_s < before.step_s


def test_responses_of_one_length_leave_no_tail():
    plan = realplan.load_plan({"job": JOB, "calls": CALLS}, ["lengths.response=300"])
    timeline = plan.with_call("actor_generate", tail=TAIL).predict().timeline
    tails = [event for event in timeline if isinstance(event.instruction, Run) and event.instruction.samples == "tail"]
    assert [event.end_s - event.start_s for event in tails] == [0] * 4


def test_two_like_pipelines_by_hand():
    """With one micro-batch in two stages, each trainer idles for exactly as long as the other needs."""
    job = JOB | {"models": {"actor": samples.CONFIG | {"hidden_size": 2048, "intermediate_size": 8192}}}
    one = {"devices": "0-1", "pp": 2, "micro_batch_sequences": 32, "recompute": "full"}
    serial = realplan.load_plan({"job": job, "calls": {"default": one}})
    fused = serial.with_call("critic_train", fuse_with="actor_train")
    assert fused.predict().calls["actor_train"].time_s == pytest.approx(
        serial.predict().calls["actor_train"].time_s, rel=0.03
    )
    assert fused.calls["critic_infer"].layout.reversed, "it goes on sharing the trainer's weights"
    # Without room for both's activations, they take turns.
    cramped = fused.with_call("critic_train", fused_memory_factor=1).predict().calls["actor_train"]
    assert cramped.time_s > 1.5 * serial.predict().calls["actor_train"].time_s
    assert cramped.peak_memory_gib < fused.predict().calls["actor_train"].peak_memory_gib


def test_device_time_still_adds_up(plan):
    fused = plan.with_call("actor_generate", tail=TAIL).with_call("critic_train", fuse_with="actor_train")
    before, after = ({row["use"]: row["device_s"] for row in own.to_records("device_time")} for own in (plan, fused))
    assert sum(after.values()) == pytest.approx(8 * fused.predict().step_s)
    assert after["compute"] == pytest.approx(before["compute"], rel=0.03)
    assert after["bubbles"] < before["bubbles"]
    assert after["tail"] < before["tail"]
