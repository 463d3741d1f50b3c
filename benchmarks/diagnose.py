"""Checks `realplan diagnose` on published logs, and measures its time and memory on logs of 1 GiB.

    python -m benchmarks.diagnose LOGS MEASUREMENTS [--gib 1] [--whole FOLDER]

Each log is an excerpt, whose heading names its row of rl_steps.csv. The row has the medians of the whole run, so the
excerpt's times are also read a second way, with one plain pattern for each timer, and must be the same.
The whole logs that the rows cite can be set against the rows directly: save them in a folder as ROW.log.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import count, repeat
from pathlib import Path
from statistics import median

import realplan
from benchmarks.measurements import Row, read_table
from benchmarks.real_steps.runs import COLUMNS
from realplan.planner.cost.step.rounding import rough
from realplan.planner.diagnosis.logs.reading import read_log
from realplan.planner.diagnosis.measurements import Measurements

MOST_S_A_GIB, MOST_MIB = 60, 500
# The rows have as few as two digits.
ROUNDING = 0.01

# What slime and AReaL call the stages.
_TIMERS = {
    "gen": "perf/rollout_time|timeperf/rollout",
    "update_weights": "perf/update_weights_time|timeperf/update_weights",
    "old_log_prob": "perf/log_probs_time|timeperf/recompute_logp",
    "ref": "perf/ref_log_probs_time",
    "update_actor": "perf/actor_train_time|timeperf/train_step",
    "step": "perf/step_time",
}
_NOISE = (
    "\x1b[36m(WorkerDict pid=41, ip=10.0.0.2)\x1b[0m INFO 12:00:01 Decode batch. #running-req: 212, #token: 4096\n"
    "Training Progress:   3%|\N{FULL BLOCK}    | 3/105 [06:12<3:30:11, 123.6s/it]\r"
    "(RewardWorker pid=77) sample: {'answer': '42', 'score': 1.0, 'text': 'Let us think step by step. First...'}\n"
)
_STEP_NUMBER = re.compile(r"(?:(?<=[ \n]step:)|(?<= perf )|(?<= rollout ))\d+(?=:| - )")


def device_of(row: Row) -> str:
    return "a100-40gb" if row["gpu"] == "A800-40GB" else row["gpu"].partition("/")[0].lower()


def plainly_read(text: str, stage: str) -> list[float]:
    pattern = rf"(?:timing_s/{stage}|{_TIMERS.get(stage, '(?!)')})[':\s\N{{BOX DRAWINGS LIGHT VERTICAL}}]+([\d.e+-]+)"
    return [float(value) for value in re.findall(pattern, text)]


def agrees(path: Path, row: Row) -> bool:
    diagnosis, text = realplan.diagnose(path, device=device_of(row)), path.read_text(encoding="utf-8")
    tokens = diagnosis.lengths["response"]["mean"]
    print(f"\n{path.name}: {diagnosis.steps} steps, responses of {tokens:,.0f} tokens")
    print(f"  row {row['id']}: {row['steps']} steps after the first, responses of {row['response_mean']:,.0f} tokens")
    print(f"  {'stage':<15}{'diagnose':>10}{'read plainly':>14}{'the row':>10}{'diagnose / row':>16}{'predicted':>11}")
    same = []
    for stage in (stage for stage, column in COLUMNS.items() if row[column]):
        times_s, row_s = diagnosis.stages[stage], row[COLUMNS[stage]]
        measured_s, plain_s = times_s["measured_s"], median(plainly_read(text, stage)[1:])
        same.append(math.isclose(measured_s, plain_s, rel_tol=1e-6))
        figures = f"{measured_s:>10.4g}{plain_s:>14.4g}{row_s:>10.4g}{measured_s / row_s:>16.2f}"
        print(f"  {stage:<15}{figures}{rough(times_s['predicted_s']):>11}{'' if same[-1] else '  DIFFERS'}")
    return all(same)


def whole_log_agrees(path: Path, row: Row) -> bool:
    """Judge the stages, and only show the step: some rows subtract a validation that lay outside the step's timer."""
    measurements = Measurements(read_log(path).reader.history.steps)
    errors = {stage: measurements.stages_s[stage] / row[column] - 1 for stage, column in COLUMNS.items() if row[column]}
    step = f"{errors.pop('step'):+.1%}" if "step" in errors else ""
    worst, steps = max(errors.values(), key=abs), len(measurements.steady)
    print(f"{row['id']:<42}{steps:>7}{row['steps']:>9}{worst:>+13.1%}{step:>8}")
    return steps == row["steps"] and abs(worst) <= ROUNDING


