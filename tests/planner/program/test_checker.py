import random
from dataclasses import replace

import pytest

from realplan import load_job, load_plan
from realplan.planner.program.checker import check_program
from realplan.planner.program.instructions import (
    AwaitReallocation,
    Free,
    Load,
    Move,
    Offload,
    Reload,
    Run,
    StartReallocation,
)
from realplan.planner.program.lowering import lower
from realplan.planner.program.pipeline.deadlock import ProgramError
from realplan.planner.program.pipeline.schedules import one_forward_one_backward
from realplan.planner.spec.call_entry import PARTS, CallEntry
from realplan.planner.spec.placement import Placement, layout_of
from tests.planner.spec import samples

ALGORITHMS = ["ppo", "grpo", "rloo", "remax", "dpo", "sft", "generate"]


def random_programs(algorithm, count):
    generator = random.Random(algorithm)
    batch = {"prompts": 8, "samples_per_prompt": 2 if algorithm in ("grpo", "rloo") else 1}
    variants = [[], ["models.reward=rewards.py:score"]] if algorithm not in ("dpo", "sft") else [[]]
    if algorithm in ALGORITHMS[:4]:
        variants += [["algorithm.kl_coef=0"], ["algorithm.kl_coef=0.1"]]
        variants += [["training.lora.rank=8", f"training.staleness={steps}"] for steps in (0, 1)]
    if algorithm == "dpo":
        variants += [["training.lora.rank=8"]]
    jobs = [load_job(samples.job(algorithm=algorithm, batch=batch), overrides) for overrides in variants]
    for _ in range(count):
        job = generator.choice(jobs)
        # Few distinct layouts, so that calls often share a copy.
        layouts = [random_layout(generator) for _ in range(generator.randint(1, 5))]
        placements = {}
        for call in job.dataflow.calls:
            entry = CallEntry(**generator.choice(layouts), offload=[p for p in PARTS if generator.random() < 0.4])
            layout = layout_of(job, call.name, entry.model_copy(update={"offload": None}))
            placements[call.name] = Placement(layout, offload=entry.offloaded(call))
        yield lower(job.dataflow, placements, random_order(job.dataflow, generator)), job.dataflow


