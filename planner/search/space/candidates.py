"""Lists every layout of every call, and prices each once for each mesh size."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import get_args

import numpy as np

from realplan.planner import rules
from realplan.planner.cost.calls.fused_trainers import TrainerCosts
from realplan.planner.cost.calls.generation_floors import generation_floors
from realplan.planner.cost.calls.layout_batch import LayoutBatch
from realplan.planner.cost.calls.memory import changing_bytes, part_bytes
from realplan.planner.cost.calls.option_costs import OptionCosts, generation_prices, price_every_pass_size
from realplan.planner.cost.model import CostModel
from realplan.planner.cost.step.overhead import communicators_of, graphs_bytes, reserved_bytes
from realplan.planner.cost.step.transfers import scoring_s
from realplan.planner.cost.values import Values
from realplan.planner.errors import InputError
from realplan.planner.search.space.drafting import best_drafts
from realplan.planner.search.space.floors import Floors, floors_of
from realplan.planner.search.space.tables import LEAST_TIMES, OPTION, ROW
from realplan.planner.spec.call_entry import PARTS, CallEntry, Part
from realplan.planner.spec.cluster import Cluster
from realplan.planner.spec.dataflow import Call
from realplan.planner.spec.job import Job
from realplan.planner.spec.layout import Engine
from realplan.planner.spec.placement import balanced_stages
from realplan.planner.spec.vllm_rules import is_ruled_out

_TRAINER_OFFLOADS: tuple[tuple[Part, ...], ...] = ((), ("gradients",), ("gradients", "optimizer"), PARTS)
_OTHER_OFFLOADS: tuple[tuple[Part, ...], ...] = ((), ("weights",))
# A search splits the longest sequence into parts no shorter than this. Shorter ones take little memory.
LEAST_CP_TOKENS = 8192
# The options that suit one batch and one length, and say nothing of where a call runs.
_BUDGETS = ("micro_batch_tokens", "micro_batch_sequences", "kv_cache_gib", "recompute", "fused_memory_factor")
_UNFUSED = dict.fromkeys(("tail", "fuse_with", "fused_memory_factor"))


def mesh_sizes(cluster: Cluster) -> Values:
    """Return the sizes of meshes: 1, 2, 4 and whatever else tiles a node, and any number of whole nodes."""
    node = cluster.devices_per_node
    blocks = [size for size in range(1, node) if node % size == 0 or size in (2, 4)]
    return np.array([*blocks, *range(node, cluster.devices + 1, node)])


def mesh_starts(cluster: Cluster, size: int) -> list[int]:
    node = cluster.devices_per_node
    offsets = range(0, node - size + 1, size) if size < node else [0]
    starts = (first + offset for first in range(0, cluster.devices - size + 1, node) for offset in offsets)
    domain = cluster.domain_devices
    return [start for start in starts if is_aligned_to_domains(start, size, domain)]


def is_aligned_to_domains(first: int, size: int, domain: int) -> bool:
    """Say whether a mesh lies in one NVLink domain, or starts or ends with one, and so costs as at device 0."""
    return first % domain + size <= domain or first % domain == 0 or (first + size) % domain == 0


def pin_of(job: Job, call: Call) -> CallEntry:
    """Return a call's pin without the keys of fusion, which is searched once whole calls are placed."""
    return (job.pin.get(call.name) or CallEntry()).model_copy(update=_UNFUSED)


def with_open_budgets(entry: CallEntry, job: Job, name: str) -> CallEntry:
    """Return the entry with its budgets left to be chosen again, apart from those that are pinned."""
    pin = job.pin.get(name, CallEntry())
    changes: dict[str, object] = {key: getattr(pin, key) for key in _BUDGETS}
    if entry.stage_layers and sum(entry.stage_layers) != job.shapes[job.dataflow[name].model].layers:
        changes |= {"pp": entry.stages, "stage_layers": None}
    return entry.model_copy(update=changes)


def engine_of(job: Job, call: Call) -> Engine:
    """Return the engine that a search prices a call with."""
    return job.engine_for(call, job.pin.get(call.name) or CallEntry())


def offload_choices(job: Job, call: Call) -> tuple[tuple[Part, ...], ...]:
    pin = pin_of(job, call)
    if pin.offload is not None:
        return (pin.offloaded(call),)
    return _TRAINER_OFFLOADS if call.verb == "train" else _OTHER_OFFLOADS


