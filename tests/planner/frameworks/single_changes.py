"""Random jobs for a framework, and every single change to an exported plan that `check` would accept.

The changes owe nothing to the search's moves: they give other values to each key that reading the config looks at.
"""

import random
from itertools import product
from unittest.mock import patch

import realplan
from realplan.planner.frameworks.check import check
from realplan.planner.frameworks.config import Config
from realplan.planner.frameworks.dialects.registry import DIALECTS
from realplan.planner.frameworks.reading.reader import GivenFacts, read
from realplan.planner.io.documents import with_overrides

MODELS = [
    ("Qwen/Qwen3-1.7B", 1),
    ("Qwen/Qwen2.5-7B", 1),
    ("Qwen/Qwen3-8B", 2),
    ("Qwen/Qwen2.5-32B", 4),
    ("Qwen/Qwen3-30B-A3B", 2),
    ("Qwen/Qwen3-30B-A3B", 4),
]
ENGINES = ("vllm", "sglang", "fsdp", "megatron")


def random_job(framework, seed):
    draw = random.Random(f"{framework}{seed}")
    (actor, nodes), cap = draw.choice(MODELS), draw.choice([1024, 4096, 16_384])
    takes_a_model = framework in ("verl", "openrlhf") and draw.random() < 0.3
    return {
        "algorithm": {"name": draw.choice(["ppo", "grpo", "grpo"]), "kl_coef": draw.choice([0, 0.02])},
        "models": {"actor": actor, "reward": "Qwen/Qwen2.5-1.5B" if takes_a_model else "reward.py:score"},
        "cluster": {
            "device": draw.choice(["a100", "h100", "h200"]),
            "nodes": nodes,
            "devices_per_node": 8,
            "memory_margin": draw.choice([0, 0.05]),
        },
        "batch": {
            "prompts": draw.choice([96, 384]),
            "samples_per_prompt": draw.choice([4, 16]),
            "minibatches": draw.choice([1, 3]),
        },
        "lengths": {"prompt": draw.choice([256, 1024]), "response": {"mean": cap // draw.choice([2, 5]), "max": cap}},
        "training": {"staleness": draw.choice([0, 0, 1])},
    }


def odd_job(seed):
    """Return a framework and a small job, with some keys at values that the framework may have no place for."""
    draw = random.Random(seed)
    dialect = draw.choice(list(DIALECTS.values()))
    job = {
        "algorithm": "grpo",
        "models": {"actor": "qwen2.5-1.5b", "reward": "reward.py:score"},
        "cluster": {"device": "h100", "devices_per_node": 4},
        "batch": {"prompts": 48, "samples_per_prompt": 4},
        "lengths": {"prompt": 128, "response": 512},
    }
    oddities = [
        *(f"algorithm={name}" for name in ("ppo", "ppo", "rloo", "remax", "dpo", "{name: grpo, update_epochs: 2}")),
        *(f"models.{role}=qwen2.5-0.5b" for role in ("reward", "reward", "reference")),
        *(f"models.actor={name}" for name in ("qwen3-30b-a3b", "llama-3-70b")),
        *(f"cluster.{key}" for key in ("devices_per_node=1", "devices_per_node=3", "nodes=3", "memory_gib=12")),
        *(f"batch.{key}" for key in ("prompts=1", "prompts=7", "minibatches=5", "minibatches=48")),
        *(f"lengths.{key}" for key in ("prompt=1", "response=1", "response=200000")),
        *(f"training.staleness={steps}" for steps in (1, 3)),
        *(f"pin.actor_train.{key}" for key in ("tp=2", "engine=fsdp", "engine=megatron", "devices=0-1", "cp=2")),
        *(f"pin.actor_generate.{key}" for key in ("engine=megatron", "engine=sglang", "pp=2", "kv_cache_gib=2")),
        *(f"framework={{name: {dialect.name}, version: '{release.name}'}}" for release in dialect.releases),
        f"framework={{name: {dialect.name}, cuda_graphs: false, recompute_logprobs: false}}",
    ]
    return dialect.name, with_overrides(job, draw.sample(oddities, draw.randint(1, 4)))


def accepted_changes(plan, framework):
    """Yield each setting under which the export stays valid and the same job, and leaves the margin, with its step."""
    job = plan.job
    overrides = [f"lengths.response.mean={job.lengths.response.mean}"]
    overrides += [f"cluster.{key}={value}" for key, value in job.cluster.given.items()]
    verdict = check(
        None, realplan.export(plan, framework).words, overrides=overrides, framework=framework, advise=False
    )
    dialect, config, before = verdict.dialect, verdict.config, verdict.reading
    assert verdict.valid, verdict.violations
    assert before.plan.predict().step_s == plan.predict().step_s
    facts = GivenFacts(config.origin, None, overrides)
    with patch.object(Config, "_raw", autospec=True, side_effect=Config._raw) as looked_at:
        read(dialect, config, facts)
    for key in sorted({call.args[1] for call in looked_at.call_args_list}):
        known = dialect.schema(config).get(dialect.spelling(key))
        for value in _other_values(key, config.get(key), known.type, job.cluster.devices) if known else ():
            try:
                after = read(dialect, config.changed({key: value}), facts)
            except realplan.InputError:
                continue
            is_modelled = after.notes.unmodelled.keys() <= before.notes.unmodelled.keys()
            is_same = is_modelled and not after.notes.side_effects and _experiment(after.job) == _experiment(before.job)
            if is_same and after.fits and not after.notes.violations and after.plan.predict().leaves_margin:
                yield f"{key}={value}", after.plan.predict().step_s


def _experiment(job):
    section = job.framework
    # Of more prompts than a batch, the first groups to finish are trained on, which are the short ones.
    learning = section.recompute_logprobs, section.fp32_state, section.experiment, section.started_prompts
    return job.algorithm, job.batch, job.lengths, job.training, job.shapes, learning


def _other_values(key, value, kind, devices):
    text = str(value).lower()
    if key.endswith(".backend") and ":" in text:
        return _backends(devices, ENGINES[:2] if key.startswith("rollout") else ENGINES[2:])
    if kind in ("bool", "flag") or text in ("true", "false"):
        return [text != "true"]
    if text in ENGINES or "|" in kind:
        return kind.split("|") if "|" in kind else ENGINES
    if key.endswith("granularity"):
        return [None, "selective", "full"]
    if "fraction" in key or "utilization" in key:
        return [share / 100 for share in range(30, 96, 5)]
    if text.isdecimal() and int(text) > 64:
        return [None, *(round(int(text) * factor) for factor in (0.3, 0.6, 0.9, 1.2, 1.7, 3, 8))]
    return [None, 1, 2, 3, 4, 8, 16, 512, 2048] if kind in ("int", "any") else []


def _backends(devices, engines):
    for engine, d, p, t in product(engines, range(1, devices + 1), (1, 2, 4), (1, 2, 4, 8)):
        for extra, width in (("", 1), ("c2", 2), ("e4", 1), ("e8", 1)):
            if d * p * t * width <= devices and not (extra and engine in ENGINES[:2]):
                yield f"{engine}:d{d}p{p}t{t}{extra}"
