"""Gives out the pages of the KV cache, which sequences with one prompt share."""

from collections.abc import Iterable


class PageAllocator:
    """Counts the holders of each page. The page that was freed last is given out first."""

    def __init__(self, pages: int) -> None:
        self._free = list(reversed(range(pages)))
        self._holders = [0] * pages

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def allocate(self) -> int:
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
