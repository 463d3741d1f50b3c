"""How long a new user waits: for `realplan --help`, and for the demo's profile. Exits with 1 if a target is missed."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

DEMO_JOB = Path(__file__).resolve().parents[1] / "plans/demo/job.yaml"
HELP_REPEATS = 11
HELP_TARGET_S = 0.5
PROFILE_TARGET_S = 90.0


def wall_time_s(*arguments: str) -> float:
    """Time a whole process, the start of Python included."""
    start_s = time.perf_counter()
    subprocess.run([sys.executable, "-m", "realplan", *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_s


def report(label: str, time_s: float, target_s: float) -> bool:
    met = time_s < target_s
    print(f"{label}: {time_s:.3g} s; target under {target_s:g} s, {'met' if met else 'MISSED'}")
    return met


def main() -> None:
    print(f"{os.cpu_count()} cores")
    help_s = median(wall_time_s("--help") for _ in range(HELP_REPEATS))
    help_met = report(f"realplan --help, median of {HELP_REPEATS}", help_s, HELP_TARGET_S)
    with tempfile.TemporaryDirectory() as folder:
        profile_s = wall_time_s("profile", str(DEMO_JOB), "--out", f"{folder}/profile.json")
    profile_met = report("realplan profile of the demo", profile_s, PROFILE_TARGET_S)
    sys.exit(0 if help_met and profile_met else 1)


if __name__ == "__main__":
    main()
