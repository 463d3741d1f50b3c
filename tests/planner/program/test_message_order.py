import random
from dataclasses import replace

import pytest

from realplan.planner.program.pipeline.deadlock import ProgramError, check_fused, check_pipeline, check_ticks
from realplan.planner.program.pipeline.fused_schedule import FusedSchedule, Slot
from realplan.planner.program.pipeline.message_order import HELD_MESSAGES, cut_short, fused_ticks, held_messages
from realplan.planner.program.pipeline.schedules import Message, Task, Tick
from tests.planner.program.random_schedules import pipelines_of, random_schedule


def task(word):
    """`af0` is micro-batch 0 of call a, forward."""
    return Task(word[0], int(word[2]), {"f": "forward", "b": "backward"}[word[1]])


def lane(text):
    """`af0@3` starts at 3 s. A forward takes 1 s, and a backward 2 s."""
    starts = [(task(word), float(word[4:])) for word in text.split()]
    return tuple(Slot(own, start_s, start_s + (1 if own.direction == "forward" else 2)) for own, start_s in starts)


def two_lanes(*lanes, send_s=0.0):
    pipelines = *pipelines_of("a", 2, 2, [1], send_s=send_s), *pipelines_of("c", 2, 2, [1], backwards=True)
    return FusedSchedule(pipelines, tuple(map(lane, lanes)))


