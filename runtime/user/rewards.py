"""Calls a user's reward function, in verl's signature or in TRL's."""

import asyncio
import inspect
import logging
import math
import signal
from collections import defaultdict
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from realplan.planner.errors import InputError, RunError
from realplan.planner.spec.rewards import RewardFunction
from realplan.runtime.data.dataset import Dataset
from realplan.runtime.data.readers import plain_name
from realplan.runtime.user.imports import import_function

logger = logging.getLogger("realplan")

_SIGNATURES = "(data_source, solution_str, ground_truth, extra_info), as in verl, or (prompts, completions, **columns)"


class Response(NamedTuple):
    # Which sample this is, for a message.
    label: str
    row: int
    text: str
    tokens: list[int]


@dataclass
class Scores:
    rewards: list[float] = field(default_factory=list)
    # Whatever other numbers the function returned or logged.
    extras: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def log(self, name: str, value: Any) -> None:
        if (number := _number(value)) is not None and math.isfinite(number):
            self.extras[name].append(number)

    def log_each(self, name: str, values: Sequence[Any]) -> None:
        for value in values:
            self.log(name, value)


class _TimedOut(BaseException):
    """Ends a call that took too long. No `except Exception` in the user's function swallows it."""


class Reward:
    def __init__(self, spec: RewardFunction, steps: int) -> None:
        self._spec, self._steps, self._function = spec, steps, import_function(spec.function)
        self._signature = inspect.signature(self._function)
        self._takes_lists = not {"prompts", "completions", "completion_ids"}.isdisjoint(self._signature.parameters)
        if not self._takes_lists and "solution_str" not in self._signature.parameters:
            raise InputError(f"{spec.function}: a reward function takes {_SIGNATURES}, as in TRL")
        # One loop for the whole run, since a client that the function keeps belongs to the loop that made it.
        self._runner = asyncio.Runner()

    def close(self) -> None:
        self._runner.close()

    def check(self, dataset: Dataset) -> None:
        """Refuse a function that the data's columns and the job's kwargs cannot call."""
        try:
            self._signature.bind(**self._arguments(dataset, [Response("", 0, "", [])], 1, Scores()))
        except TypeError as error:
            raise InputError(
                f"{self._spec.function}: cannot be called with the columns of {dataset.table.path} "
                f"({', '.join(dataset.names)}) and the job's kwargs: {error}"
            ) from None
        if "ground_truth" in self._signature.parameters and not dataset.columns.truth and len(dataset.names) > 1:
            logger.warning(
                "%s: no column is known to hold the ground_truth, so %s gets None. If one does, set data.answer_key.",
                dataset.table.path,
                self._spec.name,
            )

    def __call__(self, dataset: Dataset, responses: Sequence[Response], step: int) -> Scores:
        """Score responses.

        TRL's functions get all the responses at once, unless each is timed. Coroutines run concurrently.
        """
        scores = Scores()
        together = self._takes_lists and not self._spec.timeout_s and responses
        batches = [responses] if together else [[response] for response in responses]
        waiting = []
        for batch in batches:
            with self._blaming(dataset, batch, step), _time_limit(self._spec.timeout_s):
                waiting.append(self._function(**self._arguments(dataset, batch, step, scores)))
        if any(map(inspect.isawaitable, waiting)):
            waiting = self._await_all(waiting)
        for batch, result in zip(batches, waiting, strict=True):
            with self._blaming(dataset, batch, step):
                if isinstance(result, BaseException):
                    raise result
                results = _as_list(result, len(batch)) if self._takes_lists else [result]
            for response, sample_result in zip(batch, results, strict=True):
                with self._blaming(dataset, [response], step):
                    _record(sample_result, scores)
        return scores

    def _await_all(self, waiting: list[Awaitable[Any]]) -> list[Any]:
        """Await all, and return each one's result or exception.

        The alarm catches a coroutine that blocks, or will not be cancelled.
        """
        limit_s = self._spec.timeout_s

        async def finish(awaitable: Awaitable[Any]) -> Any:
            try:
                async with asyncio.timeout(limit_s) as limit:
                    _set_alarm(limit_s and 2 * limit_s)
                    return await awaitable
            except (Exception, SystemExit, _TimedOut) as error:
                return _TimedOut() if limit.expired() else error

        loop = self._runner.get_loop()
        tasks = [loop.create_task(finish(awaitable)) for awaitable in waiting]
        with suppress(_TimedOut), _time_limit(None):
            loop.run_until_complete(asyncio.wait(tasks))
        return [task.result() if task.done() else _TimedOut() for task in tasks]

    @contextmanager
    def _blaming(self, dataset: Dataset, batch: Sequence[Response], step: int) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit, _TimedOut) as error:
            if len(batch) > 1:
                for response in batch:
                    self(dataset, [response], step)  # The one that fails alone names itself.
            culprit = f"{batch[0].label} ({dataset.table.where(batch[0].row)})"
            culprit = culprit if len(batch) == 1 else f"{len(batch)} samples together, from {culprit}"
            problem = f"{type(error).__name__}: {error}"
            if isinstance(error, _TimedOut):
                problem = f"it took longer than timeout_s, {self._spec.timeout_s:g} s"
            raise RunError(f"{self._spec.name} failed on {culprit}: {problem}") from error

    def _arguments(self, dataset: Dataset, batch: Sequence[Response], step: int, scores: Scores) -> dict[str, Any]:
        # Copies, so that a function which writes to its arguments does not change the data.
        rows = [deepcopy(dataset.table.rows[response.row]) for response in batch]
        others = [name for name in dataset.names if name != dataset.columns.prompt]
        if self._takes_lists:
            prompts = [dataset.example(response.row).prompt for response in batch]
            columns: dict[str, Any] = {name: [row.get(name) for row in rows] for name in others}
            provided = {
                "prompts": prompts,
                "completions": [
                    response.text if isinstance(prompt, str) else [{"role": "assistant", "content": response.text}]
                    for response, prompt in zip(batch, prompts, strict=True)
                ],
                "completion_ids": [response.tokens for response in batch],
                "trainer_state": SimpleNamespace(global_step=step - 1, max_steps=self._steps),
                "log_metric": scores.log,
                "log_extra": scores.log_each,
            }
        else:
            columns = {name: rows[0].get(name) for name in others}
            provided = {
                "data_source": rows[0].get("data_source"),
                "solution_str": batch[0].text,
                "ground_truth": dataset.columns.ground_truth(rows[0]),
                "extra_info": rows[0].get("extra_info") or dict(columns),
            }
        parameters = self._signature.parameters
        # A parameter `answer` is served by a column `Answer`.
        renamed = {plain_name(name): value for name, value in columns.items() if plain_name(name) in parameters}
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        accepted = {
            name: value for name, value in (renamed | columns | provided).items() if takes_all or name in parameters
        }
        return accepted | self._spec.kwargs


