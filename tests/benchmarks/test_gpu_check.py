"""The parts of gpu-check that time nothing, on the CPU, so that time on a GPU does not go to mending them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("part", ["kernels", "decoder", "ranks"])
def test_a_part_passes(tmp_path, part):
    command = [sys.executable, "-m", "benchmarks.gpu_check", part, "--device", "cpu", "--out", tmp_path]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    findings = json.loads((tmp_path / f"{part}.json").read_text())["findings"]
    assert {finding["passes"] for finding in findings} - {None} == {True}
