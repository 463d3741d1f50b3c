"""A user's reward function, in verl's signature or in TRL's."""

import asyncio
import importlib.util
import inspect
import math
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from realplan.planner.spec.errors import InputError, RunError, suggest
from realplan.planner.spec.models import RewardFunction

_SIGNATURES = "(data_source, solution_str, ground_truth, extra_info), as in verl, or (prompts, completions, **columns)"


class Reward:
    def __init__(self, spec: RewardFunction) -> None:
        self._spec, self._function = spec, _import(spec)
        self._signature = inspect.signature(self._function)
        self._is_batched = "completions" in self._signature.parameters
        if not self._is_batched and "solution_str" not in self._signature.parameters:
            raise InputError(f"{spec.function}: a reward function takes {_SIGNATURES}, as in TRL")

    def check(self, row: dict[str, Any], prompt_key: str) -> None:
        """Refuse a function that the data's columns and the job's kwargs cannot call."""
        try:
            self._signature.bind(**self._arguments(row, prompt_key, "", []))
        except TypeError as error:
            raise InputError(
                f"{self._spec.function}: cannot be called with the data's columns and the job's kwargs ({error})"
            ) from None

    def __call__(
        self, row: dict[str, Any], prompt_key: str, response: str, tokens: list[int], label: str
    ) -> dict[str, float]:
        """The `score`, and any other numbers that the function returned."""
        try:
            with _time_limit(self._spec.timeout_s):
                result = self._function(**self._arguments(row, prompt_key, response, tokens))
                result = asyncio.run(_awaited(result)) if inspect.isawaitable(result) else result
            (result,) = result if self._is_batched else [result]
            values = result if isinstance(result, dict) else {"score": result}
            score = float(values["score"])
            if not math.isfinite(score):
                raise ValueError(f"the reward is {score}")
        except Exception as error:
            raise RunError(f"{self._spec.name} failed on {label}: {type(error).__name__}: {error}") from error
        return {name: float(value) for name, value in values.items() if isinstance(value, int | float)} | {
            "score": score
        }

    def _arguments(self, row: dict[str, Any], prompt_key: str, response: str, tokens: list[int]) -> dict[str, Any]:
        prompt, columns = row[prompt_key], {name: value for name, value in row.items() if name != prompt_key}
        if self._is_batched:
            completion = response if isinstance(prompt, str) else [{"role": "assistant", "content": response}]
            own = {**columns, "prompts": prompt, "completions": completion, "completion_ids": tokens}
            offered: dict[str, Any] = {name: [value] for name, value in own.items()}
        else:
            verl_column = row["reward_model"] if isinstance(row.get("reward_model"), dict) else {}
            offered = {
                "data_source": row.get("data_source"),
                "solution_str": response,
                "ground_truth": verl_column.get("ground_truth", row.get("ground_truth", row.get("answer"))),
                "extra_info": row.get("extra_info", columns),
            }
        parameters = self._signature.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        return {name: value for name, value in offered.items() if takes_all or name in parameters} | self._spec.kwargs


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


@contextmanager
def _time_limit(timeout_s: float | None) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise TimeoutError(f"it took longer than timeout_s, {timeout_s} s")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, timeout_s or 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _import(spec: RewardFunction) -> Callable[..., Any]:
    module_spec = importlib.util.spec_from_file_location("realplan_reward", spec.file)
    if not spec.file.is_file() or module_spec is None or module_spec.loader is None:
        raise InputError(f"{spec.file}: no such file; models.reward names it, relative to the job")
    module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
    if str(spec.file.parent) not in sys.path:
        sys.path.append(str(spec.file.parent))  # It may import its neighbours.
    try:
        module_spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(f"{spec.file}: cannot be imported ({type(error).__name__}: {error})") from None
    functions: dict[str, Callable[..., Any]] = {name: value for name, value in vars(module).items() if callable(value)}
    if spec.name not in functions:
        hint = f"; {suggest(spec.name, functions)}" if functions else ""
        raise InputError(f"{spec.file}: defines no function '{spec.name}'{hint}")
    return functions[spec.name]
