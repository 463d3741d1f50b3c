"""Gathers what a prediction assumes and expects of drafts, dropped groups, stale tokens and turns."""

from typing import NamedTuple

from realplan.planner.cost.calls.rollouts import steady_state_of
from realplan.planner.cost.calls.turns import longest_wait_s, turns_of
from realplan.planner.cost.model import CostModel
from realplan.planner.program.admission import Admission
from realplan.planner.program.instructions import Program


class RolloutFigures(NamedTuple):
    """Holds figures of a step in the long run. Each is None where the plan has no use for it.

    An age is how many versions of the weights lie between the one that drew a token and the one that trains on it.
    """

    acceptance: float | None = None
    kept_share: float | None = None
    groups_started: float | None = None
    rounds: float | None = None
    stale_token_share: float | None = None
    mean_age: float | None = None
    max_age: int | None = None
    # Of an agent's mean sample, but for the longest wait, which is among those of a step.
    turns: float | None = None
    observation: float | None = None
    trained_tokens: float | None = None
    wait_s: float | None = None
    longest_wait_s: float | None = None


def rollout_figures(costs: CostModel, program: Program) -> RolloutFigures:
    job, figures = costs.job, RolloutFigures()
    if not job.dataflow.generator:
        return figures
    if any(run.options.draft_tokens for run in program.runs):
        figures = figures._replace(acceptance=costs.acceptance or 0.0)
    if sampling := job.algorithm.dynamic_sampling:
        figures = figures._replace(kept_share=sampling.kept_share)
    if turns := turns_of(job):
        figures = figures._replace(
            turns=turns.mean_count,
            observation=turns.observation,
            trained_tokens=turns.drawn_tokens,
            wait_s=turns.wait_s,
            longest_wait_s=longest_wait_s(turns, job.batch.samples),
        )
    # Another framework fills its batches by the clock, so that the buffer's counts say nothing of it.
    if not costs.has_native_rollouts or not ((admission := Admission.of(job)) or job.training.staleness):
        return figures
    state = steady_state_of(job)
    if admission:
        figures = figures._replace(groups_started=state.groups_started, rounds=state.rounds)
    if state.mean_age:
        most = admission.most_age if admission else job.training.staleness
        figures = figures._replace(stale_token_share=state.stale_token_share, mean_age=state.mean_age, max_age=most)
    return figures
