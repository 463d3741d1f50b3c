"""What LoRA changes in a step's time and memory, on prime-rl's pairs of runs that differ in nothing else.

`python -m benchmarks.accuracy` includes it. Alone, run it as `python -m benchmarks.lora_ratios MEASUREMENTS`.
"""

import sys
from collections import Counter
from pathlib import Path

import realplan
from benchmarks import measurements
from benchmarks.comparison import markdown
from benchmarks.measurements import Case, Row

TOLERANCE = 0.15

_SETTINGS = ("gpu", "gpus", "model", "loss", "seq_len", "micro_batches", "checkpointing", "attention", "cp", "ep")
# prime-rl's RL trainer is FSDP with fp32 shards and logits in chunks, and it gives routed experts adapters too.
_TRAINER = {"name": "verl", "chunked_logits": True, "expert_targets": ["gate_proj", "up_proj", "down_proj"]}


def _settings(row: Row) -> tuple[object, ...]:
    return tuple(row[key] for key in _SETTINGS)


def _label(row: Row) -> str:
    gpu = next(word for word in row["gpu"].split() if word not in ("NVIDIA", "RTX"))
    model = row["model"].partition("/")[2].removesuffix("-Instruct-2507")
    offload = ", activations offloaded" if row["checkpointing"] == "Offload" else ""
    return f"{model}, {row['gpus']} {gpu}, {row['seq_len'] // 1024}K{offload}"


def _predicted(case: Case) -> tuple[float, float]:
    prediction = realplan.load_plan(case.plan | {"job": case.plan["job"] | {"framework": _TRAINER}}).predict()
    # The source reports what torch's allocator reserved, which has no CUDA context or communicators.
    return prediction.step_s, prediction.peak_tensor_gib


def lora_ratios(folder: Path) -> tuple[str, bool]:
    """Return a table of LoRA over full training with the rows that have no match, and whether all are near enough."""
    cases = list(measurements.prime_rl(folder))
    full = {_settings(case.row): case for case in cases if not case.row["lora_rank"]}
    rows, misses = [], Counter[str]()
    for case in (case for case in cases if case.row["lora_rank"] and _settings(case.row) in full):
        other, cells = full[_settings(case.row)], [_label(case.row)]
        for key, lora, whole in zip(("step_s", "peak_memory_gib"), _predicted(case), _predicted(other), strict=True):
            measured = case.row[key] / other.row[key]
            error = lora / whole / measured - 1
            misses[key] += abs(error) > TOLERANCE
            cells += [f"{measured:.2f}", f"{lora / whole:.2f}", f"{error:+.0%}{' (missed)' * (abs(error) > TOLERANCE)}"]
        rows.append(cells)
    header = ["LoRA / full", "Time", "predicted", "error", "Memory", "predicted", "error"]
    within = [len(rows) - misses[key] for key in ("step_s", "peak_memory_gib")]
    verdict = f"Within {TOLERANCE:.0%}: {within[0]} of {len(rows)} in time, and {within[1]} in memory."
    unmatched = _unmatched(measurements.read_table(folder, "train_prime_rl"))
    return "\n\n".join([markdown(header, rows), verdict, unmatched]), not misses.total()


def _unmatched(table: list[Row]) -> str:
    full = {_settings(row): row for row in table if not row["lora_rank"]}
    reasons: dict[str, list[str]] = {}
    for row in (row for row in table if row["lora_rank"]):
        other = full.get(_settings(row))
        if not (row["success"] and other and other["success"]):
            reason = "no full run with these settings succeeded" if row["success"] else "the LoRA run failed"
            reasons.setdefault(reason, []).append(_label(row))
    return "\n".join(f"Not matched, as {why} ({len(labels)}): {'; '.join(labels)}." for why, labels in reasons.items())


if __name__ == "__main__":
    text, is_met = lora_ratios(Path(sys.argv[1]))
    print(text)
    sys.exit(not is_met)
