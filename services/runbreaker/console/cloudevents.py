"""A public event as CloudEvents JSON, the form it has over SSE and in a webhook."""

from typing import Literal

from runbreaker.console.views import Time, Usd, View
from runbreaker.schemas.events import Receipt
from runbreaker.schemas.trips import cloudevent_attributes, trip_of


class EventData(View):
    """The amounts are those of `scope` in `window`. `armed` is false where nothing is refused."""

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
        data = EventData(
            org_id=trip.org_id,
            seq=trip.seq,
            recorded_at=trip.recorded_at,
            run_id=trip.run_id,
            key_id=trip.key_id,
            scope=trip.scope,
            window=trip.window,
            spent_usd=trip.spent_nanos,
            budget_usd=trip.budget_nanos,
            armed=trip.armed,
            code=trip.code,
            tags=trip.tags,
        )
        return cls(**cloudevent_attributes(trip), datacontenttype="application/json", data=data)


def event_id(org_id: str, seq: int) -> str:
    return f"{org_id}-{seq}"
