"""The queue of groups, on responses whose lengths and rewards are made up."""

import math
import random
from collections import Counter
from statistics import fmean

import pytest

import realplan
from realplan.planner.program.admission import Admission, Counts
from realplan.planner.program.instructions import Run
from realplan.runtime.control.group_queue import GroupQueue, OutOfRoundsError
from realplan.runtime.control.queue_files import restore_queue, save_queue
from realplan.runtime.control.rollout_buffer import RolloutBuffer
from realplan.runtime.protocol import Phase, Report
from realplan.runtime.samples.batch import Generated, Scored
from realplan.runtime.samples.group import Drawn, Group, Response
from realplan.runtime.samples.sample import Sample
from tests.planner.spec import samples

ROWS = [(10 + row, 1 + row % 5, ()) for row in range(23)]
LONGEST = 40


class Simulation:
    """Stands in for the workers. `length` and `reward` are functions of a sample."""

    def __init__(self, length, reward, prompts=2, tokens=None, dynamic=False):
        job = samples.job(
            algorithm={"name": "grpo", "kl_coef": 0, "dynamic_sampling": dynamic},
            models={"actor": "qwen3-0.6b", "reward": "rewards.py:score"},
            batch={"prompts": prompts, "samples_per_prompt": 2},
            lengths={"prompt": 8, "response": LONGEST},
            training={"partial_rollout_tokens": tokens},
        )
        plan = realplan.load_plan({"job": job, "calls": {"default": {"devices": 0}}})
        self.job, self.length, self.reward = plan.job, length, reward
        self.run = next(item for item in plan.program.body if isinstance(item, Run))
        self.admission = Admission.of(self.job)
        self.queue, self.running = GroupQueue(self.job, ROWS, self.admission), []

    def round(self):
        round_, report = self.queue.start_round(self.queue.state.step - 1), Report(scores={"reward": {}})
        running = round_.bind(self.run).assignments[self.run.label].everyone()
        for sample in running:
            most = sample.response_tokens + (self.job.training.partial_rollout_tokens or LONGEST)
            tokens = min(self.length(sample), most)
            report.drawn[sample.id] = Drawn(bytes([sample.id % 256]) * 4 * tokens, bytes(range(4)) * tokens)
            if tokens == self.length(sample):
                report.generated[sample.id] = Generated("p", "r", tokens, tokens == LONGEST)
                report.scores["reward"][sample.id], report.scored[sample.id] = self.reward(sample), Scored(None, {})
        round_.take(report)
        self.queue.end_round(round_)
        self.running.append({sample.group for sample in running})

    def step(self):
        step = self.queue.state.step
        while self.queue.state.step == step:
            self.round()
        return self.queue.batches.pop(step)


def numbers(batch):
    return [group.number for group in batch.groups]


def samples_in(batch):
    return batch.samples["tokens"]


def long_tailed(sample):
    return min(LONGEST, math.ceil(random.Random(sample.id).lognormvariate(1.5, 1)))


def coin(sample):
    return float(random.Random(-sample.id - 1).random() < 0.5)


def test_a_case_worked_by_hand():
    """Group 0 needs three rounds and group 2 two. Group 1 has equal rewards."""
    lengths = {0: 25, 4: 15}
    run = Simulation(lambda it: lengths.get(it.id, 3), lambda it: it.member * (it.group != 1), tokens=10, dynamic=True)
    first, second = run.step(), run.step()
    # After the first round, none of one is kept, which counts as an eighth: the second starts 8 steps' worth.
    assert run.running == [{0, 1}, {0, *range(2, 18)}, {0, 2}]
    assert (numbers(first), numbers(second)) == ([3, 4], [0, 2])
    assert [sample.versions for sample in samples_in(second)] == [
        ((0, 0), (20, 1)),
        ((0, 0),),
        ((0, 0), (10, 1)),
        ((0, 0),),
    ]
    tally = first.tally
    assert (tally.rounds, tally.groups_started, tally.groups_finished, tally.groups_kept) == (2, 18, 16, 15)
    assert (tally.groups_held, second.tally.generated_tokens) == (15, 10)


def test_groups_have_the_rows_ids_and_noise_of_a_plain_job():
    run = Simulation(lambda _: 3, coin, prompts=5, tokens=10)
    plain = RolloutBuffer(run.job, ROWS, [])
    for step in range(1, 12):
        drawn = plain.next_of_the_data(Phase("body", step), step - 1).samples["tokens"]
        assert samples_in(run.step()) == [it._replace(response_tokens=3, versions=((0, step - 1),)) for it in drawn]


