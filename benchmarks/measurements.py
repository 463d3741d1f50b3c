"""Public GPU measurements, each as the plan that a user would write for it."""

import csv
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Row = dict[str, Any]

_PRIME_MODELS = {
    "Qwen/Qwen3-0.6B": "qwen3-0.6b",
    "Qwen/Qwen3-4B-Instruct-2507": "qwen3-4b",
    "Qwen/Qwen3-30B-A3B-Instruct-2507": "qwen3-30b-a3b",
    "Qwen/Qwen3-235B-A22B-Instruct-2507": "qwen3-235b-a22b",
    "PrimeIntellect/INTELLECT-3": "glm-4.5-air",
}


@dataclass(frozen=True)
class Case:
    plan: dict[str, Any]
    step_s: float
    row: Row = field(repr=False)


def read_table(folder: Path, name: str) -> list[Row]:
    path = folder / f"{name}.csv"
    if not path.exists():
        sys.exit(f"{path} is missing; docs/benchmarks.md lists the tables and where they were published")
    with path.open() as file:
        return [{key: _value(text) for key, text in row.items()} for row in csv.DictReader(file)]


def _value(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return {"True": True, "False": False, "": None}.get(text, text)


def _config(row: Row, **more: Any) -> dict[str, Any]:
    names = {
        "layers": "num_hidden_layers",
        "hidden": "hidden_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "ffn": "intermediate_size",
        "vocab": "vocab_size",
        "tied_embeddings": "tie_word_embeddings",
        "experts": "num_experts",
        "top_k": "num_experts_per_tok",
        "expert_ffn": "moe_intermediate_size",
        "dense_layers": "first_k_dense_replace",
        "q_lora_rank": "q_lora_rank",
        "kv_lora_rank": "kv_lora_rank",
    }
    return {key: row[column] for column, key in names.items() if row.get(column) is not None} | more


def _cluster(device: str, gpus: int) -> dict[str, Any]:
    """Return a measured run's cluster. A margin is our search's caution, which those runs did not share."""
    return {"device": device, "nodes": max(1, gpus // 8), "devices_per_node": min(8, gpus), "memory_margin": 0}


def _pretraining(row: Row, model: str | dict[str, Any], device: str, sequences: int, **call: Any) -> Case:
    """A step of pretraining is one of SFT in which all but the first token is the response."""
    job = {
        "algorithm": "sft",
        "models": {"actor": model},
        "cluster": _cluster(device, row["gpus"]),
        "batch": {"prompts": sequences},
        "lengths": {"prompt": 1, "response": row["seq_len"] - 1},
    }
    call = {key: row[key] for key in ("tp", "pp", "cp", "ep") if key in row} | {"recompute": "none"} | call
    call |= {"devices": f"0-{row['gpus'] - 1}", "micro_batch_sequences": row["micro_batch"]}
    return Case({"job": job, "calls": {"actor_train": call}}, row["step_s"], row)


def _even_stages(row: Row) -> list[int]:
    return [row["layers"] // row["pp"]] * row["pp"]


def simumax(folder: Path) -> Iterator[Case]:
    for row in read_table(folder, "train_simumax_b200"):
        shared = row["experts"] and row["shared_expert_ffn"] // row["expert_ffn"]
        model = _config(row, model_type="deepseek_v2", n_shared_experts=shared) if shared else _config(row)
        sequences = row["dp"] * row["micro_batch"] * row["grad_accum"]
        yield _pretraining(row, model, "b200", sequences, stage_layers=_even_stages(row))


def korthikanti(folder: Path) -> Iterator[Case]:
    for row in read_table(folder, "train_megatron_korthikanti_a100"):
        model = _config(row, model_type="gpt2", vocab_size=51_200, max_position_embeddings=row["seq_len"])
        options = {
            "recompute": "full" if row["recompute"] == "full" else "selective",
            "stage_layers": _even_stages(row),
        }
        yield _pretraining(
            row, model, "a100", row["global_batch"], sequence_parallel=row["sequence_parallel"], **options
        )


def nanotron(folder: Path) -> Iterator[Case]:
    """Read the rows of one node, since the source's timings on several are erratic."""
    for row in read_table(folder, "train_nanotron_h100"):
        if row["nodes"] == 1 and row["status"] == "ok":
            yield _pretraining(row, _config(row), "h100", row["global_batch"])


def mosaic(folder: Path) -> Iterator[Case]:
    devices = {"h100_80gb": "h100", "a100_80gb": "a100", "a100_40gb": "a100-40gb"}
    for row in read_table(folder, "train_mosaic_fsdp"):
        if "fp8" not in row["precision"]:
            options = {"engine": "fsdp", "recompute": "full" if row["recompute"] else "none"}
            yield _pretraining(row, _config(row, model_type="mpt"), devices[row["gpu"]], row["global_batch"], **options)


def argonne(folder: Path, gpu: str = "H100") -> Iterator[Case]:
    """The source does not give its A100s' memory, and they are taken for 40 GB cards."""
    for row in read_table(folder, "gen_argonne"):
        if (row["gpu"], row["engine"]) == (gpu, "vLLM"):
            job = {
                "algorithm": "generate",
                "models": {"actor": _config(row)},
                "cluster": _cluster({"H100": "h100", "A100": "a100-40gb"}[gpu], row["gpus"]),
                "batch": {"prompts": row["batch"]},
                "lengths": {"prompt": row["prompt_tokens"], "response": row["output_tokens"]},
            }
            call = {"devices": f"0-{row['gpus'] - 1}", "engine": "vllm"} | {key: row[key] for key in ("tp", "pp", "ep")}
            yield Case({"job": job, "calls": {"actor_generate": call}}, row["total_s"], row)


def prime_rl(folder: Path) -> Iterator[Case]:
    """Read the steps that ran. Offloaded activations, which plans lack, are priced as if they stayed."""
    for row in read_table(folder, "train_prime_rl"):
        if row["success"]:
            device = next(word for word in row["gpu"].lower().split() if word not in ("nvidia", "rtx"))
            model, sequences = _PRIME_MODELS[row["model"]], row["gpus"] * row["micro_batches"]
            case = _pretraining(row | {"micro_batch": 1}, model, device, sequences, engine="fsdp", recompute="full")
            if row["lora_rank"]:
                case.plan["job"]["training"] = {"lora": {"rank": row["lora_rank"]}}
            yield case
