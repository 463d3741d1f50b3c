"""Runs a rehearsal: it shares the ranks out among processes, and judges what they recorded."""

import importlib.util
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.overhead import overhead_bytes
from realplan.planner.errors import InputError, RunError
from realplan.planner.plan import Plan
from realplan.planner.program.checker import check_program
from realplan.planner.report.progress import Status
from realplan.planner.report.rehearsal import Rehearsal
from realplan.planner.spec.cluster import usable_cores
from realplan.runtime.launch.workers import environment
from realplan.runtime.preflight import check_is_native
from realplan.runtime.rehearsal.replay import replay
from realplan.runtime.rehearsal.script import Played, RehearsalScript, ranks_to_play, script_of

PLAYER_MODULE = "realplan.runtime.rehearsal.player"
# Each holds torch and Megatron, in most of a GiB.
_MOST_PLAYERS = 8
_LOG_END_CHARACTERS = 2000


def rehearse(plan: Plan, status: Status) -> Rehearsal:
    _check_playable(plan)
    costs = CostModel(plan.job, plan.profile)
    played = play_ranks(script_of(costs, plan.program), ranks_to_play(plan.program), status)
    for rank, result in played.items():
        if result.leaked_bytes > 0:
            raise RunError(
                f"device {rank} leaks: each step leaves {result.leaked_bytes:,} more bytes of tensors behind"
            )
    status("Replaying the messages")
    messages = replay({rank: result.trace for rank, result in played.items()})
    peaks = {rank: result.peak_bytes for rank, result in played.items()}
    return Rehearsal(plan.predict(), peaks, overhead_bytes(costs, plan.program), messages)


def _check_playable(plan: Plan) -> None:
    check_is_native(plan)
    for name, placement in plan.calls.items():
        if placement.layout.engine == "vllm":
            raise InputError(
                f"{plan.origin}: calls.{name}: engine vllm cannot be rehearsed, since it needs a device; to rehearse "
                "the other calls, write engine: megatron there in a copy of the plan"
            )
    check_program(plan.program, plan.job.dataflow)
    if not plan.job.cluster.is_cpu and not all(map(importlib.util.find_spec, ("triton", "liger_kernel"))):
        raise InputError("to rehearse a plan for GPUs, install the 'run' extra on Linux, where it has their kernels")


def play_ranks(script: RehearsalScript, ranks: Sequence[int], status: Status) -> dict[int, Played]:
    count, played = min(len(ranks), usable_cores(), _MOST_PLAYERS), {}
    with ExitStack() as stack:
        players = [stack.enter_context(_player(script, ranks[first::count])) for first in range(count)]
        for done, rank in enumerate(ranks):
            status(f"Playing ranks: {done} of {len(ranks)} done")
            played[rank] = next(players[done % count])
    return played


@contextmanager
def _player(script: RehearsalScript, ranks: Sequence[int]) -> Iterator[Iterator[Played]]:
    """Start a process of its own, since playing changes torch and Megatron for good."""

    def results() -> Iterator[Played]:
        assert process.stdout
        for rank in ranks:
            try:
                played = pickle.load(process.stdout)
            except EOFError:
                log.seek(0)
                raise RunError(
                    f"the process that plays device {rank} ended:\n{log.read()[-_LOG_END_CHARACTERS:]}"
                ) from None
            if played.failure:
                raise RunError(f"device {rank} failed {played.failure}")
            yield played

    command, settings = (
        [sys.executable, "-P", "-m", PLAYER_MODULE],
        environment(is_cpu=True) | {"TRITON_INTERPRET": "0"},
    )
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile("w+", errors="replace") as log:
        pickle.dump((script, ranks), request)
        request.seek(0)
        with subprocess.Popen(command, stdin=request, stdout=subprocess.PIPE, stderr=log, env=settings) as process:
            try:
                yield results()
            finally:
                process.kill()
