"""Each job's predicted step as fusion and asynchrony are allowed, and why that differs from what peers measured.

Run it as `python -m benchmarks.options JOBS`, where JOBS is a folder such as plans/. It exits with 1 if the searched
split does not give generation more devices as responses grow.
"""

import argparse
import json
import logging
import sys
from itertools import pairwise
from pathlib import Path

import realplan
from realplan import Plan

FUSION_JOB, ASYNCHRONY_JOB = "ppo-72b-256-tail", "grpo-7b-64-reasoning"
STALE = "training.staleness=1"
MEAN_RESPONSES = (128, 512, 2048, 8192)


def searched(path: Path, *overrides: str, **pins: dict[str, object]) -> Plan:
    settings = [f"pin.{call}.{key}={json.dumps(value)}" for call, own in pins.items() for key, value in own.items()]
    return realplan.search(realplan.load_job(path, [*overrides, *settings]))


def step_s(plan: Plan) -> float:
    return plan.predict().step_s


def cells(plans: list[Plan | None]) -> str:
    """Report each plan's step, and its gain over the first."""
    first, *others = plans
    gains = (f"{step_s(plan):.1f} s ({step_s(first) / step_s(plan):.2f}x)" if plan else "-" for plan in others)
    return " | ".join([f"{step_s(first):.1f} s", *gains])


def as_options_are_added(path: Path) -> str:
    dataflow = realplan.load_job(path).dataflow
    no_tail = {call.name: {"tail": False} for call in dataflow.calls if call.verb == "generate"}
    no_pair = {call.name: {"fuse_with": False} for call in dataflow.trainers}
    plans = [searched(path, **no_tail, **no_pair), searched(path, **no_pair), searched(path)]
    return f"| `{path.stem}` | {cells([*plans, searched(path, STALE) if dataflow.generator else None])} |"


def fusion_against_a_serial_placement(path: Path) -> None:
    """RLHFuse's baseline trains the two models one after the other on all devices, in pipelines of 16 and 8 stages."""
    everywhere = {"devices": f"0-{realplan.load_job(path).cluster.devices - 1}"}
    actor, critic = (everywhere | {"tp": 8, "pp": pp} for pp in (16, 8))
    print("\n| Cap | Serial | With the tail moved | And the trainers fused | Generation's share | Gain in training |")
    for cap in (512, 1024, 2048, 4096):
        plans = [
            searched(
                path,
                f"lengths.response.max={cap}",
                actor_generate=everywhere | tail,
                actor_train=actor,
                critic_train=critic | {"fuse_with": partner},
            )
            for tail, partner in (({"tail": False}, False), ({}, False), ({}, "actor_train"))
        ]
        before, after = plans[0].predict().calls, plans[-1].predict().calls
        training = (before["actor_train"].time_s + before["critic_train"].time_s) / after["actor_train"].time_s
        print(
            f"| {cap:,} | {cells(plans)} | {before['actor_generate'].time_s / step_s(plans[0]):.0%} | {training:.2f}x |"
        )


def asynchrony_without_the_tail(path: Path) -> None:
    """Equal responses stand for carrying unfinished ones into the next step. They keep a token's mean context."""
    response = realplan.load_job(path).lengths.response
    synchronous, stale = searched(path), searched(path, STALE)
    generating_s = synchronous.predict().calls["actor_generate"].time_s
    print(f"\n{path.stem}: generation is {generating_s:.1f} s of {step_s(synchronous):.1f} s on all devices.")
    print(f"Hiding all else would gain {step_s(synchronous) / generating_s:.2f}x.")
    print(f"One step stale: {cells([synchronous, stale])}")
    length = round(response.moment(2) / response.moment(1))
    prompts = round(realplan.load_job(path).batch.prompts * response.moment(1) / length)
    even = searched(path, STALE, f"lengths.response={length}", f"batch.prompts={prompts}")
    print(f"The same tokens in responses of {length:,} each, one step stale: {cells([synchronous, even])}")


def split_follows_the_responses(path: Path) -> bool:
    print("\n| Mean response | Devices that generate | Devices that train | Shared |")
    generating = []
    for mean in MEAN_RESPONSES:
        plan = searched(path, STALE, f"lengths.response={{mean: {mean}, max: {4 * mean}}}", "lengths.prompt=1024")
        generators, trainers = (set(plan.calls[name].layout.mesh) for name in ("actor_generate", "actor_train"))
        print(f"| {mean:,} | {len(generators)} | {len(trainers)} | {len(generators & trainers)} |")
        generating.append(len(generators))
    return generating[0] < generating[-1] and all(fewer <= more for fewer, more in pairwise(generating))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=Path, help="a folder of jobs")
    folder = parser.parse_args().jobs
    for name in (FUSION_JOB, ASYNCHRONY_JOB):
        if not (folder / f"{name}.yaml").is_file():
            sys.exit(f"{folder} has no {name}.yaml")
    logging.getLogger("realplan").setLevel(logging.ERROR)
    print("| Job | Whole calls | With the tail moved | And the trainers fused | And one step stale |")
    for path in sorted(folder.glob("*.yaml")):
        print(as_options_are_added(path), flush=True)
    fusion_against_a_serial_placement(folder / f"{FUSION_JOB}.yaml")
    asynchrony_without_the_tail(folder / f"{ASYNCHRONY_JOB}.yaml")
    sys.exit(not split_follows_the_responses(folder / f"{ASYNCHRONY_JOB}.yaml"))


if __name__ == "__main__":
    main()
