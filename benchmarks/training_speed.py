"""GRPO in fp32 on two cores, beside TRL's GRPOTrainer, in tokens trained a second. Exits with 1 on a miss.

Run it as `python -m benchmarks.training_speed GSM8K.jsonl [--lora-rank R]`, with trl and peft installed.
Every step of both has the file's first prompts, and the first step is a warm-up.
"""

import argparse
import json
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch

import realplan

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, PROMPTS, GROUP, RESPONSE_CAP, CORES = 2, 4, 4, 64, 2
TARGET = 1.5


def digits(completions, **columns):
    return [sum(map(str.isdigit, completion[0]["content"])) / RESPONSE_CAP for completion in completions]


def realplan_plan(data: Path, lora_rank: int | None = None) -> dict:
    job = {
        "algorithm": {"name": "grpo", "kl_coef": 0.0},
        "models": {"actor": MODEL, "reward": f"{Path(__file__).resolve()}:digits"},
        "cluster": {"device": "cpu", "devices_per_node": CORES},
        "batch": {"prompts": PROMPTS, "samples_per_prompt": GROUP},
        "lengths": {"prompt": 256, "response": RESPONSE_CAP},
        "data": str(data),
        "training": {"steps": STEPS, "learning_rate": 1e-6, "dtype": "fp32"},
    }
    if lora_rank:
        job["training"]["lora"] = {"rank": lora_rank, "alpha": 2 * lora_rank}
    return {"job": job, "calls": {"default": {"devices": f"0-{CORES - 1}", "micro_batch_tokens": 2048}}}


TRL_CONFIG = {
    "max_steps": STEPS,
    "per_device_train_batch_size": PROMPTS * GROUP,
    "num_generations": GROUP,
    "max_completion_length": RESPONSE_CAP,
    "beta": 0.0,
    "learning_rate": 1e-6,
    "bf16": False,
    "gradient_checkpointing": False,
    "use_cpu": True,
    "model_init_kwargs": {"dtype": "float32"},
    "save_strategy": "no",
    "report_to": "none",
}


def run_realplan(data: Path, out: Path, lora_rank: int | None) -> tuple[float, float]:
    """Return the tokens of prompts and responses, and the seconds of the steps."""
    _, *steps = realplan.run(realplan_plan(data, lora_rank), out=out)
    return sum(step["perf/total_num_tokens"] for step in steps), sum(step["timing_s/step"] for step in steps)


def run_trl(rows: list[dict], out: Path, lora_rank: int | None) -> tuple[float, float]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    marks = []

    class Mark(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            marks.append((state.num_input_tokens_seen, time.perf_counter()))

    torch.set_num_threads(CORES)
    config = GRPOConfig(output_dir=str(out), **TRL_CONFIG)
    lora = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules="all-linear") if lora_rank else None
    GRPOTrainer(MODEL, digits, config, Dataset.from_list(rows), callbacks=[Mark()], peft_config=lora).train()
    return marks[-1][0] - marks[0][0], marks[-1][1] - marks[0][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--lora-rank", type=int, help="train adapters of this rank on every linear layer")
    arguments = parser.parse_args()
    with arguments.questions.open() as lines:
        questions = [json.loads(line)["question"] for line in islice(lines, PROMPTS)]
    rows = [{"prompt": [{"role": "user", "content": question}]} for question in questions]
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "prompts.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        results = {
            "realplan": run_realplan(data, Path(scratch) / "ours", arguments.lora_rank),
            "TRL": run_trl(rows, Path(scratch) / "trl", arguments.lora_rank),
        }
    for name, (tokens, time_s) in results.items():
        print(f"{name}: {tokens:,.0f} tokens in {time_s:.1f} s, {tokens / time_s:.1f} a second")
    ours, theirs = (tokens / time_s for tokens, time_s in results.values())
    print(f"{ours / theirs:.2f}x TRL; target {TARGET}, {'met' if ours / theirs >= TARGET else 'MISSED'}")
    sys.exit(0 if ours / theirs >= TARGET else 1)


if __name__ == "__main__":
    main()
