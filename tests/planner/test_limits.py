"""What is past a limit is refused before it is read."""

import os
import subprocess
import tracemalloc
from pathlib import Path

import pytest

import realplan
from realplan.planner.io.files import read_text
from realplan.planner.units import GIB, MIB
from tests.planner.spec import samples
from tests.planner.spec.samples import refusal

READERS = {
    "job": realplan.load_job,
    "plan": realplan.load_plan,
    "profile": lambda path: realplan.load_plan(samples.plan(), profile=path),
    "config": lambda path: realplan.load_job(samples.job(models={"actor": str(path)})),
    "lengths": lambda path: realplan.load_job(samples.job(), {"lengths.response": {"file": path, "max": 9}}),
    "script": lambda path: realplan.check(path, device="h100"),
}


@pytest.mark.parametrize("kind", READERS)
def test_a_large_file_and_a_device_are_refused_unread(kind, tmp_path):
    (large := tmp_path / "large").touch()
    os.truncate(large, 2 * GIB)
    assert "is a device" in refusal(READERS[kind], Path("/dev/zero"))
    tracemalloc.start()
    try:
        assert "larger than the limit" in refusal(READERS[kind], large)
        assert tracemalloc.get_traced_memory()[1] < MIB / 2
    finally:
        tracemalloc.stop()


def test_a_log_has_no_limit_but_is_no_device():
    assert "is a device" in refusal(realplan.diagnose, "/dev/zero", device="h100")


def test_a_pipe_is_read_up_to_the_limit():
    def piped(*command):
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            return read_text(Path(f"/dev/fd/{writer.stdout.fileno()}"), 2)

    assert len(piped("head", "-c", str(2 * MIB), "/dev/zero")) > 0
    assert "larger than the limit of 2 MiB" in refusal(piped, "yes")
    assert read_text(Path(os.devnull), 1) == ""
