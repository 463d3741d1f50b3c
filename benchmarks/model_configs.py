"""Published configs: each one's parameters beside transformers', and the seconds that `search` takes for a GRPO job.

Run it as `python -m benchmarks.model_configs CONFIGS`, where CONFIGS is a folder of `config.json` files under any
names. It exits with 1 on a miss.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

MOST_ERROR, MOST_S = 0.001, 10
# Each model gets the power of two of H200s at which none holds more than this share of it.
PARAMETERS_PER_DEVICE = 2.5e9
DEVICES_PER_NODE = 8
# transformers builds these from another type's classes.
SAME_TYPE = {"kimi_k2": "deepseek_v3"}


def parameters_in_transformers(path: Path) -> int:
    """Count the language model's parameters on the meta device."""
    keys = json.loads(path.read_text(encoding="utf-8"))
    model_type = keys.pop("model_type")
    config = transformers.AutoConfig.for_model(SAME_TYPE.get(model_type, model_type), **keys)
    text = config.get_text_config()
    with torch.device("meta"):
        body = transformers.AutoModel.from_config(text)
    head = 0 if config.tie_word_embeddings else text.vocab_size * text.hidden_size
    return int(head + sum(tensor.numel() for tensor in body.parameters()))


def grpo_job(actor: str, devices: int) -> dict[str, Any]:
    return {
        "algorithm": "grpo",
        "models": {"actor": actor, "reward": "rewards.py:final_answer"},
        "cluster": {"device": "h200", "nodes": devices // DEVICES_PER_NODE, "devices_per_node": DEVICES_PER_NODE},
        "batch": {"prompts": 256, "samples_per_prompt": 8},
        "lengths": {"prompt": {"mean": 300, "max": 1024}, "response": {"median": 2000, "p99": 6000, "max": 7168}},
    }


def children_cpu_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


def search(job: dict[str, Any]) -> tuple[subprocess.CompletedProcess[str], float, float]:
    """Return the whole command's result, its seconds, and its seconds on a CPU."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.yaml").write_text(json.dumps(job), encoding="utf-8")
        command = [sys.executable, "-m", "realplan", "search", "job.yaml", "--out", "plan.yaml", "--json"]
        start_s, start_cpu_s = time.perf_counter(), children_cpu_s()
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        return result, time.perf_counter() - start_s, children_cpu_s() - start_cpu_s


def report(path: Path) -> bool:
    """Print a config's row, and say whether it meets both targets."""
    expected = parameters_in_transformers(path)
    devices = max(DEVICES_PER_NODE, 2 ** math.ceil(math.log2(expected / PARAMETERS_PER_DEVICE)))
    result, time_s, cpu_s = search(grpo_job(str(path.resolve()), devices))
    if result.returncode:
        print(f"{path.stem:48} MISSED: {result.stderr.strip().splitlines()[-1]}", flush=True)
        return False
    error = json.loads(result.stdout)["models"]["actor"]["parameters"] / expected - 1
    is_met = abs(error) <= MOST_ERROR and time_s < MOST_S
    row = f"{path.stem:48} {expected:>17,} {error:>+9.4%} {devices:>7} {time_s:>7.1f} {cpu_s:>7.1f}"
    print(row if is_met else f"{row} MISSED", flush=True)
    return is_met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path)
    paths = sorted(parser.parse_args().configs.glob("*.json"))
    if not paths:
        parser.error("the folder has no .json file")
    transformers.logging.set_verbosity_error()
    # The first search after an install compiles the scorer, which benchmarks.search times.
    search(grpo_job("qwen3-30b-a3b", 2 * DEVICES_PER_NODE))
    print(f"{'config':48} {'transformers':>17} {'error':>9} {'devices':>7} {'seconds':>7} {'of CPU':>7}")
    met = sum(map(report, paths))
    print(f"{met} of {len(paths)} are within {MOST_ERROR:.1%} and planned in under {MOST_S} s")
    sys.exit(0 if met == len(paths) else 1)


if __name__ == "__main__":
    main()
