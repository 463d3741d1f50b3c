"""Rebuilds the steps of NeMo RL's performance summary as rows of the table of RL steps. None is ever fitted on.

What the summary leaves out is from the recipes in `examples/configs/recipes/llm/performance`, at each row's release.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.comparison import Comparison, markdown
from benchmarks.measurements import Row, read_table
from benchmarks.real_steps.runs import Run, grouped, run_of

PROMPT_TOKENS = 110
STEP_TARGET = 0.25
_STAGES = ("gen", "update_weights", "old_log_prob", "ref", "update_actor", "step")


class Recipe(NamedTuple):
    """Holds what all of a model's recipes have in common. A pass without gradients packs several longest sequences."""

    model: str
    samples_per_prompt: int
    recomputes: bool
    logprob_sequences: int


_RECIPES = {
    "LLAMA3.1_8B": Recipe("llama-3.1-8b", 32, True, 2),
    "Qwen3-30B3A": Recipe("qwen3-30b-a3b", 32, False, 4),
    "Qwen3-32B": Recipe("qwen3-32b", 32, False, 4),
    "Qwen3-235B": Recipe("qwen3-235b-a22b", 32, True, 1),
    "DeepSeek V3": Recipe("deepseek-v3", 16, True, 1),
}
_UP_TO_32B = ("llama-3.1-8b", "qwen3-30b-a3b", "qwen3-32b")
# The layers of the first and the last stage, where so many stages do not divide a model's.
_STAGE_ENDS = {
    ("qwen3-235b-a22b", 4): (23, 23),
    ("qwen3-235b-a22b", 8): (11, 11),
    ("deepseek-v3", 8): (7, 6),
    ("deepseek-v3", 16): (3, 2),
}
_IN_ALL_RECIPES: Row = (
    {"source_repo": "NVIDIA-NeMo/RL", "path": "performance-summary.md", "framework": "NeMo-RL"}
    | {"prompt_mean": PROMPT_TOKENS, "prompt_cap": PROMPT_TOKENS, "has_reference": True, "has_old_log_prob": True}
    | {"rollout_engine": "vllm", "enforce_eager": False, "max_num_seqs": 1024}
    | {"train_engine": "megatron", "expert_tp": 1, "dynamic_batch": True, "micro_batch_per_gpu": 1}
)
# Where one recipe differs from the others of its model, by a row's name.
_OWN_SETTINGS: dict[str, Row] = {
    "v0.5 GRPO llama-3.1-8b, 16 H100": {"pp": 2},
    # It generates three times the prompts that it keeps, and again until it has enough.
    "v0.5 DAPO deepseek-v3, 512 H100": {"enforce_eager": True, "samples_per_prompt": 8, "started_prompts": 192},
    "v0.5 GRPO deepseek-v3, 128 GB200": {"dynamic_batch": False},
    "v0.5 GRPO deepseek-v3, 256 GB200, 1 step off": {"dynamic_batch": False},
    "v0.6 GRPO deepseek-v3, 128 GB200": {"rollout_mem_fraction": 0.3},
    "v0.6 GRPO deepseek-v3, 256 GB200": {"rollout_mem_fraction": 0.3},
    "v0.6 GRPO qwen3-235b-a22b, 64 GB200": {"rollout_mem_fraction": 0.4},
    "v0.6 GRPO qwen3-30b-a3b, 16 GB200": {"logprob_tokens_per_gpu": 8192},
    # The summary gives this run an EP of 16, which its 8 trainers cannot have.
    "v0.6 GRPO qwen3-30b-a3b, 16 GB200, 1 step off": {"logprob_tokens_per_gpu": 8192, "ep": 8},
    "v0.6 GRPO qwen3-30b-a3b, 192 H100, 8 steps off": {"rollout_gpus": 64, "train_gpus": 128},
}


def nemo_steps(folder: Path) -> tuple[list[Comparison], str]:
    """Return the errors of the runs, by size and by how they ran, and a table of their stages."""
    runs = [run_of(step_row(row)) for row in read_table(folder, "rl_nemo")]
    comparisons = [
        _compared(title, own, math.inf if own[0].row["staleness"] else STEP_TARGET)
        for title, own in sorted(grouped(runs, _kind).items())
    ]
    comparisons.append(_compared("NeMo RL above 32B, all", [run for run in runs if _is_large(run)], STEP_TARGET))
    header = ["NeMo RL", *_STAGES, "Measured step (s)", "Predicted / measured"]
    return comparisons, markdown(header, map(_cells, runs))


