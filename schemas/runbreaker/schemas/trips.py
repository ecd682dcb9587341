"""The public events: the receipts that subscribers hear of, on Kafka, over SSE and by webhook."""

from datetime import UTC, datetime, timedelta
from typing import Final

from msgspec import Struct

from runbreaker.schemas.events import Receipt
from runbreaker.schemas.money import format_usd
from runbreaker.schemas.receipts import CapFigures, EdgeLost, Expired, Looping

_EPOCH: Final = datetime.fromtimestamp(0, UTC)


class Trip(Struct):
    """A run or a cap reached a line, neared it, expired or was stopped.

    type is run.tripped, run.expired, run.stopped, run.warned, run.refused, cap.reached or cap.warned. A repeat has the
    same org_id and seq. recorded_at is in Unix milliseconds. scope is run, key or org, and the two amounts, in
    nano-dollars, are that scope's in window. armed is false where nothing is refused: a shadow cap, an observed expiry.
    """

    type: str
    org_id: str
    seq: int
    recorded_at: int
    run_id: str | None
    key_id: str | None
    scope: str
    window: str
    spent_nanos: int
    budget_nanos: int
    armed: bool
    code: str | None
    tags: dict[str, str]


def trip_of(receipt: Receipt) -> Trip:
    """The public form of a receipt whose `event` is set."""
    trip = Trip(
        type=receipt.event,
        org_id=receipt.org_id,
        seq=receipt.seq,
        recorded_at=receipt.recorded_at,
        run_id=receipt.run_id or None,
        key_id=receipt.key_id or None,
        scope="run",
        window="run",
        spent_nanos=receipt.run_spent,
        budget_nanos=receipt.run_budget,
        armed=True,
        code=receipt.code or None,
        tags=receipt.tags,
    )
    if receipt.event.startswith("cap."):
        cap = CapFigures.of(receipt)
        trip.scope, trip.window, trip.armed = cap.scope, cap.window, cap.armed
        trip.spent_nanos, trip.budget_nanos = cap.spent_usd, cap.limit_usd
    elif receipt.event == "run.expired":
        trip.armed = Expired.of(receipt).armed is not False
    elif receipt.event == "run.looping":
        trip.armed = Looping.of(receipt).armed
    elif receipt.event == "model.unpriced":
        trip.scope, trip.window, trip.tags = "model", "day", receipt.tags | {"model": receipt.model}
        trip.spent_nanos = trip.budget_nanos = 0
    elif receipt.event == "edge.lost":
        trip.scope, trip.window, trip.spent_nanos = "org", "total", EdgeLost.of(receipt).spent_usd
    return trip


def format_time(milliseconds: int) -> str:
    """RFC 3339 in UTC, as every API and event writes a time."""
    moment = _EPOCH + timedelta(milliseconds=milliseconds)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def cloudevent_attributes(trip: Trip) -> dict[str, str]:
    """The CloudEvents context. On Kafka each becomes a header, prefixed with `ce_`."""
    return {
        "specversion": "1.0",
        "id": f"{trip.org_id}-{trip.seq}",
        "source": f"/runbreaker/orgs/{trip.org_id}",
        "type": trip.type,
        "subject": trip.tags["model"] if trip.scope == "model" else trip.run_id or trip.key_id or trip.org_id,
        "time": format_time(trip.recorded_at),
    }


def budget_line(receipt: Receipt) -> str:
    """The log line for a `tripped` receipt."""
    spent, budget = format_usd(receipt.run_spent), format_usd(receipt.run_budget)
    if receipt.code in ("loop", "max_calls"):
        cause = "it was looping" if receipt.code == "loop" else "it made its most calls"
        return f"[BUDGET] run {receipt.run_id} tripped: {cause}, at ${spent} of ${budget}"
    if receipt.run_spent >= receipt.run_budget:
        return f"[BUDGET] run {receipt.run_id} tripped: ${spent} >= ${budget}"
    return f"[BUDGET] run {receipt.run_id} tripped: ${spent} of ${budget} leaves no room for its next call"
