"""States plans with two fused trainers as plans of whole calls, so that the chains and the proof apply.

One of the two, the leader, takes the time of both, and holds the gradients and optimizer of the other, the partner.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from realplan.planner import rules
from realplan.planner.cost.calls.fused_trainers import estimate_s
from realplan.planner.cost.values import Values
from realplan.planner.search.mcmc.chains import CHAIN_PROPOSALS, CHAINS, HOT, SearchBudget, run_chain, run_chains
from realplan.planner.search.mcmc.kernel import DOES_NOT_FIT
from realplan.planner.search.mcmc.polish import polish
from realplan.planner.search.space.space import ENGINES, Entries, Space
from realplan.planner.search.space.tables import OPTION
from realplan.planner.spec.call_entry import CallEntry

# What a good schedule usually needs, over the working memory of the hungrier trainer.
_USUAL_MEMORY_FACTOR = 1.25
# How well a schedule fills bubbles is known only once it is annealed. So the chains run twice: trusting the estimate,
# and with this share of the time that the two would take in turn.
_SERIAL_SHARES = (0.0, 0.25)
_OTHER_PARTNERS = 3
_STATE = ("gradients", "optimizer")


class _Matches(NamedTuple):
    """Holds, for each of the leader's rows, its best times and least state with any partner, and whom it prefers."""

    least_s: Values
    least_state: Values
    partners: Values


