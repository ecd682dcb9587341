"""The model calls in flight under each limit, summed so that no decision has to visit them.

A call counts at its ceiling, because nothing can stop it sooner. A watched stream can be cut, so it counts at its hold
when another call is admitted, and at its cost so far when cuts are decided. A limit that spares a stream never cuts it,
and so counts it at its ceiling too. Pools are rebuilt from the calls' rows.
"""

from typing import Final

from runbreaker.ledger.state.due_queue import DueQueue
from runbreaker.ledger.state.rows import Call


class Pool:
    __slots__ = ("_ceilings", "calls", "cuttable", "excess", "spared", "unused")

    def __init__(self) -> None:
        self.calls = 0
        self.excess = 0  # how far the ceilings are above their calls' holds
        self.unused = 0  # what the streams that are not spared hold beyond their cost so far
        self.spared = 0
        self.cuttable = DueQueue()  # by ticket
        self._ceilings = DueQueue()  # negated, so that the largest comes first

    @property
    def largest(self) -> int:
        first = self._ceilings.first()
        return -first[0] if first else 0

    @property
    def has_streams(self) -> bool:
        return bool(self.spared or self.cuttable)

    def count(self, call: Call, spared: bool, sign: int) -> None:
        self.calls += sign
        self.spared += sign * spared
        if spared or call.held_as != "watched":
            self.excess += sign * (call.exposure - call.hold)
            queue, place = self._ceilings, -call.exposure
        else:
            self.unused += sign * (call.hold - call.so_far)
            queue, place = self.cuttable, call.ticket
        if sign < 0:
            queue.discard(call.id)
        elif queue is self._ceilings or not call.cut:
            queue.set(call.id, place)


EMPTY: Final = Pool()


class Pools(dict[str, Pool]):
    """By the limit's name. A call must leave before any of its figures change, and then join again."""

    def join(self, call: Call) -> None:
        for name in call.pools:
            if name not in self:
                self[name] = Pool()
            self[name].count(call, name in call.spared_at, 1)

    def leave(self, call: Call) -> None:
        for name in call.pools:
            pool = self[name]
            if pool.calls == 1:
                del self[name]
            else:
                pool.count(call, name in call.spared_at, -1)
