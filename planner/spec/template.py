"""Makes the job that `realplan init` writes: short, commented, and ready to search."""

import json
import os
import re
from pathlib import Path
from typing import get_args

from realplan.planner.errors import InputError, suggest
from realplan.planner.io.documents import parse_yaml, to_yaml
from realplan.planner.spec.algorithm import GROUPED, OFFLINE, AlgorithmName
from realplan.planner.spec.devices import DATASHEETS, preset_called
from realplan.planner.spec.job import Job
from realplan.planner.spec.schemas import SCHEMA_FOLDER

ALGORITHMS = [name for name in get_args(AlgorithmName) if name != "custom"]

_COMMENT_COLUMN = 36
_TRAINING_LINES = [("  steps: 100", ""), ("  learning_rate: 1.0e-6", ""), ("  weight_decay: 0.01", "as in verl")]
# What verl does unasked, and a job only if it says so. verl's GSPO and CISPO have no dual clip.
_DUAL_CLIP = ("  dual_clip: 3.0", "bounds the ratio where the advantage is negative")
_KL_CLAMP = ("  kl_clamp: 10.0", "bounds each token's KL estimate")
_OPTION_LINES = {name: [_DUAL_CLIP] for name in ("ppo", "dr_grpo", "rloo", "remax")} | {
    "grpo": [_DUAL_CLIP, _KL_CLAMP],
    "dapo": [
        ("  dual_clip: 10.0", "as in verl's recipe for it"),
        ("  dynamic_sampling:", "groups whose rewards are all equal are replaced"),
        ("    kept_share: 0.6", "the share of groups that you expect to differ"),
    ],
}


def starter_job(algorithm: str, model: str | None, device: str, nodes: int, folder: Path) -> str:
    """Return the text of a job for a file in `folder`. It is checked as any job is."""
    algorithm, device = algorithm.strip().lower(), preset_called(device) or device.strip()
    if algorithm not in ALGORITHMS:
        raise InputError(f"--algorithm: there is no '{algorithm}' to start from; {suggest(algorithm, ALGORITHMS)}")
    is_cpu, generates = device == "cpu", algorithm not in OFFLINE
    model = model or f"Qwen/Qwen2.5-{'0.5B' if is_cpu else '7B'}-Instruct"
    if os.path.exists(model) and not Path(model).is_absolute():  # noqa: PTH110 (Path's raises on a long name)
        model = f"./{os.path.relpath(model, folder)}"
    chats = bool(re.search("instruct|chat", model, re.IGNORECASE))
    per_node, prompts, samples, prompt, response = (2, 4, 4, 128, 64) if is_cpu else (8, 256, 8, 1024, 4096)
    if not is_cpu and device in DATASHEETS:
        per_node = DATASHEETS[device].node_devices
    lines = [
        *_algorithm_lines(algorithm),
        ("models:", ""),
        (f"  actor: {_scalar(model)}", "a hub id, a folder, or a built-in shape such as llama-3-70b"),
        *[("  reward: rewards.py:score", "your function, or a reward model")] * generates,
        ("cluster:", ""),
        (f"  device: {_scalar(device)}", "a preset such as a100, h100 or b200, or cpu"),
        (f"  nodes: {nodes}", ""),
        (f"  devices_per_node: {per_node}", "processes" if is_cpu else ""),
        ("batch:", ""),
        (f"  prompts: {prompts}", "pairs in a step" if algorithm == "dpo" else "in a step"),
        *[(f"  samples_per_prompt: {samples}", "")] * (algorithm in GROUPED),
        ("  minibatches: 1", "optimizer updates in a step"),
        ("lengths:", "in tokens; time follows the mean, and memory the max"),
        (f"  prompt: {{mean: {prompt // 4}, max: {prompt}}}", ""),
        (f"  response: {{mean: {response // 4}, max: {response}}}", ""),
        ("data:", "only a run reads the data and calls a reward"),
        (f"  path: {'prompts' if generates else 'examples'}.jsonl", ""),
        (f"  as_messages: {str(chats).lower()}", "true puts plain text in the chat template, as instruct models need"),
        ("training:", ""),
        *([("  epochs: 1", "each prompt once")] if algorithm == "generate" else _TRAINING_LINES),
    ]
    text = "".join(f"{line:{_COMMENT_COLUMN}}  # {note}\n" if note else f"{line}\n" for line, note in lines)
    Job.parse(parse_yaml(text, "init"), "init", folder)
    return f"# yaml-language-server: $schema={(SCHEMA_FOLDER / 'job.json').absolute().as_uri()}\n{text}"


def _algorithm_lines(algorithm: str) -> list[tuple[str, str]]:
    others = f"or {', '.join(name for name in ALGORITHMS if name != algorithm)}"
    return [("algorithm:", ""), (f"  name: {algorithm}", others), *_OPTION_LINES.get(algorithm, [])]


def _scalar(text: str) -> str:
    """Return a value as YAML, quoted where it would be read as something else."""
    return text if to_yaml({"key": [text]}) == f"key: [{text}]\n" else json.dumps(text)
