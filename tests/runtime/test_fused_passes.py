"""Two trainers under any valid schedule end as they do one after the other."""

import random
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

from realplan.planner.program.instructions import Run
from realplan.planner.program.pipeline.deadlock import ProgramError
from realplan.planner.spec.layout import Layout
from realplan.planner.spec.placement import Options
from realplan.runtime.samples.packing import assign
from realplan.runtime.samples.sample import Sample
from tests import tiny
from tests.planner.program.random_schedules import pipelines_of, random_schedule
from tests.runtime import probes

SAMPLES = [Sample(index, 0, 1 + index % 3, 2 + index * 5 % 7) for index in range(11)]
MINIBATCHES = 2
SINGLY = Options(micro_batch_sequences=1)


def trainee(process, checkpoint, job, run):
    from realplan.runtime.algorithms.offline import SFT
    from realplan.runtime.model import megatron_compat
    from realplan.runtime.model.optimizer import Optimizer
    from realplan.runtime.model.weights import load_weights
    from realplan.runtime.passes.train import Trainer
    from realplan.runtime.passes.train_fused import Trainee

    model = probes.build(process, checkpoint, run.layout, load=False)
    optimizer = Optimizer(model, job.training, partial(load_weights, model, checkpoint.source, 0))
    megatron_compat.apply_options(model, run.options)
    tokens = {s.id: torch.tensor(random.Random(s.id).choices(range(len(tiny.WORDS)), k=s.tokens)) for s in SAMPLES}
    inputs = {run.call.tokens.name: tokens}
    return Trainee(Trainer(model, run, job, SFT, assign(SAMPLES, run, MINIBATCHES), inputs), optimizer, 1e-3)


def train(process, checkpoints, job, runs, schedules):
    """Without schedules, one after the other. Returns each call's numbers and last gradients, and the tasks done."""
    from realplan.runtime.model import megatron_compat
    from realplan.runtime.passes.train_fused import train_together

    trainees = [trainee(process, checkpoint, job, run) for checkpoint, run in zip(checkpoints, runs, strict=True)]
    try:
        reports, slots = train_together(trainees, schedules) if schedules else ([], [])
    except ProgramError as error:
        return str(error)
    for trainer, optimizer, learning_rate in () if schedules else trainees:
        with megatron_compat.as_global_groups(trainer.model.groups):
            reports.append(trainer.train(optimizer, learning_rate))
    numbers = [report.metrics | {name: mean.total for name, mean in report.means.items()} for report in reports]
    return numbers, [torch.cat(own.optimizer.gradients()).numpy() for own in trainees], slots


def case(folders, placements):
    job = probes.job_of(folders[0], algorithm="sft")
    runs = [
        Run(replace(job.dataflow["actor_train"], name=name), layout, options=options)
        for name, (layout, options) in zip("ac", placements, strict=True)
    ]
    return [probes.Checkpoint.of(folder) for folder in folders], job, runs


def schedule_of(runs, minibatch):
    lanes, pipelines = max(run.layout.pp for run in runs), []
    for run in runs:
        counts = list(map(len, assign(SAMPLES, run, MINIBATCHES).minibatches[minibatch]))
        replicas = len(counts) * run.layout.pp // lanes
        most = [max(counts[first : first + replicas]) for first in range(0, len(counts), replicas)]
        pipelines += pipelines_of(run.call.name, lanes, run.layout.pp, most, run.layout.reversed)
    return random_schedule(pipelines, seed=minibatch)


def backwards(*fields, **others):
    return Layout(range(4), *fields, **others, reversed=True)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """With one KV head, so that attention reads Megatron's global groups under `tp`."""
    return tiny.save_model(tmp_path_factory.mktemp("experts"), "mixtral", num_local_experts=4, num_key_value_heads=1)


CASES = {
    "one pp group for both": [(Layout(range(4), 1, (1,) * 4), SINGLY), (backwards(1, (1,) * 4), SINGLY)],
    "four stages and two": [(Layout(range(4), 1, (1,) * 4), SINGLY), (backwards(1, (3, 1)), SINGLY)],
    "tp across replicas that skip": [
        (backwards(1, (2, 2)), replace(SINGLY, recompute="full")),
        (Layout(range(4), 2, (1, 3)), Options(micro_batch_tokens=16, sequence_parallel=True, recompute="full")),
    ],
    "ep": [(Layout(range(4), 2, (2, 2)), SINGLY), (backwards(1, (2, 2), ep=2), SINGLY)],
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow_except("four stages.*")
def test_a_random_schedule_changes_nothing(pool, inputs, experts, name):
    checkpoints, job, runs = case([inputs / "actor", experts], CASES[name])
    schedules, start_s = [schedule_of(runs, minibatch) for minibatch in range(MINIBATCHES)], time.time()
    fused, plain = (probes.ask(pool, train, checkpoints, job, runs, own) for own in (schedules, None))
    for device, ((numbers, gradients, slots), (expected, wanted, _)) in enumerate(zip(fused, plain, strict=True)):
        assert numbers == [pytest.approx(own, rel=1e-4) for own in expected]
        torch.testing.assert_close(gradients, wanted, rtol=0, atol=1e-5)

        shares = {run.call.name: (assign(SAMPLES, run, MINIBATCHES), run.layout.position(device)) for run in runs}
        assert [slot.task for slot in slots] == [
            task
            for minibatch, schedule in enumerate(schedules)
            for task, _, _ in schedule.lanes[device * len(schedule.lanes) // 4]
            if task.micro_batch < len(shares[task.call][0].minibatches[minibatch][shares[task.call][1].replica])
        ]
        times_s = [start_s, *(time_s for slot in slots for time_s in slot[1:]), time.time()]
        assert all(earlier <= later for earlier, later in pairwise(times_s))


@pytest.mark.parametrize(
    ("pipelines", "expected"),
    [
        (pipelines_of("c", 4, 4, [2], backwards=True), "6 micro-batches of c, and the schedule fewer"),
        (pipelines_of("c", 4, 4, [6]), "of 4 of c, and the schedule another"),
        ([], "which trains ['a', 'c']"),
    ],
    ids=["too few micro-batches", "the wrong way", "a missing call"],
)
def test_a_schedule_that_does_not_fit_is_refused(pool, inputs, pipelines, expected):
    checkpoints, job, runs = case([inputs / "actor"] * 2, CASES["one pp group for both"])
    schedules = [schedule_of(runs, 0), random_schedule(pipelines_of("a", 4, 4, [6]) + pipelines, seed=0)]
    assert [expected in answer for answer in probes.ask(pool, train, checkpoints, job, runs, schedules)] == [True] * 4
