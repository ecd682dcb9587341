"""Who gives way when memory is short: of the calls that wait for budget, the newest of whoever holds the most."""

from collections.abc import Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Shares(Generic[Item]):
    """Items and their sizes, by organization, then key, then run."""

    __slots__ = ("items", "size", "within")

    def __init__(self) -> None:
        self.size = 0
        self.within: dict[str, Shares[Item]] = {}
        self.items: list[tuple[Item, int]] = []

    def add(self, groups: Iterable[str], item: Item, size: int) -> None:
        """Add the oldest first."""
        share = self
        for group in groups:
            share = share.within.get(group) or share.within.setdefault(group, Shares())
            share.size += size
        share.items.append((item, size))

    def take_for(self, groups: Iterable[str], size: int) -> Item | None:
        """An item that gives way to `size` more in `groups`: one of a group that would still hold more than they."""
        above: list[Shares[Item]] = []
        share = self
        for group in groups:
            if not share.within:
                break
            largest, own = max(share.within.values(), key=lambda each: each.size), share.within.get(group)
            if largest is not own and largest.size > (own.size if own else 0) + size:
                return largest.take_newest(above)
            if own is None:
                break
            above.append(share := own)
        return None

    def take_newest(self, above: "list[Shares[Item]]") -> Item:
        if self.within:
            return max(self.within.values(), key=lambda each: each.size).take_newest([*above, self])
        item, size = self.items.pop()
        for share in (*above, self):
            share.size -= size
        return item