@dataclass(frozen=True)
class Candidates:
    """Holds each call's rows, their options and floors, and the layers in each stage that `stages` numbers."""

    rows: list[Values]
    options: Values
    least_times: Values
    floors: Floors
    stages: list[tuple[int, ...]]


def price_calls(costs: CostModel) -> Candidates:
    job, pricing = costs.job, Pricing(costs)
    priced: dict[Hashable, Values] = {}
    all_rows: list[Values] = []
    for call in job.dataflow.calls:
        # A critic and a reward model of one shape, for instance, cost the same.
        weights = job.shapes[call.model], job.fp8_weights(call.model)
        work = weights, pin_of(job, call), replace(call, name="", model="", inputs=(), outputs=())
        if work not in priced:
            priced[work] = pricing.rows_of(call)
        all_rows.append(priced[work].copy())
        all_rows[-1]["identity"] = sum(map(len, all_rows[:-1])) + np.arange(len(all_rows[-1]))
    floors = Floors(*map(np.concatenate, zip(*pricing.floors, strict=True)))
    options, least_times = np.concatenate(pricing.options), np.concatenate(pricing.least_times)
    return Candidates(all_rows, options, least_times, floors, list(pricing.stages))


@dataclass(frozen=True)
class Degrees:
    """Holds the values that a search tries for each part of a call's layout, unless a pin fixes that part."""

    engine: Engine
    sizes: Values
    tp: Sequence[int]
    stage_layers: Sequence[tuple[int, ...]]
    ep: Sequence[int]
    cp: Sequence[int] = (1,)
    # Only where the job fixes the experts' own TP can `ep` take up TP ranks in some rows of a batch and not in others.
    ep_spans_tp: bool = False


