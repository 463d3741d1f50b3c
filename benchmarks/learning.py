"""GRPO teaches SmolLM2-135M-Instruct to answer sums, under a plan that reallocates. Exits with 1 if it does not learn.

The runs and `learning.svg` go to the folder.
"""

import argparse
import itertools
import json
import logging
import random
import re
import sys
import time
from pathlib import Path
from typing import Any

import realplan

STEPS = 24
# Adapters take ten times the rate of whole weights.
LEARNING_RATE, LORA_LEARNING_RATE = 2e-5, 2e-4
HELD_OUT_PROMPTS = 64
TARGET_GAIN = 0.25
SAMPLES_SHOWN = 6

Lines = list[dict[str, Any]]


def right_sum(data_source: str, solution_str: str, ground_truth: str, extra_info: object = None) -> float:
    """Give 1 if the last number of the response is the answer."""
    return float(re.findall(r"\d+", solution_str)[-1:] == [ground_truth])


def write_data(folder: Path) -> None:
    """Make sums of two numbers from 1 to 20. No held-out pair is trained on, in either order."""
    pairs = list(itertools.combinations_with_replacement(range(1, 21), 2))
    random.Random(0).shuffle(pairs)
    for name, part in (("held_out", pairs[:HELD_OUT_PROMPTS]), ("train", pairs[HELD_OUT_PROMPTS:])):
        # The model's chat format, without the system message that would be most of each sequence.
        rows = [
            {
                "prompt": f"<|im_start|>user\nWhat is {b} plus {a}?<|im_end|>\n<|im_start|>assistant\n",
                "answer": str(a + b),
            }
            for a, b in part
        ]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def plan_of(folder: Path, steps: int, learning_rate: float, staleness: int = 0, lora_rank: int = 0) -> dict[str, Any]:
    job = {
        "algorithm": {"name": "grpo", "kl_coef": 0},
        "models": {"actor": "HuggingFaceTB/SmolLM2-135M-Instruct", "reward": f"{Path(__file__).resolve()}:right_sum"},
        "cluster": {"device": "cpu", "devices_per_node": 2},
        "batch": {"prompts": 4, "samples_per_prompt": 4},
        "lengths": {"prompt": 20, "response": 16},
        "data": str(folder / "train.jsonl"),
        "training": {"steps": steps, "learning_rate": learning_rate, "schedule": "linear", "staleness": staleness},
        "validation": {"data": str(folder / "held_out.jsonl"), "every": STEPS},
    }
    if lora_rank:
        job["training"]["lora"] = {"rank": lora_rank}
    calls = {"actor_generate": {"devices": "0-1", "pp": 2}, "actor_train": {"devices": "0-1", "dp": 2}}
    return {"job": job, "calls": calls | ({"actor_infer": calls["actor_train"]} if staleness else {})}


def held_out(run: Path) -> Lines:
    return [json.loads(line) for line in (run / "validation.jsonl").read_text().splitlines()]


def draw(history: Lines, before: float, after: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(
        [line["step"] for line in history], [line["critic/score/mean"] for line in history], label="training batch"
    )
    axes.plot([0, len(history)], [before, after], "o", label=f"{HELD_OUT_PROMPTS} held-out sums")
    axes.set(xlabel="step", ylabel="share answered rightly", ylim=(-0.03, 1.03))
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("realplan").setLevel(logging.INFO)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default="runs/learning")
    parser.add_argument("--staleness", type=int, default=0)
    parser.add_argument("--lora-rank", type=int, default=0, help="train adapters of this rank")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    write_data(folder)
    # Every validation draws the same noise, so a step that changes nothing gives the untrained model's answers.
    (untrained,) = realplan.run(plan_of(folder, 1, 0), out=folder / "before")
    start_s = time.perf_counter()
    rate = LORA_LEARNING_RATE if arguments.lora_rank else LEARNING_RATE
    history = realplan.run(
        plan_of(folder, STEPS, rate, arguments.staleness, arguments.lora_rank), out=folder / "trained"
    )
    print(f"{STEPS} steps, with start and validation: {time.perf_counter() - start_s:.0f} s")

    pairs = zip(held_out(folder / "before"), held_out(folder / "trained"), strict=True)
    for old, new in itertools.islice(pairs, SAMPLES_SHOWN):
        print(f"{old['prompt'].splitlines()[1]}  before: {old['response']!r}  after: {new['response']!r}")
    before, after = untrained["val/score/mean"], history[-1]["val/score/mean"]
    draw(history, before, after, folder / "learning.svg")
    met = after - before >= TARGET_GAIN
    print(f"Held-out reward: {before:.3f} to {after:.3f}; target a gain of {TARGET_GAIN}, {'met' if met else 'MISSED'}")
    sys.exit(not met)


if __name__ == "__main__":
    main()
