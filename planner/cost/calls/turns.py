"""Says how an agent's turns pace its responses, whatever the layout.

Time is counted for each token of a response, observed ones included. Say that a token takes 10 ms for a sequence that
runs alone, 40 ms where all of a replica's sequences run, and 30 ms of waiting for the environment. A sequence then
waits for 57% of its time, so 43% of the others run beside it, and a token takes 23 ms and the wait.
"""

import math
from functools import lru_cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.workload import rarest_share
from realplan.planner.cost.values import Values
from realplan.planner.spec.job import Job
from realplan.planner.spec.lengths import Length

# The standard deviation of an answer's time as a share of its mean, where the job gives none. This is an assumption,
# halfway between answers that all take the same time and exponential ones.
USUAL_DEVIATION = 0.5

# The slowest sample is found for these times of a drawn token, as multiples of the mean wait for one.
_PACES = np.append(0, np.geomspace(1 / 64, 64, 13))
_DEVIATIONS = np.linspace(-4, 6, 51)
_SHARES_ABOVE = np.array([NormalDist().cdf(-z) for z in _DEVIATIONS])
_CHANCES = np.diff([NormalDist().cdf(z) for z in (-math.inf, *(_DEVIATIONS[1:] + _DEVIATIONS[:-1]) / 2, math.inf)])


class Turns(NamedTuple):
    """Describes the mean sample of an agent."""

    response: Length
    mean_count: float
    most: float
    observation: float
    time_s: float
    deviation_s: float
    # A class is asked after the last turn too, since it gives the reward. Tools are not.
    asks_last: bool

    @property
    def answers(self) -> float:
        return self.mean_count - 1 + self.asks_last

    @property
    def wait_s(self) -> float:
        return self.answers * self.time_s

    @property
    def drawn_tokens(self) -> float:
        return self.response.moment(1) - (self.mean_count - 1) * self.observation

    def count_at(self, length: Values) -> Values:
        """Return the turns of a response of this length. A longer one has more turns of the usual size.

        Where the mean is near one turn or near the limit, nearly all have that many, and turns differ in size instead.
        """
        mean = self.response.moment(1)
        slope = min(self.mean_count / (mean + self.observation), 2 * (self.mean_count - 1) / mean)
        return np.clip(self.mean_count + slope * (length - mean), max(1, 2 * self.mean_count - self.most), self.most)


def turns_of(job: Job) -> Turns | None:
    """Return the turns that a job is priced with, or None if there is one and nothing waits for it."""
    if not (environment := job.environment):
        return None
    time_s = environment.time_per_turn_s
    lengths = job.lengths.with_turns(
        job.lengths.turns or (time_s and environment.max_turns) or 1, job.lengths.observation
    )
    count, observation = lengths.turns or 1, lengths.observation or 0
    deviation_s = USUAL_DEVIATION * time_s if environment.turn_deviation_s is None else environment.turn_deviation_s
    most = environment.max_turns or math.inf
    turns = Turns(lengths.response, count, most, observation, time_s, deviation_s, bool(environment.class_))
    return turns if count > 1 or turns.wait_s else None


class Rates(NamedTuple):
    """Holds what comes with one token of a response: the share that is drawn, of an observation, and of waiting."""

    drawn: float
    observations: float
    wait_s: float


class Pacing(NamedTuple):
    """Holds the rates of the mean response, which load the devices, and of the longest, which ends a round."""

    usual: Rates
    longest: Rates
    # For some times of a drawn token, what the slowest sample waits for each token beyond the longest one's mean.
    paces_s: Values = (0.0,)
    unlucky_s: Values = (0.0,)

    def slowest_wait_s(self, drawn_token_s: Values) -> Values:
        return self.longest.wait_s + np.interp(drawn_token_s, self.paces_s, self.unlucky_s)


