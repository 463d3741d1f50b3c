"""Compares the checksums that workers report under `--verify`."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping

from realplan.runtime.launch.diagnosis import WorkerError
from realplan.runtime.protocol import CHECKSUM_MODULUS, Checksums


class CorruptionError(WorkerError):
    """A transfer arrived changed, so no state may be saved any more."""


def mismatches(reports: Mapping[int, Checksums]) -> Iterator[tuple[str, set[int]]]:
    """Yield what differs between the checksums of senders and receivers, and the devices that received it."""
    sent: dict[str, dict[Hashable, set[int]]] = defaultdict(lambda: defaultdict(set))
    received: dict[str, dict[Hashable, set[int]]] = defaultdict(lambda: defaultdict(set))
    for report in reports.values():
        for side, checksums_here in ((sent, report.sent), (received, report.received)):
            for (name, part), checksum in checksums_here.items():
                side[name][part].add(checksum)
    for name in sent | received:
        sides = [list(side[name].values()) for side in (sent, received)]
        copies_agree = all(len(checksums) == 1 for side in sides for checksums in side)
        if not copies_agree or len({sum(map(min, side)) % CHECKSUM_MODULUS for side in sides}) > 1:
            yield name, {device for device, report in reports.items() if any(name == n for n, _ in report.received)}