def usual_degrees(job: Job, call: Call, engine: Engine) -> Degrees:
    """Return the degrees that the main search tries: TP over NVLink, balanced stages, and `cp` for long sequences."""
    shape, devices = job.shapes[call.model], job.cluster.devices
    experts = shape.experts.count if shape.experts else 1
    can_split = call.verb != "generate" and job.is_runnable and not job.framework
    return Degrees(
        engine,
        sizes=mesh_sizes(job.cluster),
        tp=shape.tp_degrees(job.cluster.widest_tp),
        stage_layers=[balanced_stages(job, call.model, pp) for pp in range(1, min(shape.layers, devices) + 1)],
        ep=[ep for ep in range(1, min(experts, devices) + 1) if experts % ep == 0],
        cp=range(1, max(1, min(job.lengths.longest // LEAST_CP_TOKENS, shape.heads)) + 1) if can_split else (1,),
    )


def _head_cuts(job: Job, call: Call, degrees: Degrees) -> list[tuple[int, int]]:
    """Return the pairs of `tp` and `cp` to try: those that the runtime executes, unless a pin leaves none."""
    pin, node = pin_of(job, call), job.cluster.devices_per_node
    pairs = list(product([pin.tp] if pin.tp else degrees.tp, [pin.cp] if pin.cp else degrees.cp))
    if job.framework:
        return pairs
    in_nodes = ((tp, cp) for tp, cp in pairs if pin.cp or cp == 1 or node % (tp * cp) == 0 or tp * cp % node == 0)
    return [pair for pair in in_nodes if not job.shapes[call.model].cp_obstacle(*pair)] or pairs


def layout_batches(costs: CostModel, call: Call, degrees: Degrees) -> Iterator[LayoutBatch]:
    """Yield every layout that these degrees and the call's pin allow. `ep` divides `dp` x `cp` if a pin lets it."""
    job, pin = costs.job, pin_of(costs.job, call)
    sizes, first = (np.array([len(pin.devices)]), pin.devices.start) if pin.devices else (degrees.sizes, 0)
    all_stages = [stages for stages in degrees.stage_layers if pin.pp in (None, len(stages))]
    cuts = product(_head_cuts(job, call, degrees), [pin.ep] if pin.ep else degrees.ep)
    allowed = [(tp, cp, ep) for (tp, cp), ep in cuts if not job.fp8_obstacle(call, degrees.engine, tp, ep)]
    for stages, (tp, cp, ep) in product([pin.stage_layers] if pin.stage_layers else all_stages, allowed):
        if degrees.engine == "fsdp" and len(stages) * tp * ep > 1:
            continue
        if is_ruled_out(job, call, pin, tp=tp, pp=len(stages), ep=ep):
            continue
        replica_devices = len(stages) * tp * cp
        dp = sizes[sizes % replica_devices == 0] // replica_devices
        dp = dp[dp == pin.dp] if pin.dp else dp
        whole, spanning = dp[dp * cp % ep == 0], dp[dp * cp * tp % ep == 0]
        if degrees.ep_spans_tp:
            columns = [spanning]
        elif len(whole) or not pin.ep:
            columns = [whole]
        else:
            # The rows of a batch must cut their experts alike.
            columns = list(spanning[:, None])
        for column in filter(len, columns):
            if not pin.kv_cache_gib or job.kv_cache_sequences(call, tp, stages, pin.kv_cache_gib):
                yield LayoutBatch(costs, call.model, tp, stages, column[:, None], first, ep, cp, degrees.engine)


def _held_parts(call: Call) -> tuple[Part, ...]:
    return PARTS if call.verb == "train" else PARTS[:1]


def _can_hold_model(layouts: LayoutBatch, call: Call) -> bool:
    """Say whether any of these layouts has room for what the call holds before it starts to work."""
    held = sum(part_bytes(layouts, part) for part in _held_parts(call))
    return bool(np.any(rules.fits(held, reserved_bytes(layouts.costs), layouts.costs.memory_bytes)))


def _least_times(prices: OptionCosts, trainer: TrainerCosts | None, room_bytes: Values, ceiling: Values) -> Values:
    least = np.zeros(ceiling.shape, LEAST_TIMES)
    if trainer:
        working = prices.working_bytes[:, None, prices.tried]
        allowed = (working <= room_bytes[..., None]) & (working < ceiling[..., None])
        for name in LEAST_TIMES.names or ():
            least[name] = np.where(allowed, getattr(trainer, name)[:, None, prices.tried], np.inf).min(axis=2)
    return least


@dataclass
class Pricing:
    """Turns layouts into rows, and collects the options, floors and stages that the rows point to."""

    costs: CostModel
    options: list[Values] = field(default_factory=list)
    least_times: list[Values] = field(default_factory=list)
    floors: list[Floors] = field(default_factory=list)
    option_count: int = 0
    floor_count: int = 0
    stages: dict[tuple[int, ...], int] = field(default_factory=dict)
    cuts: dict[Hashable, int] = field(default_factory=dict)
    degrees: dict[Hashable, int] = field(default_factory=dict)

    def rows_of(self, call: Call) -> Values:
        """Return a call's rows by size, and within a size by their best time."""
        job, pin = self.costs.job, pin_of(self.costs.job, call)
        degrees = usual_degrees(job, call, engine_of(job, call))
        batches = list(layout_batches(self.costs, call, degrees))
        if not batches:
            raise InputError(
                f"{job.origin.label}: pin.{call.name}: no layout on {job.cluster} has these keys; "
                "pin fewer of them, or give it devices that its degrees divide"
            )
        # Where nothing fits even alone, the rows stay, so that the search can say what is too large.
        batches = [batch for batch in batches if _can_hold_model(batch, call)] or batches
        rows = np.concatenate([self.price(batch, call, pin) for batch in batches])
        rows = rows[rows["floor_s"] < np.inf] if np.any(rows["floor_s"] < np.inf) else rows
        if call.verb != "generate" and not pin.engine:
            sharded = layout_batches(self.costs, call, replace(degrees, engine="fsdp"))
            rows = np.concatenate([rows, *(self.price(batch, call, pin) for batch in sharded)])
        return rows[np.lexsort((rows["alone_s"], rows["size"]))]

    def price(self, layouts: LayoutBatch, call: Call, entry: CallEntry) -> Values:
        """Return a row for each layout of the batch. The options that `entry` gives are fixed."""
        rows, costs = self._describe(layouts, call), self.costs
        held = rows["weights"] + rows["gradients"] + rows["optimizer"]
        taken_bytes = rules.device_bytes(held, reserved_bytes(costs) + rows["overhead"])[:, None]
        if call.verb == "generate":
            drafts = best_drafts(layouts, call, entry, rules.tensor_room_bytes(costs.fillable_bytes, taken_bytes))
            prices = generation_prices(layouts, call, entry, None, drafts)
            rows["draft_tokens"] = drafts[:, 0]
        else:
            prices = price_every_pass_size(layouts, call, entry)
        can_fuse = prices.training and layouts.pp > 1 and len(costs.job.dataflow.trainers) > 1
        trainer = TrainerCosts.of(prices) if can_fuse else None
        self._add_options(rows, prices, trainer, rules.tensor_room_bytes(costs.fillable_bytes, taken_bytes))
        self._add_floors(rows, prices, trainer, rules.tensor_room_bytes(costs.memory_bytes, taken_bytes))
        return rows

    def _add_options(self, rows: Values, prices: OptionCosts, trainer: TrainerCosts | None, room_bytes: Values) -> None:
        """Point the rows to the options that the search chooses from."""
        fastest_first = np.arange(len(rows))[:, None], prices.ranking
        time_s = prices.time_s[fastest_first] + scoring_s(self.costs.job, prices.call, prices.layouts.dp)
        working = prices.working_bytes[fastest_first]
        ceiling = np.full(working.shape, np.inf)
        ceiling[:, 1:] = np.minimum.accumulate(working, axis=1)[:, :-1]
        unbeaten = working < ceiling
        options, counts = np.zeros(unbeaten.sum(), OPTION), unbeaten.sum(axis=1)
        options["time_s"], options["working"] = time_s[unbeaten], working[unbeaten]

        rows["end_option"] = self.option_count + np.cumsum(counts)
        rows["first_option"] = rows["end_option"] - counts
        rows["alone_s"] = np.where(unbeaten & (working <= room_bytes), time_s, np.inf).min(axis=1)
        self.options.append(options)
        self.least_times.append(_least_times(prices, trainer, room_bytes, ceiling)[unbeaten])
        self.option_count += len(options)

    def _add_floors(self, rows: Values, prices: OptionCosts, trainer: TrainerCosts | None, room_bytes: Values) -> None:
        """Point the rows to the floors under every option that a plan can state."""
        layouts, call, time_s, working = prices.layouts, prices.call, prices.time_s, prices.working_bytes
        if call.verb == "generate":
            time_s, working = generation_floors(layouts, call, prices.entry, room_bytes)
        floors = floors_of(time_s + scoring_s(self.costs.job, call, layouts.dp), working, room_bytes, trainer)

        firsts = np.cumsum(floors.counts) - floors.counts
        fastest = floors.options[firsts]
        rows["first_floor"], rows["end_floor"] = self.floor_count + firsts, self.floor_count + firsts + floors.counts
        rows["floor_s"] = np.where(fastest["working"] <= room_bytes[:, 0], fastest["time_s"], np.inf)
        self.floors.append(floors)
        self.floor_count += len(floors.options)

    def _describe(self, layouts: LayoutBatch, call: Call) -> Values:
        rows = np.zeros(len(layouts.dp), ROW)
        rows["tp"], rows["pp"], rows["ep"], rows["cp"] = layouts.tp, layouts.pp, layouts.ep, layouts.cp
        rows["engine"] = get_args(Engine).index(layouts.engine_key)
        rows["stages"] = self.stages.setdefault(layouts.stage_layers, len(self.stages))
        rows["cut"] = self.cuts.setdefault(
            (layouts.tp, layouts.stage_layers, layouts.ep, layouts.cp, layouts.engine_key), len(self.cuts)
        )
        rows["size"], rows["span"], rows["replica_share"] = layouts.size[:, 0], layouts.span[:, 0], 1 / layouts.dp[:, 0]
        communicators = communicators_of(layouts, call)
        rows["overhead"] = (sum(communicators) + graphs_bytes(layouts, call))[:, 0]
        rows["layout_groups"], rows["trainer_groups"] = communicators.of_layout[:, 0], communicators.of_trainers[:, 0]
        degrees = layouts.tp, layouts.pp, layouts.ep, layouts.cp, layouts.engine_key
        rows["degrees"] = self.degrees.setdefault(degrees, len(self.degrees))
        for part in _held_parts(call):
            rows[part] = part_bytes(layouts, part)[:, 0]
        rows["changing"] = changing_bytes(layouts)[:, 0]
        return rows
