"""A queue in which groups take turns, so that one with many items delays another by one item at most."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class FairQueue(Generic[T]):
    """An item's `groups` are nested, widest first, such as organization, key and run. All items have as many."""

    __slots__ = ("_groups", "_items", "_size")

    def __init__(self) -> None:
        self._groups: OrderedDict[str, FairQueue[T]] = OrderedDict()
        self._items: OrderedDict[T, None] = OrderedDict()
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def add(self, item: T, groups: tuple[str, ...]) -> None:
        self._size += 1
        if not groups:
            self._items[item] = None
            return
        if groups[0] not in self._groups:
            self._groups[groups[0]] = FairQueue()
        self._groups[groups[0]].add(item, groups[1:])

    def remove(self, item: T, groups: tuple[str, ...]) -> None:
        self._size -= 1
        if not groups:
            del self._items[item]
            return
        group = self._groups[groups[0]]
        group.remove(item, groups[1:])
        if not group:
            del self._groups[groups[0]]

    def next_turn(self) -> T:
        """The oldest item of the group whose turn it is. That turn is now over, but the item stays."""
        if self._items:
            return next(iter(self._items))
        name, group = next(iter(self._groups.items()))
        self._groups.move_to_end(name)
        return group.next_turn()

    def most_dispensable(self) -> T:
        """The newest item of the largest group."""
        if self._items:
            return next(reversed(self._items))
        return max(reversed(self._groups.values()), key=len).most_dispensable()
