"""Ranks the layouts under which one job was measured on one cluster."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from benchmarks.real_steps.runs import Run, grouped
from realplan.planner.diagnosis.correction import with_lengths

_SAME_JOB_AND_CLUSTER = ("path", "gpu", "gpus", "prompts", "minibatch_prompts")


@dataclass(frozen=True)
class Ranking:
    """Holds the layout that is predicted fastest, and the one that was. They are timed by `stage`."""

    title: str
    stage: str
    layouts: int
    first: Run
    best: Run
    # The first-ranked layout at its best time, and at its worst where it was measured with several versions.
    first_s: tuple[float, float]

    @property
    def regret(self) -> float:
        return self.first_s[0] / self.best.measured_s[self.stage] - 1


def jobs_of(runs: Iterable[Run]) -> list[list[Run]]:
    """Group the runs by job and cluster. Those of a job share the lengths of its first, since most state none."""
    jobs = grouped((run for run in runs if run.plan), lambda run: tuple(map(run.row.get, _SAME_JOB_AND_CLUSTER)))
    return [[_with_lengths_of(job[0], run) for run in job] for job in jobs.values()]


def rankings(job: list[Run]) -> Iterator[Ranking]:
    """Rank by the step, and also by the update if that is all that some runs timed."""
    ran = [run for run in job if run.measured_s]
    stages = ["step"] if all("step" in run.measured_s for run in ran) else ["step", "update_actor"]
    for stage in stages:
        timed = [run for run in ran if stage in run.measured_s]
        # Runs that differ only in a version or a kernel are one plan, and so have one prediction.
        layouts = grouped(timed, lambda run: run.predicted_s()[stage])
        if len(layouts) > 1:
            row, firsts = job[0].row, sorted(layouts[min(layouts)], key=lambda run: run.measured_s[stage])
            title = f"{row['path'].removesuffix('.csv')}, {row['gpus']} {row['gpu']}"
            best = min(timed, key=lambda run: run.measured_s[stage])
            first_s = firsts[0].measured_s[stage], firsts[-1].measured_s[stage]
            yield Ranking(
                f"{title}, minibatch {row['minibatch_prompts']}", stage, len(layouts), firsts[0], best, first_s
            )


def ran_out_of_memory(run: Run) -> bool:
    return "OUT OF MEMORY" in (run.row["notes"] or "")


def _with_lengths_of(first: Run, run: Run) -> Run:
    assert run.plan
    return replace(run, plan=with_lengths(run.plan, first.lengths))
