"""The controller's end of the workers' pipes, against the standard library's at the other."""

import pickle
import socket
from multiprocessing.connection import Connection
from queue import SimpleQueue

import pytest

from realplan.runtime.launch.pipes import Pipes

# More than a pipe holds.
LARGE = bytes(range(256)) * 20_000


@pytest.fixture
def ends():
    near, far = zip(*(socket.socketpair() for _ in range(2)), strict=True)
    messages, workers = SimpleQueue(), [Connection(end.detach()) for end in far]
    pipes = Pipes(dict(enumerate(near)), lambda *message: messages.put(message), lambda *error: messages.put(error))
    yield pipes, workers, messages
    pipes.close()
    for worker in workers:
        worker.close()


def test_a_worker_that_does_not_read_holds_up_no_other_and_later_gets_all_in_order(ends):
    pipes, workers, _ = ends
    contents = [b"first", LARGE, b"", *(b"%d" % number for number in range(1000)), LARGE[::-1]]
    for content in contents:
        pipes.send(0, content)
    pipes.send(1, b"beside")
    assert workers[1].recv_bytes() == b"beside"
    assert [workers[0].recv_bytes() for _ in contents] == contents


def test_a_worker_that_stops_in_mid_message_holds_up_no_other(ends):
    _, workers, messages = ends
    content = pickle.dumps("late")
    framed = len(content).to_bytes(4, "big") + content
    with socket.fromfd(workers[0].fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as halting:
        for part in (framed[:2], framed[2:9]):
            halting.sendall(part)
            for answer in (LARGE, "small", b""):
                workers[1].send(answer)
            assert [messages.get(timeout=60) for _ in range(3)] == [(1, LARGE), (1, "small"), (1, b"")]
        halting.sendall(framed[9:])
    assert messages.get(timeout=60) == (0, "late")


def test_a_worker_that_has_gone_is_heard_out_and_ends_nothing(ends):
    pipes, workers, messages = ends
    workers[0].send("last words")
    assert messages.get(timeout=60) == (0, "last words")
    pipes.send(0, LARGE)
    workers[0].close()
    pipes.send(0, b"unheard")
    pipes.send(1, LARGE)  # Closing must not wait until this is read.
    workers[1].send("still here")
    assert messages.get(timeout=60) == (1, "still here")


def test_a_message_that_cannot_be_read_is_an_error_of_its_worker_alone(ends):
    _, workers, messages = ends
    workers[0].send_bytes(b"no pickle")
    device, error = messages.get(timeout=10)
    assert (device, type(error)) == (0, pickle.UnpicklingError)
    workers[1].send("still here")
    assert messages.get(timeout=60) == (1, "still here")
