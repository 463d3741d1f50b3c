"""Models the value of a shell variable. Each is an array, and a plain one has a single item."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from realplan.planner.frameworks.shell.values import first_unknown


@dataclass(frozen=True)
class Array:
    """Holds a variable's items.

    Keys are numerals in order, with gaps allowed, or else any text in an associative array.
    """

    items: Mapping[str, str] = field(default_factory=dict)
    is_associative: bool = False

    @classmethod
    def of(cls, values: Iterable[str]) -> "Array":
        return cls().extended(values)

    @property
    def values(self) -> list[str]:
        return list(self.items.values())

    @property
    def end(self) -> int:
        """Return one past the last index."""
        return max((int(key) + 1 for key in self.items if key.isdecimal()), default=0)

    def get(self, key: str) -> str | None:
        """Return an item. Nothing is known at an unknown key, or after a change at one."""
        return next((each for each in (key, *self.items) if first_unknown(each)), self.items.get(key))

    def extended(self, values: Iterable[str]) -> "Array":
        added = {str(index): value for index, value in enumerate(values, self.end)}
        return Array({**self.items, **added}, self.is_associative)

    def changed(self, key: str, value: str | None) -> "Array":
        """Return the array with one item changed. A value of None removes the item."""
        if first_unknown(key):
            return Array(dict.fromkeys([*self.items, key], key), self.is_associative)
        items = [(each, text) for each, text in {**self.items, key: value}.items() if text is not None]
        if not self.is_associative:
            items.sort(key=lambda item: (len(item[0]), item[0]))
        return Array(dict(items), self.is_associative)
