"""Names ordered by a number: a time or a ticket. The order never depends on how the entries got here."""

from heapq import heapify, heappop, heappush


class DueQueue:
    __slots__ = ("_due", "_heap")

    def __init__(self, due: dict[str, int] | None = None) -> None:
        self._due = due or {}
        self._rebuild()

    def __len__(self) -> int:
        return len(self._due)

    def set(self, name: str, due: int) -> None:
        if self._due.get(name) != due:
            self._due[name] = due
            heappush(self._heap, (due, name))

    def discard(self, name: str) -> None:
        # Its heap entry stays until it comes to the top, or until such entries are the majority.
        if self._due.pop(name, None) is not None and len(self._heap) > 2 * len(self._due) + 64:
            self._rebuild()

    def first(self) -> tuple[int, str] | None:
        heap = self._heap
        while heap and self._due.get(heap[0][1]) != heap[0][0]:
            heappop(heap)
        return heap[0] if heap else None

    def pop(self, until: int) -> str | None:
        """Remove and return the first name, if it is due by `until`."""
        if not self._heap or self._heap[0][0] > until:
            return None
        first = self.first()
        if first is None or first[0] > until:
            return None
        heappop(self._heap)
        del self._due[first[1]]
        return first[1]

    def _rebuild(self) -> None:
        self._heap = [(due, name) for name, due in self._due.items()]
        heapify(self._heap)