@pytest.mark.parametrize("prompts", [1, 4, 32])
def test_dynamic_sampling_alone_scans_the_data_under_each_steps_own_weights(prompts):
    run = Simulation(long_tailed, coin, prompts, dynamic={"max_rounds": 99})
    kept = (number for number in range(9999) if len({coin(Sample(2 * number + it, 0, 0)) for it in (0, 1)}) > 1)
    for step in range(1, 30):
        batch = run.step()
        assert numbers(batch) == [next(kept) for _ in range(prompts)]
        assert {sample.versions for sample in samples_in(batch)} == {((0, step - 1),)}
        assert not run.queue.state.groups


@pytest.mark.parametrize(("tokens", "dynamic"), [(8, False), (None, True), (8, True), (20, True)])
def test_a_step_rarely_needs_a_further_round(tokens, dynamic):
    run = Simulation(long_tailed, coin, 32, tokens, dynamic)
    tallies = [run.step().tally for _ in range(120)][20:]
    assert sum(tally.rounds > 1 for tally in tallies) <= 3
    expected = run.admission.started_per_step(0.5 if dynamic else 1)
    assert fmean(tally.groups_started for tally in tallies) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("seed", [1, 3, 4, 5])
def test_ages_and_memory_stay_bounded_and_no_group_is_lost_however_the_job_changes(seed):
    """Lengths, and the share that is kept, jump between their extremes."""
    generator, dropped = random.Random(seed), set()
    lengths, shares = ([generator.choice(values) for _ in range(99)] for values in ([1, 9, LONGEST], [0.05, 1]))

    def reward(sample):
        if random.Random(sample.group).random() < shares[sample.group // 200]:
            return sample.member
        dropped.add(sample.group)
        return 0

    run = Simulation(lambda it: lengths[it.group // 70], reward, 4, [10, 20][seed % 2], {"max_rounds": 99})
    trained, restarted = Counter(), 0
    for step in range(1, 100):
        batch, state = run.step(), run.queue.state
        trained.update(numbers(batch))
        restarted += batch.tally.groups_restarted
        assert step - 1 - min(sample.oldest_version for sample in samples_in(batch)) <= run.admission.most_age
        assert len(state.groups) <= run.admission.most_running + (run.admission.longest_rounds + 1) * len(batch.groups)
    assert max(map(len, run.running)) <= run.admission.most_running
    assert restarted, "the limit on age was needed"
    waiting = [*(group.number for group in state.groups), *state.returned]
    assert sorted([*trained.elements(), *waiting, *dropped.difference(waiting)]) == [*range(state.tally.groups_drawn)]


def test_rounds_that_long_responses_need_do_not_count_as_running_out():
    assert Simulation(lambda _: LONGEST, lambda it: it.member, 2, 4, {"max_rounds": 1}).step().tally.rounds == 10
    run = Simulation(lambda _: LONGEST, lambda _: 1.0, 2, 4, {"max_rounds": 2})
    with pytest.raises(OutOfRoundsError, match="step 1 has 0 of the 2 groups that it needs after 11 rounds"):
        run.step()


@pytest.mark.parametrize(
    ("rewards", "are_equal"),
    [([1, 1, 1], True), ([1, 1, 0], False), ([1, math.nan, 1], True), ([math.nan] * 3, True), ([0.1 + 0.2, 0.3], True)],
)
def test_equal_rewards_are_those_that_a_loss_sees_as_equal(rewards, are_equal):
    responses = tuple(Response(Sample(0, 0, 1), Drawn(reward=reward)) for reward in rewards)
    assert Group(0, 1, responses).has_equal_rewards == are_equal


def test_the_queue_goes_on_from_its_files_after_any_round(tmp_path):
    def reward(sample):
        return coin(sample) if sample.id % 11 else math.inf

    whole, resumed = (Simulation(long_tailed, reward, 3, 6, True) for _ in range(2))
    for _ in range(12):
        whole.round()
        resumed.round()
        save_queue(resumed.queue, tmp_path)
        resumed.queue = GroupQueue(resumed.job, ROWS, resumed.admission)
        restore_queue(resumed.queue, tmp_path)
        assert (resumed.queue.state, resumed.queue.batches) == (whole.queue.state, whole.queue.batches)
    assert len(whole.queue.batches) > 5


def test_a_round_starts_what_littles_law_asks_for():
    """Groups take two rounds and half are kept. The reserve is 2.5 * sqrt(48 * (1 - 1 / 4)) = 15."""
    admission, counts = Admission(48, longest_rounds=5, filters=True), Counts(ran=200, finished=100, kept=50)
    assert admission.groups_to_start(Counts(), unfinished=0, ready=0) == 48
    assert admission.groups_to_start(counts, unfinished=96, ready=15) == 96
    assert admission.groups_to_start(counts, unfinished=96, ready=20) == 86
    assert admission.groups_to_start(counts, unfinished=0, ready=0) == 2 * (48 + 15)
    assert admission.groups_to_start(counts, unfinished=96, ready=99) == 0
