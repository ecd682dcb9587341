"""Who changed what."""

from runbreaker.console import views
from runbreaker.console.actions import action
from runbreaker.console.context import Session
from runbreaker.console.inputs import Data, parse
from runbreaker.console.paging import Page, Paging, viewed
from runbreaker.history.receipts import changes
from runbreaker.schemas.events import Receipt


@action("viewer")
async def list_changes(session: Session, query: Data) -> Page[views.Change]:
    """List what members and the operator have changed, newest first."""

    def view(receipt: Receipt) -> views.Change:
        member = session.org.members.get(receipt.actor)
        return views.Change(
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
