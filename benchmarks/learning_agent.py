"""GRPO teaches the agent of plans/guess to use its hints. Exits with 1 unless it beats all that is possible without.

The control is the same job, in which every hint is "wrong". The model and the runs go to the folder.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import realplan

EXAMPLE = Path(__file__).resolve().parents[1] / "plans" / "guess"
# Three guesses that no hint informs find at most three of the seven numbers.
BLIND_BEST = 3 / 7
TARGET = 0.8


def train(folder: Path, environment: str, seed: int) -> float:
    """Train in one environment, and return the share of games that are won in the end."""
    changes = {
        "models.actor": str(folder / "model"),
        "environment.class": f"{EXAMPLE / 'game.py'}:{environment}",
        "training.seed": seed,
    }
    plan, out = realplan.search(realplan.load_job(EXAMPLE / "job.yaml", changes)), folder / f"{environment}-{seed}"
    start_s = time.perf_counter()
    realplan.run(plan, out=out)
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    scores = [line["val/score/mean"] for line in lines if "val/score/mean" in line]
    print(f"{environment}, seed {seed}: {scores[0]:.2f} to {scores[-1]:.2f}, in {time.perf_counter() - start_s:.0f} s")
    return float(scores[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default="runs/learning-agent")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    subprocess.run([sys.executable, EXAMPLE / "make_model.py", folder / "model"], check=True)
    with_hints = train(folder, "Guess", arguments.seed)
    train(folder, "GuessWithoutHints", arguments.seed)
    met = with_hints >= TARGET
    print(f"No policy can expect more than {BLIND_BEST:.2f} without hints.")
    print(f"With them: {with_hints:.2f}; target {TARGET}, {'met' if met else 'MISSED'}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
