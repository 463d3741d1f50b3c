"""Scores responses with a job's reward functions: sums them by weight, and deals with the ones that fail."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, product
from typing import Any, NamedTuple

from realplan.planner.errors import InputError, RunError
from realplan.planner.spec.rewards import RewardFunction
from realplan.runtime.data.dataset import Dataset
from realplan.runtime.data.messages import Messages
from realplan.runtime.data.readers import plain_name
from realplan.runtime.samples.batch import Scored
from realplan.runtime.user.failure import Failure
from realplan.runtime.user.reward_calls import Answer, Result, RewardCaller, RewardInput
from realplan.runtime.user.reward_process import RewardProcess

logger = logging.getLogger("realplan")


class Response(NamedTuple):
    # Which sample this is, for a message.
    label: str
    row: int
    text: str
    tokens: list[int]
    # An agent's turns with their observations, where its prompt is messages.
    messages: Messages | None = None


@dataclass
class Scores:
    # NaN for a sample that no function applies to.
    rewards: list[float] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    # Whatever other numbers the functions returned or logged.
    extras: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))


class Rewards:
    """Scores responses. `variables` are set in the processes of the functions that have `timeout_s`."""

    def __init__(self, specs: Sequence[RewardFunction], steps: int, variables: Mapping[str, str] | None = None) -> None:
        self._steps = steps
        self._functions: dict[str, _Function] = {}
        for spec in specs:
            names = (spec.name if number == 1 else f"{spec.name}_{number}" for number in count(1))
            name = next(name for name in names if name not in self._functions)
            self._functions[name] = _Function(name, spec, steps, variables or {})

    def close(self) -> None:
        for function in self._functions.values():
            function.caller.close()

    def check(self, dataset: Dataset) -> None:
        """Refuse a function that the data's columns and the job's kwargs cannot call."""
        for spec in (function.spec for function in self._functions.values()):
            caller = RewardCaller(spec, self._steps)
            try:
                caller.check(_input(dataset, Response("", 0, "", [])))
            except TypeError as error:
                raise InputError(
                    f"{spec.function}: cannot be called with the columns of {dataset.table.path} "
                    f"({', '.join(dataset.names)}) and the job's kwargs: {error}"
                ) from None
            _warn_of_missing_columns(spec, caller.signature.parameters, dataset)
            has_truth = all(columns.truth for columns in dataset.columns_by_file)
            if "ground_truth" in caller.signature.parameters and not has_truth and len(dataset.names) > 1:
                logger.warning(
                    "%s: no column is known to hold the ground_truth, so %s gets None. "
                    "If one does, set data.answer_key.",
                    dataset.table.path,
                    spec.name,
                )

    def __call__(self, dataset: Dataset, responses: Sequence[Response], step: int) -> Scores:
        scores, inputs = Scores(), [_input(dataset, response) for response in responses]
        places = [f"{response.label} ({dataset.table.where(response.row)})" for response in responses]
        answers = {name: function.answer(inputs, places, step) for name, function in self._functions.items()}
        for name, answer in answers.items():
            for extra, numbers in answer.logged.items():
                scores.extras[self._name_of_extra(name, extra)] += numbers
        for index, sample in enumerate(inputs):
            self._add(sample, {name: answer.outcomes[index] for name, answer in answers.items()}, scores)
        return scores

    def _add(self, sample: RewardInput, outcomes: Mapping[str, Result | Failure], scores: Scores) -> None:
        parts: dict[str, float | None] = {}
        terms = []
        for name, outcome in outcomes.items():
            spec = self._functions[name].spec
            score, extras = outcome if isinstance(outcome, Result) else Result(spec.on_error, {})
            parts[name] = score
            if score is not None:
                terms.append(spec.weight * score)
            for extra, number in extras.items():
                key = self._name_of_extra(name, extra)
                parts[key] = number
                scores.extras[key].append(number)
        timed_out = [outcome.is_timeout for outcome in outcomes.values() if isinstance(outcome, Failure)]
        scores.rewards.append(sum(terms) if terms else math.nan)
        scores.scored.append(Scored(_as_json(sample.ground_truth), parts, timed_out.count(False), sum(timed_out)))

    def _name_of_extra(self, function: str, extra: str) -> str:
        """Put the function's name before an extra's, wherever that alone could mean two things."""
        return f"{function}/{extra}" if len(self._functions) > 1 or extra == function else extra


class _Function:
    """Gets one function's outcome for every sample, or ends the run."""

    def __init__(self, name: str, spec: RewardFunction, steps: int, variables: Mapping[str, str]) -> None:
        self._name, self.spec = name, spec
        self.caller = RewardProcess(spec, steps, variables) if spec.timeout_s else RewardCaller(spec, steps)
        self._logged_kinds: set[str] = set()

    def answer(self, inputs: Sequence[RewardInput], places: Sequence[str], step: int) -> Answer:
        """Give TRL's functions all the samples at once, unless each is timed. `places` name the samples."""
        if not (isinstance(self.caller, RewardCaller) and self.caller.takes_lists and len(inputs) > 1):
            return self._one_by_one(inputs, places, step)
        together = self.caller.answer({0: inputs}, step)[0]
        failures = {index: outcome for index, outcome in enumerate(together.outcomes) if isinstance(outcome, Failure)}
        if len(failures) < len(inputs):
            for index, failure in failures.items():
                self._note(failure, places[index])
            return together
        # One sample may have spoilt the whole call, and then fails alone.
        apart = self._one_by_one(inputs, places, step)
        self._note(failures[0], f"{len(inputs)} samples together, from {places[0]}")
        return apart

    def _one_by_one(self, inputs: Sequence[RewardInput], places: Sequence[str], step: int) -> Answer:
        whole = Answer([], defaultdict(list))
        answers = self.caller.answer({index: [sample] for index, sample in enumerate(inputs)}, step)
        for index, ((outcome,), logged) in sorted(answers.items()):
            if isinstance(outcome, Failure):
                self._note(outcome, places[index])
            whole.outcomes.append(outcome)
            for name, numbers in logged.items():
                whole.logged[name] += numbers
        return whole

    def _note(self, failure: Failure, place: str) -> None:
        """Log the first failure of each kind, and end the run unless `on_error` stands in."""
        message = f"{self._name} failed on {place}: {failure.description}"
        if failure.kind not in self._logged_kinds:
            self._logged_kinds.add(failure.kind)
            logger.warning("%s", f"{message}\n{failure.traceback}".rstrip())
        if self.spec.on_error is None:
            raise RunError(message)


def _warn_of_missing_columns(spec: RewardFunction, parameters: Collection[str], dataset: Dataset) -> None:
    """Warn of a column that a function names, and that only some of the files have."""
    asked = [name for name in dataset.reward_columns if not {name, plain_name(name)}.isdisjoint(parameters)]
    for file, name in product(dataset.table.files, asked):
        if name not in file.names and name not in ("extra_info", "ground_truth", *spec.kwargs):
            logger.warning("%s: has no column '%s', so %s gets None for its rows.", file.label, name, spec.name)


def _input(dataset: Dataset, response: Response) -> RewardInput:
    row = dataset.table.rows[response.row]
    columns = {name: row.get(name) for name in dataset.reward_columns}
    prompt = dataset.example(response.row).prompt
    truth = dataset.ground_truth(response.row)
    return RewardInput(prompt, response.text, response.tokens, columns, truth, response.messages)


def _as_json(value: Any) -> Any:
    """Return a value as JSON holds it: a date or a decimal as text, and a number that is not finite as None."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
