"""Reads and writes verl's Hydra overrides. All models share one pool, and under Megatron one layout."""

from collections.abc import Iterator

from realplan.planner.frameworks.config import Config, Notes, Settings
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.base import Dialect, Meshes, Placements, Release
from realplan.planner.frameworks.dialects.pools import MODELS, ROLES, Pool
from realplan.planner.frameworks.dialects.verl.calls import read_calls
from realplan.planner.frameworks.dialects.verl.job import read_job, read_pools
from realplan.planner.frameworks.dialects.verl.keys import (
    BUDGETS,
    DEFAULTS,
    DEGREES,
    FSDP,
    MEGATRON,
    MODEL,
    NOT_IN_SCHEMA,
    OLDER_NAMES,
    ROLLOUT,
    TRAINERS,
    TRANSFORMER,
    UNMODELLED,
    budget_keys,
    checkpointing_key,
    context_degree,
    engine_of,
    graph_sizes_key,
    ulysses_key,
)
from realplan.planner.frameworks.dialects.verl.settings import (
    experiment_settings,
    host_optimizer_settings,
    plan_settings,
    recompute_settings,
)
from realplan.planner.io.documents import Document
from realplan.planner.spec.call_entry import CallEntry
from realplan.planner.spec.job import Job


class Verl(Dialect):
    name, title, syntax = "verl", "verl", "overrides"
    releases = (Release("0.10", "1dda039b"),)
    program = r"(.*[./])?(verl|recipe)[./].*main\w*(\.py)?"
    signature = r"actor_rollout_ref\..*"
    defaults, older_names, unmodelled = DEFAULTS, OLDER_NAMES, UNMODELLED
    training_engines, rollout_engines = ("fsdp", "megatron"), ("vllm", "sglang")
    served_roles = ("rollout", "reward")
    variants = ({"host_optimizer": False}, {"host_optimizer": True})

    def job(self, config: Config, notes: Notes) -> Document:
        return read_job(config, notes)

    def pools(self, config: Config, notes: Notes) -> list[Pool]:
        return read_pools(config)

    def calls(self, config: Config, job: Job, meshes: Meshes, notes: Notes) -> dict[str, CallEntry]:
        return read_calls(config, job, meshes, notes)

    def experiment(self, job: Job) -> Settings:
        return experiment_settings(job)

    def settings(self, job: Job, placements: Placements) -> Settings:
        return plan_settings(job, placements)

    def moves(self, config: Config, job: Job) -> Iterator[Settings]:
        is_megatron = engine_of(config) == "megatron"
        for call in (call for call in job.dataflow.calls if call.name in BUDGETS):
            is_dynamic, tokens, sequences = budget_keys(config, call.name)
            yield from helpers.halved_or_doubled(config, tokens if config.flag(is_dynamic) else sequences)
            longest = -(-job.lengths.longest // context_degree(config, call.model))
            if not config.flag(is_dynamic):
                yield {is_dynamic: True, tokens: max(longest, config.count(tokens))}
            else:
                yield {tokens: longest}
        for model in (model for model in TRAINERS if model in job.shapes):
            engine = (MEGATRON if is_megatron else FSDP)[model]
            yield from helpers.toggled(config, f"{engine}.param_offload", f"{engine}.optimizer_offload")
            if is_megatron:
                recomputes = config.text(f"{engine}.{TRANSFORMER}.recompute_granularity") == "full"
                yield recompute_settings(model, "none" if recomputes else "full")
            else:
                yield from helpers.toggled(config, checkpointing_key(model))
                yield from helpers.halved_or_doubled(config, ulysses_key(config, model))
        if is_megatron:
            yield from helpers.halved_or_doubled(config, *(f"{MEGATRON['actor']}.{key}" for key in DEGREES.values()))
            yield host_optimizer_settings(job)
            yield {f"{MEGATRON['reference']}.param_offload": True}
        yield {f"{MODEL}.use_fused_kernels": True}
        yield {f"{MODEL}.use_remove_padding": True}
        yield {f"{ROLLOUT}.enforce_eager": False}
        if config.is_on(graph_sizes_key(config)):
            yield {graph_sizes_key(config): "null"}
        yield {f"{ROLLOUT}.free_cache_engine": True}
        yield {f"{ROLLOUT}.max_num_seqs": 1024}
        yield from helpers.halved_or_doubled(config, f"{ROLLOUT}.tensor_model_parallel_size")
        yield from helpers.other_fractions(config, f"{ROLLOUT}.gpu_memory_utilization")

    def doubled(self, config: Config) -> Settings:
        key = "trainer.n_gpus_per_node" if config.count("trainer.n_gpus_per_node") <= 4 else "trainer.nnodes"
        return {key: 2 * config.count(key)}

    def groupings(self, job: Job) -> list[list[tuple[str, ...]]]:
        if job.training.staleness:
            return [[MODELS[:3], ("rollout",), ("reward",)]]
        return [[ROLES], [ROLES[:4], ("reward",)]]

    def word(self, key: str) -> str:
        return f"++{key}" if key.startswith(NOT_IN_SCHEMA) or key.endswith("pipeline_stage") else key
