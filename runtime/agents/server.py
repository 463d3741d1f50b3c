"""Runs in a child of the worker, holds its samples' environments, and calls them and the tools, many at once.

Coroutines share the main thread's event loop. An environment's other methods run in a thread of its own, because a
database connection or a browser may be used only by the thread that opened it.
"""

import asyncio
import ctypes
import inspect
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from realplan.planner.spec.functions import name_of
from realplan.runtime.agents.requests import CallResult, Close, Request, Reset, Step, Stepped, ToolCall, malformed
from realplan.runtime.agents.user_code import Tool, import_class, reset_arguments
from realplan.runtime.user.child import greet_parent
from realplan.runtime.user.failure import Failure, finite


class _Thread:
    """Calls functions in one thread, which starts when it is first needed."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._busy: int | None = None

    async def call(self, function: Callable[..., Any], on_loop: bool) -> Any:
        loop = asyncio.get_running_loop()
        returned = function() if on_loop else await loop.run_in_executor(self._executor, self._run, function)
        return await returned if inspect.isawaitable(returned) else returned

    def interrupt(self) -> str:
        """End the running function as soon as it executes Python, and return where it was."""
        if not (frame := sys._current_frames().get(busy := self._busy or 0)):
            return ""
        stack = "".join(traceback.format_stack(frame))
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(busy), ctypes.py_object(SystemExit))
        return stack

    def _run(self, function: Callable[..., Any]) -> Any:
        self._busy = threading.get_ident()
        try:
            return function()
        except StopIteration as error:  # No future can carry one.
            raise RuntimeError("it raised StopIteration") from error
        finally:
            self._busy = None


class _Live(NamedTuple):
    environment: Any
    thread: _Thread


class Server:
    def __init__(self, class_: str | None, code: Mapping[str, bytes | None], timeout_s: float) -> None:
        """`code` has the file's content for the class, or for each tool."""
        self._class = import_class(class_, code[class_]) if class_ else None
        self._tools = {} if class_ else {name_of(tool): Tool(tool, content) for tool, content in code.items()}
        self._timeout_s = timeout_s
        self._live: dict[int, _Live] = {}

    async def answer(self, request: Request) -> CallResult:
        live = self._live.get(request.number) if isinstance(request, Step | Close) else None
        thread, start_s = live.thread if live else _Thread(), time.perf_counter()
        task = asyncio.create_task(self._outcome(request, thread))
        # Unlike `asyncio.timeout`, this does not wait for a coroutine that ignores its cancellation.
        await asyncio.wait([task], timeout=self._timeout_s)
        outcome = task.result() if task.done() else Failure.after(self._timeout_s, thread.interrupt())
        task.cancel()
        return CallResult(outcome, time.perf_counter() - start_s)

    async def _outcome(self, request: Request, thread: _Thread) -> Stepped | str | Failure | None:
        try:
            match request:
                case Reset(number, row):
                    return await self._reset(number, row, thread)
                case Step(number, text):
                    return _stepped(await _call(thread, self._live[number].environment.step, text))
                case Close(number):
                    if (live := self._live.pop(number, None)) and hasattr(live.environment, "close"):
                        await _call(thread, live.environment.close)
                    return None
                case ToolCall(name, arguments):
                    return await _call_tool(self._tools[name], arguments, thread)
        except BaseException as error:  # sys.exit raises no `Exception`.
            return Failure.of(error)

    async def _reset(self, number: int, row: Mapping[str, Any], thread: _Thread) -> Failure | None:
        assert self._class
        environment = await thread.call(self._class, on_loop=inspect.iscoroutinefunction(self._class.reset))
        self._live[number] = _Live(environment, thread)
        if (returned := await _call(thread, partial(environment.reset, **reset_arguments(self._class, row)))) is None:
            return None
        return Failure.unexpected("None from reset, since the model first sees only the data's prompt", returned)


async def _call(thread: _Thread, function: Callable[..., Any], *arguments: Any) -> Any:
    return await thread.call(partial(function, *arguments), on_loop=inspect.iscoroutinefunction(function))


async def _call_tool(tool: Tool, written: Mapping[str, Any], thread: _Thread) -> str | Failure:
    try:
        arguments = tool.arguments(written)
    except TypeError as error:
        return malformed(str(error))
    return str(await _call(thread, partial(tool.function, **arguments)))


def _stepped(returned: Any) -> Stepped | Failure:
    match returned:
        case [observation, reward, done] if done in (True, False) and (number := finite(reward)) is not None:
            if isinstance(observation, str) or (done and observation is None):
                return Stepped(str(observation or ""), number, bool(done))
    return Failure.unexpected("(observation: str, reward: finite number, done: bool)", returned)


def _serve(parent: Connection, server: Server) -> None:
    loop = asyncio.new_event_loop()

    async def reply(ticket: int, request: Request) -> None:
        parent.send((ticket, await server.answer(request)))

    def receive() -> None:
        with suppress(EOFError, OSError):
            while True:
                asyncio.run_coroutine_threadsafe(reply(*parent.recv()), loop)
        os._exit(0)  # The parent is gone, and a thread that hangs would hold up any other exit.

    threading.Thread(target=receive, daemon=True).start()
    loop.run_forever()


if __name__ == "__main__":
    _serve(*greet_parent(Server))
