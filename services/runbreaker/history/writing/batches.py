"""Writes a batch of the ledger's events to the tables, in the order that readers rely on."""

from collections.abc import Mapping

from msgspec import Struct

from runbreaker.history.clickhouse.database import Database
from runbreaker.history.writing.chains import Chain
from runbreaker.schemas.events import Events, Receipt, RunRow


class Mark(Struct, gc=False):
    org_id: str
    mark: str
    seq: int
    run_id: str = ""
    event: str = ""
    hash: str = ""


class Batch:
    """Receipts as they came, and the latest row of each run."""

    def __init__(self) -> None:
        self.receipts: list[Receipt] = []
        self.runs: dict[tuple[str, str], RunRow] = {}

    def __len__(self) -> int:
        return len(self.receipts) + len(self.runs)

    def add(self, records: list[Events]) -> None:
        for record in records:
            self.receipts += record.receipts
            for run in record.runs:
                known = self.runs.get((run.org_id, run.id))
                if known is None or run.seq >= known.seq:
                    self.runs[run.org_id, run.id] = run


async def write(database: Database, receipts: list[Receipt], runs: list[RunRow], chains: Mapping[str, Chain]) -> None:
    """Safe to repeat after any failure. The heads go last: once one is seen, so is everything up to it."""
    tree = [
        {"org_id": run.org_id, "root_id": root_id, "depth": depth, "newest_first": -run.opened_at, "id": run.id}
        for run in runs
        for depth, root_id in enumerate([run.id, *run.ancestors])
    ]
    marks = [Mark(org_id, "head", chain.seq, hash=chain.hash) for org_id, chain in chains.items()]
    marks += [Mark(each.org_id, "event", each.seq, each.run_id, each.event) for each in receipts if each.event]
    marks += [Mark(each.org_id, "change", each.seq, each.run_id) for each in receipts if each.actor]
    await database.insert("receipt_log", receipts)
    await database.insert("run_tree", tree)
    await database.insert("run_states", runs)
    await database.insert("receipt_marks", marks)
