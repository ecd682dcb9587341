"""Runs: what stopped lately, and the list."""

import asyncio
from typing import Final, get_args

from aiohttp import web

from runbreaker.console.actions import runs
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
_FILTERS: Final = ("search", "state", "key_id", "tag", "from", "to")
_MOST_ALARMS: Final = 4
_MOST_EVENTS: Final = 50
# Not expiries: every run that ends without saying so expires. One that then tries to go on is `run.refused`.
_CAUSES: Final = ("run.tripped", "run.stopped", "run.paused", "run.looping", "cap.reached")


async def runs_page(visit: Visit) -> web.Response:
    filters, page = visit.form.given(*_FILTERS), None
    with visit.form:
        query = visit.form.given(*_FILTERS, "cursor")
        query["limit"] = PAGE_SIZE
        page = await runs.run_rows(visit.session, query)
    counts = None
    alarms: list[Receipt] = []
    if page and page.data and not filters and not visit.query("cursor"):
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
    """The last day's latest, one for each run or cap. Causes come before the refusals that follow from them."""
    database, org_id = visit.database, visit.member.org_id
    causes, refusals = await asyncio.gather(
        recent_events(database, org_id, _CAUSES, visit.now - _DAY, limit=_MOST_EVENTS),
        recent_events(database, org_id, ["run.refused"], visit.now - _DAY, limit=_MOST_ALARMS * 2),
    )
    latest: dict[object, Receipt] = {}
    for receipt in (*causes, *refusals):
        if visit.session.sees_key(receipt.key_id):
            cap = (receipt.key_id, *(receipt.detail.get(name) for name in ("window", "tag", "value")))
            latest.setdefault(receipt.run_id or cap, visit.session.visible(receipt))
    rows = await get_runs(database, org_id, [each.run_id for each in latest.values() if each.run_id]) if latest else []
    closed = {run.id for run in rows if run.state != "open"}
    for run in rows:
        resumed = latest[run.id].kind == "paused" and not run.paused_at
        if resumed or closed.intersection(run.ancestors):  # the run above it says it all
            del latest[run.id]
    return list(latest.values())[:_MOST_ALARMS]


ROUTES = [PageRoute("/runs", runs_page, developer=True)]