def _is_large(run: Run) -> bool:
    return run.row["shape_as"] not in _UP_TO_32B


def _kind(run: Run) -> str:
    how = "asynchronous" if run.row["staleness"] else run.row["gpu"]
    return f"NeMo RL {'above' if _is_large(run) else 'to'} 32B, {how}"


def _compared(title: str, runs: Sequence[Run], target: float) -> Comparison:
    predictions, measured_s = [run.prediction() for run in runs], [run.row["step_s"] for run in runs]
    ranges_s = (prediction.step_range_s for prediction in predictions)
    held = sum(low <= step_s <= high for step_s, (low, high) in zip(measured_s, ranges_s, strict=True))
    refused = sum(not prediction.fits for prediction in predictions)
    note = f"the range holds {held}" + (f"; {refused} predicted not to fit" if refused else "")
    return Comparison(title, [prediction.step_s for prediction in predictions], measured_s, target, note=note)


def _cells(run: Run) -> list[str]:
    stages_s, step_s = run.all_stages_s(), run.row["step_s"]
    times = [f"{time_s:.0f}" for time_s in (*map(stages_s.get, _STAGES), step_s)]
    return [run.row["id"], *times, f"{stages_s['step'] / step_s:.2f}"]


def step_row(row: Row) -> Row:
    recipe, cap = _RECIPES[row["model"]], row["max_seq_len"]
    staleness = 0 if row["policy_lag"] == "On policy" else int(row["policy_lag"].partition("-")[0])
    name = f"{row['release']} {row['algorithm']} {recipe.model}, {row['gpus']} {row['gpu']}"
    name += f", {staleness} step{'s' * (staleness > 1)} off" if staleness else ""
    name += ", FP8" if row["precision"] == "FP8" else ""
    step = _IN_ALL_RECIPES | {key: row[key] for key in ("gpu", "gpus", "step_s")}
    step |= {
        "id": name,
        "gpus_per_node": 4 if row["gpu"] == "GB200" else 8,
        "shape_as": recipe.model,
        "samples_per_prompt": recipe.samples_per_prompt,
        "response_mean": row["mean_generated_len"],
        "response_cap": cap - PROMPT_TOKENS,
        "rollout_tp": row["gen_tp"],
        "rollout_quantization": "fp8" if row["precision"] == "FP8" else None,
    }
    step |= _trainer(row, recipe) | _placement(row["gpus"], staleness) | _OWN_SETTINGS.get(name, {})
    samples = {"prompts": row["rollout_batch"], "minibatch_prompts": row["train_batch"]}
    return defaultdict(lambda: None, step, **{key: n // step["samples_per_prompt"] for key, n in samples.items()})


def _trainer(row: Row, recipe: Recipe) -> Row:
    # The summary's layout is malformed for Llama, whose cells are therefore empty.
    degrees = {degree: row[f"train_{degree}"] or 1 for degree in ("tp", "cp", "ep", "pp")}
    tokens = row["max_seq_len"] // degrees["cp"]
    return degrees | {
        "recompute": recipe.recomputes,
        "stage_ends": _STAGE_ENDS.get((recipe.model, degrees["pp"])),
        "max_tokens_per_gpu": tokens,
        "logprob_tokens_per_gpu": tokens * recipe.logprob_sequences,
        "logprob_micro_batch_per_gpu": recipe.logprob_sequences,
    }


def _placement(gpus: int, staleness: int) -> Row:
    """An asynchronous run gives its rollout half the GPUs. In the others the trainer leaves while the rollout runs."""
    if staleness:
        halves = {"rollout_gpus": gpus // 2, "train_gpus": gpus // 2}
        return halves | {"staleness": staleness, "updates_in_flight": True, "rollout_mem_fraction": 0.8}
    return {"param_offload": True, "rollout_mem_fraction": 0.6}
