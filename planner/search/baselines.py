"""Tunes five ways in which other systems place models. Each is a narrower space, tuned by the same chains and costs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from realplan.planner.cost.values import Values
from realplan.planner.search.mcmc.chains import HOT, all_cores, least_memory_plan, run_chain
from realplan.planner.search.mcmc.kernel import DOES_NOT_FIT
from realplan.planner.search.space.candidates import engine_of
from realplan.planner.search.space.space import ENGINES, Space, partitions
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.job import Job
from realplan.planner.spec.models import role_of

# Enough for every grouping of five models.
_MOST_GROUPINGS = 52
_OFFLOAD_PROPOSALS, _SHORT_PROPOSALS = 2000, 8000
_REFINED, _REFINEMENTS = 3, 3


@dataclass(frozen=True)
class Tuned:
    score: float
    space: Space
    plan: Values


def tune_baselines(everything: Space, seed: int, effort: int = 1) -> dict[str, Tuned | None]:
    """Return each baseline's best plan, or None if nothing fits or pins rule it out.

    `effort` multiplies the proposals.
    """

    def tuned(spaces_of: Callable[[Space, int], Iterator[Space | None]]) -> Tuned | None:
        spaces = [space for space in spaces_of(everything, seed) if space]
        results = [_tune(space, [seed, index], effort * _SHORT_PROPOSALS) for index, space in enumerate(spaces)]
        for turn in range(_REFINEMENTS):
            results.sort(key=lambda result: result.score)
            for index, result in enumerate(results[: _REFINED - turn]):
                proposals = effort * _SHORT_PROPOSALS * min(6, max(1, len(result.space.tables.rows) // 40))
                score, plan = run_chain(result.space.tables, result.plan, [seed, turn, index], proposals, HOT[turn])
                results[index] = Tuned(score, result.space, plan)
        best = min(results, key=lambda result: result.score, default=None)
        return best if best and best.score < DOES_NOT_FIT else None

    with all_cores() as pool:
        return dict(zip(BASELINES, pool.map(tuned, BASELINES.values()), strict=True))


def _tune(space: Space, seed: list[int], proposals: int) -> Tuned:
    start = least_memory_plan(space.tables)
    pools = space.tables.calls["pool"]
    if pools[0] >= 0:
        for call, size in enumerate(_even_sizes(space, pools)):
            rows = space.rows_of(call)
            start["row"][call] = rows["first_of_size"][min(np.searchsorted(rows["size"], size), len(rows) - 1)]
    score, plan = run_chain(space.tables, start, seed, proposals)
    return Tuned(score, space, plan)


def _even_sizes(space: Space, pools: Values) -> Iterator[int]:
    """Yield a size for each call's pool to start from: an equal share, in whole nodes or else in a block of one."""
    node, share = space.job.cluster.devices_per_node, max(1, space.job.cluster.devices // len(set(pools)))
    for _ in pools:
        yield share - share % node if share >= node else 2 ** int(math.log2(share))


def _symmetric(everything: Space, seed: int) -> Iterator[Space | None]:
    """Put every call on all devices in one layout: TP within a node, the smallest PP that fits, and the rest DP."""
    whole = everything.executable().narrowed(lambda call, rows: rows["size"] == everything.job.cluster.devices)
    if not (whole := whole and whole.without_cp()):
        return
    degrees = [set(whole.rows_of(call)[["tp", "pp"]].tolist()) for call in range(len(whole.tables.calls))]
    settled = set()
    for tp, pp in sorted(set.intersection(*degrees)):
        space = None if tp in settled else _with_degrees(whole, tp, pp)
        if space and _tune(space, [seed], _OFFLOAD_PROPOSALS).score < DOES_NOT_FIT:
            settled.add(tp)
            yield space


def _with_degrees(space: Space, tp: int, pp: int) -> Space | None:
    narrowed = space.narrowed(lambda call, rows: (rows["tp"] == tp) & (rows["pp"] == pp))
    return narrowed.static() if narrowed else None


def _realhf(everything: Space, seed: int) -> Iterator[Space | None]:
    """Allow half nodes or whole nodes, TP of at most 8, and a trainer's replicas and TP ranks within one node."""
    node = everything.job.cluster.devices_per_node

    def keep(call: Call, rows: Values) -> Values:
        stage_in_node = (rows["size"] // rows["pp"] <= node) & (node % (rows["size"] // rows["pp"]) == 0)
        return (
            ((rows["size"] >= node) | (2 * rows["size"] == node))
            & (rows["tp"] <= 8)
            & (stage_in_node | (call.verb != "train"))
        )

    yield from [everything.executable().narrowed(keep)] * _REFINED


def _zero(everything: Space, whole_cluster: bool) -> Space | None:
    """Allow ZeRO-3 for all but generation, which uses TP."""

    def keep(call: Call, rows: Values) -> Values:
        engine = engine_of(everything.job, call) if call.verb == "generate" else "fsdp"
        wanted = (rows["engine"] == ENGINES.index(engine)) & (rows["pp"] == 1)
        return wanted & (rows["size"] == everything.job.cluster.devices) if whole_cluster else wanted

    return everything.narrowed(keep)


def _deepspeed_chat(everything: Space, seed: int) -> Iterator[Space | None]:
    """Put every model on all devices."""
    yield _zero(everything, whole_cluster=True)


def _openrlhf(everything: Space, seed: int) -> Iterator[Space | None]:
    """Make disjoint pools for generation, for the actor with the reference, and for the critic with the reward."""
    pools, space = _openrlhf_pools(everything.job), _zero(everything, whole_cluster=False)
    yield from [space.pooled(pools, range(len(pools))) if space else None] * _REFINED


def _openrlhf_pools(job: Job) -> list[int]:
    calls = job.dataflow.calls
    names = ["generate" if call.verb == "generate" else role_of(call.model) in ("critic", "reward") for call in calls]
    return [names.index(name) for name in names]


def needed_devices(job: Job) -> dict[str, int]:
    """Return the devices that a baseline needs for its pools, where the cluster has fewer."""
    pools = len(set(_openrlhf_pools(job)))
    return {"openrlhf": pools} if pools > job.cluster.devices else {}


def _hybridflow(everything: Space, seed: int) -> Iterator[Space | None]:
    """Try any grouping of the models into pools.

    Each keeps its pool and one layout, but the actor reshards to generate.
    """
    space, calls = everything.executable(), everything.job.dataflow.calls
    models, leaders = space.tables.calls["model"], space.static().tables.calls["follows"]
    follows = [index if call.verb == "generate" else leaders[index] for index, call in enumerate(calls)]
    for groups in islice(partitions(range(models.max() + 1)), _MOST_GROUPINGS):
        if len(groups) <= space.job.cluster.devices:
            pool_of = {model: pool for pool, group in enumerate(groups) for model in group}
            yield space.pooled([pool_of[model] for model in models], follows)


BASELINES: dict[str, Callable[[Space, int], Iterator[Space | None]]] = {
    "symmetric": _symmetric,
    "realhf": _realhf,
    "deepspeed_chat": _deepspeed_chat,
    "openrlhf": _openrlhf,
    "hybridflow": _hybridflow,
}