def odd_schedule(seed):
    generator = random.Random(seed)
    lanes, pp = generator.choice([(2, 2), (3, 3), (4, 4), (4, 2), (6, 2), (6, 3)])
    counts = [generator.randint(1, 6) for _ in range(1 + lanes // pp)]
    pipelines = pipelines_of("a", lanes, lanes, counts[:1], send_s=generator.choice([0.0, 0.5]))
    return random_schedule(pipelines + pipelines_of("c", lanes, pp, counts[1:], backwards=True), seed)


BY_HAND = "af0@0 cf0@1 cb0@2 ab0@4", "cf0@0 af0@1 ab0@2 cb0@4"
ODD = [odd_schedule(seed) for seed in range(60)]


def test_both_ends_post_a_message_before_the_task_during_which_it_is_due():
    schedule = two_lanes("af0@0 cf0@1 cb0@2 ab0@5", "cf0@0 af0@1.5 ab0@3 cb0@5")
    af, cb = (Message(0, 1, task(word)) for word in ("af0", "cb0"))
    cf, ab = (Message(1, 0, task(word)) for word in ("cf0", "ab0"))
    assert fused_ticks(schedule)[1] == [
        Tick((), (), task("cf0")),
        Tick(((cf,), (af,)), (af,), task("af0")),
        Tick(((cb,),), (), task("ab0")),
        Tick(((ab,),), (cf, cb), task("cb0")),
        Tick((), (ab,), None),
    ]


def test_any_valid_schedule_passes_with_few_messages_held():
    held = set()
    for schedule in ODD:
        check_fused(schedule)
        for index, ticks in enumerate(fused_ticks(schedule)):
            assert [tick.task for tick in ticks if tick.task] == [slot.task for slot in schedule.lanes[index]]
            held |= set(held_messages(ticks, index).values())
    assert max(held) == HELD_MESSAGES


def test_replicas_may_skip_their_last_micro_batches():
    for seed, schedule in enumerate(ODD):
        counts = {"a": 1 + seed % 3, "c": 1 + seed % 4}
        lanes = [cut_short(ticks, counts) for ticks in fused_ticks(schedule)]
        check_ticks(lanes, "lane")
        for index, ticks in enumerate(lanes):
            kept = [own for own, _, _ in schedule.lanes[index] if own.micro_batch < counts[own.call]]
            assert [tick.task for tick in ticks if tick.task] == kept
            assert max(held_messages(ticks, index).values(), default=0) <= HELD_MESSAGES


def test_an_input_waits_with_its_sender_where_pairing_would_deadlock():
    lanes = (
        lane("af0@0 af1@1 af2@2 af3@3 ab0@4 ab1@7 ab2@10 ab3@13"),
        lane("af0@1 ab0@2 af1@4 ab1@5 af2@7 ab2@8 af3@10 ab3@11"),
    )
    with pytest.raises(ProgramError, match="deadlock"):
        check_pipeline([[slot.task for slot in slots] for slots in lanes])
    schedule = FusedSchedule(tuple(pipelines_of("a", 2, 2, [4])), lanes)
    check_fused(schedule)
    (tick,) = (tick for tick in fused_ticks(schedule)[1] if (Message(0, 1, task("af3")),) in tick.batches)
    assert tick.task == task("af2")


def test_a_message_never_queues_behind_one_that_would_make_it_late():
    """On a GPU, a group's transfers pass one after another, each once both ends have posted it."""
    for schedule in ODD:
        lanes, posted_s = fused_ticks(schedule), {}
        for slots, ticks in zip(schedule.lanes, lanes, strict=True):
            for free_s, tick in zip([0.0, *(slot.end_s for slot in slots)], ticks, strict=True):
                for (message,) in tick.batches:
                    posted_s[message] = max(free_s, posted_s.get(message, 0.0))
        for index, ticks in enumerate(lanes):
            starts_s, through_s = {slot.task: slot.start_s for slot in schedule.lanes[index]}, 0.0
            for (message,) in (batch for tick in ticks for batch in tick.batches):
                through_s = max(through_s, posted_s[message])
                assert message.sender == index or through_s <= starts_s[message.task]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (two_lanes("af0@0 ab0@4", BY_HAND[1]), "lane 0 never runs the backward of micro-batch 0 of c"),
        (two_lanes(BY_HAND[0] + " af1@6 ab1@7", BY_HAND[1]), "micro-batch 1 of a, which no pipeline has there"),
        (two_lanes("af0@0 cb0@1 cf0@3 ab0@4", BY_HAND[1]), "lane 0 runs micro-batch 0 backward before forward"),
        (two_lanes("af0@0 cf0@1 cb0@1.5 ab0@4", BY_HAND[1]), "lane 0 starts the backward .* of c before it is free"),
        (two_lanes("af0@0 ab0@1 cf0@3 cb0@4", "cf0@0 cb0@1 af0@3 ab0@4"), "before its input arrives"),
        (two_lanes(*BY_HAND, send_s=0.1), "lane 1 starts the forward of micro-batch 0 of a before its input"),
        (two_lanes(BY_HAND[0]), "a passes through lane 1, which the schedule lacks"),
        (two_lanes("af0@0 cf0@1 cb0@2 ab0@nan", BY_HAND[1]), "no time"),
        (replace(two_lanes(*BY_HAND), pipelines=two_lanes().pipelines * 2), "lane 0 holds two stages of a"),
    ],
)
def test_a_bad_schedule_fails(schedule, expected):
    check_fused(two_lanes(*BY_HAND))
    with pytest.raises(ProgramError, match=expected):
        check_fused(schedule)


@pytest.mark.parametrize(
    ("index", "change", "expected"),
    [
        (1, lambda tick: tick._replace(batches=tick.batches[::-1]), "deadlock: lane 0"),
        (1, lambda tick: tick._replace(awaited=()), "starts the forward of micro-batch 0 of c without its input"),
        (1, lambda tick: tick._replace(batches=()), "does not have posted"),
        (0, lambda tick: tick._replace(task=None), "before it has computed it"),
        (4, lambda tick: tick._replace(awaited=()), "never waits on the backward of micro-batch 0 of c"),
    ],
)
def test_bad_ticks_fail(index, change, expected):
    lanes = fused_ticks(two_lanes(*BY_HAND))
    lanes[0][index] = change(lanes[0][index])
    with pytest.raises(ProgramError, match=expected):
        check_ticks(lanes, "lane")
