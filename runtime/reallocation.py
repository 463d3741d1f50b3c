"""One worker's side of a reallocation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from realplan.planner.program.transfers import Transfer
from realplan.runtime.exchange import Exchange
from realplan.runtime.model.gpt import Model
from realplan.runtime.model.weights import part_of


class Reallocation:
    """Construction puts the first bucket in flight, and `finish` moves the rest."""

    def __init__(
        self, exchange: Exchange, transfers: Sequence[Transfer], source: Model | None, target: Model | None
    ) -> None:
        me = exchange.device.index
        sends, receives = defaultdict(list), defaultdict(list)
        for transfer in transfers:
            if source is not None and transfer.sender == me:
                sends[transfer.receiver].append(part_of(source, transfer.source.parameter, transfer.source.box))
            if target is not None and transfer.receiver == me:
                receives[transfer.sender].append(part_of(target, transfer.target.parameter, transfer.target.box))
        self._rounds: Iterator[None] = exchange.rounds(sends, receives)
        next(self._rounds, None)

    def finish(self) -> None:
        for _ in self._rounds:
            pass
