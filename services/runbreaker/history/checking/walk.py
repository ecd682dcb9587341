"""Reads an organization's stored receipts in order, checking each against the one before it."""

import asyncio
import time
from collections.abc import Callable
from typing import Final

import msgspec

from runbreaker.history.checking.tally import Tally
from runbreaker.history.clickhouse.database import Database
from runbreaker.history.queries.receipts import stored_through
from runbreaker.history.queries.seals import Seal
from runbreaker.schemas.events import Receipt, chain_hash

_CHUNK: Final = 16_384
_RECEIPT: Final = msgspec.json.Decoder(Receipt, strict=False)
_STORED: Final = "FROM runbreaker.receipt_log FINAL WHERE org_id = {org_id:String}"


class FaultError(Exception):
    """The history is wrong. seq names the first bad receipt, where one can be named."""

    def __init__(self, kind: str, message: str, seq: int | None = None, run_id: str | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.seq = seq
        self.run_id = run_id


class Walk:
    """Every receipt after the seal and up to seq is sound, and is in the tally.

    wait is the seconds for which a history that is behind may stand still. advanced() is called after each chunk.
    """

    def __init__(self, database: Database, org_id: str, seal: Seal, wait: float, advanced: Callable[[], None]) -> None:
        self.seq = seal.seq
        self.hash = seal.hash
        self.tally = Tally()
        self._database = database
        self._org_id = org_id
        self._wait = wait
        self._advanced = advanced
        self._stored = 0

    async def advance(self, target: int) -> None:
        """Go on to the receipt `target`, which is known to have been written. Raises FaultError."""
        while self.seq < target:
            await self._await_next(target)
            last = min(self.seq + _CHUNK, target, self._stored)
            lines = await self._database.engine.read(
                f"SELECT * {_STORED} AND seq BETWEEN {{first:UInt64}} AND {{last:UInt64}} ORDER BY seq"
                " LIMIT {most:UInt32}",
                "JSONEachRow",
                {"org_id": self._org_id, "first": self.seq and self.seq + 1, "last": last, "most": _CHUNK + 1},
            )
            receipts = [self._follow(line) for line in lines.split(b"\n")[:-1]]
            self.tally.add(receipts)
            self._advanced()
            if self.seq < last:
                raise await self._missing(target)

    async def beyond(self, most: int = 1000) -> list[int]:
        """The highest seqs that are stored past this point."""
        rows = await self._database.tuples(
            tuple[int],
            f"SELECT seq {_STORED} AND seq >= {{next:UInt64}} ORDER BY seq DESC LIMIT {{most:UInt32}}",
            {"org_id": self._org_id, "next": self.seq and self.seq + 1, "most": most},
        )
        return [seq for (seq,) in rows]

    def _follow(self, line: bytes) -> Receipt:
        expected = self.seq + 1
        try:
            receipt = _RECEIPT.decode(line)
        except (msgspec.DecodeError, UnicodeError):
            raise FaultError("changed", f"receipt {expected} was changed: it is not valid text", expected) from None
        seq = receipt.seq
        if seq > expected:
            raise _removed(expected, seq - 1)
        if seq < expected:
            raise FaultError("inserted", f"a receipt was inserted as number {seq}", seq, receipt.run_id or None)
        if chain_hash(self.hash, receipt) != receipt.hash:
            raise FaultError(
                "changed",
                f"receipt {seq} was changed or inserted: its hash does not follow from its fields and the hash before",
                seq,
                receipt.run_id or None,
            )
        self.seq, self.hash = seq, receipt.hash
        return receipt

    async def _await_next(self, target: int) -> None:
        """Under load the history is always a little behind the ledger, which is no fault."""
        deadline = time.monotonic() + self._wait
        while self._stored <= self.seq:
            self._stored = await stored_through(self._database, self._org_id)
            if self._stored > self.seq:
                return
            if time.monotonic() >= deadline:
                raise await self._missing(target)
            await asyncio.sleep(0.1)

    async def _missing(self, target: int) -> FaultError:
        first = self.seq + 1
        following = await self._database.value(
            int,
            "SELECT min(seq) FROM runbreaker.receipt_log WHERE org_id = {org_id:String} AND seq >= {first:UInt64}",
            {"org_id": self._org_id, "first": first},
        )
        if following > first:
            return _removed(first, following - 1)
        cause = "its tail was cut off" + ("" if self._stored >= first else ", or no console is storing it")
        return FaultError("cut_off", f"the history ends before receipt {first} of {target}: {cause}", first)


def _removed(first: int, last: int) -> FaultError:
    which = f"receipt {first} is" if first == last else f"receipts {first} to {last} are"
    return FaultError("removed", f"{which} missing", first)
