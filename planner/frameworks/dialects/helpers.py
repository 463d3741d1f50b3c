"""Holds the small steps that several dialects take alike, to read a config, write a plan or propose a change."""

import re
from collections.abc import Iterator
from typing import Any

from realplan.planner.errors import InputError
from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects.base import Placements
from realplan.planner.io.documents import Document
from realplan.planner.program.limits import DECODE_BATCH_SEQUENCES
from realplan.planner.spec.algorithm import GROUPED
from realplan.planner.spec.call_entry import CallEntry, Part
from realplan.planner.spec.framework import Framework
from realplan.planner.spec.job import Job
from realplan.planner.spec.placement import Placement

# A job must name its reward function, and a framework's built-in ones have no file.
SOME_REWARD_FUNCTION = "reward.py:score"
ASSUMED_PROMPT_TOKENS = 1024
# A job has a reference only if its KL term counts, while a framework may run one at a coefficient of 0.
_TRACE_OF_KL = 1e-12


def with_keys(job: Job, **changes: object) -> Job:
    """Return the job with some keys changed, checked again and without what the old job had worked out."""
    keys = {key: getattr(job, key) for key in Job.model_fields}
    return Job.parse(keys | changes, job.origin.label, job.origin.folder, job.origin.file)


def section_of(job: Job) -> Framework:
    assert job.framework, "only a job for a framework gets here"
    return job.framework


def algorithm_of(name: str, kl_coef: float | None, epochs: int = 1) -> Document:
    """Return a job's `algorithm` section. `kl_coef` is None where there is no reference."""
    return {"name": name, "kl_coef": 0.0 if kl_coef is None else kl_coef or _TRACE_OF_KL, "update_epochs": epochs}


def with_filter(algorithm: Document, batch: Document, is_on: bool, most_rounds: int | None = None) -> Document:
    """Return a job's `algorithm` section with dynamic sampling, if it is on and there are groups to compare."""
    has_groups = algorithm["name"] in GROUPED and batch["samples_per_prompt"] > 1
    sampling = {"max_rounds": most_rounds} if most_rounds else {}
    return algorithm | {"dynamic_sampling": sampling if is_on and has_groups else None}


def is_filtered(document: Document) -> bool:
    return document["algorithm"]["dynamic_sampling"] is not None


def started_prompts(config: Config, key: str, batch_key: str) -> Document:
    prompts = config.optional(key)
    return {} if prompts in (None, config.count(batch_key)) else {"started_prompts": prompts}


def running_sequences(count: int | None) -> int | None:
    return None if count == DECODE_BATCH_SEQUENCES else count


def most_running(job: Job) -> int:
    return section_of(job).running_sequences or DECODE_BATCH_SEQUENCES


def cuda_graphs(config: Config, notes: Notes, eager_key: str, *size_keys: str) -> Document:
    """Return whether decoding replays CUDA graphs, and up to which batch. A size is a number or a list of them."""
    try:
        sizes = [int(size) for key in size_keys for size in re.findall(r"(?<![\d-])[1-9]\d{0,8}", config.text(key))]
        return {"cuda_graphs": not config.flag(eager_key), "cuda_graph_sequences": max(sizes, default=None)}
    except InputError as error:
        # They change only the time, so the other answers still hold.
        notes.assume(f"Decoding has the engine's usual CUDA graphs, since this is unknown: {error}.")
        return {}


def prompt_tokens(config: Config, notes: Notes, key: str) -> int:
    if not config.optional(key):
        notes.assume(
            f"The config does not cap prompts: taken as {ASSUMED_PROMPT_TOKENS} tokens (--set lengths.prompt=N)."
        )
    return config.optional(key) or ASSUMED_PROMPT_TOKENS


def model_name(job: Job, role: str) -> str | None:
    model = job.models.model(role)
    return str(model.path) if model.path else model.name


def parts(weights: bool = False, gradients: bool = False, optimizer: bool = False) -> tuple[Part, ...]:
    wanted: dict[Part, bool] = {"weights": weights, "gradients": gradients, "optimizer": optimizer}
    return tuple(part for part, is_wanted in wanted.items() if is_wanted)


def entry(layout: CallEntry, **options: Any) -> CallEntry:
    return layout.model_copy(update=options)


def token_budget(job: Job, tokens: int) -> Document:
    """Return the keys of a budget of tokens.

    A sequence that is longer than the budget gets a micro-batch of its own.
    """
    return {"micro_batch_tokens": max(tokens, job.lengths.longest)}


def tokens_per_device(job: Job, *placements: Placement) -> int:
    """Return the smallest of these calls' budgets, before context parallelism multiplies it."""
    return min(-(-(each.options.micro_batch_tokens or job.lengths.longest) // each.layout.cp) for each in placements)


def sequences_of(*placements: Placement) -> int:
    return min(each.options.micro_batch_sequences or 1 for each in placements)


def among(placements: Placements, *names: str) -> list[Placement]:
    return [placements[name] for name in names if name in placements]


def halved_or_doubled(config: Config, *keys: str) -> Iterator[Settings]:
    for key in keys:
        if value := config.optional(key):
            yield from ({key: other} for other in (value // 2, 2 * value) if other)


def toggled(config: Config, *keys: str) -> Iterator[Settings]:
    return ({key: not config.flag(key)} for key in keys)


def other_fractions(config: Config, key: str) -> Iterator[Settings]:
    fractions = (round(config.number(key) + step, 2) for step in (-0.3, -0.2, -0.1, 0.1, 0.2, 0.3))
    return ({key: fraction} for fraction in fractions if 0.1 <= fraction <= 0.9)
