"""The runs. One that level 2 shrank keeps only what is needed to refuse its calls and to say why."""

from typing import Final

from msgspec import msgpack

from runbreaker.ledger.state.rows import Run, ShrunkRun
from runbreaker.ledger.state.store import Store, Table

_decode: Final = msgpack.Decoder(ShrunkRun).decode


class RunTable:
    """A shrunk run is handed out as a fresh Run each time, so nothing that is done to it lasts."""

    def __init__(self, store: Store) -> None:
        self.table: Table[Run | bytes] = Table(store, "runs", "", Run | bytes)

    def get(self, name: str) -> Run | None:
        row = self.table.get(name)
        return _expand(name, row) if isinstance(row, bytes) else row

    def __getitem__(self, name: str) -> Run:
        row = self.table[name]
        return _expand(name, row) if isinstance(row, bytes) else row

    def peek(self, name: str) -> Run | None:
        row = self.table.peek(name)
        return _expand(name, row) if isinstance(row, bytes) else row

    def put(self, name: str, run: Run) -> None:
        self.table.put(name, run)

    def shrink(self, name: str, run: Run) -> None:
        kept = ShrunkRun(*(getattr(run, field) for field in ShrunkRun.__struct_fields__))
        self.table.put(name, msgpack.encode(kept))


def _expand(name: str, row: bytes) -> Run:
    kept, (org_id, _, run_id) = _decode(row), name.partition("/")
    run = Run(
        org_id, run_id, kept.key_id, "line", [], {}, kept.budget, kept.budget, "", 0, 0, refused=True, shrunk=True
    )
    for field in ShrunkRun.__struct_fields__:
        setattr(run, field, getattr(kept, field))
    return run
