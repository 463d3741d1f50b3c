"""Decides which groups start, and which a step trains on, under partial rollouts and dynamic sampling.

Groups start in the data's order, and a step takes the oldest that are finished and kept. With two prompts a step:

    step 1, round 1   starts 0 1     0 is interrupted, 1 has equal rewards and is dropped
            round 2   starts 2 3 4   0, 3 and 4 finish, so the step takes 0 and 3
    step 2, round 1   starts 5       2 and 5 finish, so the step takes 2 and 4
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from realplan.planner.errors import RunError
from realplan.planner.program.admission import Admission, Counts
from realplan.planner.program.instructions import Instruction, Run
from realplan.planner.spec.job import Job
from realplan.runtime.control.generation_round import GenerationRound
from realplan.runtime.data.dataset import RowLengths, positions_of_step
from realplan.runtime.samples.assignment import Assignment
from realplan.runtime.samples.batch import Tally
from realplan.runtime.samples.group import Group, Response
from realplan.runtime.samples.packing import assign, assign_sticky
from realplan.runtime.samples.sample import NoiseKey, Sample
from realplan.runtime.samples.selection import SelectedBatch


class OutOfRoundsError(RunError):
    """A step has had all its rounds, and still lacks groups whose rewards differ."""


@dataclass
class QueueState:
    """Holds all that the queue knows between two rounds."""

    # The step whose batch is being filled, with what its rounds have done so far.
    step: int = 1
    tally: Tally = field(default_factory=Tally)
    reward_extras: dict[str, list[float]] = field(default_factory=dict)
    # In the order of their numbers. Each is unfinished, or else kept.
    groups: list[Group] = field(default_factory=list)
    # The numbers of the groups that start afresh, before any more of the data.
    returned: list[int] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)


class GroupQueue:
    def __init__(self, job: Job, rows: RowLengths, admission: Admission) -> None:
        assert job.dataflow.generator
        self._job, self._rows, self._admission, self.call = job, rows, admission, job.dataflow.generator
        self.state = QueueState()
        # By step, until it has been trained.
        self.batches: dict[int, SelectedBatch] = defaultdict(SelectedBatch)

    @property
    def untrained_groups(self) -> int:
        """Return how many groups were taken from the data, and neither trained on nor dropped."""
        return len(self.state.groups) + len(self.state.returned) + sum(len(it.groups) for it in self.batches.values())

    def is_behind(self, step: int, last_step: int) -> bool:
        """Say whether a batch is short that comes before the one for which this step generates."""
        return self.state.step < min(step + self._admission.staleness, last_step + 1)

    def has_a_round_in(self, step: int, last_step: int) -> bool:
        """Say whether a step has yet to generate, with the weights that it begins with.

        Ahead of training it does so once, and what that leaves short is left to the next step's weights.
        """
        ahead, state = self._admission.staleness, self.state
        return state.step == step + ahead <= last_step and not (ahead and state.tally.rounds)

    def start_round(self, version: int) -> GenerationRound:
        """Return the next round, in which the weights of this version generate."""
        state = self.state
        unfinished = [group for group in state.groups if not group.is_finished]
        ready = len(state.groups) - len(unfinished)
        self._check_rounds(ready)
        count = self._admission.groups_to_start(state.counts, len(unfinished), ready)
        numbers = [*state.returned, *range(state.tally.groups_drawn, state.tally.groups_drawn + count)][:count]
        return GenerationRound(state.step, version, unfinished, self.new_groups(numbers, state.step), self._assign)

    def conclude(self, round_: GenerationRound, instruction: Instruction) -> None:
        """Note that all devices have reported on one of a round's instructions."""
        awaited_a_pause = round_.awaits_a_pause
        round_.awaited.remove(instruction)
        if not round_.awaited:
            self.end_round(round_)
        elif awaited_a_pause and not round_.awaits_a_pause:
            self._pause_round(round_)

    def _pause_round(self, round_: GenerationRound) -> None:
        """Give the step those groups that it takes even if all of the tail's turn out to be finished and kept."""
        hopeful = [
            group
            for group in self._with_ready(round_.groups())
            if self._is_ready(group) or any(response.sample.id in round_.paused for response in group.responses)
        ]
        self.batches[self.state.step].fill_early([*filter(self._is_ready, hopeful[: self._admission.prompts])])

    def end_round(self, round_: GenerationRound) -> None:
        """Take in a round, and fill the step's batch if enough groups are ready."""
        state, ran = self.state, round_.groups()
        finished, kept = sum(group.is_finished for group in ran), sum(map(self._is_ready, ran))
        groups = self._with_ready(ran)
        state.counts = state.counts.after(len(ran), finished, kept)
        self._count(round_, finished, kept)
        state.returned = state.returned[len(round_.started) :]
        state.groups = [group for group in groups if not group.is_finished or self._is_kept(group)]
        batch = [group for group in state.groups if group.is_finished][: self._admission.prompts]
        if len(batch) < self._admission.prompts:
            return
        if not self._admission.most_steps_waited:
            # All of the surplus starts afresh, whatever its rewards, so that its size has no say in what is learned.
            state.groups = [group for group in groups if group.number > batch[-1].number]
        self._close(batch)

    def new_groups(self, numbers: list[int], step: int) -> list[Group]:
        """Return groups without responses. Each has the row, the ids and the noise that its place has in any job."""
        prompts, size = self._admission.prompts, self._job.batch.samples_per_prompt
        blocks = {number // prompts + 1 for number in numbers}
        positions = {at: positions_of_step(at, prompts, len(self._rows), self._job.training.seed) for at in blocks}
        groups = []
        for number in numbers:
            block, place = number // prompts + 1, number % prompts
            row, tokens, _ = self._rows[positions[block][place]]
            samples = (
                Sample(number * size + member, row, tokens, 0, number, member, NoiseKey(block, place * size + member))
                for member in range(size)
            )
            groups.append(Group(number, step, tuple(map(Response, samples))))
        return groups

    def _assign(self, samples: Sequence[Sample], run: Run) -> Assignment:
        """Divide a round's samples. A trajectory that may outlive the round stays where its environment is."""
        if self._job.environment and self._admission.longest_rounds and not run.resumes:
            return assign_sticky(samples, run.layout.dp, by_group=self._admission.prompts >= run.layout.dp)
        return assign(samples, run, 1)

    def _is_kept(self, group: Group) -> bool:
        return not (self._admission.filters and group.has_equal_rewards)

    def _is_ready(self, group: Group) -> bool:
        return group.is_finished and self._is_kept(group)

    def _with_ready(self, ran: list[Group]) -> list[Group]:
        return sorted([*ran, *(group for group in self.state.groups if group.is_finished)])

    def _count(self, round_: GenerationRound, finished: int, kept: int) -> None:
        state, tally, started = self.state, self.state.tally, len(round_.started)
        rewards = [reward for reward in round_.rewards if not math.isnan(reward)]
        tally.rounds += 1
        tally.groups_started += started
        tally.groups_drawn += max(0, started - len(state.returned))
        tally.groups_finished += finished
        tally.groups_kept += kept
        tally.generated_tokens += round_.generated_tokens
        tally.rewards += len(rewards)
        tally.total_reward += math.fsum(rewards)
        for name, values in round_.reward_extras.items():
            state.reward_extras.setdefault(name, []).extend(values)

    def _close(self, batch: list[Group]) -> None:
        """Hand the step its batch, and send back the groups that would be too old for the next."""
        state, taken = self.state, {group.number for group in batch}
        left = [group for group in state.groups if group.number not in taken]
        earliest = state.step + 1 - self._admission.most_steps_waited
        returned = [group.number for group in left if group.step < earliest]
        held = [group for group in left if group.step >= earliest]
        tally = replace(state.tally, groups_restarted=len(returned), groups_held=len(held))
        self.batches[state.step].fill(self.call, batch, tally, state.reward_extras)
        fresh = Tally(groups_drawn=tally.groups_drawn)
        self.state = QueueState(state.step + 1, fresh, {}, held, sorted(state.returned + returned), state.counts)

    def _check_rounds(self, ready: int) -> None:
        """Allow a step `max_rounds`, and those in which the groups that the last of them starts can finish."""
        sampling, step, tally = self._job.algorithm.dynamic_sampling, self.state.step, self.state.tally
        if sampling and tally.rounds >= sampling.max_rounds + (self._admission.longest_rounds or 1) - 1:
            raise OutOfRoundsError(
                f"step {step} has {ready:,} of the {self._admission.prompts:,} groups that it needs after "
                f"{tally.rounds} round{'s' * (tally.rounds > 1)} of generation, because "
                f"{tally.groups_finished - tally.groups_kept:,} of {tally.groups_finished:,} groups had equal rewards. "
                "The prompts are too easy or too hard for the model, or the reward tells no responses apart. "
                f"To try for longer, raise algorithm.dynamic_sampling.max_rounds from {sampling.max_rounds}"
            )
