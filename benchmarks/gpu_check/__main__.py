"""Runs the parts of the check, and writes each one's findings to OUT/PART.json. Exits with 1 if any fails.

Run it as `python -m benchmarks.gpu_check [PART ...]`. `--device cpu` tries the check itself, without a GPU.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check import decoder, full, kernels, prediction, ranks, speed, vllm
from benchmarks.gpu_check.findings import Findings
from benchmarks.gpu_check.machine import Machine

PARTS = {part.__name__.rpartition(".")[2]: part for part in (kernels, decoder, ranks, prediction, full, speed, vllm)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all unless named")
    parser.add_argument(
        "--device", help="a preset, or name,tflops,memory_gib,memory_gbyte_s; else the GPU that is here"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    arguments, failed = parser.parse_args(), []
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(PARTS)}")
    logging.basicConfig(format="%(message)s")
    for name in arguments.parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            machine = Machine.of(arguments.device, Path(scratch))
            findings = Findings(arguments.out / f"{name}.json", machine.describe())
            with findings.guard(name):
                PARTS[name].check(machine, findings)
        failed += [] if findings.finish() else [name]
    print(f"The findings are in {arguments.out}.")
    sys.exit(f"FAILED: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
