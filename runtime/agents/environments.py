"""Answers the turns of a replica's samples, without making the caller wait.

Each request is plain blocking code in one of `environment.concurrency` threads, which only wait for the host.
"""

import logging
import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar

from realplan.planner.errors import RunError
from realplan.planner.spec.functions import name_of
from realplan.planner.spec.job import Job
from realplan.runtime.agents.dialogue import Dialogue, TurnTokens, Vocabulary
from realplan.runtime.agents.host import Host, Process, ProcessLostError
from realplan.runtime.agents.requests import (
    MALFORMED,
    CallResult,
    Close,
    Reset,
    Step,
    Stepped,
    ToolCall,
    malformed,
    tool_named_by,
)
from realplan.runtime.data.dataset import Dataset
from realplan.runtime.user.failure import Failure

T = TypeVar("T")

logger = logging.getLogger("realplan")

# How long the end of a run waits for the environments' `close` methods.
_CLOSING_S = 10.0
_DIVERGED = Failure("other observations", "a new environment, given the same turns, answered them differently")


class Reply(NamedTuple):
    # All that stands between this turn and the next: the observation, and what the chat template puts around it.
    tokens: list[int]
    reward: float
    done: bool
    # In the user's code, without the wait for a free thread.
    seconds: float = 0.0
    tool_calls: int = 0
    # "malformed", "raised" or "timed_out", for each call that failed.
    failures: tuple[str, ...] = ()


