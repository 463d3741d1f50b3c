"""Lists the small changes to an AReaL config that are worth trying."""

from collections.abc import Iterator
from dataclasses import replace

from realplan.planner.frameworks.config import Notes, Settings
from realplan.planner.frameworks.dialects import helpers
from realplan.planner.frameworks.dialects.areal.allocation import Allocation
from realplan.planner.frameworks.dialects.areal.keys import (
    CONCURRENT,
    CONTEXTS,
    EAGER,
    FRACTIONS,
    GRAPH_SIZES,
    SECTIONS,
)
from realplan.planner.frameworks.dialects.areal.settings import expert_settings, least_context
from realplan.planner.spec.job import Job


def moves(allocation: Allocation, job: Job) -> Iterator[Settings]:
    config, engine = allocation.config, allocation.backends["rollout"].engine
    names = [SECTIONS[model] for model in allocation.models]
    for key in (f"{name}.mb_spec.max_tokens_per_mb" for name in names):
        yield from (move for move in helpers.halved_or_doubled(config, key) if move[key] >= job.lengths.longest)
        yield {key: job.lengths.longest}
    yield from helpers.toggled(config, *(f"{name}.gradient_checkpointing" for name in names if name != "ref"))
    yield from ({f"{name}.offload": True, "enable_offload": True} for name in names)
    yield from helpers.other_fractions(config, FRACTIONS[engine])
    yield {EAGER[engine]: False}
    yield {CONTEXTS[engine]: least_context(job, engine)}
    yield from ({key: "null"} for key in GRAPH_SIZES if config.is_on(key))
    if helpers.section_of(job).concurrent_prompts:
        yield {CONCURRENT: job.batch.prompts * (1 + job.training.staleness)}
    yield from _other_layouts(allocation, job)
    if engine == "sglang" and job.shapes["actor"].experts:
        yield from _other_servers(allocation)


def levers(job: Job) -> Iterator[Settings]:
    for staleness in (job.training.staleness + 1, 2 * job.training.staleness + 2):
        yield {
            "rollout.max_head_offpolicyness": staleness,
            CONCURRENT: job.batch.prompts * (1 + staleness),
            "actor.use_decoupled_loss": True,
        }


def doubled(allocation: Allocation) -> Settings:
    backends = {role: replace(backend, d=2 * backend.d) for role, backend in allocation.backends.items()}
    return {"cluster.n_nodes": 2 * allocation.config.count("cluster.n_nodes")} | allocation.with_backends(backends)


def _other_layouts(allocation: Allocation, job: Job) -> Iterator[Settings]:
    actor, rollout = allocation.backends["actor"], allocation.backends["rollout"]
    for other in actor.recut("dc" if actor.engine == "fsdp" else "dptc"):
        yield allocation.with_backends({"actor": other})
    for other in rollout.recut("dt"):
        yield allocation.with_backends({"rollout": other})
    # Replicas move between the two, and give up devices that the cluster lacks.
    spare = job.cluster.devices - sum(pool.devices for pool in allocation.pools(Notes()))
    for d in sorted({actor.d // 2, actor.d - 1, actor.d, actor.d + 1, actor.d * 3 // 2, 2 * actor.d} - {0}):
        left = rollout.devices + spare + actor.devices - replace(actor, d=d).devices
        if replicas := max(0, left) // (rollout.t * rollout.p):
            yield allocation.with_backends({"actor": replace(actor, d=d), "rollout": replace(rollout, d=replicas)})


def _other_servers(allocation: Allocation) -> Iterator[Settings]:
    """Yield SGLang servers of the same size or a neighbouring one, with expert parallelism and DP attention."""
    rollout = allocation.backends["rollout"]
    yield expert_settings(1, 1)
    for other in (rollout, *rollout.recut("dt")):
        resized = {} if other is rollout else allocation.with_backends({"rollout": other})
        for tp in (tp for tp in (1, 2, 4, 8) if other.t % tp == 0):
            yield resized | expert_settings(other.t, other.t // tp)
