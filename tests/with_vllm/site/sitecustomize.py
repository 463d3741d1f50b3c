"""Runs first in every process that these tests start. The package beside it makes vLLM load the stand-ins."""

import os
import socket
import sys
from unittest import mock

# vLLM's kernels are interpreted, and realplan's, which follow the variable, stay the CPU's.
with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
    import triton

    triton.knobs.propagate_env = False
    triton.knobs.runtime.interpret = True


def note_network_use(event, arguments):
    is_lookup = event in ("socket.getaddrinfo", "socket.gethostbyname")
    is_traffic = event in ("socket.bind", "socket.connect", "socket.sendto") and arguments[0].family != socket.AF_UNIX
    if is_lookup or is_traffic:
        with open(os.environ["NETWORK_LOG"], "a") as log:  # noqa: PTH123
            print(event, arguments[0] if is_lookup else arguments[1], file=log)


sys.addaudithook(note_network_use)
