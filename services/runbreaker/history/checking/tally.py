"""Each run's spend, summed from its receipts. It is kept in a temporary file, so any number of runs fits."""

import sqlite3
from collections import Counter
from collections.abc import Sequence
from typing import Final

from runbreaker.schemas.events import Receipt
from runbreaker.schemas.receipts import Opened

_MAX_GENERATIONS: Final = 16  # more than the ledger allows; forged receipts could make a run its own ancestor


class Tally:
    def __init__(self) -> None:
        self._file = sqlite3.connect("")
        self._file.execute(
            "CREATE TABLE runs (id TEXT PRIMARY KEY, parent_id TEXT, seq, own_spent DEFAULT 0, spent DEFAULT 0,"
            " compared DEFAULT 0) WITHOUT ROWID"
        )

    def add(self, receipts: Sequence[Receipt]) -> None:
        """The next receipts of the chain."""
        opened = [(r.run_id, Opened.of(r).parent_id, r.seq) for r in receipts if r.kind == "opened"]
        self._file.executemany("INSERT OR IGNORE INTO runs (id, parent_id, seq) VALUES (?, ?, ?)", opened)
        costs: Counter[str] = Counter()
        for receipt in receipts:
            if receipt.cost and receipt.run_id:
                costs[receipt.run_id] += receipt.cost
        own = True
        for _ in range(_MAX_GENERATIONS):
            above: Counter[str] = Counter()
            for run_id, cost in costs.items():
                parents = self._file.execute(
                    "UPDATE runs SET own_spent = own_spent + ?, spent = spent + ? WHERE id = ? RETURNING parent_id",
                    (cost * own, cost, run_id),
                ).fetchall()
                if parents and parents[0][0]:
                    above[parents[0][0]] += cost
            costs, own = above, False

    def take(self, run_id: str) -> tuple[int, int] | None:
        """A run's own spend, and its spend with sub-runs; None if no receipt opened it, or it was taken before."""
        rows = self._file.execute(
            "UPDATE runs SET compared = 1 WHERE id = ? AND NOT compared RETURNING own_spent, spent", (run_id,)
        )
        return next(iter(rows.fetchall()), None)

    def left_over(self, through: int, most: int) -> dict[str, int]:
        """The first runs, opened by receipt `through`, that were never taken, each with the seq that opened it."""
        query = "SELECT id, seq FROM runs WHERE NOT compared AND seq <= ? ORDER BY seq LIMIT ?"
        return dict(self._file.execute(query, (through, most)))

    def close(self) -> None:
        self._file.close()
