"""Counts how many groups a round of generation starts, under partial rollouts and dynamic sampling.

A step trains on `prompts` groups. Say that is 512, that a group has lately needed 2.3 rounds, and that half were kept.
Then 512 * 2.3 / 0.5 groups must be running for 512 to be kept in each round, which is Little's law. A round tops the
buffer up to that, and to a reserve against chance, so that a step rarely needs a second round.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from realplan.planner.spec.job import Job

# However few groups are kept, a round starts no more than this many steps' worth.
MOST_OVERSAMPLING = 8
# The reserve, in standard deviations of the number of groups that a round yields.
_RESERVE_DEVIATIONS = 2.5
# What is left of a round's counts after the next.
_DECAY = 0.875


class Counts(NamedTuple):
    """Sums the groups that ran in earlier rounds, that finished in them, and that were kept. Late rounds count most."""

    ran: float = 0.0
    finished: float = 0.0
    kept: float = 0.0

    def after(self, ran: int, finished: int, kept: int) -> "Counts":
        return Counts(_DECAY * self.ran + ran, _DECAY * self.finished + finished, _DECAY * self.kept + kept)


@dataclass(frozen=True)
class Admission:
    """Holds all of a job that the rule reads. Expected lengths and `kept_share` are not among it: they only price."""

    prompts: int
    # The rounds that the longest response takes. It is None without partial rollouts.
    longest_rounds: int | None = None
    filters: bool = False
    staleness: int = 0

    @classmethod
    def of(cls, job: Job) -> Self | None:
        """Return the job's rule, or None if a step trains on the groups that it starts, or a framework runs it."""
        if job.framework:
            return None
        tokens, filters = job.training.partial_rollout_tokens, job.algorithm.dynamic_sampling is not None
        rounds = -(-job.lengths.response.max // tokens) if tokens else None
        return cls(job.batch.prompts, rounds, filters, job.training.staleness) if tokens or filters else None

    @property
    def most_steps_waited(self) -> int:
        """Return how many steps after the one that started it a group may be trained on. Then it starts afresh.

        Only partial rollouts ask for older tokens, so without them no surplus is kept.
        """
        return self.longest_rounds or 0

    @property
    def most_age(self) -> int:
        """Return the most steps that can have trained the weights between drawing a token and the step that uses it."""
        return self.staleness + self.most_steps_waited

    @property
    def most_started(self) -> int:
        """Return the most groups that one round starts."""
        return MOST_OVERSAMPLING * self.prompts if self.filters else self.prompts + math.ceil(self.reserve(math.inf))

    @property
    def most_running(self) -> int:
        """Return the most groups in one round, which bounds a generate call's sequences."""
        return self.most_started * (self.longest_rounds or 1)

    def reserve(self, rounds: float, kept_share: float = 1.0) -> float:
        """Return how many kept groups a step expects to have left over, if a group takes so many rounds on average."""
        return min(self.prompts, _RESERVE_DEVIATIONS * math.sqrt(self.prompts * (1 - kept_share / rounds)))

    def started_per_step(self, kept_share: float = 1.0) -> float:
        """Return the groups that a step starts in the long run. A surplus that is kept costs nothing then."""
        wasted = 0.0 if self.longest_rounds else self.reserve(1, kept_share)
        return (self.prompts + wasted) / kept_share

    def groups_to_start(self, counts: Counts, unfinished: int, ready: int) -> int:
        """Return how many groups a round starts beside the `unfinished`, while `ready` ones are finished and kept."""
        if not counts.ran:
            return self.prompts
        longest = self.longest_rounds or 1
        rounds = min(counts.ran / counts.finished, longest) if counts.finished else longest
        kept_share = max(counts.kept / counts.finished, 1 / MOST_OVERSAMPLING) if counts.finished else 1.0
        reserve = self.reserve(rounds, kept_share)
        lacking = (self.prompts * rounds + reserve - ready) / kept_share - unfinished
        # Groups that start together finish together, so a buffer that is far too empty fills over several rounds.
        return max(0, math.ceil(min(lacking, (self.prompts + reserve) / kept_share, self.most_started)))
