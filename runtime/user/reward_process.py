"""Calls a reward function that has `timeout_s` in a child process, and kills that when a call overruns.

The child calls the function in its main thread.
"""

from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from realplan.planner.spec.rewards import RewardFunction
from realplan.runtime.user.child import Child, greet_parent
from realplan.runtime.user.failure import Failure
from realplan.runtime.user.imports import code_of
from realplan.runtime.user.reward_calls import Answer, Calls, RewardCaller, Watcher, ends_the_run

# The child cancels coroutines itself, which keeps the others running. This is its time to say so.
_CANCELLING_S = 1.0


class _Loss(NamedTuple):
    """Says why a child gave no more answers, and in which call if only one was running."""

    failure: Failure
    call: int | None


class RewardProcess:
    """Answers as a `RewardCaller` does, for calls of one sample each. The child starts when it is first needed."""

    def __init__(self, spec: RewardFunction, steps: int, variables: Mapping[str, str]) -> None:
        assert spec.timeout_s
        self._spec, self._timeout_s, self._variables = spec, spec.timeout_s, variables
        # The file is read once, so that a child which starts late in a run does not pick up edits.
        self._opening = spec, steps, code_of(spec.function)
        self._child: Child | None = None

    def close(self) -> None:
        """Kill the child, with whatever it has started."""
        if self._child:
            self._child.close()
        self._child = None

    def answer(self, calls: Calls, step: int) -> dict[int, Answer]:
        answers: dict[int, Answer] = {}
        groups = [list(calls)]
        while groups and not any(ends_the_run(self._spec, answer) for answer in answers.values()):
            if not (group := groups.pop()):
                continue
            answered, loss = self._attempt({call: calls[call] for call in group}, step)
            answers |= answered
            # A coroutine that was cancelled may have left a thread behind.
            if loss or any(answer.outcomes == [Failure.after(self._timeout_s)] for answer in answered.values()):
                self.close()
            left = [call for call in group if call not in answers]
            if not (loss and left):
                continue
            if loss.call is None and len(left) > 1:
                # Any of the coroutines may have held up all the others. Halving finds it.
                groups += [left[len(left) // 2 :], left[: len(left) // 2]]
            else:
                culprit = left[0] if loss.call is None else loss.call
                answers[culprit] = Answer([loss.failure], {})
                groups.append([call for call in left if call != culprit])
        return answers

    def _attempt(self, calls: Calls, step: int) -> tuple[dict[int, Answer], _Loss | None]:
        """Return the answers that the child gives, until it has finished or is lost."""
        if not self._child or not self._child.is_alive:
            self.close()
            # No sample is charged for the import.
            self._child = Child(__name__, self._opening, self._spec.function, self._variables)
        connection = self._child.connection
        answers: dict[int, Answer] = {}
        running: int | None = None
        try:
            connection.send((calls, step))
            while connection.poll(self._timeout_s + (_CANCELLING_S if running is None else 0)):
                match connection.recv():
                    case "entered", call:
                        running = call
                    case "awaiting", _:
                        running = None
                    case "answered", (call, answer):
                        running, answers[call] = None, answer
                    case "finished", _:
                        return answers, None
        except (EOFError, OSError):
            return answers, _Loss(Failure.crash(self._child.fate()), running)
        return answers, _Loss(Failure.after(self._timeout_s), running)


class _Reporter(Watcher):
    def __init__(self, parent: Connection) -> None:
        self._parent = parent

    def entered(self, call: int) -> None:
        self._parent.send(("entered", call))

    def awaiting(self) -> None:
        self._parent.send(("awaiting", None))

    def answered(self, call: int, answer: Answer) -> None:
        self._parent.send(("answered", (call, answer)))


def _serve(parent: Connection, caller: RewardCaller) -> None:
    with suppress(EOFError):
        while True:
            calls, step = parent.recv()
            caller.answer(calls, step, _Reporter(parent))
            parent.send(("finished", None))


if __name__ == "__main__":
    _serve(*greet_parent(RewardCaller))
