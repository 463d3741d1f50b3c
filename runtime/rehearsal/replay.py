"""Replays the messages that ranks recorded, under NCCL's rules.

NCCL has no tags, so the n-th send between two ranks meets the n-th receive. Any operation can hold up its rank until
its partners have posted theirs, and all members take part in a group's first. A rank that was not played is never late.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from realplan.planner.errors import RunError

_RANKS_TO_NAME = 8


class RecordedMessage(NamedTuple):
    """Describes a collective among `ranks`, or a transfer from the first of two to the second."""

    group: str
    ranks: tuple[int, ...]
    is_transfer: bool
    content: str


class PostedBatch(NamedTuple):
    """Holds the messages that a rank posts together. It goes on when all have passed."""

    instruction: str
    messages: tuple[RecordedMessage, ...]


class _Posted(NamedTuple):
    rank: int
    instruction: str
    message: RecordedMessage

    def __str__(self) -> str:
        _, ranks, is_transfer, content = self.message
        action = f"joins {content}"
        if is_transfer:
            sends = ranks[0] == self.rank
            action = f"sends {content} to device {ranks[1]}" if sends else f"expects {content} from device {ranks[0]}"
        return f"\n  device {self.rank}, in '{self.instruction}', {action}"


def replay(traces: Mapping[int, Sequence[PostedBatch]]) -> int:
    """Return how many messages passed between played ranks. Raises `RunError` where they would hang or be mixed up."""
    later = {rank: _batches(rank, trace, traces.keys()) for rank, trace in traces.items()}
    # For each group and its members, or its sender and receiver: what each of them has posted, in order.
    queues: dict[tuple[object, ...], dict[int, deque[_Posted]]] = defaultdict(lambda: defaultdict(deque))
    awaited, free, passed = dict.fromkeys(traces, 0), list(traces), 0
    while free:
        batch = next(later[rank := free.pop()], [])
        awaited[rank] = len(batch)
        for posted in batch:
            by_member, members = queues[posted.message[:3]], traces.keys() & posted.message.ranks
            by_member[rank].append(posted)
            if all(by_member[member] for member in members):
                _check_alike([by_member[member].popleft() for member in sorted(members)])
                passed += 1
                for member in members:
                    awaited[member] -= 1
                    free += [] if awaited[member] else [member]
    if stuck := {rank: queue[0] for by_member in queues.values() for rank, queue in by_member.items() if queue}:
        raise RunError("the workers would hang:" + "".join(str(stuck[rank]) for rank in sorted(stuck)[:_RANKS_TO_NAME]))
    return passed


def _batches(rank: int, trace: Sequence[PostedBatch], played: Collection[int]) -> Iterator[list[_Posted]]:
    """Yield the part of each batch that has to wait for another played rank."""
    used: set[str] = set()
    partners = set(played) - {rank}
    for instruction, messages in trace:
        batch = [_Posted(rank, instruction, message) for message in messages]
        if messages[0].is_transfer and messages[0].group not in used:
            raise RunError(f"the workers would hang, since a group's first operation needs all its members:{batch[0]}")
        used.add(messages[0].group)
        if waiting := [posted for posted in batch if not partners.isdisjoint(posted.message.ranks)]:
            yield waiting


def _check_alike(ends: Sequence[_Posted]) -> None:
    for end in ends[1:]:
        if end.message != ends[0].message:
            raise RunError(f"the workers' messages would be mixed up:{ends[0]}{end}")
