"""What webhooks have been sent, and how far each has come. The console writes these; they are not in the log."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from runbreaker.history.clickhouse.database import Database
from runbreaker.history.queries.paging import MAX_SEQ, Page, Position, cursor_at, page_of, position_of


class Delivery(Struct):
    """One attempt, counted from 1, to send the event with this seq. Times are Unix milliseconds.

    status is the endpoint's HTTP status, or 0 with the reason in error. failed means that no attempt will follow.
    """

    org_id: str
    webhook_id: str
    seq: int
    attempt: int
    type: str
    attempted_at: int
    outcome: Literal["delivered", "retrying", "failed"]
    status: int = 0
    error: str = ""
    duration_ms: int = 0
    next_attempt_at: int = 0


async def record_deliveries(database: Database, deliveries: Sequence[Delivery]) -> None:
    await database.insert("webhook_deliveries", deliveries)


async def list_deliveries(
    database: Database, org_id: str, webhook_id: str, *, cursor: str | None = None, limit: int = 50
) -> Page[Delivery]:
    """A webhook's attempts, the newest event's last attempt first. Raises BadCursorError."""
    seq, attempt = position_of(cursor, tuple[Position, Position]) if cursor else (MAX_SEQ, 0)
    rows = await database.rows(
        Delivery,
        "SELECT * FROM runbreaker.webhook_deliveries WHERE org_id = {org_id:String} AND webhook_id = {id:String}"
        " AND (seq < {seq:UInt64} OR seq = {seq:UInt64} AND attempt < {attempt:UInt64})"
        " ORDER BY seq DESC, attempt DESC, next_attempt_at LIMIT 1 BY seq, attempt LIMIT {limit:UInt32}",
        {"org_id": org_id, "id": webhook_id, "seq": seq, "attempt": attempt, "limit": limit + 1},
    )
    return page_of(rows, limit, lambda delivery: (delivery.seq, delivery.attempt))


async def next_delivery(database: Database, org_id: str, webhook_id: str, seq: int, attempt: int) -> Delivery | None:
    """The attempt at the same event that followed this one, if it has been made."""
    page = await list_deliveries(database, org_id, webhook_id, cursor=cursor_at((seq, attempt + 2)), limit=1)
    return next((each for each in page.data if (each.seq, each.attempt) == (seq, attempt + 1)), None)


async def webhook_position(database: Database, org_id: str, webhook_id: str) -> int:
    """The highest seq saved for this webhook; 0 if none was."""
    return await database.value(
        int,
        "SELECT max(seq) FROM runbreaker.webhook_positions WHERE org_id = {org_id:String} AND webhook_id = {id:String}",
        {"org_id": org_id, "id": webhook_id},
    )


async def save_webhook_position(database: Database, org_id: str, webhook_id: str, seq: int) -> None:
    """The webhook is done with every event up to seq. A position never moves back."""
    await database.insert("webhook_positions", [{"org_id": org_id, "webhook_id": webhook_id, "seq": seq}])
