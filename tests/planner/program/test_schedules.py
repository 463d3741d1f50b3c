from itertools import accumulate, product

import pytest

from realplan.planner.program.pipeline.deadlock import ProgramError, check_pipeline
from realplan.planner.program.pipeline.schedules import Task, forward_only, one_forward_one_backward


def schedule(*stages):
    """`f0 b0` is micro-batch 0 forward, then backward."""
    directions = {"f": "forward", "b": "backward"}
    return [[Task("call", int(word[1]), directions[word[0]]) for word in stage.split()] for stage in stages]


def test_one_forward_one_backward_is_the_textbook_schedule():
    assert [one_forward_one_backward("call", 4, stage, 3) for stage in range(3)] == schedule(
        "f0 f1 f2 b0 f3 b1 b2 b3",
        "f0 f1 b0 f2 b1 f3 b2 b3",
        "f0 b0 f1 b1 f2 b2 f3 b3",
    )


def test_every_size_completes_and_bounds_the_live_activations():
    for pp, micro_batches in product(range(1, 9), range(1, 13)):
        stages = [one_forward_one_backward("call", micro_batches, stage, pp) for stage in range(pp)]
        check_pipeline(stages)
        check_pipeline([forward_only("call", micro_batches)] * pp)
        for stage, tasks in enumerate(stages):
            alive = list(accumulate(1 if task.direction == "forward" else -1 for task in tasks))
            assert (len(tasks), max(alive), alive[-1]) == (2 * micro_batches, min(pp - stage, micro_batches), 0)


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        (["f0 b0 f1 b1", "f0 f1 b0 b1"], "deadlock"),
        (["f0 f1 f2", "f0 f2 f1"], "deadlock"),
        (["f0 f1", "f0"], "deadlock: stage 0 waits on the forward of micro-batch 1"),
        (["f0 b0", "f0"], "deadlock"),
        # Sound if sends were buffered, but here both stages wait to send.
        (["f0 f1 f2 f3 b0 b1 b2 b3", "f0 b0 f1 b1 f2 b2 f3 b3"], "deadlock"),
        (["b0 f0"], "backward before forward"),
        (["f0 b0 b0"], "backward twice"),
        (["f0 f1 b0", "f0 b0 f1"], "never runs micro-batch 1 backward"),
    ],
)
def test_a_bad_schedule_fails(stages, expected):
    with pytest.raises(ProgramError, match=expected):
        check_pipeline(schedule(*stages))
