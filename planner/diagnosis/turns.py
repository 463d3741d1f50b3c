"""Reads from a framework's steps how many turns a sample takes, what its tools add, and how long they take."""

from collections.abc import Iterator
from typing import NamedTuple

from realplan.planner.diagnosis.measurements import DRAWN, Measurements
from realplan.planner.spec.job import Job

# A step's metrics, each a mean over its samples: the model's turns, and the time in all of a sample's tools.
TURNS, TOOLS_TIME = "sample_turns", "sample_tools_s"


class LoggedTurns(NamedTuple):
    """Holds the means that a log shows of an agent, as a job states them."""

    turns: float | None = None
    observation: float | None = None
    time_per_turn_s: float | None = None

    def describe(self) -> Iterator[str]:
        if self.turns:
            observed = f", with {self.observation:,.0f} tokens between two" if self.observation else ""
            waited = f", and its tools take {self.time_per_turn_s:.2g} s a turn" if self.time_per_turn_s else ""
            yield f"The mean sample has {self.turns:.1f} turn{'s' * (self.turns > 1)}{observed}{waited}."


def logged_turns(job: Job, measurements: Measurements) -> LoggedTurns:
    """Return what the log shows. A user's count of turns serves where it has none, to divide its sums by."""
    logged = measurements.typical(TURNS)
    turns = max(1.0, round(logged, 2)) if logged else job.lengths.turns
    if not turns or turns == 1:
        return LoggedTurns(turns if job.environment else None)
    whole, drawn, tools_s = map(measurements.typical, ("response_length/mean", DRAWN, TOOLS_TIME))
    observation = round((whole - drawn) / (turns - 1), 1) if whole and drawn and whole > drawn else None
    return LoggedTurns(turns, observation, tools_s / (turns - 1) if tools_s else None)