def large_logs(text: str) -> dict[str, Iterator[str]]:
    """Return endless logs that are made of an excerpt, each as its pieces."""
    head, _, steps = re.split(r"(\[\.\.\. lines left out \.\.\.\]\n)", text, maxsplit=1)

    def run(noise: str) -> Iterator[str]:
        yield head
        for base in count(0, 3):
            yield _STEP_NUMBER.sub(lambda number, base=base: str(base + int(number[0])), steps) + noise

    def long_line() -> Iterator[str]:
        yield text
        yield from repeat(_NOISE.replace("\n", " ").replace("\r", " ") * 1000)

    return {"noisy": run(_NOISE * 3000), "only steps": run(""), "restarts": repeat(text), "one line": long_line()}


def within_limits(name: str, pieces: Iterator[str], device: str, gib: float) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "large.log")
        with path.open("wb") as file:
            while file.tell() < gib * 2**30:
                file.write(next(pieces).encode())
        command = [sys.executable, "-m", "realplan", "diagnose", str(path), "--device", device, "--json"]
        started_s = time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            steps = json.load(process.stdout)["steps"]
            usage = os.wait4(process.pid, 0)[2]
    wall_s, cpu_s, peak_mib = time.monotonic() - started_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"{name:<52}{steps:>9,}{wall_s:>8.1f}{cpu_s:>8.1f}{peak_mib:>7.0f}", flush=True)
    return wall_s < MOST_S_A_GIB * max(1, gib) and peak_mib < MOST_MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("logs", type=Path, help="the folder of excerpts")
    parser.add_argument("measurements", type=Path, help="the folder of public measurements")
    parser.add_argument("--gib", type=float, default=1, help="the size of the large logs; 0 leaves them out")
    parser.add_argument("--whole", type=Path, metavar="FOLDER", help="whole logs, each named after its row")
    arguments = parser.parse_args()
    rows = {row["id"]: row for row in read_table(arguments.measurements, "rl_steps")}
    texts = {path: path.read_text(encoding="utf-8") for path in sorted(arguments.logs.glob("*.log"))}
    if not texts:
        sys.exit(f"{arguments.logs} has no logs; docs/benchmarks.md says where they were published")
    row_of = {path: rows[re.findall(r"Row (\S+) of rl_steps", text)[0]] for path, text in texts.items()}
    passed = [agrees(path, row) for path, row in row_of.items()]

    if arguments.whole:
        print(f"\n{'whole log':<42}{'steps':>7}{'the row':>9}{'worst stage':>13}{'step':>8}")
        passed += [whole_log_agrees(path, rows[path.stem]) for path in sorted(arguments.whole.glob("*.log"))]
    if arguments.gib:
        print(f"\n{f'{arguments.gib:g} GiB made of':<52}{'steps':>9}{'wall s':>8}{'CPU s':>8}{'MiB':>7}")
        # The shortest log of each framework has the most steps and restarts in a GiB.
        longest_first = sorted(texts, key=lambda path: -len(texts[path]))
        for path in {row_of[path]["framework"]: path for path in longest_first}.values():
            for kind, pieces in large_logs(texts[path]).items():
                passed.append(within_limits(f"{path.name}, {kind}", pieces, device_of(row_of[path]), arguments.gib))
    sys.exit(0 if all(passed) else "A log was misread, or a limit was passed.")


if __name__ == "__main__":
    main()
