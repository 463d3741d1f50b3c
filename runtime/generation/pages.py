"""Gives out the pages of the KV cache, which sequences with one prompt share."""

from collections.abc import Sequence


class PageAllocator:
    """Counts the holders of each page. The page that was freed last is given out first."""

    def __init__(self, pages: int) -> None:
        self._free = list(reversed(range(pages)))
        self._holders = [0] * pages
        # The holders that are not parked.
        self._users = [0] * pages
        # The pages that are free, or would be if all parked sequences gave theirs up.
        self.available_pages = pages

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        page = self._free.pop()
        self.share([page])
        return page

    def share(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] += 1
        self.unpark(pages)

    def release(self, pages: Sequence[int]) -> None:
        self.park(pages)
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)

    def park(self, pages: Sequence[int]) -> None:
        """Note that a holder of these pages would give them up if asked."""
        for page in pages:
            self._users[page] -= 1
            self.available_pages += not self._users[page]

    def unpark(self, pages: Sequence[int]) -> None:
        for page in pages:
            self.available_pages -= not self._users[page]
            self._users[page] += 1
