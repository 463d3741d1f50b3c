"""Lists the ways to pool a job's roles and lay out each pool, in the order of a lower bound on their step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from realplan.planner.cost.profile.file import Profile
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.pools import Pool, meshes_of, role_in
from realplan.planner.frameworks.searching.layouts import PoolLayout, PoolLayouts
from realplan.planner.search.space.candidates import pin_of
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine, Engines

# Pools grow in steps of about this share of the cluster.
_SIZE_STEPS = 16


@dataclass(frozen=True)
class Candidate:
    """Stands for one way to pool the roles, with a layout for each pool.

    `picks` index `choices`, which have a list for each group of roles, the fastest first.
    """

    job: Job
    meshes: dict[str, range]
    choices: list[list[PoolLayout]]
    picks: tuple[int, ...]

    @property
    def picked(self) -> list[PoolLayout]:
        return [choices[pick] for choices, pick in zip(self.choices, self.picks, strict=True)]

    @property
    def bound_s(self) -> float:
        """Bound the step of these layouts from below, under the options that the search tries."""
        return self._step_s({name: s for choice in self.picked for name, s in choice.alone_s.items()})

    @property
    def floor_s(self) -> float:
        """Bound the step of every plan with these pools that fits, whatever its layouts and options."""
        return self._step_s(
            {name: min(each.floor_s[name] for each in group) for group in self.choices for name in group[0].floor_s}
        )

    def _step_s(self, times_s: dict[str, float]) -> float:
        """Return the time of the busiest pool, or without staleness that of the longest chain of calls."""
        flow = self.job.dataflow
        busy_s = dict.fromkeys(self.meshes.values(), 0.0)
        ends_s: dict[str, float] = {}
        for call in flow.calls:
            busy_s[self.meshes[role_in(call)]] += times_s[call.name]
            ends_s[call.name] = times_s[call.name] + max((ends_s[a] for a in flow.ancestors[call.name]), default=0)
        return max(*busy_s.values(), ends_s["actor_train"] / (1 + self.job.training.staleness))

    def successors(self) -> Iterator["Candidate"]:
        """Yield the candidates with the next slower layout in one pool.

        Each combination is reached once: only the last group that has moved, and those after it, move on.
        """
        moved = max((index for index, pick in enumerate(self.picks) if pick), default=0)
        for index in range(moved, len(self.picks)):
            if self.picks[index] + 1 < len(self.choices[index]):
                yield replace(self, picks=(*self.picks[:index], self.picks[index] + 1, *self.picks[index + 1 :]))


class Pools:
    """Lists the ways to pool one job's roles."""

    def __init__(self, dialect: Dialect, job: Job, profile: Profile | None) -> None:
        self._job, roles = job, {role_in(call) for call in job.dataflow.calls}
        self._served = [(role,) for role in dialect.served_roles if role in roles]
        self._groupings = {
            tuple(kept for group in grouping if (kept := tuple(role for role in group if role in roles))): None
            for grouping in dialect.groupings(job)
            if roles <= {role for group in grouping for role in group}
        }
        sizes = {size for grouping in self._groupings for sizes in _splits(job, len(grouping)) for size in sizes}
        self._layouts = PoolLayouts(dialect, job, sizes, profile)

    def first_candidates(self, engines: Engines) -> Iterator[Candidate]:
        """Yield each way, with the fastest layout in each pool."""
        job, node = self._job, self._job.cluster.devices_per_node
        for grouping in self._groupings:
            rest = (tuple(role for role in group if (role,) not in self._served) for group in grouping)
            groups = {group: self._engine(group, engines) for group in (*self._served, *filter(None, rest))}
            for sizes in _splits(job, len(grouping)):
                pools = [Pool(group, size, -(-size // node)) for group, size in zip(grouping, sizes, strict=True)]
                meshes = meshes_of(pools, node)
                choices = [self._layouts.fastest_first(group, len(meshes[group[0]]), groups[group]) for group in groups]
                if all(choices) and max(mesh.stop for mesh in meshes.values()) <= job.cluster.devices:
                    yield Candidate(job, meshes, choices, (0,) * len(choices))

    def _engine(self, roles: tuple[str, ...], engines: Engines) -> Engine:
        """Return a pool's engine. A pool without the actor has the actor's backend, unless a pin names another."""
        if roles in self._served:
            return engines.rollout if roles == ("rollout",) else "megatron"
        pins = (pin_of(self._job, call).engine for call in self._job.dataflow.calls if role_in(call) in roles)
        return engines.training if "actor" in roles else next(filter(None, pins), engines.training)


def _splits(job: Job, pools: int) -> Iterator[tuple[int, ...]]:
    """Yield pool sizes that use every device: parts of one node, or whole nodes."""
    devices, node = job.cluster.devices, job.cluster.devices_per_node
    step = max(1, devices // _SIZE_STEPS)
    sizes = [size for size in range(1, min(node, devices)) if size >= step]
    sizes += range(node * max(1, step // node), devices, node * max(1, step // node))
    for first in product(sizes, repeat=pools - 1):
        if (last := devices - sum(first)) > 0 and (last < node or last % node == 0):
            yield (*first, last)