class Rewards:
    """Sums a job's reward functions, each times its weight."""

    def __init__(self, specs: Sequence[RewardFunction], steps: int) -> None:
        self._rewards = [(spec.weight, Reward(spec, steps)) for spec in specs]

    def close(self) -> None:
        for _, reward in self._rewards:
            reward.close()

    def check(self, dataset: Dataset) -> None:
        for _, reward in self._rewards:
            reward.check(dataset)

    def __call__(self, dataset: Dataset, responses: Sequence[Response], step: int) -> Scores:
        total = Scores([0.0] * len(responses))
        for weight, reward in self._rewards:
            scores = reward(dataset, responses, step)
            total.rewards = [a + weight * b for a, b in zip(total.rewards, scores.rewards, strict=True)]
            total.extras |= scores.extras
        return total


def _as_list(result: Any, count: int) -> list[Any]:
    if isinstance(result, dict | str) or not hasattr(result, "__len__") or len(result) != count:
        raise ValueError(f"expected a list with a reward for each completion, not {result!r:.60}")
    return list(result)


def _record(result: Any, scores: Scores) -> None:
    values = dict(result) if isinstance(result, dict) else {"score": result}
    reward = _number(values.pop("score", None))
    if reward is None or not math.isfinite(reward):
        raise ValueError(f"expected a finite number, or a dict with one as 'score', not {result!r:.60}")
    scores.rewards.append(reward)
    for name, value in values.items():
        scores.log(str(name), value)


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def _set_alarm(delay_s: float | None) -> None:
    signal.setitimer(signal.ITIMER_REAL, delay_s or 0)


@contextmanager
def _time_limit(limit_s: float | None) -> Iterator[None]:
    expired = False

    def expire(*_: object) -> None:
        nonlocal expired
        expired = True
        raise _TimedOut

    previous = signal.signal(signal.SIGALRM, expire)
    _set_alarm(limit_s)
    try:
        yield
    finally:
        _set_alarm(None)
        signal.signal(signal.SIGALRM, previous)
    if expired and limit_s:  # The function's bare `except` caught it.
        raise _TimedOut
