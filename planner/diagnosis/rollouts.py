"""Reads from a framework's steps the groups that its filter keeps, the drafts that are accepted, and tools' time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.profile.file import KeptShare, Profile, TurnTime
from realplan.planner.diagnosis.measurements import Measurements
from realplan.planner.diagnosis.turns import logged_turns
from realplan.planner.frameworks.dialects.rollout import GENERATE
from realplan.planner.frameworks.reading.reader import Reading
from realplan.planner.spec.job import Job

# A step's metrics: its rounds of generation, the groups that its filter dropped, the kept ones that it had no room
# for, and the tokens that a sequence gained in an engine step with drafts.
ROUNDS, DROPPED, SURPLUS, GAINED = "num_gen_batches", "dropped_groups", "surplus_groups", "spec_accept_length"


class Rates(NamedTuple):
    """Holds what a log shows in place of some assumptions of its job."""

    kept_share: KeptShare | None
    acceptance: float | None
    turn_time: TurnTime | None

    @property
    def overrides(self) -> list[str]:
        values = {
            "algorithm.dynamic_sampling.kept_share": self.kept_share and self.kept_share.measured,
            "speculation.acceptance": self.acceptance,
            "environment.time_per_turn_s": self.turn_time and self.turn_time.mean_s,
        }
        return [f"{key}={value:g}" for key, value in values.items() if value is not None]

    def added_to(self, profile: Profile) -> Profile:
        assert profile.observed, "a correction has what was observed"
        return profile.model_copy(update={"observed": profile.observed.model_copy(update=self._asdict())})


def rates_of(reading: Reading, measurements: Measurements, overrides: Sequence[str]) -> Rates:
    """Return the rates that a log shows, apart from one that the user has set."""
    job, entry, given = reading.job, reading.entries.get(GENERATE), " ".join(overrides)
    kept, acceptance = None, None
    if (sampling := job.algorithm.dynamic_sampling) and (share := _kept_share(job, measurements)):
        kept = KeptShare(assumed=sampling.kept_share, measured=max(0.01, round(share, 2)))
    if entry and entry.draft_tokens and (gained := measurements.typical(GAINED)):
        acceptance = acceptance_of(gained, entry.draft_tokens)
    time_s = None if "time_per_turn_s" in given else logged_turns(job, measurements).time_per_turn_s
    turn_time = TurnTime(assumed_s=0.0, mean_s=float(f"{time_s:.3g}")) if time_s else None
    return Rates(None if "kept_share" in given else kept, None if "acceptance" in given else acceptance, turn_time)


def acceptance_of(gained_tokens: float, draft_tokens: int) -> float:
    """Return the chance that a drafted token is accepted, from the tokens that an engine step gains in the mean.

    A step gains a token of its own, and each drafted one if those before it were accepted too.
    """
    chances = np.linspace(0, 1, 101)
    return round(float(np.interp(gained_tokens, np.polyval([1] * (draft_tokens + 1), chances), chances)), 2)


def _kept_share(job: Job, measurements: Measurements) -> float | None:
    prompts = job.batch.prompts
    if job.framework and (rounds := measurements.typical(ROUNDS)):
        # The batch was full at some point in the last round, which is taken to be its middle.
        return min(1.0, prompts / (job.framework.started_prompts or prompts) / max(0.5, rounds - 0.5))
    if not (dropped := measurements.series(DROPPED)):
        return None
    # A step that drops nothing prints nothing.
    kept = prompts * len(measurements.steady) + sum(measurements.series(SURPLUS))
    return kept / (kept + sum(dropped))
