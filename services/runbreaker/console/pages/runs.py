"""Runs: what stopped lately, and the list."""

import asyncio
from typing import Final, get_args

from aiohttp import web

from runbreaker.console.actions import runs
from runbreaker.console.pages import sentences
from runbreaker.console.pages.visit import PageRoute, Visit
from runbreaker.history.receipts import latest_events
from runbreaker.history.runs import count_runs
from runbreaker.schemas.events import Receipt
from runbreaker.schemas.fields import RunState

PAGE_SIZE: Final = 50

_DAY: Final = 86_400_000
_FILTERS: Final = ("search", "state", "key_id", "tag")
_MOST_ALARMS: Final = 4
# Not expiries: every run that ends without saying so expires. One that then tries to go on is `run.refused`.
_ALARMS: Final = ("run.tripped", "run.stopped", "run.refused", "cap.reached")


async def runs_page(visit: Visit) -> web.Response:
    filters, page = visit.form.given(*_FILTERS), None
    with visit.form:
        query = visit.form.given(*_FILTERS, "cursor")
        query["limit"] = PAGE_SIZE
        page = await runs.list_runs(visit.session, query)
    counts = None
    alarms: list[Receipt] = []
    if page and page.data and not filters and not visit.query("cursor"):
        counts, alarms = await asyncio.gather(
            count_runs(visit.database, visit.member.org_id, visit.now - _DAY), _alarms(visit)
        )
    keys = sorted(visit.org.keys.values(), key=lambda key: key.name.casefold())
    return visit.render(
        "runs.html",
        page=page,
        filtered=bool(filters),
        counts=counts,
        alarms=[(receipt, sentences.alarm(visit, receipt)) for receipt in alarms],
        states=[(state, state.capitalize()) for state in get_args(RunState)],
        keys=[(key.id, key.name + " (revoked)" * bool(key.revoked_at)) for key in keys],
    )


async def _alarms(visit: Visit) -> list[Receipt]:
    """The last day's latest, one for each run or cap. Why a run closed says more than the refusal that followed."""
    events = await latest_events(visit.database, visit.member.org_id, types=_ALARMS, limit=5 * _MOST_ALARMS)
    latest: dict[object, Receipt] = {}
    for receipt in events.data:
        subject = receipt.run_id or (receipt.key_id, receipt.detail.get("window"))
        if receipt.recorded_at > visit.now - _DAY and (receipt.run_id or subject not in latest):
            latest[subject] = receipt
    return sorted(latest.values(), key=lambda receipt: -receipt.seq)[:_MOST_ALARMS]


ROUTES = [PageRoute("/runs", runs_page)]
