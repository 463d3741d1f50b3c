"""Calls one reward function in this process, in verl's signature or in TRL's, and reads what it returns."""

import asyncio
import inspect
import math
import signal
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, NamedTuple

from realplan.planner.errors import InputError
from realplan.planner.spec.rewards import RewardFunction
from realplan.runtime.data.messages import Messages
from realplan.runtime.user.arguments import accepted_by
from realplan.runtime.user.failure import Failure, finite
from realplan.runtime.user.imports import import_function

_SIGNATURES = "(data_source, solution_str, ground_truth, extra_info), as in verl, or (prompts, completions, **columns)"


class RewardInput(NamedTuple):
    """Holds all that a function may be told of one sample."""

    prompt: Any
    text: str
    tokens: list[int]
    # Those of its row, but for the prompt's.
    columns: dict[str, Any]
    ground_truth: Any
    messages: Messages | None = None

    @property
    def completion(self) -> str | Messages:
        """Return the response as TRL's functions get it: as text after text, and as messages after messages."""
        if isinstance(self.prompt, str):
            return self.text
        return deepcopy(self.messages) or [{"role": "assistant", "content": self.text}]


class Result(NamedTuple):
    """Holds what a function returned for one sample. A score of None means that it does not apply."""

    score: float | None
    extras: dict[str, float]


class Answer(NamedTuple):
    """Holds the outcome of one call for each of its samples, and the numbers that it logged."""

    outcomes: list[Result | Failure]
    logged: dict[str, list[float]]


# The samples of each call to make, by a number that its answer goes by.
Calls = Mapping[int, Sequence[RewardInput]]


class Watcher:
    """Hears how the calls get on, and does nothing about it."""

    def entered(self, call: int) -> None:
        """Note that a call has the thread to itself until it returns."""

    def awaiting(self) -> None:
        """Note that a coroutine starts, beside any others."""

    def answered(self, call: int, answer: Answer) -> None:
        """Note that a call has ended."""


class RewardCaller:
    def __init__(self, spec: RewardFunction, steps: int, code: bytes | None = None) -> None:
        self._spec, self._steps, self._function = spec, steps, import_function(spec.function, code=code)
        try:
            self.signature = inspect.signature(self._function)
        except ValueError:  # A function written in C may have none.
            self.signature = inspect.Signature()
        self.takes_lists = not {"prompts", "completions", "completion_ids"}.isdisjoint(self.signature.parameters)
        if not self.takes_lists and "solution_str" not in self.signature.parameters:
            raise InputError(f"{spec.function}: a reward function takes {_SIGNATURES}, as in TRL")
        # One loop for the whole run, since a client that the function keeps belongs to the loop that made it.
        self._runner = asyncio.Runner()

    def close(self) -> None:
        self._runner.close()

    def check(self, sample: RewardInput) -> None:
        """Raise TypeError if the function cannot be called on this sample."""
        self.signature.bind(**self._arguments([sample], 1, _Log()))

    def answer(self, calls: Calls, step: int, watcher: Watcher = Watcher()) -> dict[int, Answer]:  # noqa: B008
        """Make the calls in order, and then await their coroutines all at once.

        Without `on_error`, a call that fails is the last to be made.
        """
        answers: dict[int, Answer] = {}
        logs = {call: _Log() for call in calls}

        def finish(call: int, returned: Any) -> None:
            answers[call] = Answer(self._outcomes(returned, len(calls[call])), dict(logs[call].numbers))
            watcher.answered(call, answers[call])

        async def await_and_finish(call: int, awaitable: Awaitable[Any]) -> None:
            watcher.awaiting()
            finish(call, await self._awaited(awaitable))

        coroutines = []
        for call, samples in calls.items():
            watcher.entered(call)
            returned = self._called(self._arguments(samples, step, logs[call]))
            if inspect.isawaitable(returned):
                coroutines.append(await_and_finish(call, returned))
                continue
            finish(call, returned)
            if ends_the_run(self._spec, answers[call]):
                break
        if coroutines:
            loop = self._runner.get_loop()
            loop.run_until_complete(asyncio.gather(*map(loop.create_task, coroutines)))
            signal.alarm(0)
        return answers

    def _called(self, arguments: dict[str, Any]) -> Any:
        try:
            return self._function(**arguments)
        except BaseException as error:  # sys.exit and math-verify's time-out raise no `Exception`.
            return Failure.of(error)
        finally:
            signal.alarm(0)  # One that the function left set would end the process later.

    async def _awaited(self, awaitable: Awaitable[Any]) -> Any:
        limit_s = self._spec.timeout_s
        try:
            async with asyncio.timeout(limit_s) as limit:
                returned = await awaitable
        except BaseException as error:
            returned = Failure.of(error)
        return Failure.after(limit_s) if limit_s and limit.expired() else returned

    def _outcomes(self, returned: Any, count: int) -> list[Result | Failure]:
        if isinstance(returned, Failure):
            return [returned] * count
        if not self.takes_lists:
            return [_outcome(returned)]
        if (items := _items(returned)) is None or len(items) != count:
            return [Failure.unexpected("a list with a reward for each completion", returned)] * count
        return list(map(_outcome, items))

    def _arguments(self, samples: Sequence[RewardInput], step: int, log: "_Log") -> dict[str, Any]:
        # Copies, so that a function which writes to its arguments changes neither the data nor another's arguments.
        samples = [sample._replace(tokens=list(sample.tokens), **_copied_row(sample)) for sample in samples]
        first = samples[0]
        if self.takes_lists:
            columns: dict[str, Any] = {name: [sample.columns[name] for sample in samples] for name in first.columns}
            provided = {
                "prompts": [sample.prompt for sample in samples],
                "completions": [sample.completion for sample in samples],
                "completion_ids": [sample.tokens for sample in samples],
                "trainer_state": SimpleNamespace(global_step=step - 1, max_steps=self._steps),
                "log_metric": log.metric,
                "log_extra": log.extra,
            }
        else:
            columns = first.columns
            provided = {
                "data_source": columns.get("data_source"),
                "solution_str": first.text,
                "ground_truth": first.ground_truth,
                "extra_info": columns.get("extra_info") or dict(columns),
            }
        return accepted_by(self.signature, columns | provided) | self._spec.kwargs


def ends_the_run(spec: RewardFunction, answer: Answer) -> bool:
    return spec.on_error is None and any(isinstance(outcome, Failure) for outcome in answer.outcomes)


class _Log:
    """Collects the numbers that one call logs through TRL's `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self.numbers: dict[str, list[float]] = defaultdict(list)

    def metric(self, name: str, value: Any) -> None:
        if (number := finite(value)) is not None:
            self.numbers[name].append(number)

    def extra(self, column: str, values: Sequence[Any]) -> None:
        for value in values:
            self.metric(column, value)


def _copied_row(sample: RewardInput) -> dict[str, Any]:
    return deepcopy({"prompt": sample.prompt, "columns": sample.columns, "ground_truth": sample.ground_truth})


def _items(returned: Any) -> list[Any] | None:
    try:
        return None if isinstance(returned, Mapping | str | bytes | set) or not len(returned) else list(returned)
    except TypeError:
        return None


def _outcome(returned: Any) -> Result | Failure:
    values = dict(returned) if isinstance(returned, Mapping) else {"score": returned}
    given = values.pop("score", math.nan)
    if (score := finite(given)) is None and given is not None:
        return Failure.unexpected("a finite number or None, or a dict with one as 'score'", returned)
    return Result(score, {str(name): number for name, value in values.items() if (number := finite(value)) is not None})
