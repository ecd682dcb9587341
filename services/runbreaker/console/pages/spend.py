"""Spend: where the organization's money went in a period."""

import asyncio
from datetime import date, timedelta
from typing import Final

from aiohttp import web

from runbreaker.console.actions.spend import Spend, csv_response, get_spend
from runbreaker.console.inputs import Form
from runbreaker.console.pages.chart import DayChart, day_chart
from runbreaker.console.pages.display import local
from runbreaker.console.pages.rendering import url
from runbreaker.console.pages.visit import PageRoute, Visit
from runbreaker.history.runs import list_runs
from runbreaker.history.spend import tag_names

MOST_ROWS: Final = 400

_DEFAULT_DAYS: Final = 30
_MOST_COLUMNS: Final = 366


async def spend_page(visit: Visit) -> web.Response:
    query, today = _query(visit), local(visit.now, visit.zone).date()
    report = chart = None
    with visit.form:
        report = by_day = await get_spend(visit.session, query)
        if report.group_by != "day":
            by_day = await get_spend(visit.session, Form(query, group_by="day"))
        chart = _chart(by_day, query)
    tags, any_runs = await asyncio.gather(
        tag_names(visit.database, visit.member.org_id), list_runs(visit.database, visit.member.org_id, limit=1)
    )
    groups = {"day": "Day", "key": "Key", "model": "Model"} | {f"tag:{name}": f"Tag {name}" for name in tags}
    groups.setdefault(query["group_by"], query["group_by"].replace(":", " ", 1).capitalize())
    periods = [
        (label, {"from": str(today - timedelta(days=days - 1)), "to": str(today)})
        for label, days in (("Today", 1), ("7 days", 7), ("30 days", _DEFAULT_DAYS))
    ]
    return visit.render(
        "spend.html",
        query=query,
        report=report,
        rows=(report.data[::-1] if report.group_by == "day" else report.data)[:MOST_ROWS] if report else [],
        chart=chart,
        groups=groups,
        periods=periods,
        fresh=not any_runs.data,
        csv=url("/spend.csv", **query),
    )


async def spend_csv(visit: Visit) -> web.Response:
    return csv_response(await get_spend(visit.session, _query(visit)))


def _query(visit: Visit) -> Form:
    today = local(visit.now, visit.zone).date()
    defaults = {"from": str(today - timedelta(days=_DEFAULT_DAYS - 1)), "to": str(today), "group_by": "model"}
    return Form(defaults | visit.form.given(*defaults))


def _chart(by_day: Spend, query: Form) -> DayChart | None:
    costs = {date.fromisoformat(row.group or ""): row.cost_usd for row in by_day.data}
    if not costs:
        return None
    try:
        first, last = date.fromisoformat(query["from"]), date.fromisoformat(query["to"])
    except ValueError:  # the period is given in times, not days
        first, last = min(costs), max(costs)
    if (last - first).days >= _MOST_COLUMNS:
        first, last = min(costs), max(costs)
    days = [first + timedelta(days=n) for n in range((last - first).days + 1)]
    return day_chart([(day, costs.get(day, 0)) for day in days]) if len(days) > 1 else None


ROUTES = [PageRoute("/spend", spend_page), PageRoute("/spend.csv", spend_csv)]
