"""Follows an organization's chain by seq, whatever order its receipts arrive in."""

from runbreaker.schemas.events import Receipt, chain_hash


class Chain:
    """Every receipt up to seq has been seen, and the last has this hash. `ahead` holds what was seen past a gap."""

    __slots__ = ("ahead", "hash", "seq")

    def __init__(self, seq: int = 0, hash: str = "") -> None:
        self.seq = seq
        self.hash = hash
        self.ahead: list[tuple[int, int, str]] = []  # unbroken spans, in order: first seq, last seq, last hash

    def has(self, seq: int) -> bool:
        return seq <= self.seq or any(first <= seq <= last for first, last, _ in self.ahead)

    def follows(self, receipt: Receipt) -> bool:
        """False if this is the next receipt but was not made from the one before it."""
        return receipt.seq != self.seq + 1 or chain_hash(self.hash, receipt) == receipt.hash

    def add(self, first: int, last: int, hash: str) -> None:
        """The receipts from first to last have been seen."""
        if first == self.seq + 1 and not self.ahead:
            self.seq, self.hash = last, hash
            return
        spans = [(0, self.seq, self.hash)]
        for span in sorted([*self.ahead, (first, last, hash)]):
            if span[0] > spans[-1][1] + 1:
                spans.append(span)
            elif span[1] > spans[-1][1]:
                spans[-1] = (spans[-1][0], span[1], span[2])
        (_, self.seq, self.hash), *self.ahead = spans

    def copy(self) -> "Chain":
        chain = Chain(self.seq, self.hash)
        chain.ahead = self.ahead.copy()
        return chain
