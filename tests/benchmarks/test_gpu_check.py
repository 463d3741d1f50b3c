"""The parts of gpu-check that time nothing, on the CPU, so that time on a GPU does not go to mending them."""

import json

import pytest

from tests.processes import python


@pytest.mark.slow
@pytest.mark.parametrize("part", ["kernels", "decoder", "ranks"])
def test_a_part_passes(tmp_path, part):
    python("-m", "benchmarks.gpu_check", part, "--device", "cpu", "--out", tmp_path)
    findings = json.loads((tmp_path / f"{part}.json").read_text())["findings"]
    assert {finding["passes"] for finding in findings} - {None} == {True}
