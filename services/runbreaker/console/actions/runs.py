"""Runs and their receipts, and what a member may do to them."""

import json
from typing import Annotated, Final

from pydantic import AfterValidator, Field

from runbreaker.console.actions import Endpoint, action
from runbreaker.console.context import Session
from runbreaker.console.errors import ConsoleError, not_found
from runbreaker.console.inputs import CostUsd, Data, Input, LimitUsd, RunId, parse
from runbreaker.console.paging import Page, Paging, viewed
from runbreaker.console.views import Time, Usd, View
from runbreaker.history import runs
from runbreaker.history.receipts import run_receipts
from runbreaker.schemas import events
from runbreaker.schemas.codec import MalformedError
from runbreaker.schemas.commands import Approve, Correct, Stop
from runbreaker.schemas.events import RunRow
from runbreaker.schemas.fields import Mode, RunState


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


class Run(View):
    """`spent_usd` includes sub-runs and `own_spent_usd` does not. `declared_usd` is what its caller asked for."""

    id: str
    key_id: str
    state: RunState
    mode: Mode
    parent_id: str | None
    tags: dict[str, str]
    budget_usd: Usd
    declared_usd: Usd
    clamp_reason: str | None
    spent_usd: Usd
    own_spent_usd: Usd
    held_usd: Usd
    opened_at: Time
    expires_at: Time
    closed_at: Time | None

    @classmethod
    def of(cls, run: RunRow) -> "Run":
        return cls(
            id=run.id,
            key_id=run.key_id,
            state=run.state,
            mode=run.mode,
            parent_id=run.ancestors[0] if run.ancestors else None,
            tags=run.tags,
            budget_usd=run.budget,
            declared_usd=run.declared,
            clamp_reason=run.clamp_reason or None,
            spent_usd=run.spent,
            own_spent_usd=run.own_spent,
            held_usd=run.held,
            opened_at=run.opened_at,
            expires_at=run.expires_at,
            closed_at=run.closed_at or None,
        )


class Receipt(View):
    """One decision of the ledger. The run's figures are as they stood just after it."""

    seq: int
    kind: str
    recorded_at: Time
    run_id: str | None
    key_id: str | None
    tags: dict[str, str]
    call_id: str | None
    model: str | None
    label: str | None
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost_usd: Usd
    hold_usd: Usd
    estimated: bool
    code: str | None
    run_spent_usd: Usd
    run_held_usd: Usd
    run_budget_usd: Usd
    actor: str | None
    pricing: dict[str, object] | None
    detail: dict[str, str]
    hash: str

    @classmethod
    def of(cls, receipt: events.Receipt) -> "Receipt":
        return cls(
            seq=receipt.seq,
            kind=receipt.kind,
            recorded_at=receipt.recorded_at,
            run_id=receipt.run_id or None,
            key_id=receipt.key_id or None,
            tags=receipt.tags,
            call_id=receipt.call_id or None,
            model=receipt.model or None,
            label=receipt.label or None,
            input_tokens=receipt.input_tokens,
            output_tokens=receipt.output_tokens,
            cache_read_tokens=receipt.cache_read_tokens,
            cache_write_tokens=receipt.cache_write_tokens,
            cost_usd=receipt.cost,
            hold_usd=receipt.hold,
            estimated=receipt.estimated,
            code=receipt.code or None,
            run_spent_usd=receipt.run_spent,
            run_held_usd=receipt.run_held,
            run_budget_usd=receipt.run_budget,
            actor=receipt.actor or None,
            pricing=json.loads(receipt.pricing) if receipt.pricing else None,
            detail=receipt.detail,
            hash=receipt.hash,
        )


class Approval(View):
    run_id: str
    budget_usd: Usd


class Correction(View):
    call_id: str
    cost_usd: Usd


@action("viewer")
async def list_runs(session: Session, query: Data) -> Page[Run]:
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
    return viewed(page, Run.of)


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
async def get_run(session: Session, run_id: str) -> Run:
    """Read a run, as the ledger has it now."""
    return Run.of(await run_row(session, run_id))


@action("viewer")
async def list_receipts(session: Session, run_id: str, query: Data) -> Page[Receipt]:
    """List a run's own receipts, oldest first."""
    asked = parse(Paging, query)
    page = await run_receipts(session.context.database, session.org_id, run_id, cursor=asked.cursor, limit=asked.limit)
    if not page.data:
        await run_row(session, run_id)  # a run too new for the history is not an unknown one
    return viewed(page, Receipt.of)


@action("admin")
async def stop_run(session: Session, run_id: str) -> Run:
    """Stop a run. Its next call is refused; calls under way finish."""
    await session.change(
        Stop(org_id=session.org_id, actor=session.member.id, run_id=run_id), malformed=not_found("run")
    )
    return await get_run(session, run_id)


@action("admin")
async def approve(session: Session, body: Data) -> Approval:
    """Let a run, open or yet to open, declare a budget above the self-declare threshold."""
    new = parse(NewApproval, body)
    await session.change(
        Approve(org_id=session.org_id, actor=session.member.id, run_id=new.run_id, budget=new.budget_usd)
    )
    return Approval(run_id=new.run_id, budget_usd=new.budget_usd)


@action("admin")
async def correct_call(session: Session, call_id: str, body: Data) -> Correction:
    """Replace an estimated charge with the true cost, by a new receipt."""
    new = parse(NewCorrection, body)
    command = Correct(org_id=session.org_id, actor=session.member.id, call_id=call_id, cost=new.cost_usd)
    await session.change(command, malformed=not_found("call"))
    return Correction(call_id=call_id, cost_usd=new.cost_usd)


ENDPOINTS: Final = (
    Endpoint("GET", "/runs", list_runs, query=RunQuery),
    # Before the run itself, whose id may hold a slash.
    Endpoint("GET", "/runs/{run_id}/receipts", list_receipts, query=Paging),
    Endpoint("POST", "/runs/{run_id}/stop", stop_run),
    Endpoint("GET", "/runs/{run_id}", get_run),
    Endpoint("POST", "/approvals", approve, body=NewApproval),
    Endpoint("POST", "/calls/{call_id}/correct", correct_call, body=NewCorrection),
)