@dataclass(frozen=True, eq=False)
class Pairing:
    """Searches the plans that fuse two trainers.

    `leader` and `partner` are the indices of two trainers. The partner goes wherever the leader does.
    """

    space: Space
    leader: int
    partner: int

    @property
    def exists(self) -> bool:
        return bool(np.any(self._matches.least_s < np.inf))

    def optimistic(self) -> Space:
        """Return a space in which every fused plan has a counterpart that is no slower and takes no more memory."""
        working = self._working(self._leaders) + self._matches.least_state[:, None]
        return self._space(self._leaders, self._matches.least_s, working)

    def plans(self, seed: int) -> Iterator[tuple[Entries, list[str]]]:
        """Yield promising fused plans.

        The chains first choose the leader's layout, and then, with the partner beside it, all else again.
        """
        for serial_share, matched in zip(_SERIAL_SHARES, self._matches.partners, strict=True):
            partners = self._partners[matched]
            space, budget = self._expected(partners, serial_share), SearchBudget(seed, CHAINS * CHAIN_PROPOSALS)
            state = run_chains(space.tables, [], None, budget, lambda state: None)
            if state.interrupted:
                raise KeyboardInterrupt
            choices = state.finalists[0][1]
            leader, first = (
                space.tables.rows[choices[self.leader]["row"]]["identity"],
                choices[self.leader]["first_device"],
            )
            partner = partners[np.searchsorted(self._leaders["identity"], leader)]["identity"]
            choices[self.partner]["first_device"] = first
            choices[self.partner]["row"] = np.searchsorted(space.tables.rows["identity"], partner)
            settled = space.settled({self.leader: (leader, first), self.partner: (partner, first)})
            score, choices = run_chain(settled.tables, settled.adopt(space, choices), [seed], CHAIN_PROPOSALS, HOT[1])
            if score < DOES_NOT_FIT:
                yield self._decode(settled, polish(settled.tables, choices))

    def with_other_partners(self, entries: Entries) -> Iterator[Entries]:
        """Yield the plan with the partner in the next best few layouts."""
        calls = self.space.job.dataflow.calls
        mine, theirs = (entries[calls[call].name] for call in (self.leader, self.partner))
        assert mine.devices
        leaders, partners = (rows[_of_size(rows, len(mine.devices))] for rows in (self._leaders, self._partners))
        leader = next(row for row in leaders if self.space.degrees_of(row).items() <= dict(mine).items())
        times = self._times(leader[None]["first_option"]), self._times(partners["first_option"])
        times_s = _preference_s(*times, self._can_share(leader, partners), max(_SERIAL_SHARES))
        ranked = partners[np.argsort(times_s, kind="stable")[: np.isfinite(times_s).sum()]]
        others = (theirs.model_copy(update=self.space.degrees_of(row)) for row in ranked)
        for other in islice((other for other in others if other != theirs), _OTHER_PARTNERS):
            yield entries | {calls[self.partner].name: other}

    @cached_property
    def _leaders(self) -> Values:
        return self._pipelined(self.leader)

    @cached_property
    def _partners(self) -> Values:
        return self._pipelined(self.partner)

    def _pipelined(self, call: int) -> Values:
        """Return the rows of pipelines that the native runtime executes. A pin can bring in others."""
        rows = self.space.rows_of(call)
        is_ours = (rows["engine"] == ENGINES.index("megatron")) & (
            rows["size"] // rows["pp"] // rows["tp"] % rows["ep"] == 0
        )
        return rows[(rows["pp"] > 1) & is_ours]

    def _working(self, rows: Values) -> Values:
        return self.space.tables.options["working"][_options_of(rows)]

    def _times(self, options: Values) -> Values:
        return self.space.least_times[options].view(np.recarray)

    @cached_property
    def _matches(self) -> _Matches:
        options = _options_of(self._leaders)
        least_s, least_state = np.full(options.shape, np.inf), np.zeros(len(options))
        partners = np.zeros((len(_SERIAL_SHARES), len(options)), int)
        for size in np.intersect1d(self._leaders["size"], self._partners["size"]):
            mine, theirs = (_of_size(rows, size) for rows in (self._leaders, self._partners))
            leader, partner = self._leaders[mine, None], self._partners[None, theirs]
            allowed = self._can_share(leader, partner)
            # The axes are the leader's options, its rows, and the partner's rows.
            first, second = self._times(options[mine].T[..., None]), self._times(partner["first_option"])
            passes_s = np.maximum(first.busy_s + second.busy_s, np.maximum(first.passes_s, second.passes_s))
            least_s[mine] = np.where(allowed, passes_s + first.optimizer_s + second.optimizer_s, np.inf).min(axis=2).T
            least_state[mine] = np.where(allowed, sum(partner[part] for part in _STATE), np.inf).min(axis=1)
            for matched, serial_share in zip(partners, _SERIAL_SHARES, strict=True):
                matched[mine] = theirs.start + _preference_s(first[0], second, allowed, serial_share).argmin(axis=1)
        return _Matches(least_s, least_state, partners)

    def _can_share(self, leader: Values, partner: Values) -> Values:
        """Say which pairs of layouts can be fused, and have room for the state of both."""
        lane_devices = leader["size"] // np.maximum(leader["pp"], partner["pp"])
        allowed, held = rules.can_fuse_pipelines(leader["pp"], partner["pp"]), 0.0
        for rows in (leader, partner):
            allowed = allowed & rules.fills_lane(lane_devices, rows["tp"], rows["ep"], rows["cp"])
            held = held + rows["weights"] + sum(rows[part] for part in _STATE)
        return allowed & rules.fits(held, 0.0, self.space.tables.machine[0]["memory"])

    def _expected(self, partners: Values, serial_share: float) -> Space:
        """Return the space with likely prices for the pair.

        Beside each of the leader's options, the partner takes its fastest that needs no more memory, or its smallest.
        """
        leaders, allowed = self._leaders.copy(), self._matches.least_s < np.inf
        for part in _STATE:
            leaders[part] += partners[part]
        mine, theirs = self._working(leaders), self._working(partners)
        too_large = (theirs[:, None] > mine[..., None]).sum(axis=2)
        chosen = np.take_along_axis(_options_of(partners), np.minimum(too_large, theirs.shape[1] - 1), axis=1)
        times_s = _preference_s(self._times(_options_of(leaders)), self._times(chosen), allowed, serial_share)
        working = _USUAL_MEMORY_FACTOR * np.maximum(mine, theirs[:, -1:])
        return self._space(leaders, times_s, working)

    def _space(self, leaders: Values, times_s: Values, working: Values) -> Space:
        """Return the space with these prices for the leader.

        The two arrays have an entry for each option of each of the leaders. Rows that cannot be fused are dropped.
        """
        counts = leaders["end_option"] - leaders["first_option"].astype(int)
        kept = (times_s < np.inf) & (np.arange(times_s.shape[1]) < counts[:, None])
        options, leaders, counts = np.zeros(kept.sum(), OPTION), leaders.copy(), kept.sum(axis=1)
        options["time_s"], options["working"] = times_s[kept], working[kept]
        leaders["first_option"], leaders["end_option"] = np.cumsum(counts) - counts, np.cumsum(counts)
        space = self.space.repriced(self.leader, leaders[counts > 0], options).with_rows({self.partner: self._partners})
        return space.weightless(self.partner, _STATE)

    def _decode(self, space: Space, choices: Values) -> tuple[Entries, list[str]]:
        job, (entries, order) = space.job, space.decode(choices)
        leader, partner = job.dataflow.names[self.leader], job.dataflow.names[self.partner]
        pins = {name: job.pin.get(name, CallEntry()) for name in (leader, partner)}
        if pins[partner].offload is None:
            entries[partner] = entries[partner].model_copy(update={"offload": entries[leader].offload})
        named, naming = (partner, leader) if pins[leader].fuse_with else (leader, partner)
        keys = {"fuse_with": named, "fused_memory_factor": pins[naming].fused_memory_factor}
        entries[naming] = entries[naming].model_copy(update=keys)
        later = max(map(order.index, (leader, partner)))
        before = [name for name in order[:later] if name not in (leader, partner)]
        return entries, [*before, leader, partner, *order[later + 1 :]]


def _options_of(rows: Values) -> Values:
    """Return a line of indices of options for each row. Those with fewer options repeat their last."""
    first, last = rows["first_option"].astype(int)[:, None], rows["end_option"][:, None] - 1
    return np.minimum(first + np.arange((last - first).max(initial=0) + 1), last)


def _of_size(rows: Values, size: int) -> slice:
    return slice(*np.searchsorted(rows["size"], [size, size + 1]))


def _preference_s(first: Values, second: Values, allowed: Values, serial_share: float) -> Values:
    """Return the time by which pairs are ranked, which is infinite where a trainer has no choice that fits."""
    with np.errstate(invalid="ignore"):
        serial_s = first.passes_s + first.optimizer_s + second.passes_s + second.optimizer_s
        blend_s = (1 - serial_share) * estimate_s(first, second) + serial_share * serial_s
        return np.where(allowed & (serial_s < np.inf), blend_s, np.inf)
