"""Chooses which waiting call to turn away when memory is short.

It is the newest call of whoever uses the most, so that one busy caller cannot shut the others out.
"""

from collections.abc import Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class MemoryUse(Generic[Item]):
    """Items and their sizes, by organization, then key, then run."""

    __slots__ = ("items", "size", "within")

    def __init__(self) -> None:
        self.size = 0
        self.within: dict[str, MemoryUse[Item]] = {}
        self.items: list[tuple[Item, int]] = []

    def add(self, groups: Iterable[str], item: Item, size: int) -> None:
        """Add the oldest first."""
        level = self
        for group in groups:
            level = level.within.get(group) or level.within.setdefault(group, MemoryUse())
            level.size += size
        level.items.append((item, size))

    def take_for(self, groups: Iterable[str], size: int) -> Item | None:
        """Remove an item so that `groups` can use `size` more. Only a group that would still use more gives one up."""
        above: list[MemoryUse[Item]] = []
        level = self
        for group in groups:
            if not level.within:
                break
            largest, own = max(level.within.values(), key=lambda each: each.size), level.within.get(group)
            if largest is not own and largest.size > (own.size if own else 0) + size:
                return largest.take_newest(above)
            if own is None:
                break
            above.append(level := own)
        return None

    def take_newest(self, above: "list[MemoryUse[Item]]") -> Item:
        if self.within:
            return max(self.within.values(), key=lambda each: each.size).take_newest([*above, self])
        item, size = self.items.pop()
        for level in (*above, self):
            level.size -= size
        return item
