"""The predicted gain over the baselines as responses grow, with and without context parallelism, each searched.

Run it as `python -m benchmarks.long_context`. Every step has the same number of response tokens.
"""

import argparse
import logging
from pathlib import Path

import realplan
from benchmarks.comparison import markdown
from realplan.planner.report.plan_view import degrees_of
from realplan.planner.search.baselines import BASELINES

JOB = Path(__file__).parent.parent / "plans" / "grpo-32b-64-131k.yaml"
RESPONSES = [2**power for power in range(11, 18)]
GAINS = ("Response", "Step", *BASELINES)
ADDED = (
    "Response",
    "Trainer",
    "Generation",
    "Training",
    "Training with no `cp`",
    "Step with no `cp`",
    "Best baseline with no `cp`",
)


def searched(changes: dict[str, object]) -> realplan.Plan | None:
    try:
        return realplan.search(realplan.load_job(JOB, changes))
    except realplan.DoesNotFitError:
        return None


def rows_of(job: realplan.Job, response: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return this length's row in each of the two tables."""
    changes = {"lengths.response": response, "batch.prompts": job.batch.prompts * job.lengths.response.max // response}
    plan = realplan.search(realplan.load_job(JOB, changes))
    plain = searched(changes | {f"pin.{name}.cp": 1 for name in job.dataflow.names})
    predicted = plan.predict()

    def over_step(time_s: float | None) -> str:
        return f"{time_s / predicted.step_s:.2f}" if time_s else "no fit"

    def call_time(plan: realplan.Plan | None, name: str) -> str:
        return f"{plan.predict().calls[name].time_s:,.0f} s" if plan else "no fit"

    gains = f"{response:,}", f"{predicted.step_s:,.0f} s", *map(over_step, plan.search.baselines.values())
    return gains, (
        f"{response:,}",
        degrees_of(plan.calls["actor_train"].layout),
        call_time(plan, "actor_generate"),
        call_time(plan, "actor_train"),
        call_time(plain, "actor_train"),
        over_step(plain and plain.predict().step_s),
        over_step(plain and min(filter(None, plain.search.baselines.values()), default=None)),
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.getLogger("realplan").setLevel(logging.ERROR)
    gains, added = zip(*(rows_of(realplan.load_job(JOB), response) for response in RESPONSES), strict=True)
    print(markdown(GAINS, gains), markdown(ADDED, added), sep="\n\n")


if __name__ == "__main__":
    main()
