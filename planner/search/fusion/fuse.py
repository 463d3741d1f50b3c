"""Fuses calls of the best plan, and proves a bound that holds for fused plans too."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import combinations

from realplan.planner.cost.calls.fused_trainers import FusedTrainers
from realplan.planner.errors import DoesNotFitError, InputError
from realplan.planner.plan import Plan, entries_of, variant_of, view_of
from realplan.planner.report.progress import Status, no_status
from realplan.planner.report.search_summary import LEAST_FUSION_GAIN, Unfused
from realplan.planner.search.bound.prover import Prover
from realplan.planner.search.fusion.tail_migration import Migration
from realplan.planner.search.fusion.trainer_pairs import Pairing
from realplan.planner.search.space.candidates import pin_of
from realplan.planner.search.space.space import Space
from realplan.planner.spec.fusion_rules import tail_obstacle
from realplan.planner.spec.job import Job

# A pair that is slower by no more than this share may leave more room for inference beside the tail.
_NEARLY_AS_FAST = 0.05


def is_pinned(job: Job) -> bool:
    return any(pin.tail or pin.fuse_with for pin in job.pin.values())


def with_fusion(plan: Plan, space: Space, seed: int, status: Status = no_status) -> Plan:
    """Return the plan with calls fused, where each fusion gains enough or a pin asks for it.

    `plan` is the best of whole calls in the space. Ctrl-C leaves it as it is, unless a pin fuses.
    """
    if not plan.search:
        return plan
    costs, summary, best = view_of(plan).costs, plan.search, plan
    generators = [call for call in plan.job.dataflow.calls if call.verb == "generate"]
    migrations = [each for call in generators if (each := Migration(costs, space, call)).exists]
    pairings = _pairings(space)
    provers = _provers(space.optimistic(), migrations)
    if is_pinned(plan.job) or not summary.interrupted:
        if provers:
            status("Trying to fuse calls")
        try:
            with ThreadPoolExecutor(1) as beside:
                proofs = beside.map(lambda prover: prover.advance(plan.predict().step_s), provers)
                best = _best(plan, space, pairings, migrations, seed)
                list(proofs)
        except KeyboardInterrupt:
            if is_pinned(plan.job):
                raise
            summary = replace(summary, interrupted=True)
    if provers:
        bound_s = min(summary.lower_bound_s, *(prover.bound_s for prover in provers))
        assert bound_s <= best.predict().step_s * (1 + 1e-6) or not best.predict().fits, "no plan passes the bound"
        best.search = replace(
            summary, lower_bound_s=bound_s, unfused=Unfused(plan.predict().step_s, summary.lower_bound_s)
        )
    return best


def _pairings(space: Space) -> list[Pairing]:
    job = space.job
    pins = {name: pin.fuse_with for name, pin in job.pin.items() if pin.fuse_with is not None}
    wanted = {frozenset((name, other)) for name, other in pins.items() if other}
    if sum(map(bool, pins.values())) > 1 or any(other in pins for other in pins.values()):
        raise InputError(f"{job.origin.label}: pin: the search fuses one pair of trainers; give fuse_with only once")
    if not (wanted or job.is_runnable):
        return []  # No other engine fuses trainers.
    meshes = {call.name: pin_of(job, call).devices for call in job.dataflow.trainers}
    # The leader is one whose devices are pinned, or else the actor, for whose weights the next step waits.
    names = sorted(meshes, key=lambda name: (not meshes[name], job.dataflow[name].model != "actor"))
    allowed = (
        (leader, partner)
        for leader, partner in combinations(names, 2)
        if meshes[partner] in (None, meshes[leader])
        and (frozenset((leader, partner)) in wanted if wanted else False not in (pins.get(leader), pins.get(partner)))
    )
    return [each for pair in allowed if (each := Pairing(space, *map(job.dataflow.names.index, pair))).exists]


def _provers(space: Space, migrations: list[Migration]) -> list[Prover]:
    """Return a prover for the plans that fuse each pair, and one for those that only move tails."""
    provers, pairings = [], _pairings(space)
    for pairing in [*pairings, None] if migrations else pairings:
        optimistic = pairing.optimistic() if pairing else space
        for migration in migrations:
            optimistic = migration.optimistic(optimistic)
        provers.append(Prover(optimistic, (pairing.leader, pairing.partner) if pairing else ()))
    return provers


def _refusal_of_pair(space: Space) -> InputError:
    """Say why the pinned pair has no plan. The margin is named only where it can be what is in the way."""
    job = space.job
    opening = f"{job.origin.label}: pin: no two layouts that can be fused fit on {job.cluster}"
    if job.cluster.memory_margin and _pairings(space.optimistic()):
        left = f"{100 * job.cluster.memory_margin:g}% of each device left free"
        return DoesNotFitError(f"{opening} with {left}; loosen the pins, or lower cluster.memory_margin")
    return InputError(f"{opening}; loosen the pins")


def _best(plan: Plan, space: Space, pairings: list[Pairing], migrations: list[Migration], seed: int) -> Plan:
    job = plan.job
    must_pair = any(pin.fuse_with for pin in job.pin.values())
    paired = _fastest(found for pairing in pairings for found in _paired(plan, pairing, seed))
    if must_pair and not paired:
        raise _refusal_of_pair(space)
    if must_pair and paired:
        return _with_tails(paired, migrations)
    if not paired or paired.predict().step_s > plan.predict().step_s * (1 + _NEARLY_AS_FAST):
        return _with_tails(plan, migrations)
    unpaired, both = _with_tails(plan, migrations), _with_tails(paired, migrations)
    if _wins(both, unpaired):
        return both
    # The pair adds too little to the tail, but may be worth more than the tail in its place.
    if any(migration.pinned for migration in migrations) or not _wins(paired, plan):
        return unpaired
    return min(unpaired, paired, key=_rank)


def _with_tails(plan: Plan, migrations: list[Migration]) -> Plan:
    for migration in migrations:
        moved = _fastest(_with_tail(plan, migration))
        if migration.pinned and not moved:
            name = migration.generator.name
            obstacle = tail_obstacle(plan.calls[name].layout, migration.pinned)
            raise InputError(
                f"{plan.job.origin.label}: pin.{name}: no layout of the call can put its tail on tail.devices"
                + (f"; in the best, {obstacle}" if obstacle else "")
                + ". Pin devices and tp to match"
            )
        plan = moved if moved and (migration.pinned or _wins(moved, plan)) else plan
    return plan


def _paired(plan: Plan, pairing: Pairing, seed: int) -> Iterator[Plan]:
    """Yield plans that fuse this pair.

    Further tries only look for a better schedule, so they end with one that cannot be shorter.
    """
    found: list[Plan] = []
    for entries, order in pairing.plans(seed):
        found.append(variant_of(plan, entries, order))
        if _hides_one_trainer(found[-1]):
            break
    if best := _fastest(found):
        yield best
        for entries in () if _hides_one_trainer(best) else pairing.with_other_partners(entries_of(best)):
            yield variant_of(best, entries)


def _hides_one_trainer(plan: Plan) -> bool:
    view = view_of(plan)
    return plan.predict().leaves_margin and FusedTrainers(view.costs, next(iter(view.pairs.values()))).is_as_fast_as_one


def _with_tail(plan: Plan, migration: Migration) -> Iterator[Plan]:
    """Yield plans that move this tail.

    More offloading makes no plan faster, so it is tried only on those that would gain.
    """
    for entries in migration.variants(entries_of(plan)):
        for offloaded in migration.followers.with_more_offload(entries):
            variant = variant_of(plan, offloaded)
            if variant.predict().leaves_margin or not (migration.pinned or _gains(variant.predict().step_s, plan)):
                break
        yield variant


def _fastest(plans: Iterable[Plan]) -> Plan | None:
    return min(plans, key=_rank, default=None)


def _rank(plan: Plan) -> tuple[bool, bool, float]:
    return not plan.predict().leaves_margin, not plan.predict().fits, plan.predict().step_s


def _gains(step_s: float, rival: Plan) -> bool:
    return step_s < rival.predict().step_s * (1 - LEAST_FUSION_GAIN)


def _wins(plan: Plan, rival: Plan) -> bool:
    return plan.predict().leaves_margin and _gains(plan.predict().step_s, rival)
