"""Ranks the layouts under which one job was measured on one cluster."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from benchmarks.real_steps.runs import Run, grouped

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
    return [[replace(run, lengths=job[0].lengths) for run in job] for job in jobs.values()]


def rankings(job: list[Run]) -> list[Ranking]:
    """Rank by the step, and also by the update if that is all that some runs timed."""
    ran = [run for run in job if run.measured_s]
    stages = ["step"] if all("step" in run.measured_s for run in ran) else ["step", "update_actor"]
    return [ranking for stage in stages if (ranking := _ranking(ran, stage))]


def _ranking(runs: list[Run], stage: str) -> Ranking | None:
    timed = sorted((run for run in runs if stage in run.measured_s), key=lambda run: run.measured_s[stage])
    # Runs that differ only in a version or a kernel are one plan, and so have one prediction.
    layouts = grouped(timed, lambda run: run.predicted_s()[stage])
    if len(layouts) < 2:
        return None
    row, firsts = runs[0].row, layouts[min(layouts)]
    title = f"{row['path'].removesuffix('.csv')}, {row['gpus']} {row['gpu']}, minibatch {row['minibatch_prompts']}"
    first_s = firsts[0].measured_s[stage], firsts[-1].measured_s[stage]
    return Ranking(title, stage, len(layouts), firsts[0], timed[0], first_s)


def ran_out_of_memory(run: Run) -> bool:
    return "OUT OF MEMORY" in (run.row["notes"] or "")
