"""A public event as CloudEvents JSON, the form it has over SSE and in a webhook."""

from typing import Annotated, Any, Final, Literal

from pydantic import Field

from runbreaker.console.auth.credentials import new_id
from runbreaker.console.views import Time, Usd, View
from runbreaker.schemas.events import Receipt
from runbreaker.schemas.receipts import CapFigures, EdgeLost
from runbreaker.schemas.trips import Trip, cloudevent_attributes, trip_of

TEST_TYPE: Final = "webhook.test"

_IF_ANY: Final = Field(exclude_if=lambda value: value is None)


class EventData(View):
    """The amounts are those of `scope` in `window`. `armed` is false where nothing is refused.

    `tag` and `value` are there with the scope `tag`, `model` with the scope `model`, and `calls` for `edge.lost`.
    """

    org_id: str
    seq: int
    recorded_at: Time
    run_id: str | None
    key_id: str | None
    scope: str
    window: str
    spent_usd: Usd
    budget_usd: Usd
    armed: bool
    code: str | None
    tags: dict[str, str]
    tag: Annotated[str | None, _IF_ANY] = None
    value: Annotated[str | None, _IF_ANY] = None
    model: Annotated[str | None, _IF_ANY] = None
    calls: Annotated[int | None, _IF_ANY] = None


class Event(View):
    specversion: str
    id: str
    source: str
    type: str
    subject: str
    time: str
    datacontenttype: Literal["application/json"]
    data: EventData

    @classmethod
    def of(cls, receipt: Receipt) -> "Event":
        trip = trip_of(receipt)
        if trip.scope == "tag":
            cap = CapFigures.of(receipt)
            return cls._of_trip(trip, tag=cap.tag, value=cap.value)
        if trip.scope == "model":
            return cls._of_trip(trip, model=receipt.model)
        return cls._of_trip(trip, calls=EdgeLost.of(receipt).calls if trip.type == "edge.lost" else None)

    @classmethod
    def _of_trip(cls, trip: Trip, **more: Any) -> "Event":
        values = dict.fromkeys(("tag", "value", "model", "calls")) | more
        data = EventData.from_row(trip, spent_usd=trip.spent_nanos, budget_usd=trip.budget_nanos, **values)
        return cls(**cloudevent_attributes(trip), datacontenttype="application/json", data=data)

    @classmethod
    def test(cls, org_id: str, now: int) -> "Event":
        """An event that no receipt stands behind. Its id is its own, so that no receiver drops it as a repeat."""
        trip = Trip(TEST_TYPE, org_id, 0, now, None, None, "org", "total", 0, 0, True, None, {})
        event = cls._of_trip(trip)
        return event.model_copy(update={"id": new_id("test")})


def event_id(org_id: str, seq: int) -> str:
    return f"{org_id}-{seq}"