@dataclass
class _Conversation:
    """Holds all that it takes to bring a new environment to where a sample is."""

    number: int
    # Names the sample in a message.
    place: str
    row: dict[str, Any]
    dialogue: Dialogue
    turns: list[TurnTokens]
    # The process in which its environment lives.
    home: Process | None = None
    # Why `reset` failed, which the first turn reports.
    failure: Failure | None = None
    # The last of its requests, if there has been one. The next waits for it.
    latest: list[Future[Any]] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Environments:
    """Holds an environment for each open sample. `variables` are for the process that runs the user's code."""

    def __init__(self, job: Job, tokenizer: Any, stop_tokens: Collection[int], variables: Mapping[str, str]) -> None:
        assert job.environment
        self._spec, self._vocab = job.environment, job.shapes["actor"].vocab
        self._tools = self._spec.tool_names
        self._vocabulary, self._host = Vocabulary(tokenizer, stop_tokens), Host(self._spec, variables)
        self._threads = ThreadPoolExecutor(self._spec.concurrency, "environment")
        self._conversations: dict[Hashable, _Conversation] = {}
        self._closing: set[Future[None]] = set()
        self._logged: set[tuple[str, str]] = set()
        self._numbers = count()

    def start(self) -> None:
        """Start the process for the user's code now, and not at the first request."""
        self._host.start()

    def open(
        self, key: Hashable, label: str, dataset: Dataset, row: int, turns: Sequence[TurnTokens] = ()
    ) -> Future[bool]:
        """Make a sample's environment, and replay `turns` into it. The result says whether it answered as they did."""
        self.drop(key)
        columns = {name: dataset.table.rows[row].get(name) for name in dataset.names}
        place, dialogue = f"{label} ({dataset.table.where(row)})", self._vocabulary.dialogue(dataset, row)
        conversation = self._conversations[key] = _Conversation(
            next(self._numbers), place, columns, dialogue, list(turns)
        )
        return self._queue(conversation, partial(self._open, conversation))

    def step(self, key: Hashable, drawn: list[int]) -> Future[Reply]:
        """Answer a turn's tokens. The result raises RunError if the run must stop."""
        conversation = self._conversations[key]
        return self._queue(conversation, partial(self._step, key, conversation, list(drawn)))

    def drop(self, key: Hashable) -> None:
        """Close a sample's environment, if it has one. That of a sample that is done closes by itself."""
        if (conversation := self._conversations.pop(key, None)) and not self._tools:
            self._closing.add(future := self._queue(conversation, partial(self._leave, conversation)))
            future.add_done_callback(self._closing.discard)

    def close(self) -> None:
        for key in list(self._conversations):
            self.drop(key)
        wait(self._closing.copy(), _CLOSING_S)
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._host.close()

    def _queue(self, conversation: _Conversation, work: Callable[[], T]) -> Future[T]:
        def in_order(earlier: list[Future[Any]]) -> T:
            wait(earlier)
            try:
                return work()
            except ValueError as error:
                raise RunError(f"{conversation.place}: its observation cannot be shown to the model: {error}") from None

        with conversation.lock:
            future = self._threads.submit(in_order, conversation.latest)
            conversation.latest = [future]
        return future

    def _open(self, conversation: _Conversation) -> bool:
        if self._tools:
            self.start()  # A process that was lost is replaced while the first turn is drawn.
            return True
        outcome = self._host.run(
            lambda process: CallResult(self._enter(conversation, process)), conversation.place
        ).outcome
        if isinstance(outcome, Failure) and conversation.turns:
            logger.warning("%s starts again, since its replay failed: %s", conversation.place, outcome.description)
            return False
        conversation.failure = outcome if isinstance(outcome, Failure) else None
        return True

    def _step(self, key: Hashable, conversation: _Conversation, drawn: list[int]) -> Reply:
        is_last = len(conversation.turns) + 1 == self._spec.max_turns
        reply = (self._call_tools if self._tools else self._call_step)(conversation, drawn, is_last)
        if (highest := max(reply.tokens, default=0)) >= self._vocab:
            raise ValueError(f"token {highest} is beyond the model's vocabulary; check its tokenizer")
        conversation.turns.append(TurnTokens(drawn, reply.tokens))
        if reply.done and self._conversations.get(key) is conversation:
            self.drop(key)
        return reply

    def _call_step(self, conversation: _Conversation, drawn: list[int], is_last: bool) -> Reply:
        def work(process: Process) -> CallResult:
            failure = self._enter(conversation, process)
            return (
                CallResult(failure)
                if failure
                else process.ask(Step(conversation.number, conversation.dialogue.text_of(drawn)))
            )

        outcome, seconds = (
            CallResult(conversation.failure) if conversation.failure else self._host.run(work, conversation.place)
        )
        if isinstance(outcome, Stepped):
            done = outcome.done or is_last
            tokens = [] if done else conversation.dialogue.after_turn(drawn, outcome.observation)
            return Reply(tokens, outcome.reward, done, seconds)
        assert isinstance(outcome, Failure)
        name = name_of(self._spec.class_ or "") + (".reset" if conversation.failure else ".step")
        message = self._note(name, conversation, outcome)
        if self._spec.on_error is None:
            raise RunError(message)
        return Reply([], self._spec.on_error, True, seconds, failures=(_counted_as(outcome),))

    def _call_tools(self, conversation: _Conversation, drawn: list[int], is_last: bool) -> Reply:
        """Make a turn's calls in order. Those of the last turn are not made, since nothing would read their results."""
        attempts = [] if is_last else conversation.dialogue.calls_in(drawn)
        results, failures, total_s = [], [], 0.0
        for attempt in attempts:
            name, (outcome, seconds) = tool_named_by(attempt, self._tools), self._call_tool(conversation, attempt)
            if isinstance(outcome, Failure):
                failures.append(_counted_as(outcome))
                self._note(f"A call of {name}" if name in self._tools else "A call", conversation, outcome)
            results.append((name, f"Error: {outcome.description}" if isinstance(outcome, Failure) else str(outcome)))
            total_s += seconds
        tokens = conversation.dialogue.after_calls(drawn, results) if results else []
        return Reply(tokens, 0.0, not results, total_s, len(results), tuple(failures))

    def _call_tool(self, conversation: _Conversation, attempt: ToolCall | Failure) -> CallResult:
        if isinstance(attempt, Failure):
            return CallResult(attempt)
        if attempt.name not in self._tools:
            return CallResult(malformed(f"there is no tool {attempt.name!r:.60}, only {', '.join(self._tools)}"))
        return self._host.run(lambda process: process.ask(attempt), conversation.place)

    def _enter(self, conversation: _Conversation, process: Process) -> Failure | None:
        """Give a conversation an environment in this process, unless it has one, and replay its turns into that."""
        if conversation.home is process:
            return None
        self._leave(conversation)
        conversation.home = process
        if isinstance(outcome := process.ask(Reset(conversation.number, conversation.row)).outcome, Failure):
            return outcome
        for drawn, observed in conversation.turns:
            outcome = process.ask(Step(conversation.number, conversation.dialogue.text_of(drawn))).outcome
            if not isinstance(outcome, Stepped):
                return outcome if isinstance(outcome, Failure) else _DIVERGED
            if outcome.done or conversation.dialogue.after_turn(drawn, outcome.observation) != observed:
                return _DIVERGED
        return None

    def _leave(self, conversation: _Conversation) -> None:
        home, conversation.home = conversation.home, None
        with suppress(ProcessLostError):
            if home and isinstance(outcome := home.ask(Close(conversation.number)).outcome, Failure):
                self._note(f"{name_of(self._spec.class_ or '')}.close", conversation, outcome)

    def _note(self, name: str, conversation: _Conversation, failure: Failure) -> str:
        """Log every hang and crash, and the first of any other kind of failure. Return the message."""
        message = f"{name} failed on {conversation.place}, turn {len(conversation.turns) + 1}: {failure.description}"
        if failure.is_timeout or failure.is_crash or (name, failure.kind) not in self._logged:
            self._logged.add((name, failure.kind))
            logger.warning("%s", f"{message}\n{failure.traceback}".rstrip())
        return message


def _counted_as(failure: Failure) -> str:
    return "timed_out" if failure.is_timeout else MALFORMED if failure.kind == MALFORMED else "raised"
