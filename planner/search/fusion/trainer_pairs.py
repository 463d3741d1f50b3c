"""The plans in which two trainers are fused, stated as plans of whole calls so that the chains and the proof apply.

One of the two, the host, takes the time of both, and holds the gradients and optimizer of the other, the guest.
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
_DOUBTS = (0.0, 0.25)
_OTHER_GUESTS = 3
_STATE = ("gradients", "optimizer")


class _Matches(NamedTuple):
    """For each row of the host: what any guest allows each option, the least state of any, and each doubt's guest."""

    least_s: Values
    least_state: Values
    guests: Values


@dataclass(frozen=True, eq=False)
class Pairing:
    """`host` and `guest` are the indices of two trainers. The guest goes wherever the host does."""

    space: Space
    host: int
    guest: int

    @property
    def exists(self) -> bool:
        return bool(np.any(self._matches.least_s < np.inf))

    def optimistic(self) -> Space:
        """Every fused plan has a counterpart here that is no slower and takes no more memory."""
        working = self._working(self._hosts) + self._matches.least_state[:, None]
        return self._space(self._hosts, self._matches.least_s, working)

    def plans(self, seed: int) -> Iterator[tuple[Entries, list[str]]]:
        """The chains first choose the host's layout, and then, with the guest beside it, all else again."""
        for doubt, matched in zip(_DOUBTS, self._matches.guests, strict=True):
            guests = self._guests[matched]
            space, effort = self._expected(guests, doubt), SearchBudget(seed, CHAINS * CHAIN_PROPOSALS)
            standing = run_chains(space.tables, [], None, effort, lambda standing: None)
            if standing.interrupted:
                raise KeyboardInterrupt
            choices = standing.finalists[0][1]
            host, first = space.tables.rows[choices[self.host]["row"]]["identity"], choices[self.host]["first_device"]
            guest = guests[np.searchsorted(self._hosts["identity"], host)]["identity"]
            choices[self.guest]["first_device"] = first
            choices[self.guest]["row"] = np.searchsorted(space.tables.rows["identity"], guest)
            settled = space.settled({self.host: (host, first), self.guest: (guest, first)})
            score, choices = run_chain(settled.tables, settled.adopt(space, choices), [seed], CHAIN_PROPOSALS, HOT[1])
            if score < DOES_NOT_FIT:
                yield self._decode(settled, polish(settled.tables, choices))

    def with_other_guests(self, entries: Entries) -> Iterator[Entries]:
        """The guest in the next best few layouts."""
        calls = self.space.job.dataflow.calls
        own, theirs = (entries[calls[call].name] for call in (self.host, self.guest))
        assert own.devices
        hosts, guests = (rows[_of_size(rows, len(own.devices))] for rows in (self._hosts, self._guests))
        host = next(row for row in hosts if self.space.degrees_of(row).items() <= dict(own).items())
        times = self._times(host[None]["first_option"]), self._times(guests["first_option"])
        times_s = _preference_s(*times, self._can_share(host, guests), max(_DOUBTS))
        ranked = guests[np.argsort(times_s, kind="stable")[: np.isfinite(times_s).sum()]]
        others = (theirs.model_copy(update=self.space.degrees_of(row)) for row in ranked)
        for other in islice((other for other in others if other != theirs), _OTHER_GUESTS):
            yield entries | {calls[self.guest].name: other}

    @cached_property
    def _hosts(self) -> Values:
        return self._pipelined(self.host)

    @cached_property
    def _guests(self) -> Values:
        return self._pipelined(self.guest)

    def _pipelined(self, call: int) -> Values:
        """Those that our runtime executes. A pin can bring in others."""
        rows = self.space.rows_of(call)
        dp = np.round(1 / rows["replica_share"])
        is_ours = (rows["engine"] == ENGINES.index("megatron")) & (dp * rows["tp"] * rows["pp"] == rows["size"])
        return rows[(rows["pp"] > 1) & is_ours & (dp % rows["ep"] == 0)]

    def _working(self, rows: Values) -> Values:
        return self.space.tables.options["working"][_options_of(rows)]

    def _times(self, options: Values) -> Values:
        return self.space.least_times[options].view(np.recarray)

    @cached_property
    def _matches(self) -> _Matches:
        options = _options_of(self._hosts)
        least_s, least_state = np.full(options.shape, np.inf), np.zeros(len(options))
        guests = np.zeros((len(_DOUBTS), len(options)), int)
        for size in np.intersect1d(self._hosts["size"], self._guests["size"]):
            own, theirs = (_of_size(rows, size) for rows in (self._hosts, self._guests))
            host, guest = self._hosts[own, None], self._guests[None, theirs]
            allowed = self._can_share(host, guest)
            # The axes are the host's options, its rows, and the guest's rows.
            first, second = self._times(options[own].T[..., None]), self._times(guest["first_option"])
            passes_s = np.maximum(first.busy_s + second.busy_s, np.maximum(first.passes_s, second.passes_s))
            least_s[own] = np.where(allowed, passes_s + first.optimizer_s + second.optimizer_s, np.inf).min(axis=2).T
            least_state[own] = np.where(allowed, sum(guest[part] for part in _STATE), np.inf).min(axis=1)
            for matched, doubt in zip(guests, _DOUBTS, strict=True):
                matched[own] = theirs.start + _preference_s(first[0], second, allowed, doubt).argmin(axis=1)
        return _Matches(least_s, least_state, guests)

    def _can_share(self, host: Values, guest: Values) -> Values:
        """Say which pairs of layouts can be fused, and have room for the state of both."""
        lane_devices = host["size"] // np.maximum(host["pp"], guest["pp"])
        allowed, held = rules.can_fuse_pipelines(host["pp"], guest["pp"]), 0.0
        for rows in (host, guest):
            allowed = allowed & rules.fills_lane(lane_devices, rows["tp"], rows["ep"])
            held = held + rows["weights"] + sum(rows[part] for part in _STATE)
        return allowed & rules.fits(held, 0.0, self.space.tables.machine[0]["memory"])

    def _expected(self, guests: Values, doubt: float) -> Space:
        """Beside each of the host's options, the guest takes its fastest that needs no more memory, or its smallest."""
        hosts, allowed = self._hosts.copy(), self._matches.least_s < np.inf
        for part in _STATE:
            hosts[part] += guests[part]
        own, theirs = self._working(hosts), self._working(guests)
        too_large = (theirs[:, None] > own[..., None]).sum(axis=2)
        chosen = np.take_along_axis(_options_of(guests), np.minimum(too_large, theirs.shape[1] - 1), axis=1)
        times_s = _preference_s(self._times(_options_of(hosts)), self._times(chosen), allowed, doubt)
        working = _USUAL_MEMORY_FACTOR * np.maximum(own, theirs[:, -1:])
        return self._space(hosts, times_s, working)

    def _space(self, hosts: Values, times_s: Values, working: Values) -> Space:
        """The two arrays have an entry for each option of each of the hosts. Rows that cannot be fused are dropped."""
        counts = hosts["end_option"] - hosts["first_option"].astype(int)
        kept = (times_s < np.inf) & (np.arange(times_s.shape[1]) < counts[:, None])
        options, hosts, counts = np.zeros(kept.sum(), OPTION), hosts.copy(), kept.sum(axis=1)
        options["time_s"], options["working"] = times_s[kept], working[kept]
        hosts["first_option"], hosts["end_option"] = np.cumsum(counts) - counts, np.cumsum(counts)
        space = self.space.repriced(self.host, hosts[counts > 0], options).with_rows({self.guest: self._guests})
        return space.weightless(self.guest, _STATE)

    def _decode(self, space: Space, choices: Values) -> tuple[Entries, list[str]]:
        job, (entries, order) = space.job, space.decode(choices)
        host, guest = job.dataflow.names[self.host], job.dataflow.names[self.guest]
        pins = {name: job.pin.get(name, CallEntry()) for name in (host, guest)}
        if pins[guest].offload is None:
            entries[guest] = entries[guest].model_copy(update={"offload": entries[host].offload})
        named, naming = (guest, host) if pins[host].fuse_with else (host, guest)
        keys = {"fuse_with": named, "fused_memory_factor": pins[naming].fused_memory_factor}
        entries[naming] = entries[naming].model_copy(update=keys)
        later = max(map(order.index, (host, guest)))
        before = [name for name in order[:later] if name not in (host, guest)]
        return entries, [*before, host, guest, *order[later + 1 :]]


def _options_of(rows: Values) -> Values:
    """A line of indices for each row. Those with fewer options repeat their last."""
    first, last = rows["first_option"].astype(int)[:, None], rows["end_option"][:, None] - 1
    return np.minimum(first + np.arange((last - first).max(initial=0) + 1), last)


def _of_size(rows: Values, size: int) -> slice:
    return slice(*np.searchsorted(rows["size"], [size, size + 1]))


def _preference_s(first: Values, second: Values, allowed: Values, doubt: float) -> Values:
    """Infinite where a trainer has no choice that fits."""
    with np.errstate(invalid="ignore"):
        serial_s = first.passes_s + first.optimizer_s + second.passes_s + second.optimizer_s
        blend_s = (1 - doubt) * estimate_s(first, second) + doubt * serial_s
        return np.where(allowed & (serial_s < np.inf), blend_s, np.inf)
