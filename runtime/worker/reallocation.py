"""Does one worker's side of a reallocation."""

import weakref
from collections import defaultdict
from collections.abc import Sequence

from realplan.planner.program.sharding.transfers import Transfer
from realplan.runtime.device.exchange import Exchange
from realplan.runtime.model.weights import Shard, part_of


class Reallocation:
    """Sends and receives in the background from its construction, beside work that uses no process group."""

    def __init__(
        self, exchange: Exchange, transfers: Sequence[Transfer], source: Shard | None, target: Shard | None
    ) -> None:
        me = exchange.device.index
        sends, receives = defaultdict(list), defaultdict(list)
        for transfer in transfers:
            if source is not None and transfer.sender == me:
                sends[transfer.receiver].append(part_of(source, transfer.source.parameter, transfer.source.box))
            if target is not None and transfer.receiver == me:
                receives[transfer.sender].append(part_of(target, transfer.target.parameter, transfer.target.box))
        # The buckets are freed with this object, on the thread that made them, where the memory meter sees it.
        self._work = exchange.prepare(sends, receives)
        self._done = exchange.device.in_background(weakref.proxy(self._work))

    def finish(self) -> None:
        self._done.result()
