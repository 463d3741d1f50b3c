"""Time and memory to lower and check the plan of a very large job, and for a worker to work out its transfers.

python benchmarks/lowering.py JOB
"""

import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import realplan
from realplan.planner.program.checker import check_program
from realplan.planner.program.instructions import StartReallocation
from realplan.planner.program.sharding.transfers import transfers_of


def measure(path: Path) -> None:
    """Measure in a new process, which has none of the search's caches or memory."""
    start_s = time.perf_counter()
    plan = realplan.load_plan(path)
    check_program(plan.program, plan.job.dataflow)
    print(
        f"Loading, lowering and checking {len(plan.program.body)} instructions: {time.perf_counter() - start_s:.2f} s"
    )
    devices, node = plan.program.device_count, plan.job.cluster.domain_devices
    for item in (item for item in plan.program.body if isinstance(item, StartReallocation)):
        for device in (0, devices // 2, devices - 1):
            start_s = time.perf_counter()
            own = transfers_of(plan.job.shapes[item.source.model], item.source.layout, item.target.layout, node, device)
            assert all(device in (transfer.sender, transfer.receiver) for transfer in own)
            print(f"{item}: device {device} lists {len(own):,} transfers in {time.perf_counter() - start_s:.2f} s")
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


def search(job: str, path: Path) -> None:
    realplan.search(job, proposals=2_000_000).save(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "plan.yaml")
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
            processes.submit(search, sys.argv[1], path).result()
            processes.submit(measure, path).result()
