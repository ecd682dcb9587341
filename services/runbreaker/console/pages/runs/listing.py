"""Runs: what stopped lately, and the list."""

import asyncio
from functools import partial
from itertools import chain
from typing import Final, get_args

from aiohttp import web

from runbreaker.console.actions import runs
from runbreaker.console.context import MEMBER_TAG
from runbreaker.console.pages.base.visit import PageRoute, Visit
from runbreaker.console.pages.runs import sentences
from runbreaker.console.pages.runs.standing import standings
from runbreaker.history.queries.receipts import recent_events
from runbreaker.history.queries.runs import count_runs, get_runs
from runbreaker.history.queries.scope import Scope
from runbreaker.schemas.events import Receipt
from runbreaker.schemas.fields import RunState

PAGE_SIZE: Final = 50

_DAY: Final = 86_400_000
_FILTERS: Final = ("search", "state", "key_id", "tag", "from", "to", "sort")
_MOST_ALARMS: Final = 4
_MOST_EVENTS: Final = 50
_MOST_PAUSES: Final = 200
# Not expiries: every run that ends without saying so expires. One that then tries to go on is `run.refused`.
_CAUSES: Final = ("run.tripped", "run.stopped", "run.looping", "cap.reached")


async def runs_page(visit: Visit) -> web.Response:
    filters, page = visit.form.given(*_FILTERS), None
    with visit.form:
        query = visit.form.given(*_FILTERS, "cursor")
        query["limit"] = PAGE_SIZE
        page = await runs.run_rows(visit.session, query)
    counts = None
    alarms: list[Receipt] = []
    if page and not filters and not visit.query("cursor"):
        # To the minute, so that the links that carry this time do not change at every refresh.
        scope = Scope(start=(visit.now - _DAY) // 60_000 * 60_000, key_ids=visit.session.own_keys)
        counts, alarms = await asyncio.gather(count_runs(visit.database, visit.member.org_id, scope), _alarms(visit))
    return visit.render(
        "runs/runs.html",
        page=page,
        standings=await standings(visit, page.data) if page else [],
        filtered=bool(filters),
        counts=counts,
        alarms=[(receipt, sentences.alarm(visit, receipt)) for receipt in alarms],
        states=[(state, state.capitalize()) for state in get_args(RunState)],
    )


async def _alarms(visit: Visit) -> list[Receipt]:
    """Runs that wait for a person, however long; then the last day's latest, with causes before refusals."""
    database, org_id, since = visit.database, visit.member.org_id, visit.now - _DAY
    events = partial(recent_events, database, org_id, key_ids=visit.session.own_keys)
    found = await asyncio.gather(
        events(["run.paused"], 0, limit=_MOST_PAUSES),
        events(_CAUSES, since, limit=_MOST_EVENTS),
        events(["run.refused"], since, limit=_MOST_ALARMS * 2),
    )
    run_ids = {receipt.run_id for receipt in chain(*found) if receipt.run_id}
    rows = await get_runs(database, org_id, list(run_ids)) if run_ids else []
    waiting = {run.id for run in rows if run.state == "open" and run.paused_at}
    closed = {run.id for run in rows if run.state != "open"}
    covered = {run.id for run in rows if closed.intersection(run.ancestors)}  # the run above says it all
    latest: dict[object, Receipt] = {}
    for receipt in chain(*found):
        cap = (receipt.key_id, *(receipt.detail.get(name) for name in ("window", "tag", "value")))
        ours = visit.session.sees_key(receipt.key_id) or cap[2:] == (MEMBER_TAG, visit.member.id)
        if ours and receipt.run_id not in covered and (receipt.kind != "paused" or receipt.run_id in waiting):
            latest.setdefault(receipt.run_id or cap, visit.session.visible(receipt))
    return list(latest.values())[:_MOST_ALARMS]


ROUTES = [PageRoute("/runs", runs_page, developer=True)]
