"""Carries messages to and from a node's workers, without ever waiting for one.

A step has thousands of small messages, and handing each to a thread of its worker's would cost more than all else that
the controller does. So what fits into a pipe is written at once, and one thread reads all pipes.
"""

import pickle
import select
import selectors
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

# A worker's end is a `multiprocessing.connection.Connection`, which puts a message's length before it in one of these.
_LENGTH, _LONG_LENGTH = struct.Struct("!i"), struct.Struct("!iQ")
_IS_LONG = -1
_READ_BYTES = 2**16


class Pipes:
    """Owns the near ends of the workers' sockets, and hands what each device sends to `on_message`.

    If a device's message cannot be read, the error goes to `on_error`, and only the other devices are heard further.
    """

    def __init__(
        self,
        sockets: Mapping[int, socket.socket],
        on_message: Callable[[int, Any], None],
        on_error: Callable[[int, Exception], None],
    ) -> None:
        self._sockets, self._on_message, self._on_error = sockets, on_message, on_error
        # They write what did not fit, and all that follows it.
        self._writers = {device: ThreadPoolExecutor(1) for device in sockets}
        self._last_writes: dict[int, Future[None]] = {}
        for pipe in sockets.values():
            pipe.setblocking(False)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def send(self, device: int, content: bytes) -> None:
        """Send a message. If its worker has gone, that is left to the spawner to report, which knows the cause."""
        size, pipe, last = len(content), self._sockets[device], self._last_writes.get(device)
        rest = memoryview((_LENGTH.pack(size) if size < 2**31 else _LONG_LENGTH.pack(_IS_LONG, size)) + content)
        if last is None or last.done():
            with suppress(OSError):
                rest = rest[pipe.send(rest) :]
        if rest:
            self._last_writes[device] = self._writers[device].submit(_write_all, pipe, rest)

    def close(self) -> None:
        for pipe in self._sockets.values():
            with suppress(OSError):
                pipe.shutdown(socket.SHUT_RDWR)  # Unlike closing, this wakes the threads that use it.
        for writer in self._writers.values():
            writer.shutdown(cancel_futures=True)
        self._reader.join()
        for pipe in self._sockets.values():
            pipe.close()

    def _read(self) -> None:
        received = {device: bytearray() for device in self._sockets}
        with selectors.DefaultSelector() as selector:
            for device, pipe in self._sockets.items():
                selector.register(pipe, selectors.EVENT_READ, device)
            while selector.get_map():
                for key, _ in selector.select():
                    if not self._receive(key.data, received[key.data]):
                        selector.unregister(key.fileobj)

    def _receive(self, device: int, received: bytearray) -> bool:
        """Add what has arrived to a device's bytes, pass on its whole messages, and say whether more may come."""
        try:
            received += (content := self._sockets[device].recv(_READ_BYTES))
            for message in _take_messages(received):
                self._on_message(device, message)
        except ConnectionError:  # The spawner reports how the worker ended.
            return False
        except Exception as error:
            self._on_error(device, error)
            return False
        return bool(content)


def _write_all(pipe: socket.socket, rest: memoryview) -> None:
    room = select.poll()
    room.register(pipe, select.POLLOUT)
    while rest:
        room.poll()
        with suppress(BlockingIOError):
            rest = rest[pipe.send(rest) :]


def _take_messages(received: bytearray) -> Iterator[Any]:
    """Yield the whole messages with which these bytes begin, and remove them."""
    while len(received) >= _LENGTH.size:
        header = _LONG_LENGTH if _LENGTH.unpack_from(received)[0] == _IS_LONG else _LENGTH
        if len(received) < header.size or len(received) < (end := header.size + header.unpack_from(received)[-1]):
            return
        yield pickle.loads(received[header.size : end])
        del received[:end]
