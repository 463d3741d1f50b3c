"""What a tail with a TP of its own is predicted to gain, also where that is too little for a search to keep.

Run it as `python -m benchmarks.tail_tp JOBS`, where JOBS is a folder such as plans/.
"""

import argparse
import logging
from collections.abc import Iterator
from itertools import combinations, product
from pathlib import Path

from benchmarks.options import ASYNCHRONY_JOB, searched, step_s
from realplan import Plan, load_job

CALL = "actor_generate"
TAIL_SHARES = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2)
FEWER_NODES, DRAFTS = "cluster.nodes=2", "speculation.acceptance=0.5"
VARIANTS = (
    (DRAFTS,),
    ("training.partial_rollout_tokens=4096",),
    ("algorithm.dynamic_sampling=true",),
    (FEWER_NODES,),
    (FEWER_NODES, DRAFTS),
)


def with_wider_tails(plan: Plan) -> Iterator[Plan]:
    """Yield the plan with each TP for the main part, and each wider one for a tail on the same devices."""
    job, mesh = plan.job, plan.calls[CALL].layout.mesh
    degrees = job.shapes["actor"].tp_degrees(job.cluster.devices_per_node)
    for (tp, wider), share in product(combinations(degrees, 2), TAIL_SHARES):
        tail = {"samples": max(1, int(share * job.dataflow[CALL].sequences)), "devices": mesh, "tp": wider}
        yield plan.with_call(CALL, tp=tp, pp=1, kv_cache_gib=None, tail=tail)


def row(path: Path, *overrides: str) -> str:
    whole = searched(path, *overrides, **{CALL: {"tail": False}})
    name = ", ".join(f"`{part}`" for part in (path.stem, *overrides))
    opening = f"| {name} | {step_s(whole):.1f} s, tp {whole.calls[CALL].layout.tp}"
    fitting = (plan for plan in with_wider_tails(whole) if plan.predict().leaves_margin)
    if not (best := min(fitting, key=step_s, default=None)):
        return f"{opening} | none fits | |"
    layout, tail = best.calls[CALL].layout, best.calls[CALL].tail
    assert tail
    how = f"tp {layout.tp}, then the last {tail.samples:,} at tp {tail.tp}"
    return f"{opening} | {step_s(best):.1f} s ({step_s(whole) / step_s(best):.2f}x) | {how} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=Path, help="a folder of jobs")
    folder = parser.parse_args().jobs
    logging.getLogger("realplan").setLevel(logging.ERROR)
    print("| Job | Without a tail | With a wider TP for the tail | How |")
    for path in sorted(folder.glob("*.yaml")):
        job = load_job(path)
        if job.dataflow.generator and not job.lengths.response.is_at_cap:
            print(row(path), flush=True)
    for overrides in VARIANTS:
        print(row(folder / f"{ASYNCHRONY_JOB}.yaml", *overrides), flush=True)


if __name__ == "__main__":
    main()