def random_layout(generator):
    tp, pp = generator.choice([(1, 1), (2, 1), (1, 2), (2, 2), (1, 3), (4, 2)])
    size = tp * pp * generator.randint(1, 8 // (tp * pp))
    start = generator.randint(0, 8 - size)
    return {"devices": range(start, start + size), "tp": tp, "pp": pp}


def random_order(dataflow, generator):
    order = []
    while ready := [name for name in dataflow.names if name not in order and dataflow.ancestors[name] <= set(order)]:
        order.append(generator.choice(ready))
    return order


def passes(program, dataflow):
    try:
        check_program(program, dataflow)
    except ProgramError:
        return False
    return True


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_any_plan_lowers_to_a_program_that_passes(algorithm):
    for program, dataflow in random_programs(algorithm, 150):
        assert passes(program, dataflow), str(program)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_instruction_can_be_dropped(algorithm):
    for program, dataflow in random_programs(algorithm, 15):
        for title in ("prologue", "body", "saving"):
            part = getattr(program, title)
            for index, dropped in enumerate(part):
                broken = replace(program, **{title: part[:index] + part[index + 1 :]})
                assert not passes(broken, dataflow), f"passed without '{dropped}':\n{program}"


@pytest.fixture(scope="module")
def plan():
    calls = {
        "actor_generate": {"devices": "0-3", "tp": 2},
        "reference_infer": {"devices": "4-7", "offload": True},
        "actor_train": {"devices": "0-7", "pp": 2, "offload": ["optimizer"]},
        "critic_train": {"devices": "0-7", "offload": True},
    }
    return load_plan(samples.plan(calls))


def find(instructions, kind, word=""):
    return next(item for item in instructions if isinstance(item, kind) and word in str(item))


def moved(instructions, items, before):
    rest = [item for item in instructions if item not in items]
    at = len(rest) if before is None else rest.index(before)
    return (*rest[:at], *items, *rest[at:])


def changed(instructions, old, **changes):
    return tuple(replace(item, **changes) if item == old else item for item in instructions)


def reallocation(body):
    return [find(body, StartReallocation), find(body, AwaitReallocation)]


def without_reallocation(body):
    return tuple(item for item in body if not isinstance(item, StartReallocation | AwaitReallocation | Free))


# Each takes the body apart in one way, and gives what the checker must then say.
BREAKS = {
    "a move comes late": (
        lambda body: moved(body, [find(body, Move, "to reward_infer")], None),
        "run reward_infer.*tokens did not arrive",
    ),
    "a move comes early": (
        lambda body: moved(body, [find(body, Move, "from critic_infer")], body[0]),
        "critic_infer does not hold those keys",
    ),
    "a move lacks a key": (
        lambda body: changed(body, move := find(body, Move, "generate to actor_train"), keys=move.keys[:1]),
        "logprobs did not arrive",
    ),
    "a move goes to other devices": (
        lambda body: changed(body, move := find(body, Move, "to reference_infer"), target=move.source),
        "tokens did not arrive",
    ),
    "a move is of the next step": (lambda body: changed(body, find(body, Move), ahead=1), "does not hold"),
    "two calls swap": (
        lambda body: moved(body, [find(body, Run, "reward_infer")], find(body, Run, "actor_generate")),
        "tokens did not arrive",
    ),
    "a call runs twice": (lambda body: (*body, find(body, Run, "reward_infer")), "each call must run once"),
    "there is no reallocation": (without_reallocation, "run actor_generate.*does not exist"),
    "a copy is used while it fills": (
        lambda body: moved(body, [find(body, AwaitReallocation)], find(body, Free)),
        "still being filled",
    ),
    "a copy is used after it is freed": (
        lambda body: moved(body, [find(body, Free)], find(body, Run, "actor_generate")),
        "run actor_generate.*does not exist",
    ),
    "weights are used after their offload": (
        lambda body: moved(body, [find(body, Offload, "reference")], find(body, Run, "reference_infer")),
        "run reference_infer.*weights of reference.* are not on the device",
    ),
    "the optimizer returns late": (
        lambda body: moved(body, [find(body, Reload, "actor")], find(body, Offload, "actor")),
        "run actor_train.*optimizer of actor.* are not on the device",
    ),
    "an offload loses an update": (
        lambda body: changed(body, find(body, Offload, "critic"), write_back=False),
        "host memory holds older values",
    ),
}


@pytest.mark.parametrize("case", BREAKS)
def test_a_broken_body_fails_at_the_instruction(plan, case):
    damage, expected = BREAKS[case]
    check_program(plan.program, plan.job.dataflow)
    with pytest.raises(ProgramError, match=expected):
        check_program(replace(plan.program, body=damage(plan.program.body)), plan.job.dataflow)


def with_early_reallocation(program, before):
    """The prologue fills the generator's copy, and the body fills it again for the next step."""
    pair = reallocation(program.body)
    return replace(program, prologue=(*program.prologue, *pair), body=moved(program.body, pair, before))


def test_a_reallocation_may_follow_training_but_is_stale_before_it(plan):
    program, dataflow = plan.program, plan.job.dataflow
    check_program(with_early_reallocation(program, None), dataflow)
    with pytest.raises(ProgramError, match="at version 0, and the run needs 1"):
        check_program(with_early_reallocation(program, find(program.body, Run, "actor_train")), dataflow)


def test_a_generator_that_is_loaded_once_is_stale(plan):
    program = plan.program
    prologue = (*program.prologue, Load(find(program.body, Free).copy, trained=False))
    with pytest.raises(ProgramError, match="at version 0, and the run needs 1"):
        check_program(replace(program, prologue=prologue, body=without_reallocation(program.body)), plan.job.dataflow)


@pytest.mark.parametrize(
    ("call", "expected"), [("actor_train", "is being sent"), ("critic_train", "while a transfer is in flight")]
)
def test_training_cannot_overlap_a_transfer(plan, call, expected):
    program = with_early_reallocation(plan.program, None)
    body = moved(program.body, [find(program.body, StartReallocation)], find(program.body, Run, call))
    with pytest.raises(ProgramError, match=expected):
        check_program(replace(program, body=body), plan.job.dataflow)


def test_a_bad_pipeline_schedule_fails_the_program(plan, monkeypatch):
    def reversed_stages(run, stage, micro_batches):
        return one_forward_one_backward(run.call.name, micro_batches, run.layout.pp - 1 - stage, run.layout.pp)

    monkeypatch.setattr(Run, "tasks", reversed_stages)
    with pytest.raises(ProgramError, match="deadlock"):
        check_program(plan.program, plan.job.dataflow)