@lru_cache(maxsize=64)
def pacing_of(turns: Turns, awaited: float, segment_tokens: float = math.inf) -> Pacing:
    """Return the pacing of a round that gives each response at most `segment_tokens`, and waits for so many to end.

    The slowest sample is the longest where decoding takes the time, and the unluckiest where answers do.
    """
    usual = _rates(turns, turns.response.moment(1))
    if not awaited:
        return Pacing(usual, usual)
    rarest = rarest_share(awaited)
    length = turns.response.quantile(1 - rarest)
    longest = _rates(turns, length)
    if not (usual.wait_s and turns.deviation_s):
        return Pacing(usual, longest)
    # Classes of responses, by the share that are longer.
    borders = np.geomspace(rarest / 50, 1, 64)
    lengths = np.array([[turns.response.quantile(1 - share)] for share in np.sqrt(borders[1:] * borders[:-1])])
    counts, part = turns.count_at(lengths), np.minimum(1, segment_tokens / lengths)
    drawn, answers = part * (lengths - (counts - 1) * turns.observation), part * (counts - 1 + turns.asks_last)
    chances, waits_s = np.diff(borders[1:], prepend=0)[:, None] * _CHANCES, _summed_waits_s(turns, answers)

    def slowest_s(times_s: Values) -> float:
        times_s = np.broadcast_to(times_s, chances.shape).ravel()
        order = np.argsort(times_s)
        return float(times_s[order] @ np.diff(chances.ravel()[order].cumsum() ** awaited, prepend=0))

    paces_s = _PACES * turns.wait_s / turns.drawn_tokens
    beyond_s = [
        slowest_s(pace * drawn + waits_s) - slowest_s(pace * drawn + answers * turns.time_s) for pace in paces_s
    ]
    return Pacing(usual, longest, paces_s, np.maximum(0, beyond_s) / max(1, min(length, segment_tokens) - 1))


def longest_wait_s(turns: Turns, samples: int) -> float:
    """Return the most that one of so many samples is expected to wait for its answers."""
    length = turns.response.quantile(1 - rarest_share(samples))
    return float(pacing_of(turns, samples).slowest_wait_s(0.0)) * max(1, length - 1)


def deviation_for_s(turns: Turns, samples: int, longest_s: float) -> float:
    """Return the deviation of an answer's time under which the longest wait of so many samples is as was measured.

    It stands also for slow answers that keep coming to the same samples.
    """
    deviations_s = turns.time_s * np.array([0, 0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3])
    waits_s = [longest_wait_s(turns._replace(deviation_s=each), samples) for each in deviations_s]
    return float(np.interp(longest_s, np.maximum.accumulate(waits_s), deviations_s))


def _rates(turns: Turns, length: float) -> Rates:
    """Return the rates of a response of this length, whose first token comes with the prefill."""
    count, tokens = turns.count_at(length), max(1, length - 1)
    drawn = max(0, 1 - (count - 1) * turns.observation / tokens)
    return Rates(drawn, (count - 1) / tokens, (count - 1 + turns.asks_last) * turns.time_s / tokens)


def _summed_waits_s(turns: Turns, answers: Values) -> Values:
    """Return the time of so many answers at each of `_DEVIATIONS`: a gamma's, by Wilson and Hilferty's cube.

    The cube loses the mean of a sum that deviates by more than that mean. Such a sum is taken to be exponential for a
    few samples and nothing for the others, with the same mean and deviation.
    """
    shape = np.maximum(answers * (turns.time_s / turns.deviation_s) ** 2, 1e-12)
    cubed = np.maximum(0, 1 - 1 / (9 * shape) + _DEVIATIONS / (3 * np.sqrt(shape))) ** 3
    waiting = 2 * shape / (1 + shape)
    rare = np.maximum(0, np.log(waiting / _SHARES_ABOVE)) / waiting
    return answers * turns.time_s * np.where(shape < 1, rare, cubed)


def overlapped_s(alone_s: Values, together_s: Values, wait_s: Values) -> Values:
    """Return the time of a token with its wait, where the others run while one waits.

    Computing takes `alone_s`, and up to `together_s` with the share of the time that a sequence spends on it. This is
    the root of the quadratic that results. It is no less than either `together_s` or `alone_s + wait_s`.
    """
    return (together_s + wait_s + np.sqrt((together_s - wait_s) ** 2 + 4 * alone_s * wait_s)) / 2
