"""Fits what frameworks spend around their kernels, and rewrites planner/cost/hardware/fitted_steps.py.

Run it as `python -m benchmarks.fit_steps MEASUREMENTS`, after `benchmarks.fit_presets`.
"""

import argparse
from pathlib import Path

from benchmarks.literals import write_module
from benchmarks.real_steps.left_out import LeftOut
from benchmarks.real_steps.runs import further_syncs, read_runs
from benchmarks.real_steps.solver import UNKNOWNS, constants
from realplan.planner.cost.hardware import fitted_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path, help="the folder of public measurements")
    steps, swept = (read_runs(parser.parse_args().measurements, table) for table in ("rl_steps", "rl_layout_sweeps"))
    left_out = LeftOut(steps + further_syncs(steps, swept))
    values, step_range = left_out.fit.values(), left_out.step_range()
    for unknown, value in zip(UNKNOWNS, values, strict=True):
        print(f"{unknown.owners:14} {unknown.name:20} {value:9.3g}  first guess {unknown.guess:.3g}")
    with constants(values):
        fitted = {"DRIVER": fitted_steps.DRIVER, "ENGINES: dict[Engine, Overheads]": fitted_steps.ENGINES}
    write_module(fitted_steps, "benchmarks/fit_steps.py", "Driver, Overheads", fitted | {"STEP_RANGE": step_range})


if __name__ == "__main__":
    main()
