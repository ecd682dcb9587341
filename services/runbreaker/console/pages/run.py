"""A run's page, and what an Admin can do from it."""

import asyncio
from functools import partial
from typing import Final

from aiohttp import web

from runbreaker.console.actions import runs
from runbreaker.console.pages import sentences
from runbreaker.console.pages.chart import spend_chart
from runbreaker.console.pages.rendering import url
from runbreaker.console.pages.visit import PageRoute, Visit
from runbreaker.history.database import HistoryUnavailableError
from runbreaker.history.receipts import run_receipts
from runbreaker.history.runs import get_runs, sub_runs
from runbreaker.history.spend import run_spend, spend_over_time
from runbreaker.schemas.events import Receipt, RunRow

PAGE_SIZE: Final = 50

_SUB_RUNS: Final = 20
_GROUPS: Final = 6
_SHOWN: Final = {
    "": ("All", ()),
    "spend": ("Spend", ("served", "charged", "corrected")),
    "refusals": ("Refusals", ("refused", "would_refuse")),
}


async def run_page(visit: Visit) -> web.Response:
    run = await runs.run_row(visit.session, visit.query("id"))
    try:
        past = await _past(visit, run)
    except HistoryUnavailableError:  # the ledger's figures are still worth showing, and the run can still be stopped
        past = {"verdict": sentences.verdict(run, stopped_by="", closed_ancestor=None, last_refusal=""), "away": True}
    return visit.render(
        "run.html",
        run=run,
        clamp=sentences.CLAMPS.get(run.clamp_reason),
        editor=visit.may(runs.stop_run),
        **past,
    )


async def stop_page(visit: Visit) -> web.Response:
    run = await runs.run_row(visit.session, visit.query("id"))
    return await visit.confirm(
        lambda: runs.stop_run(visit.session, run.id),
        question=f"Stop the run {run.id}?",
        consequence="Its next call is refused, and so are those of its sub-runs. Replies under way finish. "
        "A stopped run cannot be reopened.",
        verb="Stop run",
        back=url("/run", id=run.id),
        done="The run is stopped." if run.state == "open" else "The run was closed already.",
    )


async def approval_page(visit: Visit) -> web.Response:
    """For the run that the address names, or else for one that is yet to open."""
    run = await runs.run_row(visit.session, visit.query("id")) if visit.query("id") else None
    back = url("/run", id=run.id) if run else "/policy"
    if visit.posted:
        with visit.form:
            await runs.approve(visit.session, visit.form.given("run_id", "budget_usd"))
            return visit.done(back, "The approval is recorded.")
    return visit.render("approval.html", run=run, back=back)


async def correction_page(visit: Visit) -> web.Response:
    back = url("/run", id=visit.query("id"))
    if visit.posted:
        with visit.form:
            await runs.correct_call(visit.session, visit.query("call"), visit.form.given("cost_usd"))
            return visit.done(back, "The estimate is corrected.")
    return visit.render("correction.html", back=back)


async def _past(visit: Visit, run: RunRow) -> dict[str, object]:
    """All that the page takes from the history."""
    database, org_id = visit.database, run.org_id
    _, kinds = _SHOWN.get(visit.query("show"), _SHOWN[""])
    newest_first = visit.query("order") != "oldest"
    curve, groups, children, receipts, last = await asyncio.gather(
        spend_over_time(database, run),
        run_spend(database, run, limit=_GROUPS + 1),
        sub_runs(database, org_id, run.id, cursor=visit.query("sub_cursor"), limit=_SUB_RUNS),
        run_receipts(
            database,
            org_id,
            run.id,
            cursor=visit.query("cursor"),
            limit=PAGE_SIZE,
            newest_first=newest_first,
            kinds=kinds,
        ),
        _latest(visit, run, "served", "charged", "held", "refused"),
    )
    stop = await _latest(visit, run, "stopped") if run.state == "stopped" else None
    ancestors = await get_runs(database, org_id, run.ancestors) if run.ancestors and run.state == "open" else []
    closed_ancestor = max((each for each in ancestors if each.state != "open"), key=_depth, default=None)
    refused = last if last and last.kind == "refused" else None
    points = [(point.at, point.spent) for point in curve]
    # An expiry comes long after the last call; drawn to scale it would squeeze the whole story into the margin.
    closed_at = 0 if run.state == "expired" else run.closed_at
    end = visit.now if run.state == "open" else run.opened_at
    return {
        "away": False,
        "verdict": sentences.verdict(
            run,
            stopped_by=visit.actor_name(stop.actor) if stop else "",
            closed_ancestor=closed_ancestor,
            last_refusal=sentences.refusal(refused) if refused else "",
        ),
        "blocked": bool(closed_ancestor or refused),
        "refused": refused,
        "chart": spend_chart(
            points, budget=run.budget, start=run.opened_at, end=end, closed_at=closed_at, zone=visit.zone
        ),
        "groups": groups[:_GROUPS],
        "rest": max(run.spent - sum(group.cost for group in groups[:_GROUPS]), 0) if len(groups) > _GROUPS else 0,
        "children": children,
        "receipts": receipts,
        "newest_first": newest_first,
        "tabs": [(name, label) for name, (label, _) in _SHOWN.items()],
        "note": partial(sentences.note, visit),
    }


async def _latest(visit: Visit, run: RunRow, *kinds: str) -> Receipt | None:
    page = await run_receipts(visit.database, run.org_id, run.id, limit=1, newest_first=True, kinds=kinds)
    return next(iter(page.data), None)


def _depth(run: RunRow) -> int:
    return len(run.ancestors)


ROUTES = [
    PageRoute("/run", run_page),
    PageRoute("/run/stop", stop_page, runs.stop_run, form_only=True),
    PageRoute("/run/correct", correction_page, runs.correct_call, form_only=True),
    PageRoute("/approvals", approval_page, runs.approve, form_only=True),
]
