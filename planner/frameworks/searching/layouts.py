"""Lists the layouts that a framework can give to a pool. The main search enumerates and prices them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from realplan.planner.cost.calls.drafts import tokens_gained
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.profile.file import Profile
from realplan.planner.frameworks.dialects.base import Dialect
from realplan.planner.frameworks.dialects.pools import role_in
from realplan.planner.search.space.candidates import Degrees, Pricing, layout_batches, pin_of, usual_degrees
from realplan.planner.spec.call_entry import MAX_DRAFT_TOKENS
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine, Layout

_CONTEXT_DEGREES = (1, 2, 4, 8)
_MOST_STAGES = 16
# A rollout engine may span several nodes.
_WIDE_TP_DEGREES = (16, 32)

# The engine, tp, pp, cp and ep, which the calls of one pool have in common.
_SharedDegrees = tuple[Engine, int, int, int, int]


class _Times(NamedTuple):
    alone_s: float
    floor_s: float


@dataclass(frozen=True)
class PoolLayout:
    """Holds one layout for the calls of some roles, with each call's best time on devices that hold nothing else.

    `alone_s` is with the options that a search tries, and no option that fits is faster than `floor_s`.
    """

    batches: dict[str, LayoutBatch]
    alone_s: dict[str, float]
    floor_s: dict[str, float]

    def of_call(self, name: str, mesh: range) -> Layout:
        batch = self.batches[name]
        return Layout(mesh, batch.tp, batch.stage_layers, batch.ep, batch.cp, batch.engine_key)


class PoolLayouts:
    """Holds the layouts of one job's pools. Each is priced when it is first needed, for all of `sizes` at once."""

    def __init__(self, dialect: Dialect, job: Job, sizes: Collection[int], profile: Profile | None = None) -> None:
        self._dialect, self._job, self._sizes = dialect, job, np.array(sorted(sizes))
        self._pricing = Pricing(CostModel(job, profile))
        self._batches, self._times = cache(self._batches_of), cache(self._price)
        self.fastest_first = cache(self._fastest_first)

    def _fastest_first(self, roles: tuple[str, ...], size: int, engine: Engine) -> list[PoolLayout]:
        """Return the layouts under which each call of these roles fits alone on a pool of this size."""
        # A trainer is the likeliest not to fit, which spares pricing the other calls.
        calls = [call for call in self._job.dataflow.calls if role_in(call) in roles]
        names = [call.name for call in sorted(calls, key=lambda call: call.verb != "train")]
        layouts = []
        for degrees in sorted(self._batches(names[0], engine)):
            has_layout = all(size in self._sizes_of(name, degrees) for name in names)
            if has_layout and all(self._times(name, degrees)[size].floor_s < math.inf for name in names):
                batches = {name: self._batches(name, engine)[degrees] for name in names}
                times = zip(*(self._times(name, degrees)[size] for name in names), strict=True)
                layouts.append(PoolLayout(batches, *(dict(zip(names, times_s, strict=True)) for times_s in times)))
        return sorted(layouts, key=lambda layout: sum(layout.alone_s.values()))

    def _batches_of(self, name: str, engine: Engine) -> dict[_SharedDegrees, LayoutBatch]:
        call = self._job.dataflow[name]
        if pin_of(self._job, call).engine not in (None, engine):
            return {}
        return {
            (batch.engine_key, batch.tp, batch.pp, batch.cp, batch.ep): batch
            for batch in layout_batches(self._pricing.costs, call, self._degrees(call, engine))
            # A rollout engine spreads its experts over all of its GPUs, or over none.
            if call.verb != "generate" or batch.ep == 1 or batch.ep % batch.tp == 0
        }

    def _degrees(self, call: Call, engine: Engine) -> Degrees:
        """Return the main search's degrees, changed where a framework has more of them or fewer."""
        shape = self._job.shapes[call.model]
        usual = replace(usual_degrees(self._job, call, engine), sizes=self._sizes, ep_spans_tp=True)
        if role_in(call) not in self._dialect.served_roles:
            stages = [_even_stages(shape.layers, len(split)) or split for split in usual.stage_layers[:_MOST_STAGES]]
            return replace(usual, stage_layers=stages, cp=_CONTEXT_DEGREES)
        served = replace(usual, stage_layers=[(shape.layers,)], ep=[1])
        if call.verb != "generate":
            return served
        wide = [tp for tp in _WIDE_TP_DEGREES if tp > max(usual.tp) and not shape.tp_obstacle(tp)]
        spreads_experts = engine in self._dialect.expert_parallel_engines
        return replace(served, tp=[*usual.tp, *wide], ep=usual.ep if spreads_experts else [1])

    def _sizes_of(self, name: str, degrees: _SharedDegrees) -> list[int]:
        batch = self._batches(name, degrees[0]).get(degrees)
        return batch.size[:, 0].tolist() if batch else []

    def _price(self, name: str, degrees: _SharedDegrees) -> dict[int, _Times]:
        """Return a call's best times alone for each size, which are infinite where it does not fit."""
        call = self._job.dataflow[name]
        # Megatron's sequence parallelism is one setting for all of a model's passes.
        entry = pin_of(self._job, call).model_copy(update={"sequence_parallel": call.verb != "generate"})
        rows = self._pricing.price(self._batches(name, degrees[0])[degrees], call, entry)
        # A layout that fits only without the margin is tried too, so that the search can say what the margin costs.
        alone_s = np.where(rows["alone_s"] < math.inf, rows["alone_s"], rows["floor_s"])
        # Single changes may add drafts, which at best cost nothing.
        may_draft = call.verb == "generate" and self._dialect.can_draft and entry.draft_tokens is None
        floor_s = rows["floor_s"] / tokens_gained(self._pricing.costs, MAX_DRAFT_TOKENS * may_draft)
        times = map(_Times, alone_s.tolist(), floor_s.tolist())
        return dict(zip(self._sizes_of(name, degrees), times, strict=True))


def _even_stages(layers: int, pp: int) -> tuple[int, ...] | None:
    """Return stages that Megatron's options can state, which are equal ones between a shallower first and last."""
    depth = -(-layers // pp)
    ends = layers - depth * (pp - 2)
    return (-(-ends // 2), *[depth] * (pp - 2), ends // 2) if pp > 1 and ends >= 2 else None
