"""These tests start the real vLLM. `make test-vllm` gives them its environment, and a network with only loopback."""

import os
import socket
import sys
from pathlib import Path

import pytest

from tests import processes
from tests.conftest import _shared_workers

SITE = Path(__file__).with_name("site")


@pytest.fixture(scope="session", autouse=True)
def network_log(tmp_path_factory):
    """Sets up every process that the tests start. Each notes in this file where it connects and listens."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("vLLM is started only in a network namespace of its own; use 'make test-vllm'", returncode=1)
    log = tmp_path_factory.mktemp("network") / "log"
    log.touch()
    variables = {
        "NETWORK_LOG": str(log),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CACHE_ROOT": str(Path(sys.prefix, "vllm-cache")),
        "DO_NOT_TRACK": "1",
        "TORCH_COMPILE_DISABLE": "1",
        # Without it, vLLM does not accept a Triton that has no driver.
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join([str(SITE), processes.ENVIRONMENT["PYTHONPATH"]]),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(SITE)
        for name, value in variables.items():
            patch.setenv(name, value)
            patch.setitem(processes.ENVIRONMENT, name, value)
        yield log


@pytest.fixture(scope="session")
def pool(tmp_path_factory, network_log):
    """vLLM is imported once, before the workers fork."""
    modules = [
        "tests.with_vllm.stand_ins",
        "realplan.runtime.vllm.model_copy",
        "vllm.model_executor.models.transformers",
    ]
    yield from _shared_workers(tmp_path_factory, {}, modules)
