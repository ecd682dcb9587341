"""Who changed what."""

from typing import Final

from runbreaker.console.actions import Endpoint, action
from runbreaker.console.context import Session
from runbreaker.console.inputs import Data, parse
from runbreaker.console.paging import Page, Paging, viewed
from runbreaker.console.views import Time, View
from runbreaker.history.receipts import changes
from runbreaker.schemas.events import Receipt


class Change(View):
    """Who changed what. `actor` is a member's id, or `operator`."""

    seq: int
    kind: str
    recorded_at: Time
    actor: str
    actor_name: str
    run_id: str | None
    key_id: str | None
    call_id: str | None
    model: str | None
    detail: dict[str, str]


@action("viewer")
async def list_changes(session: Session, query: Data) -> Page[Change]:
    """List what members and the operator have changed, newest first."""

    def view(receipt: Receipt) -> Change:
        member = session.org.members.get(receipt.actor)
        return Change(
            seq=receipt.seq,
            kind=receipt.kind,
            recorded_at=receipt.recorded_at,
            actor=receipt.actor,
            actor_name=member.name if member else receipt.actor,
            run_id=receipt.run_id or None,
            key_id=receipt.key_id or None,
            call_id=receipt.call_id or None,
            model=receipt.model or None,
            detail=receipt.detail,
        )

    asked = parse(Paging, query)
    return viewed(await changes(session.context.database, session.org_id, cursor=asked.cursor, limit=asked.limit), view)


ENDPOINTS: Final = (Endpoint("GET", "/audit", list_changes, query=Paging),)
