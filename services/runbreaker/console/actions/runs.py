"""Runs and their receipts, and what a member may do to them."""

from typing import Annotated

from pydantic import AfterValidator, Field

from runbreaker.console import views
from runbreaker.console.actions import action
from runbreaker.console.context import Session
from runbreaker.console.errors import ConsoleError, not_found
from runbreaker.console.inputs import CostUsd, Data, Input, LimitUsd, RunId, parse
from runbreaker.console.paging import Page, Paging, viewed
from runbreaker.history import runs
from runbreaker.history.receipts import run_receipts
from runbreaker.schemas.codec import MalformedError
from runbreaker.schemas.commands import Approve, Correct, Stop
from runbreaker.schemas.events import RunRow
from runbreaker.schemas.fields import RunState


def _pair(text: str) -> str:
    if text and "=" not in text[1:]:
        raise ValueError("must be NAME=VALUE, such as team=search")
    return text


class RunQuery(Paging):
    state: RunState | None = None
    key_id: str = Field(default="", description="Only runs that this key opened.")
    parent_id: str = Field(default="", description="Only this run's own sub-runs.")
    tag: Annotated[str, AfterValidator(_pair)] = Field(default="", description="Only runs with this NAME=VALUE.")
    search: str = Field(default="", max_length=256, description="Any part of the id or of a tag's value, in any case.")


class NewApproval(Input):
    run_id: RunId
    budget_usd: LimitUsd


class NewCorrection(Input):
    cost_usd: CostUsd


@action("viewer")
async def list_runs(session: Session, query: Data) -> Page[views.Run]:
    """List runs, newest first."""
    asked = parse(RunQuery, query)
    name, _, value = asked.tag.partition("=")
    where = runs.RunFilter(
        state=asked.state or "",
        key_id=asked.key_id,
        parent_id=asked.parent_id,
        tags={name: value} if name else {},
        search=asked.search,
    )
    page = await runs.list_runs(session.context.database, session.org_id, where, cursor=asked.cursor, limit=asked.limit)
    return viewed(page, views.Run.of)


@action("viewer")
async def run_row(session: Session, run_id: str) -> RunRow:
    """The run as the ledger has it now or, while that is away, as the history last saw it."""
    try:
        found = (await session.inspect(run_ids=[run_id])).runs
    except MalformedError:
        found = []
    except ConsoleError:
        found = await runs.get_runs(session.context.database, session.org_id, [run_id])
        if not found:
            raise
    if not found:
        raise not_found("run")
    return found[0]


@action("viewer")
async def get_run(session: Session, run_id: str) -> views.Run:
    """Read a run, as the ledger has it now."""
    return views.Run.of(await run_row(session, run_id))


@action("viewer")
async def list_receipts(session: Session, run_id: str, query: Data) -> Page[views.Receipt]:
    """List a run's own receipts, oldest first."""
    asked = parse(Paging, query)
    page = await run_receipts(session.context.database, session.org_id, run_id, cursor=asked.cursor, limit=asked.limit)
    if not page.data:
        await run_row(session, run_id)  # a run too new for the history is not an unknown one
    return viewed(page, views.Receipt.of)


@action("admin")
async def stop_run(session: Session, run_id: str) -> views.Run:
    """Stop a run. Its next call is refused; calls under way finish."""
    await session.change(
        Stop(org_id=session.org_id, actor=session.member.id, run_id=run_id), malformed=not_found("run")
    )
    return await get_run(session, run_id)


@action("admin")
async def approve(session: Session, body: Data) -> views.Approval:
    """Let a run, open or yet to open, declare a budget above the self-declare threshold."""
    new = parse(NewApproval, body)
    await session.change(
        Approve(org_id=session.org_id, actor=session.member.id, run_id=new.run_id, budget=new.budget_usd)
    )
    return views.Approval(run_id=new.run_id, budget_usd=new.budget_usd)


@action("admin")
async def correct_call(session: Session, call_id: str, body: Data) -> views.Correction:
    """Replace an estimated charge with the true cost, by a new receipt."""
    new = parse(NewCorrection, body)
    command = Correct(org_id=session.org_id, actor=session.member.id, call_id=call_id, cost=new.cost_usd)
    await session.change(command, malformed=not_found("call"))
    return views.Correction(call_id=call_id, cost_usd=new.cost_usd)
