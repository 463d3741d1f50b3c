"""Searches in a process of its own, which can be ended at any moment and cannot take the run down with it."""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from tempfile import TemporaryFile

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import Profile
from realplan.planner.errors import RunError
from realplan.planner.report.progress import no_status
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job
from realplan.runtime.replanning.policy import ReplanningPolicy

# Beyond its own time, for starting, pricing and compiling, none of which can be cut short.
_GRACE_S = 120.0
_POLL_S = 0.1

# Each call's entry, and their order.
FoundPlan = tuple[dict[str, CallEntry], tuple[str, ...]]


@dataclass(frozen=True)
class SearchRequest:
    job: Job
    profile: Profile | None
    # Predicted from that profile.
    present_s: float
    steps_left: int
    policy: ReplanningPolicy


def search_in_subprocess(request: SearchRequest, must_stop: Callable[[], bool]) -> FoundPlan | None:
    """Search in another process, and return None where nothing can be faster or nothing leaves the margin free.

    Raises RunError if it fails, overruns or is stopped.
    """
    limit_s = request.policy.search_s(request.present_s * request.steps_left) + _GRACE_S
    deadline = time.monotonic() + limit_s
    with TemporaryFile() as asked, TemporaryFile() as answered, TemporaryFile() as errors:
        pickle.dump(request, asked)
        asked.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve()"],
            stdin=asked,
            stdout=answered,
            stderr=errors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C then reaches only the controller.
        )
        try:
            while process.poll() is None:
                if must_stop():
                    raise RunError("the run was asked to stop")
                if time.monotonic() > deadline:
                    raise RunError(f"it had no result after {limit_s:.0f} s")
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_S)
        finally:
            process.kill()
            process.wait()
        errors.seek(0)
        answered.seek(0)
        if process.returncode:
            last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise RunError(last_line if process.returncode > 0 else f"signal {-process.returncode} ended it")
        found: FoundPlan | None = pickle.load(answered)
        return found


def serve() -> None:
    controller = os.getppid()

    def check_on_the_controller(_: str) -> None:
        if os.getppid() != controller:
            sys.exit(1)

    pickle.dump(answer(pickle.load(sys.stdin.buffer), check_on_the_controller), sys.stdout.buffer)


def answer(request: SearchRequest, status: Callable[[str], None] = no_status) -> FoundPlan | None:
    """Search for a better plan.

    The bound for whole calls says about how much could be gained, and so how long to search.
    """
    from realplan.planner.search.best_plan import best_fused_plan
    from realplan.planner.search.bound.prover import plain_bound_s
    from realplan.planner.search.mcmc.chains import SearchBudget
    from realplan.planner.search.space.space import Space

    job, policy, started = request.job, request.policy, time.monotonic()
    space = Space.with_fsdp(CostModel(job, request.profile))
    if (possible_s := request.present_s - plain_bound_s(space.executable())) <= 0:
        return None
    budget = SearchBudget(0, policy.proposals, started + policy.search_s(possible_s * request.steps_left))
    plan, _ = best_fused_plan(space, job, request.profile, budget, status)
    if not plan.predict().leaves_margin:
        return None
    return {name: placement.to_entry() for name, placement in plan.calls.items()}, plan.order
