"""What partial rollouts, dynamic sampling and drafts are predicted to gain on a job with a long tail, each searched.

Run it as `python -m benchmarks.long_tail`. It exits with 1 on a miss.
"""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any, NamedTuple

import realplan
from benchmarks.comparison import markdown
from realplan.planner.cost.calls.rollouts import steady_state_of

JOB = Path(__file__).parent.parent / "plans" / "grpo-7b-64-reasoning.yaml"
PARTIAL, ACCEPTANCE, DYNAMIC = "training.partial_rollout_tokens", "speculation.acceptance", "algorithm.dynamic_sampling"


class Case(NamedTuple):
    changes: dict[str, Any]
    least_gain: float | None = None


CASES = [
    Case({}),
    Case({PARTIAL: 4096}, least_gain=2.0),
    Case({PARTIAL: 2048}),
    Case({PARTIAL: 4096, "training.staleness": 1}),
    Case({ACCEPTANCE: 0.5}, least_gain=1.3),
    Case({ACCEPTANCE: 0.25}),
    Case({PARTIAL: 4096, ACCEPTANCE: 0.5}),
    Case({DYNAMIC: True}),
    Case({DYNAMIC: True, PARTIAL: 4096}),
]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    logging.getLogger("realplan").setLevel(logging.ERROR)
    plans = [realplan.search(realplan.load_job(JOB, case.changes)) for case in CASES]
    rows, all_met = [], True
    for (changes, least_gain), plan in zip(CASES, plans, strict=True):
        predicted, state = plan.predict(), steady_state_of(plan.job)
        gain = plans[0].predict().step_s / predicted.step_s
        met = gain >= (least_gain or 0)
        all_met &= met
        rows.append(
            (
                ", ".join(f"`{key}={str(value).lower()}`" for key, value in changes.items()) or "nothing",
                f"{predicted.step_s:.0f} s",
                f"{predicted.calls['actor_generate'].time_s:.0f} s",
                f"{gain:.2f}",
                plan.calls["actor_generate"].options.draft_tokens,
                f"{state.mean_age:.1f}",
                f"{least_gain}: {'met' if met else 'MISSED'}" if least_gain else "",
            )
        )
    print(markdown(("Set", "Step", "Generation", "Gain", "`draft_tokens`", "Mean age", "Target"), rows))
    sys.exit(not all_met)


if __name__ == "__main__":
    main()
